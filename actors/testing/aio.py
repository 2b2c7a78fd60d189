"""Helpers for tests that run under asyncio.

The worker runs as a guest on the test's own loop, and so do handlers with `runs_in="asyncio"`.
They can therefore use the sessions and connections that the test's fixtures have opened.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import outcome
import trio

from actors import testing
from actors.client.aio import Client
from actors.model.records import JobInfo
from actors.tasks.call import Call
from actors.tasks.task import AnyTask
from actors.testing.matching import find_match
from actors.worker.handlers.in_asyncio import host_loop

__all__ = ["assert_enqueued", "run_job"]

R = TypeVar("R")

# A thread can have only one trio run at a time.
_turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
_turns = weakref.WeakKeyDictionary()


async def run_job(call: Call[R], tasks: Iterable[AnyTask] = (), state: Iterable[object] = ()) -> R:
    """`actors.testing.run_job`, for an asyncio test. Calls that are made together take turns."""
    testing._check_style("asyncio")
    loop = asyncio.get_running_loop()
    async with _turns.setdefault(loop, asyncio.Lock()):
        return await _run_as_guest(loop, lambda: testing.run_job(call, tasks, state))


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
