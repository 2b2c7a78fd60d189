"""Waiting for jobs to end. One loop reads the store for every waiter of a client."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import trio
from trio.lowlevel import enable_ki_protection

from actors.rules.errors import JobNotFound, StoreAway, StoreError
from actors.rules.states import FINISHED
from actors.store import queries
from actors.store.hints import Bell, Topic
from actors.store.sql import chunks
from actors.store.store import Store

_POLL_SECONDS = 0.5


def not_found(job_id: int) -> JobNotFound:
    return JobNotFound(f"there is no job {job_id}: it never existed, or it was pruned or purged")


@dataclass
class _Wait:
    over: trio.Event = field(default_factory=trio.Event)
    waiters: int = 0
    end: queries.End | None = None
    error: str | None = None


class Results:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waits: dict[int, _Wait] = {}
        self._to_read: set[int] = set()
        self._work = Bell()
        self._wanted = trio.Event()
        self._closed: str | None = None

    async def wait(self, job_id: int) -> queries.End:
        if self._closed:
            raise StoreError(self._closed)
        wait = self._waits.setdefault(job_id, _Wait())
        wait.waiters += 1
        self.check([job_id])
        try:
            await wait.over.wait()
        finally:
            wait.waiters -= 1
            if not wait.waiters and self._waits.get(job_id) is wait:
                del self._waits[job_id]
        if wait.end is None:
            raise StoreError(wait.error) if wait.error else not_found(job_id)
        return wait.end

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
                        await self._read(list(chunk))
        self._closed = "the client is closed; use it inside its `async with` block"
        self._fail(list(self._waits), self._closed)

    async def _read(self, ids: list[int]) -> None:
        try:
            ends = {end.id: end for end in await self._store.read(queries.ends, ids)}
        except StoreAway:
            self._wanted.set()  # A job outlives an outage, and so does the wait for it.
            return
        except StoreError as error:
            self._fail(ids, str(error))
            return
        for job_id in ids:
            end = ends.get(job_id)
            if end is not None and end.state not in FINISHED:
                self._wanted.set()
            elif wait := self._waits.pop(job_id, None):
                wait.end = end
                wait.over.set()

    def _fail(self, ids: list[int], error: str) -> None:
        for job_id in ids:
            if wait := self._waits.pop(job_id, None):
                wait.error = error
                wait.over.set()

    @enable_ki_protection
    async def _poll(self) -> None:
        """Jobs that other processes end come with no ids, so all must be looked at."""
        await self._wanted.wait()
        with self._store.hints.listen(Topic.ENDED) as hint:
            while True:
                await hint.wait(self._store.every(_POLL_SECONDS))
                if not self._store.solitary:
                    self.check(self._waits)
                await self._store.pace(0.005 + len(self._waits) * 50e-6)
