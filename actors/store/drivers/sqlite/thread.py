"""An aiosqlite connection as a thread that runs whole transactions."""

import functools
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar, cast

import aiosqlite
import outcome
import trio
from trio.lowlevel import enable_ki_protection

from actors.store.drivers.bridge import Bridge
from actors.store.drivers.sqlite.connection import explain
from actors.store.drivers.sqlite.forks import Connection
from actors.store.drivers.sqlite.writer import BUSY_SECONDS

T = TypeVar("T")

_QUICK_SECONDS = 0.001


class ConnectionThread:
    """One aiosqlite connection, and its thread. A whole transaction takes one hop there."""

    def __init__(self, connection: aiosqlite.Connection, location: str) -> None:
        # aiosqlite has no public way to run a function in its thread. A test pins these two.
        self._connection, self._queue = cast(Connection, connection._conn), connection._tx
        self._location = location
        self._token = trio.lowlevel.current_trio_token()
        self._was_quick = True

    @enable_ki_protection
    async def call(self, function: Callable[[Connection], T]) -> T:
        """Nothing can stop the thread, so this waits for it even if cancelled."""
        hop = _Hop(functools.partial(self._connection.call, function), self._token)
        began = time.perf_counter()
        self._queue.put_nowait((None, hop.run))
        await hop.wait(_QUICK_SECONDS if self._was_quick else 0)
        self._was_quick = time.perf_counter() - began < _QUICK_SECONDS
        try:
            result: T = hop.take_outcome().unwrap()
        except sqlite3.Error as error:
            raise explain(error, self._location) from None
        return result


class _Hop:
    """One call in the thread.

    A short transaction takes less time than waking the event loop does, and would have to fight
    the loop for the GIL at every row. So the loop first waits for a moment without turning.
    """

    def __init__(self, function: Callable[[], Any], token: trio.lowlevel.TrioToken) -> None:
        self._function = function
        self._token = token
        self._task = trio.lowlevel.current_task()
        self._outcomes: list[outcome.Outcome[Any]] = []
        self._done = threading.Lock()
        self._done.acquire()
        # Taken by the thread as it ends, or by the task as it goes to sleep, whichever is first.
        self._first = threading.Lock()

    def run(self) -> None:
        self._outcomes.append(outcome.capture(self._function))
        del self._function  # aiosqlite keeps its last call, which must not keep a payload alive.
        if self._first.acquire(blocking=False):
            self._done.release()
        else:
            self._token.run_sync_soon(trio.lowlevel.reschedule, self._task)

    async def wait(self, without_turning: float) -> None:
        if not self._done.acquire(timeout=without_turning) and self._first.acquire(blocking=False):
            await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)

    def take_outcome(self) -> outcome.Outcome[Any]:
        return self._outcomes.pop()


@asynccontextmanager
async def open_thread(bridge: Bridge, uri: str, location: str) -> AsyncIterator[ConnectionThread]:
    connection = aiosqlite.connect(
        uri,
        uri=True,
        factory=Connection,
        isolation_level=None,
        timeout=BUSY_SECONDS,
        check_same_thread=False,
        cached_statements=512,
    )

    async def connect() -> None:
        await connection

    try:
        try:
            await bridge.finish(connect())
        except sqlite3.Error as error:
            # The thread still has to report to the loop, which must outlive it.
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(connection._thread.join)
            raise explain(error, location) from None
        yield ConnectionThread(connection, location)
    finally:
        # The thread is no daemon: left open, it would hang the process at exit.
        await bridge.finish(connection.close())
