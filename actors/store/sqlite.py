"""The driver for one SQLite file that many processes may share."""

import contextlib
import itertools
import os
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
import trio

from actors.backoff import full_jitter
from actors.rules.errors import StoreAway, StoreError
from actors.store import schema
from actors.store.bridge import Bridge
from actors.store.driver import Work
from actors.store.hints import Hints, Topic
from actors.store.sql import Dialect
from actors.store.sqlite_connection import DIALECT, explain, transact
from actors.store.store import PATIENCE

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
async def _open_thread(bridge: Bridge, path: Path, location: str) -> AsyncIterator[_Thread]:
    connection = aiosqlite.connect(
        path,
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

    def __init__(self, path: Path, location: str, writer: _Thread, reader: _Thread) -> None:
        self.location = location
        self.commits = 0
        self._path = path
        self._wal = f"{path}-wal"
        self._writer = writer
        self._reader = reader
        self._writing = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._checkpoint_at = _WAL_BYTES

    async def transact(self, work: Work[T], *, write: bool, timeout: float) -> T:
        if write:
            return await self._writer.call(lambda connection: self._write(connection, work))
        return await self._reader.call(lambda each: transact(each, work, time.time, write=False))

    def prepare(self, connection: sqlite3.Connection) -> None:
        for setting in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {_WAL_BYTES}",
            "cache_size = -4000",
            "temp_store = MEMORY",
        ):
            connection.execute(f"PRAGMA {setting}").fetchall()
        self._connection = connection

    def _write(self, connection: sqlite3.Connection, work: Work[T]) -> T:
        with self._writing:
            changes = connection.total_changes
            result = transact(connection, work, time.time, write=True)
            if connection.total_changes != changes:
                self.commits += 1
                # The commit stands whatever becomes of this, and the next one tries again.
                with contextlib.suppress(sqlite3.Error, OSError):
                    self._checkpoint(connection)
            return result

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        """Checkpoint with the write lock held.

        Before 3.51.3, SQLite can lose commits when a checkpoint overlaps another connection's
        reset of the log. Its own checkpoints go ahead without the lock when they cannot get it.
        """
        size = os.stat(self._wal).st_size
        if size <= _WAL_BYTES:
            self._checkpoint_at = _WAL_BYTES
        if size <= self._checkpoint_at:
            return
        with contextlib.closing(sqlite3.connect(self._path, timeout=0)) as other:
            connection.execute("BEGIN IMMEDIATE")
            try:
                # Readers of an older state keep the log from being reset. Ours end soon.
                for pause in (0.002, 0.008, 0.04, 0):
                    _, frames, copied = other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
                    if copied == frames:
                        return
                    time.sleep(pause)
                self._checkpoint_at = size + _WAL_BYTES
            finally:
                connection.execute("ROLLBACK")

    def announce(self, topics: Collection[Topic]) -> None:
        """Other processes see the commit itself."""

    async def relay_hints(self, hints: Hints) -> None:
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
                            token.run_sync_soon(hints.ring)
                time.sleep(_WATCH_SECONDS)

        watcher = threading.Thread(target=watch, name="actors-watch", daemon=True)
        watcher.start()
        try:
            await trio.sleep_forever()
        finally:
            stop.set()
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(watcher.join, limiter=trio.CapacityLimiter(1))


def _check_path(path: Path, location: str, *, create: bool) -> None:
    if path.is_dir():
        raise StoreError(f"{location}: it is a directory, not a database file")
    if not path.exists() and not create:
        raise StoreError(f"{location}: no such file")
    if not path.parent.is_dir():
        raise StoreError(f"{location}: there is no directory {path.parent}")
    if not all(os.access(each, os.W_OK) for each in (path, path.parent) if each.exists()):
        raise StoreError(f"{location}: the file and its directory must be writable")
    # SQLite would take a file of one byte for an empty database, and overwrite it.
    if path.exists() and path.stat().st_size == 1:
        raise StoreError(f"{location}: file is not a database")


@asynccontextmanager
async def open_sqlite(
    bridge: Bridge, location: str, *, create: bool
) -> AsyncIterator[SqliteDriver]:
    try:
        path = Path(location).expanduser().resolve()
        _check_path(path, location, create=create)
    except (OSError, RuntimeError, ValueError) as error:
        raise StoreError(f"{location}: {error}") from None
    async with (
        _open_thread(bridge, path, location) as writer,
        _open_thread(bridge, path, location) as reader,
    ):
        driver = SqliteDriver(path, location, writer, reader)
        deadline = trio.current_time() + PATIENCE
        for failures in itertools.count(1):
            try:
                # Look first: even the switch to WAL would change a file that is not ours.
                version = await driver.transact(schema.read_version, write=False, timeout=0)
                if version or create:
                    await writer.call(driver.prepare)
                break
            except StoreAway:
                if trio.current_time() > deadline:
                    raise
                await trio.sleep(full_jitter(failures, 0.01, 0.5))
        yield driver
