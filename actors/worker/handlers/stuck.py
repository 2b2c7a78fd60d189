"""Threads that are past their timeout, inside a call that Python cannot interrupt.

Most are left behind: the attempt fails, and the thread is interrupted when its call returns. But a
cap or an ordered key promises that nothing starts beside a job that is still at work. Such a job
gives up its slot, and stays `running` until its thread has ended.

Only the end of the process gets rid of a thread that never returns.
"""

import logging
from collections.abc import Awaitable, Callable

import trio

from actors.model.validation import printable
from actors.model.work import Claim, Ending, Outcome, TimedOutJob
from actors.worker.attempts import failures
from actors.worker.attempts.state import AttemptState
from actors.worker.messages import LeftBehind

logger = logging.getLogger("actors")

# Past either of these, the worker is to be replaced.
_LONGEST_HOLD = 60.0
_MOST_THREADS, _MOST_THREADS_PER_SLOT = 10, 0.25  # Whichever is more.


def keeps_its_place(attempt: AttemptState) -> bool:
    origin, policy = attempt.claim.origin, attempt.task.policy
    return bool(origin.capped or policy.max_in_flight or (policy.ordered and origin.key))


class StuckThreads:
    def __init__(
        self, slots: int, replace_worker: Callable[[str], object], beat_soon: Callable[[], object]
    ) -> None:
        """`replace_worker` takes the reason. Beats tell other processes of `timed_out_jobs`."""
        self._beat_soon = beat_soon
        self._replace_worker = replace_worker
        self._most_threads = max(_MOST_THREADS, slots * _MOST_THREADS_PER_SLOT)
        self._threads = 0
        self._keeping_places: dict[object, list[TimedOutJob]] = {}

    def timed_out_jobs(self) -> list[TimedOutJob]:
        """Those that keep their places, with the failure to store if this process ends first."""
        return [job for jobs in self._keeping_places.values() for job in jobs]

    async def see_out(
        self,
        attempt: AttemptState,
        deadline: float,
        leave_behind: Callable[[], None],
        wait_for_thread: Callable[[], Awaitable[None]],
    ) -> None:
        """Returns once the thread has ended. `leave_behind` lets the attempt go on without it."""
        thread = object()
        if keeps_its_place(attempt):
            self._keeping_places[thread] = [_timed_out(attempt, x) for x in attempt.claim.jobs()]
            self._beat_soon()
            if deadline == attempt.deadline:  # After a step's, the handler goes on.
                attempt.context.tell_scheduler(LeftBehind(attempt.claim))
        else:
            leave_behind()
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
            self._replace_worker(f"{self._threads} threads are stuck past their timeouts")
        if thread in self._keeping_places:
            with trio.move_on_after(_LONGEST_HOLD) as holding:
                await wait_for_thread()
            if holding.cancelled_caught:
                self._replace_worker(f"job {attempt.claim.id}'s stuck thread holds up other jobs")
        await wait_for_thread()
        self._threads -= 1
        self._keeping_places.pop(thread, None)


def _timed_out(attempt: AttemptState, job: Claim) -> TimedOutJob:
    error = attempt.timeout_error()
    failed, retry = Outcome(job, Ending.FAILED), attempt.task.policy.retry
    failed = failures.judge(failed, error, retry, has_progressed=attempt.has_progressed)
    return TimedOutJob(job.id, str(error), failed.delay)
