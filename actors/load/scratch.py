"""The store of one run: a file or schema of its own, and a way to make it unreachable."""

import functools
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import trio

import actors
from actors.load.relay import open_relay
from actors.load.scenario import Network
from actors.store.drivers.libpq import for_libpq

# Keeps the store unreachable for this many seconds, and returns once it is back.
Outage = Callable[[float], Awaitable[None]]


@dataclass(frozen=True)
class Scratch:
    """`directory` holds the record, the workers' logs and, on SQLite, the database.

    On PostgreSQL there is an `outage` only if `url` leads through a relay.
    """

    directory: Path
    url: str
    schema: str | None
    location: str
    outage: Outage | None


@asynccontextmanager
async def open_scratch(
    db: str | None, network: Network | None, *, outages: bool, keep: bool
) -> AsyncIterator[Scratch]:
    """On SQLite `db` only chooses the disk, and is never opened."""
    beside = None if db is None else actors.sqlite_path(db)
    if network and (db is None or beside):
        raise actors.ConfigError(
            "the scenario's [network] table needs PostgreSQL, since SQLite is a local file; "
            "give a database, as in --db postgresql://localhost/app, or remove the table"
        )
    directory = _make_directory(beside)
    async with AsyncExitStack() as stack:
        if not keep:
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
        if db is None or beside:
            path = str(directory / "jobs.db")
            location = f"SQLite, in {directory.parent}"
            yield Scratch(directory, path, None, location, functools.partial(hold_lock, path))
            return
        db = for_libpq(db)
        schema = f"actors_load_{secrets.token_hex(6)}"
        # Shielded, so that a schema is never made without its removal being arranged.
        with trio.CancelScope(shield=True):
            async with actors.open_client(db, schema=schema) as client:
                location = client.location
        if not keep:
            stack.push_async_callback(_drop_schema, db, schema)
        if network or outages:
            relay = stack.enter_context(open_relay(db, network))
            yield Scratch(directory, relay.url, schema, location, relay.outage)
        else:
            yield Scratch(directory, db, schema, location, None)


def _make_directory(beside: str | None) -> Path:
    parent = None
    if beside:
        parent = Path(beside).expanduser().absolute()
        parent = parent if parent.is_dir() else parent.parent
    try:
        return Path(tempfile.mkdtemp(prefix="actors-load-", dir=parent))
    except OSError as error:
        where = parent or tempfile.gettempdir()
        raise actors.StoreError(
            f"cannot make a scratch file in {where}: {error.strerror}"
        ) from None


async def hold_lock(path: str, seconds: float) -> None:
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
        while not connection.in_transaction:
            with suppress(sqlite3.OperationalError):  # Someone else is writing.
                connection.execute("BEGIN IMMEDIATE")
            await trio.sleep(0.001)
        await trio.sleep(seconds)


async def hold_snapshot(url: str, seconds: float) -> None:
    """Keep a reading transaction open, as a backup does."""
    if path := actors.sqlite_path(url):
        with closing(sqlite3.connect(path, isolation_level=None)) as file:
            file.execute("BEGIN")
            file.execute("SELECT count(*) FROM sqlite_master").fetchall()
            await trio.sleep(seconds)
        return
    import psycopg  # An optional dependency, which opening the client has proved present.

    def begin() -> psycopg.Connection:
        connection = psycopg.connect(url, connect_timeout=10)
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SELECT 1")
        return connection

    with closing(await trio.to_thread.run_sync(begin)):
        await trio.sleep(seconds)


async def _drop_schema(url: str, schema: str) -> None:
    import psycopg  # An optional dependency, which opening the client has proved present.

    def drop() -> None:
        with psycopg.connect(url, connect_timeout=10) as connection:
            connection.execute("SET LOCAL statement_timeout = '60s'")
            connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")

    with trio.CancelScope(shield=True):
        try:
            await trio.to_thread.run_sync(drop)
        except psycopg.Error as error:
            raise actors.StoreError(f"could not drop the schema {schema}: {error}") from None
