"""Waiting for jobs to end. One loop reads the store for every waiter of a client."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.model import history
from actors.model.errors import (
    ActorsError,
    JobCancelled,
    JobFailed,
    JobNotFound,
    StoreAway,
    StoreError,
)
from actors.model.states import FINISHED, State
from actors.store.jobs import find
from actors.store.sql.dialects import chunks
from actors.store.store import CLOSED, Store
from actors.store.wakeups import Topic, Wakeup
from actors.tasks.codec import Codec

_POLL_SECONDS = 0.5


def not_found(job_id: int) -> JobNotFound:
    return JobNotFound(f"there is no job {job_id}: it never existed, or it was pruned or purged")


def result_of(end: find.End, codec: Codec, kind: Any) -> Any:
    """The result of a job that has ended, or the error that says why there is none."""
    if end.state == State.COMPLETED:
        assert end.result is not None
        return codec.read_result(end.result, kind, f"task {end.task!r}: the result of job {end.id}")
    error = JobFailed if end.state == State.DEAD else JobCancelled
    raise error(end.id, end.task, history.cause_of_end(end.errors))


@dataclass(eq=False)
class _Wait:
    over: trio.Event = field(default_factory=trio.Event)
    answer: find.End | ActorsError | None = None

    def give(self, answer: find.End | ActorsError) -> None:
        self.answer = answer
        self.over.set()


class Results:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waits: dict[int, set[_Wait]] = {}
        self._to_read: set[int] = set()
        self._work = Wakeup()
        self._wanted = trio.Event()
        self._closed = False

    async def wait(self, job_id: int) -> find.End:
        if self._closed:
            raise StoreError(CLOSED)
        wait, waits = _Wait(), self._waits.setdefault(job_id, set())
        waits.add(wait)
        self.check([job_id])
        try:
            await wait.over.wait()
        finally:
            waits.remove(wait)
            if not waits:
                del self._waits[job_id]
        if isinstance(wait.answer, find.End):
            return wait.answer
        assert wait.answer
        raise wait.answer

    def check(self, ids: Iterable[int]) -> None:
        """Look at those of these jobs that someone waits for."""
        if self._waits and (waited := [each for each in ids if each in self._waits]):
            self._to_read.update(waited)
            self._work.ring()

    @enable_ki_protection
    async def run(self, scope: trio.CancelScope) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._poll)
                while True:
                    await self._work.wait(math.inf)
                    ids, self._to_read = list(self._to_read), set()
                    for chunk in chunks(ids):
                        await self._read(chunk)
        self._closed = True
        for waits in self._waits.values():
            for wait in waits:
                wait.give(wait.answer or StoreError(CLOSED))

    async def _read(self, ids: Sequence[int]) -> None:
        # A wait that begins during the read may be for a replay, and gets a read of its own.
        waits = [(job_id, wait) for job_id in ids for wait in self._waits.get(job_id, ())]
        try:
            ends = {end.id: end for end in await self._store.read(find.ends, ids)}
        except StoreAway:
            self._wanted.set()  # A job outlives an outage, and so does the wait for it.
        except StoreError as error:
            for _, wait in waits:
                wait.give(copy.copy(error))
        else:
            for job_id, wait in waits:
                if job_id not in ends:
                    wait.give(not_found(job_id))
                elif ends[job_id].state in FINISHED:
                    wait.give(ends[job_id])
                else:
                    self._wanted.set()

    @enable_ki_protection
    async def _poll(self) -> None:
        """Jobs that other processes end come with no ids, so all must be looked at."""
        await self._wanted.wait()
        with self._store.wakeups.listen(Topic.ENDED) as wakeup:
            while True:
                await wakeup.wait(self._store.every(_POLL_SECONDS))
                if not self._store.solitary:
                    self.check(self._waits)
                await self._store.pace(0.005 + len(self._waits) * 50e-6)
