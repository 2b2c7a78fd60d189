"""The exception behind each dead job, for the log and for Sentry.

A job is dead only once that is committed, when its attempt is long over. So the worker leaves the
attempt's exception here. For a job that died in any other way, one is made from its stored error.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from actors.client.sentry import Scopes
from actors.model.records import ErrorInfo
from actors.model.stacks import Frame, as_traceback, read_stack
from actors.model.work import Claim

# Nobody takes that of a job whose abort function then runs on another worker.
_MOST_KEPT = 1000


class LastError(NamedTuple):
    stacks: Sequence[tuple[BaseException, Sequence[Frame]]]
    """Of the exception itself, and then of its causes and members."""
    claim: Claim | None = None
    scopes: Scopes | None = None

    @classmethod
    def from_stored(cls, stored: ErrorInfo) -> "LastError":
        kind = type(stored.type, (Exception,), {"__module__": "builtins"})
        return cls([(kind(stored.message), read_stack(stored.traceback))])

    def exception(self) -> BaseException:
        for error, stack in self.stacks:
            BaseException.with_traceback(error, as_traceback(stack))
        return self.stacks[0][0]


class LastErrors:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._by_job: dict[int, LastError] = {}
        self._lock = threading.Lock()

    def keep(self, job_id: int, error: LastError) -> None:
        with self._lock:
            self._by_job[job_id] = error
            if len(self._by_job) > _MOST_KEPT:
                del self._by_job[next(iter(self._by_job))]

    def take(self, job_id: int | None) -> LastError | None:
        with self._lock:
            return self._by_job.pop(job_id or 0, None)
