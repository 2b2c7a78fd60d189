"""Giving an asyncio call trio's rule: if it raises the cancellation, it has done nothing."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from actors.store.drivers.callers.late_cancels import cancel_at_next_await, owed_a_cancel

T = TypeVar("T")

_RECHECK_SECONDS = 0.01


async def all_or_nothing(
    function: Callable[[], Coroutine[Any, Any, T]], can_be_undone: Callable[[], bool]
) -> T:
    """Pass a cancellation on only while `can_be_undone()`, and wait for the function to end.

    If it succeeds after all, its result is returned, and the caller's next wait is cancelled.
    """
    caller = asyncio.current_task()
    assert caller
    if caller in owed_a_cancel:
        await asyncio.sleep(0)
    earlier_cancels = caller.cancelling()
    task = asyncio.create_task(function())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError as cancel:
        while not task.done():
            if can_be_undone() and not task.cancelling():
                task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=_RECHECK_SECONDS)
        if task.cancelled() or task.exception():
            raise
        cancel_at_next_await(caller, earlier_cancels, cancel.args[:1])
    return task.result()
