"""How a client knows that it is called from a handler, which then waits in a slot of its worker."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol


class RunningJob(Protocol):
    def _is_running_on(self, database: str) -> bool: ...

    def _lending_slot(
        self, job_id: int, on_deadlock: Callable[[str], None]
    ) -> AbstractContextManager[None]: ...


current_job_var: ContextVar[RunningJob] = ContextVar("actors.current_job")


def calling_job(database: str) -> RunningJob | None:
    """The job of this database, if any, whose handler the calling code is part of."""
    job = current_job_var.get(None)
    return job if job and job._is_running_on(database) else None
