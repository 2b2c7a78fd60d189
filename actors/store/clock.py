"""How the users of a store wait. Tests replace this with `VirtualClock`."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import trio


class Clock:
    """Real time, on a database that other processes may change."""

    def __init__(self) -> None:
        self._trio_time = trio.lowlevel.current_clock().current_time

    def now(self) -> float:
        """The time for `move_on_at`. Any thread may ask."""
        return self._trio_time()

    def date(self) -> float:
        """Seconds since 1970, as this machine has them. Any thread may ask."""
        return time.time()

    def move_on_at(self, deadline: float) -> AbstractContextManager[object]:
        """Bounds a wait for something that is stored to fall due, such as a retry."""
        return trio.move_on_at(deadline)

    def poll_interval(self, seconds: float) -> float:
        """How long to wait before looking again for what a wakeup may have missed."""
        return seconds

    async def pace(self, seconds: float) -> None:
        """Let news from a busy cluster gather before acting on it again."""
        await trio.sleep(seconds)

    def waiting_for_jobs(self) -> AbstractContextManager[None]:
        """Round the wait of a caller that is not a handler. A test's time is skipped meanwhile."""
        return nullcontext()

    def running_worker(self, is_idle: Callable[[], bool]) -> AbstractContextManager[None]:
        """Round a worker's life. A test's time is skipped only while `is_idle()`."""
        return nullcontext()

    def note_busy_threads(self, change: int) -> None:
        """Handlers have begun, or ceased, to work outside the event loop."""

    @contextmanager
    def working_outside(self) -> Iterator[None]:
        self.note_busy_threads(1)
        try:
            yield
        finally:
            self.note_busy_threads(-1)
