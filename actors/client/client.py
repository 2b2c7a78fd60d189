"""The client: enqueueing, finding and steering jobs."""

import functools
import operator
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
)
from contextlib import asynccontextmanager
from typing import Any, TypeVar, Unpack, overload

import cattrs
import trio
from trio.lowlevel import enable_ki_protection

from actors.client import bulk
from actors.client import events as event_log
from actors.client.bulk import OnProgress
from actors.client.events import Events
from actors.client.filters import (
    BulkFilters,
    Filters,
    ScopeFilters,
    job_id,
    read_filter,
    read_strict_filter,
    scope_of,
)
from actors.client.job import Job
from actors.client.options import Headers, check_headers, check_options
from actors.client.results import Results
from actors.client.waiting import calling_job
from actors.concurrency import unwrapped_nursery
from actors.forking import plain_children
from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.records import EventKind, JobInfo
from actors.model.snapshot import Snapshot
from actors.model.work import DuplicateId
from actors.store import limits
from actors.store.drivers import callers
from actors.store.drivers.urls import open_driver
from actors.store.jobs import find, snapshot
from actors.store.jobs.enqueue import enqueue
from actors.store.store import Store, open_store
from actors.store.transaction import Effects
from actors.store.wakeups import Topic
from actors.tasks.call import Call, list_calls, prepare
from actors.tasks.codec import Codec
from actors.tasks.task import AnyTask, Task

R = TypeVar("R")

_needs = operator.attrgetter("needs")
_arguments = operator.attrgetter("arguments")


class Client:
    """Made by `open_client`. Any number of trio tasks may share one."""

    def __init__(
        self,
        store: Store,
        codec: Codec,
        max_pending: Mapping[str, int] | None,
        headers: Headers | None,
    ) -> None:
        self._store = store
        self._codec = codec
        self._max_pending = max_pending
        self._headers = headers
        self._results = Results(store)
        self._subscribers: set[Events] = set()
        store.wanted_events = self._wanted_events
        store.on_commit = self._publish

    @property
    def location(self) -> str:
        """The database's path or URL, without its password."""
        return self._store.driver.location

    @property
    def commits(self) -> int:
        """How many write transactions this client and its workers have committed."""
        return self._store.driver.commits

    async def enqueue(self, call: Call[R], *, connection: Any = None) -> Job[R]:
        """Store a call. If this is cancelled, nothing was stored."""
        [n] = await self._store_calls([call], connection)
        return Job(self, int(n), call.task, type(n) is DuplicateId)

    async def enqueue_many(
        self, calls: Iterable[Call[R]], *, connection: Any = None
    ) -> list[Job[R]]:
        """Store all of the calls or none. With `connection`, do so in its open transaction."""
        listed = list_calls(calls)
        if not listed:
            await trio.lowlevel.checkpoint()
            return []
        ids = await self._store_calls(listed, connection)
        return [
            Job(self, int(n), call.task, type(n) is DuplicateId)
            for n, call in zip(ids, listed, strict=True)
        ]

    def _store_calls(self, calls: list[Call[Any]], connection: Any) -> Awaitable[list[int]]:
        jobs = prepare(calls, self._codec, self._headers)
        if connection is not None:
            work = functools.partial(enqueue, jobs=jobs, max_pending=self._max_pending)
            return callers.run_in_trio(self._store, connection, work)
        # Dependencies name entries by their place, so such a batch cannot be joined with others.
        if any(map(_needs, jobs)):
            return self._store.write(enqueue, jobs, self._max_pending)
        size = sum(map(len, map(_arguments, jobs)))
        return self._store.write_joined(enqueue, jobs, size, self._max_pending)

    @overload
    def job(self, id: int, task: None = None) -> Job[Any]: ...
    @overload
    def job(self, id: int, task: Task[..., Any, R]) -> Job[R]: ...
    def job(self, id: int, task: AnyTask | None = None) -> Job[Any]:
        """A handle for a stored job. Its result is typed by `task`, else plain JSON data."""
        if task is not None and not isinstance(task, Task):
            validation.refuse("task", task, "give the task itself, or leave it out")
        return Job(self, job_id("id", id), task, False)

    async def find(
        self, *, limit: int = 100, before: int | None = None, **filters: Unpack[Filters]
    ) -> list[JobInfo]:
        """The newest matching jobs. For the next page, pass the last one's id as `before`."""
        below = validation.MAX_ID if before is None else job_id("before", before)
        most = validation.integer("limit", limit)
        return await self._store.read(find.find, read_filter(filters), most, below)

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
        return await bulk.cancel(self._store, read_strict_filter(filters), on_progress, on_stopping)

    async def replay_all(
        self, *, on_progress: OnProgress | None = None, **filters: Unpack[BulkFilters]
    ) -> int:
        """Replay those of the matching jobs that can be, and return how many."""
        return await bulk.replay(self._store, read_strict_filter(filters), on_progress)

    async def purge(
        self, *, on_progress: OnProgress | None = None, **filters: Unpack[BulkFilters]
    ) -> int:
        """Delete the matching finished jobs, with their descendants, and return how many went."""
        return await bulk.purge(self._store, read_strict_filter(filters), on_progress)

    async def pause(self, **filters: Unpack[ScopeFilters]) -> None:
        """Start no job that matches all of what is given, on any worker, until `resume`."""
        validation.refuse_unknown(filters, ScopeFilters.__annotations__, "filter")
        await self._store.write(limits.set_paused, scope_of(read_strict_filter(filters)), True)

    async def resume(
        self, *, queue: str | None = None, task: AnyTask | str | None = None, key: str | None = None
    ) -> bool:
        """Lift the pause that was made with the same arguments. False if there was none.

        This names one pause, as a `Hold` does: None is a part that the pause does not have.
        """
        scope = scope_of(read_filter({"queue": queue, "task": task, "key": key}))
        return await self._store.write(limits.set_paused, scope, False)

    async def wait_idle(self) -> None:
        """Wait until no job is unfinished."""
        if calling_job(self._store.driver.identity):
            raise ConfigError(
                "wait_idle() would never end inside a handler, whose own job is unfinished; "
                "await the result() of each job that it needs"
            )
        with self._store.wakeups.listen(Topic.ENDED) as wakeup:
            while await self._store.read(find.count_unfinished):
                await self._store.clock.pace(0.02)
                await wakeup.wait(self._store.clock.poll_interval(0.5))

    async def snapshot(self) -> Snapshot:
        return await self._store.read(snapshot.take)

    @asynccontextmanager
    async def events(
        self, buffer: int = 1000, *, kinds: Iterable[str] | None = None
    ) -> AsyncIterator[Events]:
        """Subscribe to what this client and its workers commit from now on."""
        subscription = Events(validation.integer("buffer", buffer, least=1), kinds)
        self._subscribers.add(subscription)
        try:
            yield subscription
        finally:
            self._subscribers.remove(subscription)
            subscription._close()

    def _wanted_events(self) -> frozenset[EventKind]:
        """Asked as each transaction begins, so it follows logging that is set up at any time."""
        event_log.keep_enabled()
        return event_log.wanted(bool(self._subscribers))

    def _publish(self, effects: Effects) -> None:
        self._results.take_note_of(effects)
        if effects.events:
            event_log.log(effects.events)
            for subscription in self._subscribers:
                subscription._deliver(effects.events)


@asynccontextmanager
@enable_ki_protection
async def run_client(client: Client) -> AsyncIterator[Client]:
    waiting = trio.CancelScope(shield=True)
    async with unwrapped_nursery() as nursery:
        try:
            nursery.start_soon(client._results.run, waiting)
            with plain_children():  # Every worker runs inside its client's block.
                yield client
        finally:
            waiting.cancel()
            for subscription in client._subscribers:
                subscription._close()


@asynccontextmanager
@enable_ki_protection
async def open_client(
    url: str | os.PathLike[str],
    *,
    converter: cattrs.Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    schema: str | None = None,
    create: bool = True,
    headers: Headers | None = None,
) -> AsyncIterator[Client]:
    """Open a SQLite file or a PostgreSQL database, and create or migrate its tables."""
    codec, max_pending = check_options(converter, max_pending)
    check_headers(headers)
    async with (
        open_driver(url, schema, create=create) as driver,
        open_store(driver, create=create) as store,
        run_client(Client(store, codec, max_pending, headers)) as client,
    ):
        yield client
