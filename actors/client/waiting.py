"""Waiting for jobs. A handler that waits does so in a slot of its worker, and lends that slot."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar

import trio

from actors.model.errors import ActorsError, ConfigError
from actors.store.jobs import find
from actors.store.store import Store
from actors.store.wakeups import Topic

T = TypeVar("T")


class RunningJob(Protocol):
    def _is_running_on(self, database: str) -> bool: ...

    def _lending_slot(
        self, job_id: int, on_deadlock: Callable[[str], None]
    ) -> AbstractContextManager[None]: ...


current_job_var: ContextVar[RunningJob] = ContextVar("actors.current_job")


def calling_job(database: str) -> RunningJob | None:
    """The job of this database, if any, whose handler the calling code is part of."""
    job = current_job_var.get(None)
    return job if job and job._is_running_on(database) else None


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


def lending_slot(store: Store, job_id: int, wait: Wait[Any]) -> AbstractContextManager[None]:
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
