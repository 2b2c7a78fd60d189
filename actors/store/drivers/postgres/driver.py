"""The driver for PostgreSQL. Behind a pooler, it keeps no state in a session."""

import contextlib
import itertools
import math
import uuid
from collections.abc import AsyncIterator, Collection, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

import asyncpg
import trio
from trio.lowlevel import enable_ki_protection

from actors.backoff import full_jitter
from actors.model.errors import ConfigError, InDoubt, StoreAway, StoreError
from actors.nurseries import unwrapped_nursery
from actors.store.drivers.bridge import Bridge
from actors.store.drivers.driver import Work
from actors.store.drivers.postgres.errors import explain
from actors.store.sql.dialects import (
    NOW,
    TABLES_SCHEMA,
    Dialect,
    Postgres,
    Query,
    channel_of,
    drive_async,
)
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic, Wakeup, Wakeups

T = TypeVar("T")

_CONNECT_SECONDS = 10.0
_PING_SECONDS = 3.0
_ANNOUNCE_SECONDS = 0.04
_MOST_IDLE = 6
_MOST_PREPARED = 300
_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

_SETTINGS = (
    # A queue's statistics are always stale, and every statement here is written for one index.
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_hashjoin = off",
    "enable_mergejoin = off",
    "enable_material = off",
    "jit = off",
    "max_parallel_workers_per_gather = 0",
    "plan_cache_mode = force_generic_plan",
    # Under the server's deadlock_timeout, so this is also how a deadlock ends.
    "lock_timeout = 400",
    "statement_timeout = 60000",
    # A worker that is frozen inside a transaction must not keep its locks.
    "idle_in_transaction_session_timeout = 10000",
)
_FOR_SESSION = "; ".join(f"SET {setting}" for setting in _SETTINGS)
_FOR_TRANSACTION = "; ".join(f"SET LOCAL {setting}" for setting in _SETTINGS)


def _take_connect_timeout(url: str) -> tuple[str, float]:
    """asyncpg does not know this option of libpq, and would send it to the server as a setting."""
    address, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    seconds = int(options.pop("connect_timeout", 0))
    return f"{address}?{urlencode(options)}", seconds if seconds > 0 else _CONNECT_SECONDS


class _Session:
    """One connection. Its methods are asyncio code."""

    def __init__(self, connection: Any, pooled: bool) -> None:
        self.connection = connection
        self.pooled = pooled
        self.committing = False
        self._prepared: dict[str, Any] = {}

    @classmethod
    async def connect(cls, url: str) -> "_Session":
        connection = await asyncpg.connect(url, statement_cache_size=0)
        try:
            # A pooler makes up the process id that it reports.
            await connection.execute("BEGIN")
            pooled = (
                await connection.fetchval("SELECT pg_backend_pid()") != connection.get_server_pid()
            )
            await connection.execute("ROLLBACK" if pooled else f"{_FOR_SESSION}; COMMIT")
        except BaseException:
            connection.terminate()
            raise
        return cls(connection, pooled)

    async def begin(self, write: bool) -> None:
        begin = f"BEGIN ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ'}"
        await self.connection.execute(f"{begin}; {_FOR_TRANSACTION}" if self.pooled else begin)

    async def fetch(self, statement: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        if self.pooled:
            return list(await self.connection.fetch(statement, *values))
        if statement not in self._prepared:
            if len(self._prepared) >= _MOST_PREPARED:
                self._prepared.clear()
            name = f"actors_{uuid.uuid4().hex}"
            self._prepared[statement] = await self.connection.prepare(statement, name=name)
        return list(await self._prepared[statement].fetch(*values))


class PostgresDriver:
    def __init__(self, bridge: Bridge, url: str, location: str, schema: str | None) -> None:
        self.dialect: Dialect = Postgres(schema)
        self.location = location
        self.commits = 0
        self._bridge = bridge
        self._url, self._connect_seconds = _take_connect_timeout(url)
        self._idle: list[_Session] = []
        self._channel: str | None = None
        self._name = uuid.uuid4().hex
        self._unannounced: set[Topic] = set()
        self._announcing = Wakeup()

    async def _within(self, scope: trio.CancelScope, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            with scope:
                return await self._bridge.run(coroutine)
            raise TimeoutError
        except _ERRORS as error:
            raise explain(error, self.location) from None

    async def _connect(self, timeout: float = math.inf) -> _Session:
        scope = trio.move_on_after(min(timeout, self._connect_seconds))
        return await self._within(scope, _Session.connect(self._url))

    @asynccontextmanager
    async def _session(self, timeout: float) -> AsyncIterator[_Session]:
        while self._idle and self._idle[-1].connection.is_closed():
            self._idle.pop()
        session = self._idle.pop() if self._idle else await self._connect(timeout)
        try:
            yield session
        except StoreAway:
            # The others have most likely gone the same way, and each would cost a timeout.
            await self._drop([session, *self._idle])
            raise
        except (trio.Cancelled, KeyboardInterrupt):
            await self._drop([session])  # It may be in the middle of a statement.
            raise
        finally:
            reusable = not session.connection.is_closed() and len(self._idle) < _MOST_IDLE
            if reusable and not session.connection.is_in_transaction():
                self._idle.append(session)
            else:
                await self._drop([session])

    async def _drop(self, sessions: list[_Session]) -> None:
        async def terminate() -> None:
            for session in sessions:
                session.connection.terminate()

        self._idle = [each for each in self._idle if each not in sessions]
        await self._bridge.finish(terminate())

    async def transact(self, work: Work[T], *, write: bool, timeout: float) -> T:
        async with self._session(timeout) as session:
            scope = trio.CancelScope(deadline=trio.current_time() + timeout)
            session.committing = False
            try:
                return await self._within(
                    scope, self._transact(session, work, write, scope, timeout)
                )
            except StoreAway as error:
                if session.committing:
                    doubt = "the commit is in doubt: it may or may not have happened"
                    raise InDoubt(f"{error}; {doubt}") from None
                raise

    async def _transact(
        self, session: _Session, work: Work[T], write: bool, scope: trio.CancelScope, timeout: float
    ) -> T:
        async def execute(query: Query) -> Sequence[Any]:
            statement, values = self.dialect.translate(query)
            scope.deadline = trio.current_time() + timeout
            return await session.fetch(statement, values)

        connection = session.connection
        await session.begin(write)
        try:
            [(now,)] = await session.fetch(NOW)
            result = await drive_async(work(Transaction(self.dialect, now)), execute)
        except Exception:
            with contextlib.suppress(*_ERRORS):
                await connection.execute("ROLLBACK")
            raise
        session.committing = write
        await connection.execute("COMMIT")
        self.commits += write
        return result

    def announce(self, topics: Collection[Topic]) -> None:
        self._unannounced.update(topics)
        self._announcing.ring()

    @enable_ki_protection
    async def _keep_announcing(self, scope: trio.CancelScope) -> None:
        """Notify outside the transactions, and seldom: each NOTIFY takes a server-wide lock."""
        with scope:
            while True:
                await self._announcing.wait(math.inf)
                with trio.CancelScope(shield=True):
                    await self._flush_announcements()
                await trio.sleep(_ANNOUNCE_SECONDS)

    async def _flush_announcements(self) -> None:
        topics, self._unannounced = self._unannounced, set()
        if topics:
            with contextlib.suppress(StoreError):
                async with self._session(_PING_SECONDS) as session:
                    channel = await self._find_channel(session)
                    notify = f"NOTIFY {channel}, '{' '.join([self._name, *topics])}'"
                    scope = trio.move_on_after(_PING_SECONDS)
                    await self._within(scope, session.connection.execute(notify))

    async def _find_channel(self, session: _Session) -> str:
        """Looked up at its first use, by when the tables exist."""
        if self._channel is None:
            query = f"SELECT {TABLES_SCHEMA}", {"schema": self.dialect.schema}
            call = session.fetch(*self.dialect.translate(query))
            [(schema,)] = await self._within(trio.move_on_after(_PING_SECONDS), call)
            self._channel = channel_of(schema)
        return self._channel

    async def relay_wakeups(self, wakeups: Wakeups) -> None:
        def hear(connection: object, pid: int, channel: str, payload: str) -> None:
            sender, *topics = payload.split(" ")
            if sender != self._name:
                wakeups.ring(topic for topic in Topic if topic in topics)

        for failures in itertools.count(1):
            with contextlib.suppress(StoreError):
                await self._listen(wakeups, hear)
                return
            await trio.sleep(full_jitter(failures, 0.05, 2.0))

    async def _listen(self, wakeups: Wakeups, hear: Any) -> None:
        session = await self._connect()
        try:
            if session.pooled:
                return  # A pooler would give the subscription to whoever is next.
            call = session.connection.add_listener(await self._find_channel(session), hear)
            await self._within(trio.move_on_after(_PING_SECONDS), call)
            wakeups.ring()
            # A connection can go silent without closing. Only asking it shows that.
            while True:
                await trio.sleep(_PING_SECONDS)
                call = session.connection.execute("SELECT 1")
                await self._within(trio.move_on_after(_PING_SECONDS), call)
        finally:
            await self._drop([session])


@asynccontextmanager
async def open_postgres(
    bridge: Bridge, url: str, location: str, schema: str | None
) -> AsyncIterator[PostgresDriver]:
    announcing = trio.CancelScope(shield=True)
    try:
        driver = PostgresDriver(bridge, url, location, schema)
        driver._idle.append(await driver._connect())
    except ValueError:
        # asyncpg's own message may quote a piece of the password.
        raise ConfigError(f"{location}: the URL has a part that is not valid") from None
    try:
        async with unwrapped_nursery() as nursery:
            try:
                nursery.start_soon(driver._keep_announcing, announcing)
                yield driver
            finally:
                announcing.cancel()
    finally:
        with trio.CancelScope(shield=True):
            await driver._flush_announcements()
        await driver._drop(driver._idle)
