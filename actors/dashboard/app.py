"""The dashboard's tasks: one reads the store, one reads keys, one draws."""

import logging
import signal
from collections.abc import AsyncIterator

import trio
from rich.console import Console

import actors
from actors.dashboard import actions, layout, terminal
from actors.dashboard.actions import Action
from actors.dashboard.feed import Feed
from actors.dashboard.ink import Line, ink, spread
from actors.dashboard.logs import defer_logs
from actors.dashboard.views import Help, Overview, View, view_of

REFRESH = 1.0
_NOTICE_LASTS = 6.0
_REPORT_WIDTH = 120
# After reading jobs, wait this many times as long before the next such read.
_REST = 30
_STEPS = {"up": -1, "k": -1, "down": 1, "j": 1, "pgup": -10, "pgdn": 10}
_STEPS |= {"home": -(2**31), "end": 2**31}
_TURNS = {"tab": 1, "right": 1, "left": -1}


async def run_dashboard(client: actors.Client) -> None:
    """Show the cluster until the user quits. If output is not a terminal, print one snapshot.

    However it ends, the terminal is restored first. Cancelling it abandons a bulk cancel or
    replay between two batches.
    """
    console = Console()
    if not terminal.is_interactive():
        return await _print_once(client, console)
    # With no handler at all, logging writes warnings over the screen.
    logger, quiet = logging.getLogger("actors"), logging.NullHandler()
    logger.addHandler(quiet)
    try:
        # Store calls run outside `_attend`, so that a stuck one cannot delay the restoring.
        async with actors.unwrapped_nursery() as nursery:
            dashboard = Dashboard(client, nursery)
            nursery.start_soon(dashboard.poll)
            while caught := await _attend(dashboard, console):
                # Its usual effect follows. We go on if that returns, as after Ctrl-Z and `fg`.
                signal.raise_signal(caught)
            nursery.cancel_scope.cancel()
    finally:
        logger.removeHandler(quiet)


async def _print_once(client: actors.Client, console: Console) -> None:
    feed = Feed(client)
    await feed.read()
    while await feed.read_dead():
        pass
    feed.read_at = trio.current_time()
    width = console.width if console.file.isatty() else _REPORT_WIDTH
    for line in terminal.render(console, layout.report(feed, width)).split("\n"):
        print(line.rstrip())


async def _attend(dashboard: "Dashboard", console: Console) -> int | None:
    """Hold the terminal until the user quits, or a signal comes, which is returned."""
    caught = None

    async def draw() -> None:
        while True:
            dashboard.changed = trio.Event()
            await terminal.show(console, dashboard.frame())
            # Each refresh sets the event. The timeout keeps an outage's clock going.
            with trio.move_on_after(REFRESH * 1.5):
                await dashboard.changed.wait()

    async def watch(signals: AsyncIterator[int]) -> None:
        nonlocal caught
        async for number in signals:
            dashboard.changed.set()
            if number != signal.SIGWINCH:
                caught = number
                nursery.cancel_scope.cancel()

    with terminal.open_signals() as signals, defer_logs(), terminal.take_over(console):
        async with actors.unwrapped_nursery() as nursery:
            nursery.start_soon(draw)
            if signals:
                nursery.start_soon(watch, signals)
            while all(map(dashboard.press, await terminal.read_keys())):
                pass
            nursery.cancel_scope.cancel()
    return caught


class Dashboard:
    """Which view is open, and what each key does to it."""

    def __init__(self, client: actors.Client, nursery: trio.Nursery) -> None:
        self.client = client
        self.feed = Feed(client)
        self.views: list[View] = [Overview()]
        self.changed = trio.Event()
        self._nursery = nursery
        self._wanted = trio.Event()
        self._asking: Action | None = None
        self._notice: Line = []
        self._notice_until = 0.0

    async def poll(self) -> None:
        rested_at = trio.current_time()
        while True:
            wanted, self._wanted = self._wanted.is_set(), trio.Event()
            try:
                await self.feed.read()
                began = trio.current_time()
                if wanted or began >= rested_at:
                    await self.views[-1].read(self.client)
                    await self.feed.read_dead()
                    rested_at = began + min(_REST * (trio.current_time() - began), 10.0)
            except actors.StoreError as error:
                self.feed.problem = str(error)
            self.changed.set()
            with trio.move_on_after(REFRESH):
                await self._wanted.wait()

    def frame(self) -> list[Line]:
        width, height = terminal.size()
        if self._asking:
            line = spread(ink(f" {self._asking.question}"), ink("  y yes   n no "), width)
            footer = ink("".join(piece.text for piece in line), "bold reverse yellow")
        elif trio.current_time() < self._notice_until:
            footer = self._notice
        else:
            footer = layout.hints(self.views[-1], width)
        return layout.frame(self.views[-1], self.feed, footer, width, height)

    def press(self, key: str) -> bool:
        """Returns False to quit."""
        self.changed.set()
        self._notice_until = 0.0
        if asked := self._asking:
            self._asking = None
            if key in ("y", "Y"):
                self._nursery.start_soon(self._perform, asked)
        elif self.views[-1].press(key):
            self._wanted.set()
        else:
            self._steer(key)
        return key != "q"

    def _steer(self, key: str) -> None:
        view = self.views[-1]
        panes = layout.panes_of(view, self.feed, terminal.size()[0])
        pane = panes[view.focus]
        cursor = view.cursors[pane.title]
        target = cursor.target or view.subject
        if key in _STEPS:
            cursor.go(pane, cursor.index + _STEPS[key])
        elif key in _TURNS:
            view.focus = (view.focus + _TURNS[key]) % len(panes)
        elif key in map(str, range(1, len(panes) + 1)):
            view.focus = int(key) - 1
        elif key == "z" or (key == "esc" and view.zoomed):
            view.zoomed = not view.zoomed
        elif key == "esc" or (key == "?" and isinstance(view, Help)):
            self.views[1:] = self.views[1:-1]
            self._wanted.set()
        elif key == "?":
            self.views.append(Help())
        elif key == "enter" and (opened := view_of(cursor.target)):
            self.views.append(opened)
            self._wanted.set()
        elif key == "u":
            holds = self.feed.snapshot.holds if self.feed.snapshot else ()
            self._offer(actions.resume(self.client, target, holds))
        elif plan := {"c": actions.cancel, "r": actions.replay, "p": actions.pause}.get(key):
            self._offer(plan(self.client, target))

    def _offer(self, action: Action | str) -> None:
        if isinstance(action, str):
            self._tell(action, "yellow")
        elif action.question:
            self._asking = action
        else:
            self._nursery.start_soon(self._perform, action)

    async def _perform(self, action: Action) -> None:
        self._tell("Working…", "dim", lasts=float("inf"))
        try:
            self._tell(await action.run(), "green")
        except actors.ActorsError as error:
            self._tell(str(error), "red")
        self.feed.forget_dead()
        self._wanted.set()

    def _tell(self, text: str, style: str, lasts: float = _NOTICE_LASTS) -> None:
        self._notice = ink(f" {text}", f"bold {style}")
        self._notice_until = trio.current_time() + lasts
        self.changed.set()
