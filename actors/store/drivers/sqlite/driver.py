"""The driver for one SQLite file that many processes may share."""

import contextlib
import itertools
import os
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiosqlite
import trio

from actors.backoff import full_jitter
from actors.model.errors import StoreAway, StoreError
from actors.store.drivers.bridge import Bridge
from actors.store.drivers.driver import Work
from actors.store.drivers.sqlite.connection import DIALECT, explain
from actors.store.drivers.sqlite.guard import Guard
from actors.store.schema import migrate
from actors.store.sql.dialects import Dialect
from actors.store.store import PATIENCE
from actors.store.wakeups import Topic, Wakeups

T = TypeVar("T")

# A wait for the lock cannot be interrupted, so each is short and the store tries again.
_BUSY_SECONDS = 0.1
_WATCH_SECONDS = 0.008
# Under the 1,000 pages at which other programs' connections checkpoint by default.
_WAL_BYTES = 3_500_000


class _Connection(sqlite3.Connection):
    """aiosqlite has no call that runs a function in its thread, so `execute` is taught to."""

    def execute(self, sql: Any, parameters: Any = (), /) -> Any:
        return _Done(sql(self)) if callable(sql) else super().execute(sql, parameters)


class _Done:
    def __init__(self, result: Any) -> None:
        self.fetchall = lambda: result


class _Thread:
    """One connection in its own thread. A whole transaction takes one hop."""

    def __init__(self, bridge: Bridge, connection: aiosqlite.Connection, location: str) -> None:
        self._bridge = bridge
        self._connection = connection
        self._location = location

    async def call(self, function: Callable[[sqlite3.Connection], T]) -> T:
        statement: Any = function
        try:
            hop: Any = self._connection.execute_fetchall(statement)
            result: T = await self._bridge.finish_one_step(hop)
        except sqlite3.Error as error:
            raise explain(error, self._location) from None
        return result


@asynccontextmanager
async def _open_thread(bridge: Bridge, uri: str, location: str) -> AsyncIterator[_Thread]:
    connection = aiosqlite.connect(
        uri,
        uri=True,
        factory=_Connection,
        isolation_level=None,
        timeout=_BUSY_SECONDS,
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
        yield _Thread(bridge, connection, location)
    finally:
        # The thread is no daemon: left open, it would hang the process at exit.
        await bridge.finish(connection.close())


class SqliteDriver:
    dialect: Dialect = DIALECT

    def __init__(self, guard: Guard, location: str, writer: _Thread, reader: _Thread) -> None:
        self.location = location
        self.commits = 0
        self._guard = guard
        self._writer = writer
        self._reader = reader
        self._writing = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._checkpoint_at = _WAL_BYTES

    async def transact(self, work: Work[T], *, write: bool, timeout: float) -> T:
        if write:
            return await self._writer.call(lambda connection: self._write(connection, work))
        return await self._reader.call(lambda each: self._guard.read(each, work))

    def prepare(self, connection: sqlite3.Connection) -> None:
        _make_durable(connection)
        for setting in (
            "journal_mode = WAL",
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {_WAL_BYTES}",
            "cache_size = -4000",
            "temp_store = MEMORY",
        ):
            connection.execute(f"PRAGMA {setting}").fetchall()
        self._guard.start(connection)
        self._connection = connection

    def _write(self, connection: sqlite3.Connection, work: Work[T]) -> T:
        with self._writing:
            changes = connection.total_changes
            result = self._guard.write(connection, work)
            if connection.total_changes != changes:
                self.commits += 1
                # The commit stands whatever becomes of this, and the next one tries again.
                with contextlib.suppress(sqlite3.Error, OSError, StoreError):
                    self._checkpoint(connection)
            return result

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        """Checkpoint with the write lock held.

        Before 3.51.3, SQLite can lose commits when a checkpoint overlaps another connection's
        reset of the log. Its own checkpoints go ahead without the lock when they cannot get it.
        """
        size = os.stat(self._guard.log_path).st_size
        if size <= _WAL_BYTES:
            self._checkpoint_at = _WAL_BYTES
        if size <= self._checkpoint_at:
            return
        with (
            self._guard.checkpointing(connection),
            contextlib.closing(sqlite3.connect(self._guard.uri, uri=True, timeout=0)) as other,
        ):
            _make_durable(other)
            # Readers of an older state keep the log from being reset. Ours end soon.
            for pause in (0.002, 0.008, 0.04, 0):
                _, frames, copied = other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
                if copied == frames:
                    return
                time.sleep(pause)
            self._checkpoint_at = size + _WAL_BYTES

    def announce(self, topics: Collection[Topic]) -> None:
        """Other processes see the commit itself."""

    async def relay_wakeups(self, wakeups: Wakeups) -> None:
        token, stop = trio.lowlevel.current_trio_token(), threading.Event()

        def watch() -> None:
            # On the writer's connection, data_version counts only what others commit.
            seen = None
            while not stop.is_set():
                with self._writing, contextlib.suppress(sqlite3.Error):
                    if self._connection and not stop.is_set():
                        version = self._connection.execute("PRAGMA data_version").fetchall()
                        if version != seen:
                            seen = version
                            token.run_sync_soon(wakeups.ring)
                time.sleep(_WATCH_SECONDS)

        watcher = threading.Thread(target=watch, name="actors-watch", daemon=True)
        watcher.start()
        try:
            await trio.sleep_forever()
        finally:
            stop.set()
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(watcher.join, limiter=trio.CapacityLimiter(1))


def _make_durable(connection: sqlite3.Connection) -> None:
    """For each connection that may commit or checkpoint."""
    connection.execute("PRAGMA synchronous = FULL")
    # On macOS a plain fsync leaves the data in the drive's cache. Other systems ignore this.
    connection.execute("PRAGMA fullfsync = ON")


@asynccontextmanager
async def open_sqlite(
    bridge: Bridge, location: str, *, create: bool
) -> AsyncIterator[SqliteDriver]:
    guard = Guard(location, create=create)
    async with _open_thread(bridge, guard.uri, location) as writer:
        try:
            async with _open_thread(bridge, guard.uri, location) as reader:
                driver = SqliteDriver(guard, location, writer, reader)
                deadline = trio.current_time() + PATIENCE
                for failures in itertools.count(1):
                    try:
                        guard.check_unclaimed()
                        # Look first: even the switch to WAL would change a file that is not ours.
                        version = await driver.transact(
                            migrate.read_version, write=False, timeout=0
                        )
                        if version or create:
                            await reader.call(_make_durable)
                            await writer.call(driver.prepare)
                        break
                    except StoreAway:
                        if trio.current_time() > deadline:
                            raise
                        await trio.sleep(full_jitter(failures, 0.01, 0.5))
                yield driver
        finally:
            await writer.call(guard.close)
