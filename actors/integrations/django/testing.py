"""Running what a test has enqueued, inside the test's own transaction."""

import contextlib
import functools
import threading
import types
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import trio
from django.db import DatabaseError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import DatabaseErrorWrapper
from django.test import TestCase

import actors
from actors.client.options import check_options
from actors.integrations.django.config import read_config
from actors.integrations.django.discovery import project_tasks
from actors.ops.discovery import AnyTask
from actors.testing.on_connection import BorrowingDriver, run_stored

__all__ = ["run_enqueued"]


def run_enqueued(
    tasks: Iterable[AnyTask] = (),
    state: Iterable[object] | None = None,
    *,
    skip_waits: bool = True,
) -> list[actors.JobInfo]:
    """Run the stored jobs, and those that they enqueue, one at a time. Returns those that ended.

    `tasks` are any that no app's `tasks` module has. Delays, retries and limits take no real time;
    without `skip_waits`, jobs that are not yet due stay as they are. If a job ends dead, this
    raises `JobFailed`, with the handler's own exception as its cause.
    """
    return _run([*project_tasks(), *tasks], state, skip_waits=skip_waits, must_serve_all=True)


def run_for_run_job(tasks: Iterable[AnyTask], state: Iterable[object]) -> None:
    """In a thread of its own, since its handlers' jobs were committed from theirs."""
    try:
        _run(tasks, state, skip_waits=True, must_serve_all=False)
    finally:
        connections.close_all()


def _run(
    tasks: Iterable[AnyTask], state: Iterable[object] | None, **how: bool
) -> list[actors.JobInfo]:
    config, turn = read_config(), threading.RLock()
    options, worker = check_options(config.converter, None, config.headers), config.worker_options
    state = worker.get("state", ()) if state is None else state
    middleware = [_as_if_committing, *worker.get("middleware", ())]

    async def main() -> list[actors.JobInfo]:
        driver = BorrowingDriver(config.connection, config.schema, turn)
        return await run_stored(driver, options, tasks, state, middleware, **how)

    with _sharing_connections(turn):
        return trio.run(main)


class _InTurn(DatabaseErrorWrapper):
    """Every use of a driver's connection is inside this wrapper, Django's and ours alike."""

    def __init__(self, connection: BaseDatabaseWrapper, turn: threading.RLock) -> None:
        super().__init__(connection)
        self._turn = turn

    def __enter__(self) -> None:
        self._turn.acquire()

    def __exit__(self, *exc_info: Any) -> None:
        self._turn.release()
        super().__exit__(*exc_info)


@contextlib.contextmanager
def _sharing_connections(turn: threading.RLock) -> Iterator[None]:
    """Every thread gets this thread's connections, and takes its turn for each statement."""
    own = {connection.alias: connection for connection in connections.all()}
    with contextlib.ExitStack() as stack:
        for connection in own.values():
            connection.inc_thread_sharing()
            stack.callback(connection.dec_thread_sharing)
            in_turn = _InTurn(connection, turn)
            stack.enter_context(mock.patch.object(connection, "wrap_database_errors", in_turn))
        # Django's own way sets them thread by thread, but a handler may start any thread.
        shared = types.SimpleNamespace(**own)
        stack.enter_context(mock.patch.object(connections, "_connections", shared))
        yield


async def _as_if_committing(
    job: actors.JobContext, call_next: Callable[[], Awaitable[None]]
) -> None:
    """A handler's `on_commit` callbacks run, and its failed query does not spoil the test."""
    in_tests = [each for each in connections.all() if each.in_atomic_block]
    stack = contextlib.ExitStack()
    for connection in in_tests:
        stack.enter_context(TestCase.captureOnCommitCallbacks(using=connection.alias, execute=True))
        stack.callback(functools.partial(_recover, connection, connection.savepoint()))
    try:
        await call_next()
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(stack.close)


def _recover(connection: BaseDatabaseWrapper, savepoint: Any) -> None:
    connection.needs_rollback = False  # On SQLite, a failed statement has undone only itself.
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except DatabaseError:
        connection.savepoint_rollback(savepoint)
