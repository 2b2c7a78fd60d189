"""Test mode: real SQLite in memory, in trio's own thread and on a clock that need not wait.

With no thread to wait for, an autojumping clock cannot mistake a query for idleness.
"""

import contextlib
import math
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

import trio
import trio.testing

from actors.store.clock import Clock
from actors.store.drivers.driver import Committed, Presence, Transact, Work
from actors.store.drivers.sqlite.connection import DIALECT, explain, transact
from actors.store.drivers.sqlite.worker_files import add_sql_functions
from actors.store.sql.dialects import Dialect
from actors.store.wakeups import Wakeups

T = TypeVar("T")

_REAL_SECONDS_BEFORE_JUMP = 1.0


@contextlib.contextmanager
def _among(members: set[T], member: T) -> Iterator[None]:
    members.add(member)
    try:
        yield
    finally:
        members.remove(member)


class VirtualClock(Clock):
    """For a database that no other process can reach, so that nothing has to poll."""

    def __init__(self, date: float) -> None:
        super().__init__()
        self._skipped = 0.0
        self._offset = date - self.now()
        self._waits: set[trio.CancelScope] = set()
        self.waiting_callers: set[object] = set()
        self._idle_checks: set[Callable[[], bool]] = set()
        self._busy_threads = 0
        self._usual_threshold = math.inf

    def now(self) -> float:
        return super().now() + self._skipped

    def date(self) -> float:
        return self._offset + self.now()

    @contextlib.contextmanager
    def move_on_at(self, deadline: float) -> Iterator[None]:
        with trio.move_on_at(deadline - self._skipped) as scope, _among(self._waits, scope):
            yield

    def waiting_for_jobs(self) -> contextlib.AbstractContextManager[None]:
        return _among(self.waiting_callers, object())

    def running_worker(
        self, is_idle: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[None]:
        return _among(self._idle_checks, is_idle)

    @property
    def workers_are_idle(self) -> bool:
        return all(is_idle() for is_idle in self._idle_checks)

    def skip_to_next_due(self) -> bool:
        """Move the store's time, but not trio's, on to the end of the first wait, if any."""
        due = min((scope.deadline for scope in self._waits), default=math.inf)
        if due < math.inf:
            seconds = max(0.0, due - trio.current_time())
            self._skipped += seconds
            for scope in self._waits:
                scope.deadline -= seconds
        return due < math.inf

    def poll_interval(self, seconds: float) -> float:
        return math.inf

    async def pace(self, seconds: float) -> None:
        await trio.lowlevel.checkpoint()

    def note_busy_threads(self, change: int) -> None:
        """An autojumping clock would take the wait for a thread for idleness."""
        clock = trio.lowlevel.current_clock()
        if not isinstance(clock, trio.testing.MockClock):
            return
        if not self._busy_threads:
            self._usual_threshold = clock.autojump_threshold
        self._busy_threads += change
        least = _REAL_SECONDS_BEFORE_JUMP if self._busy_threads else 0.0
        clock.autojump_threshold = max(self._usual_threshold, least)


class InlineDriver(ABC):
    """Runs each transaction in trio's own thread, on a database that no other process uses."""

    dialect: Dialect
    location: str

    def __init__(self, now: float, clock: Clock) -> None:
        """`now` is the date at which it starts, in seconds since 1970."""
        self.clock = clock
        self.presence = Presence()
        self.identity = f"{self.location} {id(self)}"
        self.commits = 0
        self._offset = now - clock.now()

    def now(self) -> float:
        return self._offset + self.clock.now()

    async def transact(self, work: Work, *, write: bool, timeout: float) -> Committed:
        await trio.lowlevel.cancel_shielded_checkpoint()
        return self.transact_now(work, write=write)

    @abstractmethod
    def transact_now(self, work: Work, *, write: bool = True) -> Committed: ...

    async def repeat_apart(self, step: Callable[[Transact], float]) -> None:
        while True:
            await trio.sleep(step(lambda work, timeout: self.transact_now(work)))

    async def build_indexes(self) -> None:  # noqa: B027
        """An upgrade leaves none where there are no other writers."""

    async def relay_wakeups(self, wakeups: Wakeups) -> None:  # noqa: B027
        """There are no other clients."""


class MemoryDriver(InlineDriver):
    dialect: Dialect = DIALECT
    location = "memory"

    def __init__(self, now: float, clock: Clock) -> None:
        super().__init__(now, clock)
        self.connection = sqlite3.connect(":memory:", isolation_level=None, cached_statements=512)
        add_sql_functions(self.connection, None)

    def transact_now(self, work: Work, *, write: bool = True) -> Committed:
        changes = self.connection.total_changes
        try:
            committed = transact(self.connection, work, self.now, write=write)
        except sqlite3.Error as error:
            raise explain(error, self.location) from None
        self.commits += self.connection.total_changes != changes
        return committed

    def close(self) -> None:
        self.connection.close()
