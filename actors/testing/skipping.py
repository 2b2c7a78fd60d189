"""Virtual time for tests that have no trio clock to jump: it is skipped while the test waits."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from datetime import datetime

import trio
import trio.testing

from actors.client.links.background import OpenDriver
from actors.client.links.hub import Hub
from actors.model import validation
from actors.store.concurrency import unwrapped_nursery
from actors.store.drivers.memory import MemoryDriver, VirtualClock

# A test that reads a stream in one task may be about to send a signal from another.
_QUIET_SECONDS = 0.03
_LOOK_SECONDS = 0.001


def start_of(now: datetime | None) -> float:
    return time.time() if now is None else validation.instant("now", now)


def skipping_driver(now: datetime | None) -> OpenDriver:
    """Opens an empty store whose time starts at `now`, and is skipped while a caller waits."""
    start = start_of(now)

    @contextlib.asynccontextmanager
    async def open_driver() -> AsyncIterator[MemoryDriver]:
        with contextlib.closing(MemoryDriver(start, clock := VirtualClock(start))) as driver:
            async with unwrapped_nursery() as nursery:
                nursery.start_soon(_skip_for_callers, clock)
                yield driver
                nursery.cancel_scope.cancel()

    return open_driver


async def _skip_for_callers(clock: VirtualClock) -> None:
    while True:
        await trio.testing.wait_all_tasks_blocked(_QUIET_SECONDS)
        if callers := set(clock.waiting_callers):
            await skip_while(clock, lambda: clock.waiting_callers == callers)


async def skip_while(clock: VirtualClock, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Move the store's time on whenever nothing but that can bring a job nearer to its end."""
    while True:
        await trio.testing.wait_all_tasks_blocked()
        if not is_wanted():
            return
        if not (clock.workers_are_idle and clock.skip_to_next_due()):
            await trio.sleep(_LOOK_SECONDS)


async def advance(seconds: float, hub: Hub) -> None:
    """Let this much time pass, and the workers do all that falls due in it."""
    clock = hub.store.clock
    assert isinstance(clock, VirtualClock)
    with clock.waiting_for_jobs(), clock.move_on_at(clock.now() + seconds):
        await trio.sleep_forever()
    await trio.testing.wait_all_tasks_blocked()
    while not clock.workers_are_idle:
        await trio.sleep(_LOOK_SECONDS)
        await trio.testing.wait_all_tasks_blocked()
