"""Keeping an asyncio cancel that came too late to stop a call."""

import asyncio
import weakref
from typing import Any

# Tasks whose cancel came too late to stop a call, and is still to be raised.
owed_a_cancel: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()


def cancel_at_next_await(
    task: asyncio.Task[Any], earlier_cancels: int, message: tuple[Any, ...]
) -> None:
    """As on trio, a call that a cancel was too late to stop returns, and the next await raises.

    There may be no next await within the `asyncio.timeout` block that sent the cancel. The block
    then takes its cancel back, so we look at the count only once the task has paused again.
    """

    def cancel() -> None:
        owed_a_cancel.discard(task)
        if not task.done() and task.cancelling() > earlier_cancels:
            task.uncancel()
            task.cancel(*message)

    owed_a_cancel.add(task)
    task.get_loop().call_soon(cancel)
