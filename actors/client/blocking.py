"""The blocking client: each of the async methods, run to its end in the calling thread."""

import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from actors.client import client as trio_client
from actors.client import events as async_events
from actors.client import job as async_job
from actors.client.links.blocking import BlockingLink, BorrowingLink, OwningLink
from actors.client.links.link import running_library, wrong_style
from actors.client.methods import Methods
from actors.client.options import Headers, Options, check_options
from actors.model.records import Event, JobInfo
from actors.model.streams import StreamItem
from actors.model.validation import Duration
from actors.model.work import JobRef
from actors.store.drivers.address import Password, with_password
from actors.tasks.codec import Converter
from actors.tasks.task import AnyTask, Call, Task

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run async code that awaits only a `BlockingLink`, and so needs no event loop."""
    if running_library():
        coroutine.close()
        raise wrong_style("a blocking call would hold up this thread's event loop")
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a blocking call awaited something that needs an event loop")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking twin of an async method, with its signature and its docstring."""

    @functools.wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._async, *args, **kwargs))

    return twin


@contextmanager
def block(manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """`with`, for an `async with` that `finish` can run. It must swallow no error."""
    value = finish(manager.__aenter__())
    try:
        yield value
    except BaseException as error:
        finish(manager.__aexit__(type(error), error, error.__traceback__))
        raise
    finish(manager.__aexit__(None, None, None))


def _next(items: AsyncIterator[T]) -> T:
    async def take() -> T:
        return await anext(items)

    try:
        return finish(take())
    except StopAsyncIteration:
        raise StopIteration from None


class Job(Generic[R_co]):
    """A stored call. Every method raises `JobNotFound` once the job has been deleted."""

    __slots__ = ("_async",)

    def __init__(self, job: async_job.Job[R_co]) -> None:
        self._async = job

    def __repr__(self) -> str:
        return repr(self._async)

    @property
    def id(self) -> int:
        return self._async.id

    @property
    def _ref(self) -> JobRef:
        return self._async._ref

    @property
    def duplicate(self) -> bool:
        return self._async.duplicate

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end. A `TimeoutError` leaves the job alone."""
        return finish(self._async.result(timeout))

    def watch(self) -> Iterator[JobInfo]:
        """Iterate over the job as it is now, and then at each change of state or progress.

        Changes that come close together may be merged. The last item is the job at its end.
        """
        watch = self._async.watch()
        yield from iter(lambda: _next(watch), None)

    @overload
    def stream(self, after: int = 0, *, type: type[T]) -> Iterator[StreamItem[T]]: ...
    @overload
    def stream(self, after: int = 0, *, type: Any = Any) -> Iterator[StreamItem[Any]]: ...
    def stream(self, after: int = 0, *, type: Any = Any) -> Iterator[StreamItem[Any]]:
        """Iterate over what the job emits, past the number `after`, until the job has ended."""
        stream = self._async.stream(after, type=type)
        return iter(lambda: _next(stream), None)

    emitted = _blocking(async_job.Job.emitted)
    info = _blocking(async_job.Job.info)
    why = _blocking(async_job.Job.why)
    logs = _blocking(async_job.Job.logs)
    steps = _blocking(async_job.Job.steps)
    cancel = _blocking(async_job.Job.cancel)
    replay = _blocking(async_job.Job.replay)
    run_now = _blocking(async_job.Job.run_now)
    signal = _blocking(async_job.Job.signal)
    purge = _blocking(async_job.Job.purge)


class Events:
    """One subscription. When its buffer is full the oldest event goes, and `missed` counts it."""

    def __init__(self, events: async_events.Events) -> None:
        self._async = events

    @property
    def missed(self) -> int:
        return self._async.missed

    def receive_nowait(self) -> Event:
        """The next event, or `trio.WouldBlock`."""
        return self._async.receive_nowait()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return _next(self._async)


class Client:
    """Made by `actors.blocking.open_client`. Any number of threads may share one."""

    def __init__(self, link: BlockingLink, options: Options) -> None:
        self._link = link
        self._async = Methods(link, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finish the commits that are under way. Waits in other threads raise `StoreError`."""
        self._link.close()

    @property
    def location(self) -> str:
        """The database's path or URL, without its password."""
        return self._async.location

    @property
    def commits(self) -> int:
        """How many write transactions this client has committed, in this process."""
        return self._async.commits

    def enqueue(self, call: Call[R], *, connection: Any = None) -> Job[R]:
        """Store a call. With `connection`, do so in its open transaction."""
        return Job(finish(self._async.enqueue(call, connection=connection)))

    def enqueue_many(self, calls: Iterable[Call[R]], *, connection: Any = None) -> list[Job[R]]:
        """Store all of the calls or none. With `connection`, do so in its open transaction."""
        return list(map(Job, finish(self._async.enqueue_many(calls, connection=connection))))

    @overload
    def job(self, id: int, task: None = None) -> Job[Any]: ...
    @overload
    def job(self, id: int, task: Task[..., Any, R]) -> Job[R]: ...
    def job(self, id: int, task: AnyTask | None = None) -> Job[Any]:
        """A handle for a stored job. Its result is typed by `task`, else plain JSON data."""
        return Job(self._async.job(id, task))

    @contextmanager
    def events(self, buffer: int = 1000, *, kinds: Iterable[str] | None = None) -> Iterator[Events]:
        """Subscribe to what this client commits from now on."""
        with block(self._async.events(buffer, kinds=kinds)) as subscription:
            yield Events(subscription)

    def run_schedule(self, name: str) -> Job[Any]:
        """Enqueue its call now, even if it is paused. Its ticks stay as they are."""
        return Job(finish(self._async.run_schedule(name)))

    find = _blocking(Methods.find)
    cancel_all = _blocking(Methods.cancel_all)
    replay_all = _blocking(Methods.replay_all)
    run_all_now = _blocking(Methods.run_all_now)
    purge = _blocking(Methods.purge)
    pause = _blocking(Methods.pause)
    resume = _blocking(Methods.resume)
    limits = _blocking(Methods.limits)
    set_limit = _blocking(Methods.set_limit)
    reset_limit = _blocking(Methods.reset_limit)
    schedules = _blocking(Methods.schedules)
    set_schedule = _blocking(Methods.set_schedule)
    pause_schedule = _blocking(Methods.pause_schedule)
    resume_schedule = _blocking(Methods.resume_schedule)
    delete_schedule = _blocking(Methods.delete_schedule)
    drain_worker = _blocking(Methods.drain_worker)
    wait_idle = _blocking(Methods.wait_idle)
    snapshot = _blocking(Methods.snapshot)
    history = _blocking(Methods.history)
    error_groups = _blocking(Methods.error_groups)


def wrap(client: trio_client.Client) -> Client:
    """An open trio client, for code in other threads. It works while that one is open."""
    return Client(BorrowingLink(client._hub), client._options)


def open_client(
    url: str | os.PathLike[str],
    *,
    converter: Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    schema: str | None = None,
    create: bool = True,
    headers: Headers | None = None,
    password: Password | None = None,
) -> Client:
    """A client for a SQLite file or a PostgreSQL database. It connects at its first use.

    Use it in a `with` block, `close()` it, or keep it at module level for good.
    """
    options = check_options(converter, max_pending, headers, url)
    url = with_password(url, password)
    return Client(OwningLink(url, schema, create=create), options)
