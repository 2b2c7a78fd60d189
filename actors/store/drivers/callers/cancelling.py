"""Giving an asyncio call trio's rule: if it raises the cancellation, it has done nothing."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_RECHECK_SECONDS = 0.01


async def all_or_nothing(coroutine: Coroutine[Any, Any, T], can_be_undone: Callable[[], bool]) -> T:
    """Pass a cancellation on only while `can_be_undone()`, and wait for the coroutine to end.

    If it succeeds after all, its result is returned, and the caller's next wait is cancelled.
    """
    task = asyncio.create_task(coroutine)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        while not task.done():
            if can_be_undone() and not task.cancelling():
                task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=_RECHECK_SECONDS)
        if task.cancelled() or task.exception():
            raise
        asyncio.get_running_loop().call_soon(_cancel_again, asyncio.current_task())
    return task.result()


def _cancel_again(task: asyncio.Task[Any] | None) -> None:
    # An asyncio.timeout() block that has ended meanwhile has taken its cancellation back.
    if task and task.cancelling():
        task.uncancel()
        task.cancel()
