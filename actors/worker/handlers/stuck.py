"""Threads that are past their timeout, inside a call that Python cannot interrupt.

Most are left behind: the attempt fails, and the thread is interrupted when its call returns. But a
cap or an ordered key promises that nothing starts beside a job that is still at work. Such a job
gives up its slot, and stays `running` until its thread has ended.

Only the end of the process gets rid of a thread that never returns.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from actors.model.validation import printable
from actors.model.work import Claim, Ending, Outcome, TimedOutJob
from actors.store.wakeups import Wakeup
from actors.worker.handlers import failures

if TYPE_CHECKING:
    from actors.worker.handlers.attempt import Attempt

logger = logging.getLogger("actors")

LONGEST_HOLD = 60.0
"""How long a stuck thread may keep other jobs waiting before its worker is to be replaced."""
_MOST_THREADS, _MOST_THREADS_PER_SLOT = 10, 0.25  # Whichever is more.


def keeps_its_place(attempt: "Attempt") -> bool:
    origin, policy = attempt.claim.origin, attempt.task.policy
    return bool(origin.capped or policy.max_in_flight or (policy.ordered and origin.key))


class StuckThreads:
    def __init__(self, slots: int = 0, replace_worker: Callable[[str], object] = bool) -> None:
        self.replace_worker = replace_worker
        """Takes the reason."""
        self._most_threads = max(_MOST_THREADS, slots * _MOST_THREADS_PER_SLOT)
        self.holds_a_new_place = Wakeup()
        """For the heartbeat, which tells other processes."""
        self._threads = 0
        self._keeping_places: dict[object, list[TimedOutJob]] = {}

    def timed_out_jobs(self) -> list[TimedOutJob]:
        """Those that keep their places, with the failure to store if this process ends first."""
        return [job for jobs in self._keeping_places.values() for job in jobs]

    @contextmanager
    def counting(self, attempt: "Attempt") -> Iterator[None]:
        """Leave the block when the thread has ended. If it is cancelled, the thread runs on."""
        thread = object()
        if keeps_its_place(attempt):
            self._keeping_places[thread] = [_timed_out(attempt, x) for x in attempt.claim.jobs()]
            self.holds_a_new_place.notify()
        logger.warning(
            "job %d (%s) is past its timeout, in a call that Python cannot interrupt; %s",
            attempt.claim.id,
            printable(attempt.task.name),
            "it keeps its place under its limits until that returns"
            if thread in self._keeping_places
            else "its thread is left behind",
        )
        self._threads += 1
        if self._threads >= self._most_threads:
            self.replace_worker(f"{self._threads} threads are stuck past their timeouts")
        yield
        self._threads -= 1
        self._keeping_places.pop(thread, None)


def _timed_out(attempt: "Attempt", job: Claim) -> TimedOutJob:
    error = attempt.timeout_error()
    failed = failures.judge(Outcome(job, Ending.FAILED), error, attempt.task.policy.retry)
    return TimedOutJob(job.id, str(error), failed.delay)
