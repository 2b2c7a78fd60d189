"""Keeping handlers' own exceptions, for a test to show."""

from collections.abc import Awaitable, Callable
from types import TracebackType

import trio

from actors.model.errors import JobFailed
from actors.worker.attempts.failures import related_errors
from actors.worker.handlers.batch import BatchAttempt
from actors.worker.handlers.context import JobContext


class HandlerErrors:
    """The latest exception of each job, with the tracebacks that a worker would drop."""

    def __init__(self) -> None:
        self._by_job: dict[int, list[tuple[BaseException, TracebackType | None]]] = {}
        self._batch_of: dict[int, BatchAttempt] = {}

    async def keep(self, job: JobContext, call_next: Callable[[], Awaitable[None]]) -> None:
        if job.phase == "abort":  # Its errors come after the one that ended the job.
            return await call_next()
        attempt = job._attempt
        ids = [each.id for each in attempt.claim.jobs()]
        for job_id in ids:
            self._by_job.pop(job_id, None)
            if isinstance(attempt, BatchAttempt):
                self._batch_of[job_id] = attempt
        try:
            await call_next()
        except BaseException as error:
            if not isinstance(error, trio.Cancelled):
                kept = [(x, x.__traceback__) for x in related_errors(error)]
                self._by_job |= dict.fromkeys(ids, kept)
            raise

    def explain(self, failure: JobFailed, dead: list[int]) -> BaseException | None:
        """The exception of the job that failed, or of the descendant that it failed by."""
        for job_id in (failure.job_id, *dead):
            if (batch := self._batch_of.get(job_id)) and job_id in batch.errors:
                return batch.errors[job_id]
            if kept := self._by_job.get(job_id):
                for error, traceback in kept:
                    error.with_traceback(traceback)
                return kept[0][0]
        if failure.error and failure.error.traceback:  # A timeout, say.
            failure.add_note(failure.error.traceback)
        return None
