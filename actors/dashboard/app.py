"""The dashboard's tasks: one reads the store, one reads keys, one draws."""

import logging
import signal
from collections.abc import AsyncIterator

import trio
from rich.console import Console

import actors
from actors.dashboard import layout, terminal
from actors.dashboard.feed import Feed
from actors.dashboard.logs import defer_logs
from actors.dashboard.session import REFRESH, Dashboard
from actors.dashboard.views import Overview

_REPORT_WIDTH = 120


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
    feed, overview = Feed(client), Overview()
    await feed.read()
    await overview.read(feed)
    feed.read_at = trio.current_time()
    width = console.width if console.file.isatty() else _REPORT_WIDTH
    for line in terminal.render(console, layout.report(overview, feed, width)).split("\n"):
        print(line.rstrip())


async def _attend(dashboard: Dashboard, console: Console) -> int | None:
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
