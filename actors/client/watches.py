"""Watching jobs change. One loop reads the store for every watcher of a client.

Each round reads only the state and progress of the watched jobs, and then the whole of those
that differ from what a watcher last saw. A watcher that is busy with its item is in no round,
and catches up when it asks for the next. So nothing is buffered, and the last is never missed.
"""

import copy
from contextlib import nullcontext
from typing import NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from actors.client.results import not_found
from actors.client.waiting import Wait, lending_slot
from actors.model.errors import StoreAway, StoreError
from actors.model.records import JobInfo
from actors.store.jobs import changes
from actors.store.jobs.changes import Mark
from actors.store.store import CLOSED, Store
from actors.store.wakeups import Topic, Wakeup

# Progress, which workers store a few times a second, comes with no wakeup.
_POLL_SECONDS = 0.1
_LEAST_PAUSE, _PAUSE_PER_JOB = 0.02, 100e-6


class _Watcher(NamedTuple):
    job_id: int
    seen: Mark | None
    wait: Wait[JobInfo]


class Watches:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._watchers: set[_Watcher] = set()
        self._work = Wakeup()
        self._closed = False

    async def wait(self, job_id: int, seen: Mark | None) -> JobInfo:
        """The job, once it differs from `seen`."""
        if self._closed:
            raise StoreError(CLOSED)
        wait = Wait[JobInfo]()
        self._watchers.add(watcher := _Watcher(job_id, seen, wait))
        self._work.notify()
        try:
            with lending_slot(self._store, job_id, wait) if seen else nullcontext():
                return await wait.take()
        finally:
            self._watchers.remove(watcher)

    def take_note_of_commit(self) -> None:
        if self._watchers:
            self._work.notify()

    @enable_ki_protection
    async def run(self, scope: trio.CancelScope) -> None:
        clock = self._store.clock
        with scope:
            while True:
                await self._work.wait()
                with self._store.wakeups.listen(Topic.ENDED, self._work):
                    while self._watchers:
                        jobs = await self._answer(list(self._watchers))
                        await clock.pace(_LEAST_PAUSE + jobs * _PAUSE_PER_JOB)
                        await self._work.wait(clock.poll_interval(_POLL_SECONDS))
        self._closed = True
        for watcher in self._watchers:
            watcher.wait.give(StoreError(CLOSED))

    async def _answer(self, watchers: list[_Watcher]) -> int:
        """Answer those whose job has changed, and return how many jobs were read."""
        seen: dict[int, set[Mark | None]] = {}
        for watcher in watchers:
            seen.setdefault(watcher.job_id, set()).add(watcher.seen)
        try:
            changed = await self._store.read(changes.since, seen)
        except StoreAway:
            changed = {}  # A job outlives an outage, and so does the watch on it.
        except StoreError as error:
            for watcher in watchers:
                watcher.wait.give(copy.copy(error))
            changed = {}
        for job_id, mark, wait in watchers:
            if job_id not in changed:
                continue
            if (info := changed[job_id]) is None:
                wait.give(not_found(job_id))
            elif Mark(info.state, info.progress) != mark:
                wait.give(info)
        return len(seen)
