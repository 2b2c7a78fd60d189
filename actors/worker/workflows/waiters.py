"""How the code that asked for an entry waits for it, in each calling style. Any thread wakes it."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import trio

# Nothing tells a thread that its attempt is to stop, so one that waits looks for itself.
_SECONDS_TO_SEE_A_STOP = 0.1


class Waiter(ABC):
    cancel_type: ClassVar[tuple[type[BaseException], ...]] = ()

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    async def wait(self) -> None:
        """It may return early."""

    async def wait_despite_cancel(self) -> None:
        await self.wait()

    async def raise_if_cancelled(self) -> None:  # noqa: B027  Nothing cancels a thread.
        pass

    def keep_cancel(self, cancel: BaseException) -> None:  # noqa: B027  trio raises it again.
        """A cancel has come too late for this entry, and is left for the next await."""

    def is_cancel(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.is_cancel, error.exceptions))
        return isinstance(error, self.cancel_type)


class TrioWaiter(Waiter):
    cancel_type = (trio.Cancelled,)
    _task: trio.lowlevel.Task | None = None

    def __init__(self) -> None:
        self._token, self._thread = trio.lowlevel.current_trio_token(), threading.get_ident()

    def wake(self) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.wake)
        elif task := self._task:
            self._task = None
            trio.lowlevel.reschedule(task)

    async def wait(self) -> None:
        self._task = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    async def wait_despite_cancel(self) -> None:
        with trio.CancelScope(shield=True):
            await self.wait()

    raise_if_cancelled = staticmethod(trio.lowlevel.checkpoint_if_cancelled)

    def _stop_waiting(self, _: Any) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED


class ThreadWaiter(Waiter):
    """Its awaits block, and never suspend."""

    def __init__(self, look_for_stop: Callable[[], None]) -> None:
        self._look_for_stop = look_for_stop
        self._woken = threading.Lock()  # A bare lock wakes for a fraction of what an event takes.
        self._woken.acquire()

    def wake(self) -> None:
        if self._woken.locked():
            self._woken.release()

    async def wait(self) -> None:
        if not self._woken.acquire(timeout=_SECONDS_TO_SEE_A_STOP):
            self._look_for_stop()
