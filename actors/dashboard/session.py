"""The state of an open dashboard: its views, and what the footer asks or tells."""

import trio

import actors
from actors.dashboard import grid, keys, layout, terminal
from actors.dashboard.feed import Feed
from actors.dashboard.ink import Line, ink
from actors.dashboard.prompt import Prompt
from actors.dashboard.views import Help, Limits, Overview, Schedules, View, search, view_of
from actors.ops.actions import Action

REFRESH = 1.0
_NOTICE_LASTS = 6.0
_NOTICE_LINES = 3
# After reading for a view, wait this many times as long before the next such read.
_REST = 30
_LONGEST_REST = 10.0
_STEPS = {"up": -1, "k": -1, "down": 1, "j": 1, "pgup": -10, "pgdn": 10}
_STEPS |= {"home": -(2**31), "end": 2**31}
_TURNS = {"tab": 1, "right": 1, "left": -1}
_SCREENS: dict[str, type[View]] = {"?": Help, "L": Limits, "S": Schedules}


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
        self._prompt: Prompt[Action | View] | None = None
        self._notice, self._notice_style = "", ""
        self._notice_until = 0.0

    async def poll(self) -> None:
        rested_at = trio.current_time()
        while True:
            wanted, self._wanted = self._wanted.is_set(), trio.Event()
            try:
                await self.feed.read()
                began = trio.current_time()
                if wanted or began >= rested_at:
                    await self._read(self.views[-1])
                    took = trio.current_time() - began
                    rested_at = began + min(_REST * took, _LONGEST_REST)
            except actors.StoreError as error:
                self.feed.problem = str(error)
            self.changed.set()
            with trio.move_on_after(REFRESH):
                await self._wanted.wait()

    async def _read(self, view: View) -> None:
        try:
            await view.read(self.feed)
        except actors.ConfigError as error:  # A search for something that no job could have.
            self._tell(str(error), "red")
            self.views = [each for each in self.views if each is not view]

    def frame(self) -> list[Line]:
        width, height = terminal.size()
        view = self.views[-1]
        footer = self._message(width)
        lines = layout.frame(view, self.feed, footer or [[]], width, height)
        # The hints come last, since drawing settles which row is selected.
        return lines if footer else [*lines[:-1], layout.hints(view, width)]

    def _message(self, width: int) -> list[Line]:
        if self._asking:
            return layout.question(self._asking.question, width)
        if self._prompt:
            return self._prompt.lines(width)
        if trio.current_time() < self._notice_until:
            lines = grid.wrapped(self._notice, width - 2, self._notice_style)
            return [ink(" ") + line for line in lines[:_NOTICE_LINES]]
        return []

    def press(self, key: str) -> bool:
        """Returns False to quit."""
        if key == "gone" or (key == "q" and not self._prompt):
            return False
        self.changed.set()
        self._notice_until = 0.0
        if asked := self._asking:
            self._asking = None
            if key in ("y", "Y"):
                self._nursery.start_soon(self._perform, asked)
        elif self._prompt:
            outcome = self._prompt.press(key)
            if outcome or key == "esc":
                self._prompt = None
                self._go_on(outcome)
        elif self.views[-1].press(key):
            self._wanted.set()
        else:
            self._steer("esc" if key == "backspace" else key)
        return True

    def _steer(self, key: str) -> None:
        view = self.views[-1]
        panes = layout.panes_of(view, self.feed, terminal.size()[0])
        pane = panes[view.focus]
        cursor = view.cursors[pane.title]
        if key in _STEPS:
            cursor.step(pane, _STEPS[key])
        elif key in _TURNS:
            view.focus = (view.focus + _TURNS[key]) % len(panes)
        elif key in map(str, range(1, len(panes) + 1)):
            view.focus = int(key) - 1
        elif key == "z" or (key == "esc" and view.zoomed):
            view.zoomed = not view.zoomed
        elif key == "esc" or _SCREENS.get(key) is type(view):
            self.views[1:] = self.views[1:-1]
            self._wanted.set()
        elif key in _SCREENS:
            self._go_on(_SCREENS[key]())
        elif key == "/":
            self._go_on(search.prompt())
        elif key == "enter":
            self._go_on(view_of(cursor.target))
        else:
            holds = self.feed.snapshot.holds if self.feed.snapshot else ()
            self._go_on(keys.plan(key, self.client, view.target, holds))

    def _go_on(self, outcome: View | Prompt[Action | View] | Action | str | None) -> None:
        match outcome:
            case View():
                self.views.append(outcome)
                self._wanted.set()
            case Prompt():
                self._prompt = outcome
            case Action(is_harmless=True):
                self._nursery.start_soon(self._perform, outcome)
            case Action():
                self._asking = outcome
            case str():
                self._tell(outcome, "yellow")

    async def _perform(self, action: Action) -> None:
        self._tell("Working…", "dim", lasts=float("inf"))
        try:
            self._tell(await action.run(), "green")
        except actors.ActorsError as error:
            self._tell(str(error), "red")
        self._wanted.set()

    def _tell(self, text: str, style: str, lasts: float = _NOTICE_LASTS) -> None:
        self._notice, self._notice_style = text, f"bold {style}"
        self._notice_until = trio.current_time() + lasts
        self.changed.set()
