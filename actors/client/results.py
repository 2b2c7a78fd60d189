"""Waiting for jobs to end."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.client.waiting import Waits, not_found
from actors.model import history
from actors.model.errors import (
    ActorsError,
    JobCancelled,
    JobFailed,
    StoreAway,
)
from actors.model.states import FINISHED, State
from actors.model.work import JobRef
from actors.store.jobs import find
from actors.store.store import Store
from actors.store.transaction import Effects
from actors.store.wakeups import Topic
from actors.tasks.codec import Codec

_POLL_SECONDS = 0.5
_LAST_LOOK_SECONDS = 0.25
_MOST_AT_ONCE = 5000


def result_of(end: find.End, codec: Codec, kind: Any) -> Any:
    """The result of a job that has ended, or the error that says why there is none."""
    if end.state == State.COMPLETED:
        assert end.result is not None
        return codec.read_result(end.result, kind, f"task {end.task!r}: the result of job {end.id}")
    error = JobFailed if end.state == State.DEAD else JobCancelled
    raise error(end.id, end.task, history.cause_of_end(end.errors))


class Results(Waits[JobRef, find.End]):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._has_to_poll = trio.Event()

    async def wait(self, job: JobRef, timeout: float = math.inf) -> find.End:
        if timeout == math.inf:
            return await self._wait(job.id, job)
        with trio.move_on_after(timeout):
            return await self._wait(job.id, job)
        # A timeout that is shorter than one read must not hide a result that is already there.
        with trio.move_on_after(_LAST_LOOK_SECONDS), contextlib.suppress(StoreAway):
            for end in (await self._read([job])).values():
                if isinstance(end, ActorsError):
                    raise end
                return end
        raise TimeoutError(f"job {job.id} did not end within {timeout:g} s, and is left as it is")

    def take_note_of(self, effects: Effects) -> None:
        """Answer those who wait for jobs that this client has just ended."""
        if not self._by_job:
            return
        completed = {each.claim.id: each for each in effects.completed}
        for job_id in self._by_job.keys() & completed.keys():
            claim, result = completed[job_id].claim, completed[job_id].result
            for wait, job in self._by_job[job_id].items():
                if claim.scheduled_for <= job.created_by:
                    wait.give(find.End(job_id, State.COMPLETED, claim.origin.task, result, None))
                else:  # It was delayed, or is a later job with the same id.
                    self._look_at([job_id])
        self._look_at(each for each in effects.ended if each not in completed)

    async def _serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._poll)
            while True:
                await self._news.wait()
                _, left = await self._answer()
                if left:
                    self._has_to_poll.set()

    async def _read(self, questions: Collection[JobRef]) -> dict[JobRef, find.End | ActorsError]:
        ids, ends = list({job.id for job in questions}), {}
        created_at: dict[int, float] = {}
        while ids:
            page = await self._store.read(find.ends, ids[:_MOST_AT_ONCE])
            ends.update({end.id: end for end in page.ends})
            created_at |= page.created_at
            del ids[: page.covered]
        answers: dict[JobRef, find.End | ActorsError] = {}
        for job in questions:
            if not (end := ends.get(job.id)) or created_at[job.id] > job.created_by:
                answers[job] = not_found(job.id)
            elif end.state in FINISHED:
                answers[job] = end
        return answers

    @enable_ki_protection
    async def _poll(self) -> None:
        """Jobs that other clients end come with no ids, so all must be looked at."""
        await self._has_to_poll.wait()
        clock = self._store.clock
        with self._store.wakeups.listen(Topic.ENDED, to_own_commits=False) as wakeup:
            while True:
                await wakeup.wait(clock.poll_interval(_POLL_SECONDS))
                self._look_at(self._by_job)
                await clock.pace(0.005 + len(self._by_job) * 50e-6)
