"""A client's methods: enqueueing, finding and steering jobs. All three calling styles use these.

They run where they are called, in the caller's own thread and context, and reach the store only
through a `Link`. So nothing here may await anything of trio's or asyncio's.

`store/explain` is imported late, since it is large and most programs never ask it anything.
"""

import functools
import logging
import operator
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import Any, TypeVar, Unpack, overload

from actors.client import bulk, waiting
from actors.client.bulk import OnProgress
from actors.client.events import Events
from actors.client.filters import (
    BulkFilters,
    Filters,
    ScopeFilters,
    job_id,
    read_before,
    read_filter,
    read_strict_filter,
    scope_of,
)
from actors.client.history import read_range
from actors.client.job import Job
from actors.client.links.link import Link
from actors.client.options import Options
from actors.client.overrides import read_override, read_target
from actors.model import validation
from actors.model.causes import ErrorGroup
from actors.model.limit import Limit
from actors.model.periods import Period
from actors.model.rates import Rate
from actors.model.records import JobInfo
from actors.model.schedules import ScheduleInfo
from actors.model.snapshot import LimitInfo, Snapshot
from actors.model.validation import Duration
from actors.model.work import DuplicateId
from actors.store import schedules, workers
from actors.store.history import periods
from actors.store.history.error_groups import find_groups
from actors.store.jobs.enqueue import enqueue
from actors.store.limits import overrides
from actors.store.limits.stored import set_paused
from actors.store.search.jobs import find as find_jobs
from actors.store.search.names import find_unknown
from actors.tasks.prepare import list_calls, prepare, with_headers
from actors.tasks.schedule import Schedule
from actors.tasks.task import AnyTask, Call, Task

R = TypeVar("R")

logger = logging.getLogger("actors")

_needs = operator.attrgetter("needs")
_arguments = operator.attrgetter("arguments")


class Methods:
    def __init__(self, link: Link, options: Options) -> None:
        self._link = link
        self._options = options
        self._codec, self._max_pending, self._headers = options

    @property
    def location(self) -> str:
        """The database's path or URL, without its password."""
        return self._link.location

    @property
    def commits(self) -> int:
        """How many write transactions this client and its workers have committed."""
        return self._link.commits

    async def enqueue(self, call: Call[R], *, connection: Any = None) -> Job[R]:
        """Store a call. If this is cancelled, nothing was stored."""
        [n] = ids = await self._store_calls([call], connection)
        is_duplicate = type(n) is DuplicateId
        return Job(self._link, self._codec, int(n), call.task, is_duplicate, ids.created_by)

    async def enqueue_many(
        self, calls: Iterable[Call[R]], *, connection: Any = None
    ) -> list[Job[R]]:
        """Store all of the calls or none. With `connection`, do so in its open transaction."""
        listed = list_calls(calls)
        if not listed:
            await self._link.checkpoint()
            return []
        ids = await self._store_calls(listed, connection)
        link, codec = self._link, self._codec
        return [
            Job(link, codec, int(n), call.task, type(n) is DuplicateId, ids.created_by)
            for n, call in zip(ids, listed, strict=True)
        ]

    def _store_calls(self, calls: list[Call[Any]], connection: Any) -> Awaitable[Any]:
        jobs = prepare(calls, self._codec, self._headers)
        if connection is not None:
            work = functools.partial(enqueue, jobs=jobs, max_pending=self._max_pending)
            return self._link.run_on(connection, work)
        if len(jobs) == 1 and not jobs[0].needs:
            return self._link.write_joined(enqueue, jobs, len(jobs[0].arguments), self._max_pending)
        # Dependencies name entries by their place, so such a batch cannot be joined with others.
        if any(map(_needs, jobs)):
            return self._link.write(enqueue, jobs, self._max_pending)
        size = sum(map(len, map(_arguments, jobs)))
        return self._link.write_joined(enqueue, jobs, size, self._max_pending)

    @overload
    def job(self, id: int, task: None = None) -> Job[Any]: ...
    @overload
    def job(self, id: int, task: Task[..., Any, R]) -> Job[R]: ...
    def job(self, id: int, task: AnyTask | None = None) -> Job[Any]:
        """A handle for a stored job. Its result is typed by `task`, else plain JSON data."""
        if task is not None and not isinstance(task, Task):
            validation.refuse("task", task, "give the task itself, or leave it out")
        return Job(self._link, self._codec, job_id("id", id), task, False)

    async def find(
        self, *, limit: int = 100, before: int | None = None, **filters: Unpack[Filters]
    ) -> list[JobInfo]:
        """The newest matching jobs. For the next page, pass the last one's id as `before`."""
        below = read_before(before)
        most = validation.integer("limit", limit)
        return await self._link.read(find_jobs, read_filter(filters), most, below)

    async def cancel_all(
        self,
        *,
        on_progress: OnProgress | None = None,
        on_stopping: Callable[[int], object] | None = None,
        **filters: Unpack[BulkFilters],
    ) -> int:
        """Cancel the matching jobs and their descendants, and return how many matched.

        This waits for no handler, and a running job may still complete. `on_stopping` is called
        with the id of each job that is counted but is not `cancelled` yet.
        """
        return await bulk.cancel(self._link, read_strict_filter(filters), on_progress, on_stopping)

    async def replay_all(
        self, *, on_progress: OnProgress | None = None, **filters: Unpack[BulkFilters]
    ) -> int:
        """Replay those of the matching jobs that can be, and return how many."""
        return await bulk.replay(self._link, read_strict_filter(filters), on_progress)

    async def run_all_now(
        self, *, on_progress: OnProgress | None = None, **filters: Unpack[BulkFilters]
    ) -> int:
        """End the delay or backoff of the matching jobs, and return how many had one."""
        return await bulk.run_now(self._link, read_strict_filter(filters), on_progress)

    async def purge(
        self, *, on_progress: OnProgress | None = None, **filters: Unpack[BulkFilters]
    ) -> int:
        """Delete the matching finished jobs, with their descendants, and return how many went."""
        return await bulk.purge(self._link, read_strict_filter(filters), on_progress)

    async def pause(self, **filters: Unpack[ScopeFilters]) -> None:
        """Start no job that matches all of what is given, on any worker, until `resume`.

        A name that nothing has yet is allowed, since its jobs may come later. It logs a warning.
        """
        validation.refuse_unknown(filters, ScopeFilters.__annotations__, "filter")
        scope = scope_of(read_strict_filter(filters))
        task = None if isinstance(filters.get("task"), Task) else scope.task  # It is surely real.
        # First, so that an error or a cancel here leaves no pause behind.
        remarks = await self._link.read(find_unknown, scope.queue, task, scope.key)
        await self._link.write(set_paused, scope, True)
        for remark in remarks:
            logger.warning("the pause holds nothing yet, since %s", remark)

    async def resume(
        self, *, queue: str | None = None, task: AnyTask | str | None = None, key: str | None = None
    ) -> bool:
        """Lift the pause that was made with the same arguments. False if there was none.

        This names one pause, as a `Hold` does: None is a part that the pause does not have.
        """
        scope = scope_of(read_filter({"queue": queue, "task": task, "key": key}))
        return await self._link.write(set_paused, scope, False)

    async def limits(self) -> list[LimitInfo]:
        """Every rate and cap, with what the code declares, any override, and its present use."""
        from actors.store.explain.limits import list_limits

        return await self._link.read(list_limits)

    async def set_limit(
        self,
        *,
        task: AnyTask | str | None = None,
        queue: str | None = None,
        limit: Limit | str | None = None,
        key: str | None = None,
        rate: Rate | str | None = None,
        max_concurrent: int | None = None,
    ) -> None:
        """Override a limit on all workers, across deploys, until `reset_limit`.

        What is left out stays as it is. `rate="none"` and `max_concurrent=0` lift one.
        """
        scope, is_real = read_target(task, queue, limit, key)
        override = read_override(rate, max_concurrent)
        await self._link.write(overrides.set_override, scope, override, is_real)

    async def reset_limit(
        self,
        *,
        task: AnyTask | str | None = None,
        queue: str | None = None,
        limit: Limit | str | None = None,
        key: str | None = None,
    ) -> bool:
        """Go back to what the code declares. False if there was no such override."""
        target = read_target(task, queue, limit, key)
        return await self._link.write(overrides.reset_override, *target)

    async def schedules(self) -> list[ScheduleInfo]:
        """The stored schedules and those in workers' code, by name."""
        return await self._link.read(schedules.find_all)

    async def set_schedule(self, schedule: Schedule) -> None:
        """Store a schedule for any worker to tick. It beats one of its name in workers' code."""
        validation.instance_of(Schedule)("schedule", schedule)
        await self._link.write(schedules.store, schedule.name, schedule._define(self._codec))

    async def pause_schedule(self, name: str) -> bool:
        """Stop its ticks until `resume_schedule`, across deploys. False if it was paused."""
        return await self._link.write(schedules.set_paused, validation.name("name", name), True)

    async def resume_schedule(self, name: str) -> bool:
        """Go on from its next tick, and skip those it missed. False if it was not paused."""
        return await self._link.write(schedules.set_paused, validation.name("name", name), False)

    async def run_schedule(self, name: str) -> Job[Any]:
        """Enqueue its call now, even if it is paused. Its ticks stay as they are."""
        job = await self._link.read(schedules.find_job, validation.name("name", name))
        jobs = with_headers([job], self._headers() if self._headers else {})
        [n] = ids = await self._link.write(enqueue, jobs, self._max_pending)
        return Job(self._link, self._codec, int(n), None, type(n) is DuplicateId, ids.created_by)

    async def delete_schedule(self, name: str) -> None:
        """Delete a stored schedule, or forget one that no live worker has in its code."""
        await self._link.write(schedules.delete, validation.name("name", name))

    async def drain_worker(self, id: int) -> bool:
        """Stop a worker as SIGTERM would, within about a second. False if no such one is alive."""
        worker_id = validation.integer("id", id, least=1, most=validation.MAX_ID)
        return await self._link.write(workers.ask_to_drain, worker_id)

    async def wait_idle(self) -> None:
        """Wait until no job is unfinished."""
        await self._link.run(lambda hub: waiting.wait_idle(hub.store))

    async def snapshot(self) -> Snapshot:
        from actors.store.explain import snapshot

        return await self._link.read(snapshot.take)

    async def history(
        self,
        since: datetime | timedelta,
        until: datetime | timedelta | None = None,
        step: Duration | None = None,
        task: AnyTask | str | None = None,
        queue: str | None = None,
    ) -> list[Period]:
        """The attempts of all workers in each step of time. A timedelta means that long ago."""
        match = read_filter({"task": task, "queue": queue})
        wanted = read_range(since, until, step)
        await self._link.run(lambda hub: hub.recorder.flush(hub.store.write))
        return await self._link.read(periods.read, wanted, match.queue or "", match.task or "")

    async def error_groups(
        self, task: AnyTask | str | None = None, queue: str | None = None
    ) -> list[ErrorGroup]:
        """The dead jobs by cause, the largest group first."""
        match = read_filter({"task": task, "queue": queue})
        return await self._link.read(find_groups, match.queue, match.task)

    @asynccontextmanager
    async def events(
        self, buffer: int = 1000, *, kinds: Iterable[str] | None = None
    ) -> AsyncIterator[Events]:
        """Subscribe to what this client and its workers commit from now on."""
        subscription = Events(self._link, validation.integer("buffer", buffer, least=1), kinds)
        try:
            await subscription._open()
            yield subscription
        finally:
            await subscription._leave()
