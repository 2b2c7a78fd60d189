"""The hub's end of `Job.watch()` and `Job.stream()`.

A follower says what it has seen, and waits for more. One that is busy with its item is in no round
of reads, and catches up when it asks for the next. So nothing is buffered, and nothing is missed.
"""

import math
from collections.abc import Collection
from contextlib import ExitStack
from typing import ClassVar, TypeVar

import trio

from actors.client.waiting import Waits, not_found
from actors.model.errors import ActorsError
from actors.model.records import JobInfo
from actors.store.jobs import changes
from actors.store.jobs.changes import Mark
from actors.store.streams.read import Page, Position, read_pages
from actors.store.wakeups import Topic

K = TypeVar("K")
T = TypeVar("T")

_Seen = tuple[int, Mark | None]  # A job, and how its watcher last saw it.


class _Followers(Waits[K, T]):
    _TOPICS: ClassVar[list[Topic]]
    _POLL_SECONDS: ClassVar[tuple[float, float]]
    """Soon after an answer, and then ever less often: the shortest and the longest."""
    _PAUSE_SECONDS: ClassVar[tuple[float, float]]
    """After a round: in any case, and for each question that it left."""

    async def _serve(self) -> None:
        while True:
            await self._news.wait()
            with ExitStack() as listening:
                for topic in self._TOPICS:
                    listening.enter_context(self._store.wakeups.listen(topic, self._news))
                await self._serve_until_none_waits()

    async def _serve_until_none_waits(self) -> None:
        clock, (shortest, longest) = self._store.clock, self._POLL_SECONDS
        least_pause, pause_for_each = self._PAUSE_SECONDS
        poll, poll_at = shortest, -math.inf
        while self._by_job:
            if trio.current_time() >= poll_at:
                self._unread, poll, poll_at = set(self._by_job), min(2 * poll, longest), math.inf
            answered, left = await self._answer()
            poll = shortest if answered else poll
            poll_at = min(poll_at, trio.current_time() + clock.poll_interval(poll))
            await clock.pace(least_pause + left * pause_for_each)
            if await self._news.wait(poll_at - trio.current_time()):
                poll_at = -math.inf  # News does not say which job it is of.


class Streams(_Followers[Position, Page]):
    _TOPICS: ClassVar = [Topic.STREAM, Topic.ENDED]
    _POLL_SECONDS = 0.05, 1.0  # Behind a pooler no wakeup comes.
    _PAUSE_SECONDS = 0.001, 50e-6

    async def wait(self, position: Position) -> Page:
        """The next page, once it has an item or is the last."""
        return await self._wait(position.job_id, position)

    async def _read(self, questions: Collection[Position]) -> dict[Position, Page | ActorsError]:
        pages = await self._store.read(read_pages, questions)
        return {
            position: page or not_found(position.job_id)
            for position in questions
            if not (page := pages.get(position)) or page.items or page.is_last
        }


class Watches(_Followers[_Seen, JobInfo]):
    _TOPICS: ClassVar = [Topic.ENDED]
    _POLL_SECONDS = 0.1, 0.1  # Progress comes with no wakeup.
    _PAUSE_SECONDS = 0.02, 100e-6

    async def wait(self, job_id: int, seen: Mark | None) -> JobInfo:
        """The job, once it differs from `seen`."""
        return await self._wait(job_id, (job_id, seen), lends_slot=seen is not None)

    def take_note_of_commit(self) -> None:
        if self._by_job:
            self._news.notify()

    async def _read(self, questions: Collection[_Seen]) -> dict[_Seen, JobInfo | ActorsError]:
        marks: dict[int, set[Mark | None]] = {}
        for job_id, seen in questions:
            marks.setdefault(job_id, set()).add(seen)
        changed = await self._store.read(changes.since, marks)
        return {
            (job_id, seen): info or not_found(job_id)
            for job_id, info in changed.items()
            for seen in marks[job_id]
            if not info or Mark(info.state, info.progress) != seen
        }
