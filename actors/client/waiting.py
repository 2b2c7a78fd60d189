"""Waiting for jobs. A handler that waits does so in a slot of its worker, and lends that slot."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import ActorsError, ConfigError, JobNotFound, StoreAway, StoreError
from actors.store.jobs import find
from actors.store.store import CLOSED, Store
from actors.store.wakeups import Topic, Wakeup

K = TypeVar("K")
T = TypeVar("T")


class RunningJob(Protocol):
    def _is_running_on(self, database: str) -> bool: ...

    def _lending_slot(
        self, job_id: int, on_deadlock: Callable[[str], None]
    ) -> AbstractContextManager[None]: ...


current_job_var: ContextVar[RunningJob] = ContextVar("actors.current_job")
on_stored_elsewhere: ContextVar[Callable[[Callable[..., None], set[str]], None]] = ContextVar(
    "actors.on_stored_elsewhere"
)
"""Tells `run_job` of tasks that a handler has enqueued through a framework, and what runs them."""


def calling_job(database: str) -> RunningJob | None:
    """The job of this database, if any, whose handler the calling code is part of."""
    job = current_job_var.get(None)
    return job if job and job._is_running_on(database) else None


def not_found(job_id: int) -> JobNotFound:
    return JobNotFound(
        f"there is no job {job_id}: it never existed, or it was pruned or purged, or was lost in a "
        "rollback or a failover"
    )


class Wait(Generic[T]):
    """One task's wait for an answer. The first that it is given stands."""

    def __init__(self) -> None:
        self._over = trio.Event()
        self._answer: T | ActorsError

    def give(self, answer: T | ActorsError) -> None:
        if not self._over.is_set():
            self._answer = answer
            self._over.set()

    async def take(self) -> T:
        await self._over.wait()
        if isinstance(self._answer, ActorsError):
            raise self._answer
        return self._answer


class Waits(ABC, Generic[K, T]):
    """All of a client's waits of one kind. One loop reads the store for them.

    Each wait asks a question `K` about one job, and those that ask the same share an answer `T`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_job: dict[int, dict[Wait[T], K]] = {}
        self._unread: set[int] = set()
        self._news = Wakeup()
        self._closed = False

    @abstractmethod
    async def _serve(self) -> None:
        """Call `_answer` whenever that may be worth it, until cancelled."""

    @abstractmethod
    async def _read(self, questions: Collection[K]) -> Mapping[K, T | ActorsError]:
        """Those that are left out go on waiting."""

    @enable_ki_protection
    async def run(self, scope: trio.CancelScope) -> None:
        with scope:
            await self._serve()
        self._closed = True
        for waits in self._by_job.values():
            for wait in waits:
                wait.give(StoreError(CLOSED))

    async def _wait(self, job_id: int, question: K, *, lends_slot: bool = True) -> T:
        if self._closed:
            raise StoreError(CLOSED)
        wait, waits = Wait[T](), self._by_job.setdefault(job_id, {})
        waits[wait] = question
        self._look_at([job_id])
        try:
            with _lending_slot(self._store, job_id, wait) if lends_slot else nullcontext():
                return await wait.take()
        finally:
            del waits[wait]
            if not waits:
                del self._by_job[job_id]

    def _look_at(self, ids: Iterable[int]) -> None:
        """Have those of these jobs read that someone waits for."""
        if waited := self._by_job.keys() & ids:
            self._unread |= waited
            self._news.wake()

    async def _answer(self) -> tuple[int, int]:
        """Read the unread jobs. Returns how many questions it answered, and how many it left."""
        ids, self._unread = self._unread, set()
        # A wait that begins during the read may be for a replay, and gets a read of its own.
        waits = [each for job_id in ids for each in self._by_job.get(job_id, {}).items()]
        questions = {question for _, question in waits}
        try:
            answers = await self._read(questions) if questions else {}
        except StoreAway:
            answers = {}  # A job outlives an outage, and so does the wait for it.
        except StoreError as error:
            answers = dict.fromkeys(questions, error)
        for wait, question in waits:
            if (answer := answers.get(question)) is not None:
                wait.give(copy.copy(answer) if isinstance(answer, ActorsError) else answer)
        return len(answers), len(questions) - len(answers)


def _lending_slot(store: Store, job_id: int, wait: Wait[Any]) -> AbstractContextManager[None]:
    """A handler that waits lets the job that it waits for use its slot."""
    if (caller := calling_job(store.driver.identity)) is None:
        return store.clock.waiting_for_jobs()
    token = trio.lowlevel.current_trio_token()  # The handler's client may have a loop of its own.

    def on_deadlock(cause: str) -> None:
        error = ConfigError(
            f"waiting for job {job_id} would never end: {cause}; "
            "spawn it as a child instead, since a parent holds nothing while it waits"
        )
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(wait.give, error)

    return caller._lending_slot(job_id, on_deadlock)


async def wait_idle(store: Store) -> None:
    if calling_job(store.driver.identity):
        raise ConfigError(
            "wait_idle() would never end inside a handler, whose own job is unfinished; "
            "await the result() of each job that it needs"
        )
    with store.clock.waiting_for_jobs(), store.wakeups.listen(Topic.ENDED) as wakeup:
        while await store.read(find.count_unfinished):
            await store.clock.pace(0.02)
            await wakeup.wait(store.clock.poll_interval(0.5))
