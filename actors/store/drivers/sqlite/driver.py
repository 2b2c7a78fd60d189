"""The driver for one SQLite file that many processes may share."""

import contextlib
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from actors.model.errors import StoreAway
from actors.store.calls import Call, Calls
from actors.store.clock import Clock
from actors.store.drivers.bridge import Bridge
from actors.store.drivers.driver import Committed, Presence, Transact, Work
from actors.store.drivers.sqlite.connection import DIALECT
from actors.store.drivers.sqlite.guard import Guard
from actors.store.drivers.sqlite.thread import ConnectionThread, open_thread
from actors.store.drivers.sqlite.worker_files import WorkerFiles, add_sql_functions
from actors.store.drivers.sqlite.writer import Writer, make_durable
from actors.store.drivers.threads import repeat_in_thread
from actors.store.retry import CALLERS_PATIENCE, Patience
from actors.store.schema import migrate
from actors.store.sql.dialects import Dialect
from actors.store.wakeups import Wakeups

_WATCH_SECONDS = 0.008


class SqliteDriver:
    dialect: Dialect = DIALECT

    def __init__(
        self, guard: Guard, location: str, writing: ConnectionThread, reading: ConnectionThread
    ) -> None:
        self.clock = Clock()
        self.presence: Presence = WorkerFiles(guard.path)
        self.location = location
        self.identity = guard.path
        self._guard = guard
        self._writing = writing
        self._reading = reading
        self._writer: Writer | None = None

    @property
    def commits(self) -> int:
        return self._writer.commits if self._writer else 0

    async def prepare(self, *, create: bool) -> None:
        self._guard.check_unclaimed()
        await self._reading.call(lambda connection: add_sql_functions(connection, self.identity))
        # Look first: even the switch to WAL would change a file that is not ours.
        look = Calls([Call(migrate.read_version, ())])
        [version] = (await self.transact(look, write=False, timeout=0)).result
        if version or create:
            await self._reading.call(make_durable)
            self._writer = await self._writing.call(
                lambda connection: Writer(self._guard, self.location, connection)
            )

    async def transact(self, work: Work, *, write: bool, timeout: float) -> Committed:
        """A cancel waits for this to end, since nothing can stop the thread."""
        if write:
            return await self._writing.call(lambda _: self._write(work, timeout))
        return await self._reading.call(lambda connection: self._guard.read(connection, work))

    def _write(self, work: Work, timeout: float) -> Committed:
        assert self._writer
        return self._writer.write(work)

    def write_for_caller(self, work: Work) -> Committed:
        """Commit in the calling thread, which may be any."""
        assert self._writer
        return self._writer.write_for_caller(work)

    async def repeat_apart(self, step: Callable[[Transact], float]) -> None:
        await repeat_in_thread("actors-heartbeat", lambda: step(self._write))

    async def build_indexes(self) -> None:
        """An upgrade leaves none: SQLite cannot build one beside a writer."""

    async def relay_wakeups(self, wakeups: Wakeups) -> None:
        token, seen = trio.lowlevel.current_trio_token(), None

        def watch() -> float:
            nonlocal seen
            with contextlib.suppress(sqlite3.Error):
                if self._writer and (version := self._writer.others_version()) != seen:
                    seen = version
                    token.run_sync_soon(wakeups.notify)
            return _WATCH_SECONDS

        await repeat_in_thread("actors-watch", watch)

    def stop_writing(self) -> None:
        if self._writer:
            self._writer.close()


@asynccontextmanager
async def open_sqlite(
    bridge: Bridge, location: str, *, create: bool
) -> AsyncIterator[SqliteDriver]:
    guard = Guard(location, create=create)
    async with open_thread(bridge, guard.uri, location) as writing:
        try:
            async with open_thread(bridge, guard.uri, location) as reading:
                driver = SqliteDriver(guard, location, writing, reading)
                try:
                    patience = Patience(trio.current_time() + CALLERS_PATIENCE)
                    await patience.retry(lambda: driver.prepare(create=create), on=StoreAway)
                    yield driver
                finally:
                    await writing.call(lambda _: driver.stop_writing())
        finally:
            await writing.call(guard.close)
