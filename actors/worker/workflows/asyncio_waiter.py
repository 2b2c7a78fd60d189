"""The waiter for asyncio code. It has a file of its own, so that other workers load no asyncio."""

import asyncio
import contextlib
import threading

from actors.store.drivers.callers.late_cancels import cancel_at_next_await, owed_a_cancel
from actors.worker.workflows.waiters import Waiter


class AsyncioWaiter(Waiter):
    cancel_type = (asyncio.CancelledError,)
    _future: asyncio.Future[None] | None = None

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self.task, self._thread = task, threading.get_ident()
        self._earlier_cancels = task.cancelling()

    def wake(self) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody waits.
                self.task.get_loop().call_soon_threadsafe(self.wake)
        elif self._future and not self._future.done():
            self._future.set_result(None)

    async def wait(self) -> None:
        self._future = self.task.get_loop().create_future()
        await self._future

    async def wait_despite_cancel(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await self.wait()

    async def raise_if_cancelled(self) -> None:
        if owed_a_cancel and self.task in owed_a_cancel:
            await asyncio.sleep(0)

    def keep_cancel(self, cancel: BaseException) -> None:
        earlier = min(self._earlier_cancels, self.task.cancelling() - 1)
        cancel_at_next_await(self.task, earlier, cancel.args[:1])

    def is_cancel(self, error: BaseException) -> bool:
        """Not if it was only something that the task awaited that was cancelled."""
        return super().is_cancel(error) and self.task.cancelling() > 0
