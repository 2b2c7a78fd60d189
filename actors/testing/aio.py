"""Helpers for tests that run under asyncio.

Handlers with `runs_in="asyncio"` run on the test's own loop, and so can use the sessions and
connections that the test's fixtures have opened.
"""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

import cattrs
import outcome
import trio

from actors import testing
from actors.client.aio import Client, open_link
from actors.client.options import Headers, check_options
from actors.model import validation
from actors.model.records import JobInfo
from actors.tasks.task import AnyTask, Call
from actors.testing import skipping
from actors.testing.matching import find_match
from actors.worker.handlers.in_asyncio import host_loop

__all__ = ["VirtualClient", "assert_enqueued", "open_test_client", "run_job"]

R = TypeVar("R")

# A thread can have only one trio run at a time.
_turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
_turns = weakref.WeakKeyDictionary()


class VirtualClient(Client):
    """Made by `open_test_client`."""

    async def advance(self, duration: validation.Duration) -> None:
        """Skip this much time, and wait until the workers have done all that fell due in it."""
        seconds = validation.seconds("duration", duration)
        await self._link.run(functools.partial(skipping.advance, seconds))


@contextlib.asynccontextmanager
async def open_test_client(
    now: datetime | None = None,
    *,
    converter: cattrs.Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    headers: Headers | None = None,
) -> AsyncIterator[VirtualClient]:
    """A client on an empty store whose time starts at `now`.

    While the test waits for a job and no handler is at work, time skips to whatever is due next.
    """
    options = check_options(converter, max_pending, headers)
    async with open_link(skipping.skipping_driver(now), create=True) as link:
        yield VirtualClient(link, options)


async def run_job(
    call: Call[R],
    tasks: Iterable[AnyTask] = (),
    state: Iterable[object] = (),
    *,
    signals: Iterable[tuple[str, Any]] = (),
) -> R:
    """`actors.testing.run_job`, for an asyncio test. Calls that are made together take turns."""
    testing._check_style("asyncio")
    loop = asyncio.get_running_loop()
    async with _turns.setdefault(loop, asyncio.Lock()):
        return await _run_as_guest(
            loop, lambda: testing.run_job(call, tasks, state, signals=signals)
        )


async def assert_enqueued(client: Client, call: Call[Any]) -> JobInfo:
    """`actors.testing.assert_enqueued`, for an asyncio client."""
    return await find_match(client, call)


async def _run_as_guest(loop: asyncio.AbstractEventLoop, function: Callable[[], Awaitable[R]]) -> R:
    """If this is cancelled, it cancels the trio run, and waits until that has ended."""
    scope = trio.CancelScope()
    ended: asyncio.Future[outcome.Outcome[Any]] = loop.create_future()

    async def main() -> R | None:
        host_loop.set(loop)
        with scope:
            return await function()
        return None

    trio.lowlevel.start_guest_run(
        main,
        run_sync_soon_threadsafe=loop.call_soon_threadsafe,
        run_sync_soon_not_threadsafe=loop.call_soon,
        done_callback=ended.set_result,
        host_uses_signal_set_wakeup_fd=True,
    )
    try:
        result: R = (await asyncio.shield(ended)).unwrap()
        return result
    finally:
        while not ended.done():
            scope.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
