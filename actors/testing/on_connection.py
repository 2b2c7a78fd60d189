"""Running the jobs in a framework's test database, on the test's own connection.

A test's transaction is never committed, so no other connection sees its jobs. The store is the
real one, with a driver that borrows that connection for each transaction, and on virtual time.
"""

import copy
import dataclasses
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import trio
import trio.testing

from actors.client.client import Client, run_client
from actors.client.options import Options
from actors.model.errors import ConfigError, Contended, JobFailed
from actors.model.records import EventKind, JobInfo
from actors.model.validation import MAX_COUNT
from actors.store.calls import Call, Calls
from actors.store.drivers.callers import libraries
from actors.store.drivers.callers.adapter import SAVEPOINT
from actors.store.drivers.callers.errors import FAILED_TRANSACTION, explained
from actors.store.drivers.driver import Committed, Work
from actors.store.drivers.memory import InlineDriver, VirtualClock
from actors.store.drivers.sqlite.worker_files import add_sql_functions
from actors.store.jobs import find
from actors.store.sql.operation import Operation
from actors.store.store import open_store
from actors.store.transaction import Transaction
from actors.tasks.task import AnyTask
from actors.testing.handler_errors import HandlerErrors
from actors.worker.handlers.context import JobContext, Middleware
from actors.worker.hosted import is_idle
from actors.worker.settings import index_tasks
from actors.worker.worker import Worker, open_worker

_LOOK_SECONDS = 0.001
_MOST_TRANSACTIONS = 100_000  # Enough for some thousands of jobs.
_ENDS = (EventKind.COMPLETED, EventKind.DEAD, EventKind.CANCELLED)
_READY_TASKS = "SELECT task FROM actors_counts GROUP BY task HAVING sum(pending) > 0"


class _SoleTransaction(Transaction):
    """It needs no locks, which on PostgreSQL would also set its time by the server's clock."""

    def lock(self, names: Iterable[str]) -> None:
        self.locks.update(names)

    try_lock = lock


class BorrowingDriver(InlineDriver):
    location = "the test's database"

    def __init__(self, connection: Any, schema: str | None, turn: threading.RLock) -> None:
        """Handlers use the connection too, and must hold `turn` for each of their statements."""
        super().__init__(now := time.time(), VirtualClock(now))
        adapter = libraries.adapt(connection, schema)
        self.dialect = adapter.dialect
        self._connection = connection
        self._turn = turn
        self.waiting = 0
        """How many transactions wait for a handler to let them use the connection."""
        if not self.dialect.concurrent:
            add_sql_functions(connection.connection, None)
            [(_, _, self.identity), *_] = adapter.execute(("PRAGMA database_list", {}))

    async def transact(self, work: Work, *, write: bool, timeout: float) -> Committed:
        while True:
            try:
                return await super().transact(work, write=write, timeout=timeout)
            except Contended:
                self.waiting += 1
                try:
                    await trio.sleep(_LOOK_SECONDS)
                finally:
                    self.waiting -= 1

    def transact_now(self, work: Work, *, write: bool = True) -> Committed:
        try:
            with self._turn:
                return self._transact(work)
        except Exception as error:
            raise explained(error) from None

    def _transact(self, work: Work) -> Committed:
        def execute(statements: Sequence[str]) -> None:
            for statement in statements:
                adapter.execute((statement, {}))

        try:
            adapter = libraries.adapt(self._connection, self.dialect.schema)
            brackets = adapter.brackets if self.dialect.concurrent else SAVEPOINT
            execute(brackets.begin)
        except Exception as error:
            # A handler has yet to roll a failure back, or on SQLite to read the rows of a write.
            if any(each in str(explained(error)) for each in (FAILED_TRANSACTION, "in progress")):
                raise Contended(f"{self.location}: a handler is using the connection") from None
            raise
        self.commits += 1
        tx = _SoleTransaction(adapter.dialect, self.now())
        try:
            result = tx.run(work(tx), adapter.execute)
        except BaseException:
            execute(brackets.undo)
            raise
        execute(brackets.end)
        return Committed(result, tx.effects())


async def run_stored(
    driver: BorrowingDriver,
    options: Options,
    tasks: Iterable[AnyTask],
    state: Iterable[object],
    middleware: Sequence[Middleware],
    *,
    skip_waits: bool,
    must_serve_all: bool,
) -> list[JobInfo]:
    """The jobs that ended, in that order. If one of them is dead, this raises its `JobFailed`."""
    errors = HandlerErrors()
    served = index_tasks(map(_fit_for_test, set(tasks)))

    async def look_again_after(job: JobContext, call_next: Callable[[], Awaitable[None]]) -> None:
        try:
            await call_next()
        finally:  # The store hears nothing of what a handler does on the connection.
            store.wakeups.notify()

    middleware = [look_again_after, *middleware, errors.keep]
    async with (
        open_store(driver, create=False) as store,
        run_client(Client(store, options)) as client,
        client.events(MAX_COUNT, kinds=_ENDS) as events,
    ):
        async with open_worker(
            client, set(served.values()), state=state, middleware=middleware, concurrency=1, grace=0
        ) as worker:
            await _work_off(driver, worker, skip_waits=skip_waits)
        ended = [event for event in events._buffer if event.job_id]
        if dead := [event.job_id or 0 for event in ended if event.kind == EventKind.DEAD]:
            try:
                await client.job(dead[0]).result()
            except JobFailed as failure:
                raise failure from errors.explain(failure, dead)
        unserved = {task for (task,) in await store.read(_ready_tasks)} - served.keys()
        if unserved and must_serve_all:
            raise ConfigError(
                f"a job's task is not among the project's: {min(unserved)!r}; give it in tasks"
            )
        return [await client.job(event.job_id or 0).info() for event in ended]


async def _work_off(driver: BorrowingDriver, worker: Worker, *, skip_waits: bool) -> None:
    clock, seen = driver.clock, None
    assert isinstance(clock, VirtualClock)
    count = Calls([Call(find.count_unfinished, ())])
    while driver.commits < _MOST_TRANSACTIONS:
        await trio.testing.wait_all_tasks_blocked()
        if driver.waiting or not is_idle(worker):
            await trio.sleep(_LOOK_SECONDS)
        elif seen != driver.commits:  # A timer may fire just as all seems quiet, so look twice.
            seen = driver.commits
        elif not (skip_waits and driver.transact_now(count).result[0] and clock.skip_to_next_due()):
            return
    raise ConfigError(
        "there is no end of jobs, as when one enqueues its own next run; "
        "to run only those that are due, give skip_waits=False"
    )


def _fit_for_test(task: AnyTask) -> AnyTask:
    """A child process could not see the test's transaction, and the test is to see every job."""
    fitted = copy.copy(task)
    fitted.places = ["thread" if place == "process" else place for place in task.places]
    fitted.policy = dataclasses.replace(task.policy, retention=None)
    return fitted


def _ready_tasks(tx: Transaction) -> Operation[Sequence[Any]]:
    rows: Sequence[Any] = yield _READY_TASKS, {}
    return rows
