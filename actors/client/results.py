"""Waiting for jobs to end. One loop reads the store for every waiter of a client."""

import contextlib
import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.client.waiting import Wait, lending_slot
from actors.model import history
from actors.model.errors import (
    JobCancelled,
    JobFailed,
    JobNotFound,
    StoreAway,
    StoreError,
)
from actors.model.states import FINISHED, State
from actors.model.work import JobRef
from actors.store.jobs import find
from actors.store.store import CLOSED, Store
from actors.store.transaction import Effects
from actors.store.wakeups import Topic, Wakeup
from actors.tasks.codec import Codec

_POLL_SECONDS = 0.5
_LAST_LOOK_SECONDS = 0.25
_MOST_AT_ONCE = 5000


def not_found(job_id: int) -> JobNotFound:
    return JobNotFound(
        f"there is no job {job_id}: it never existed, or it was pruned or purged, or was lost in a "
        "rollback or a failover"
    )


def result_of(end: find.End, codec: Codec, kind: Any) -> Any:
    """The result of a job that has ended, or the error that says why there is none."""
    if end.state == State.COMPLETED:
        assert end.result is not None
        return codec.read_result(end.result, kind, f"task {end.task!r}: the result of job {end.id}")
    error = JobFailed if end.state == State.DEAD else JobCancelled
    raise error(end.id, end.task, history.cause_of_end(end.errors))


class Results:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waits: dict[int, dict[Wait[find.End], JobRef]] = {}
        self._to_read: set[int] = set()
        self._work = Wakeup()
        self._wanted = trio.Event()
        self._closed = False

    async def wait(self, job: JobRef, timeout: float = math.inf) -> find.End:
        if timeout == math.inf:
            return await self._wait(job)
        with trio.move_on_after(timeout):
            return await self._wait(job)
        # A timeout that is shorter than one read must not hide a result that is already there.
        with trio.move_on_after(_LAST_LOOK_SECONDS), contextlib.suppress(StoreAway):
            page = await self._store.read(find.ends, [job.id])
            if not page.ends or page.ends[0].created_at > job.created_by:
                raise not_found(job.id)
            if page.ends[0].state in FINISHED:
                return page.ends[0]
        raise TimeoutError(f"job {job.id} did not end within {timeout:g} s, and is left as it is")

    async def _wait(self, job: JobRef) -> find.End:
        if self._closed:
            raise StoreError(CLOSED)
        wait, waits = Wait[find.End](), self._waits.setdefault(job.id, {})
        waits[wait] = job
        self._look_at([job.id])
        try:
            with lending_slot(self._store, job.id, wait):
                return await wait.take()
        finally:
            del waits[wait]
            if not waits:
                del self._waits[job.id]

    def take_note_of(self, effects: Effects) -> None:
        """Answer those who wait for jobs that this client has just ended."""
        if not self._waits:
            return
        completed = {each.claim.id: each for each in effects.completed}
        for job_id in self._waits.keys() & completed.keys():
            claim, result = completed[job_id].claim, completed[job_id].result
            for wait, job in self._waits[job_id].items():
                if claim.scheduled_for <= job.created_by:
                    wait.give(find.End(job_id, State.COMPLETED, claim.origin.task, result, None))
                else:  # It was delayed, or is a later job with the same id.
                    self._look_at([job_id])
        self._look_at(each for each in effects.ended if each not in completed)

    def _look_at(self, ids: Iterable[int]) -> None:
        """Read those of these jobs that someone waits for."""
        if self._waits and (waited := [each for each in ids if each in self._waits]):
            self._to_read.update(waited)
            self._work.notify()

    @enable_ki_protection
    async def run(self, scope: trio.CancelScope) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._poll)
                while True:
                    await self._work.wait()
                    ids, self._to_read = list(self._to_read), set()
                    while ids:
                        del ids[: await self._read(ids[:_MOST_AT_ONCE])]
        self._closed = True
        for waits in self._waits.values():
            for wait in waits:
                wait.give(StoreError(CLOSED))

    async def _read(self, ids: Sequence[int]) -> int:
        """Look at the first of these jobs, and return how many."""
        # A wait that begins during the read may be for a replay, and gets a read of its own.
        waits = {job_id: dict(self._waits.get(job_id, {})) for job_id in ids}
        try:
            page = await self._store.read(find.ends, ids)
        except StoreAway:
            self._wanted.set()  # A job outlives an outage, and so does the wait for it.
            return len(ids)
        except StoreError as error:
            for wait in (wait for same in waits.values() for wait in same):
                wait.give(copy.copy(error))
            return len(ids)
        ends = {end.id: end for end in page.ends}
        for job_id in ids[: page.covered]:
            end = ends.get(job_id)
            for wait, job in waits[job_id].items():
                if not end or end.created_at > job.created_by:
                    wait.give(not_found(job_id))
                elif end.state in FINISHED:
                    wait.give(end)
                else:
                    self._wanted.set()
        return page.covered

    @enable_ki_protection
    async def _poll(self) -> None:
        """Jobs that other clients end come with no ids, so all must be looked at."""
        await self._wanted.wait()
        clock = self._store.clock
        with self._store.wakeups.listen(Topic.ENDED, to_own_commits=False) as wakeup:
            while True:
                await wakeup.wait(clock.poll_interval(_POLL_SECONDS))
                self._look_at(self._waits)
                await clock.pace(0.005 + len(self._waits) * 50e-6)
