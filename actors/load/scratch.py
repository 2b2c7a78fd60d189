"""The store of one run: a file or schema of its own, and a way to make it unreachable."""

import asyncio
import functools
import os
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import trio

import actors

# Keeps the store unreachable for this many seconds, and returns once it is back.
Outage = Callable[[float], Awaitable[None]]


@dataclass(frozen=True)
class Scratch:
    """`directory` holds the record, the workers' logs and, on SQLite, the database."""

    directory: Path
    url: str
    schema: str | None
    location: str
    outage: Outage


@asynccontextmanager
async def open_scratch(db: str | None, *, relayed: bool, keep: bool) -> AsyncIterator[Scratch]:
    """On SQLite `db` only chooses the disk, and is never opened."""
    beside = None if db is None else actors.sqlite_path(db)
    directory = _make_directory(beside)
    async with AsyncExitStack() as stack:
        if not keep:
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
        if db is None or beside:
            path = str(directory / "jobs.db")
            location = f"SQLite, in {directory.parent}"
            yield Scratch(directory, path, None, location, functools.partial(_hold_lock, path))
            return
        schema = f"actors_load_{secrets.token_hex(6)}"
        relay = _Relay(db)
        # Shielded, so that a schema is never made without its removal being arranged.
        with trio.CancelScope(shield=True):
            async with actors.open_client(db, schema=schema) as client:
                location = client.location
        if not keep:
            stack.push_async_callback(_drop_schema, db, schema)
        if relayed:
            nursery = await stack.enter_async_context(actors.unwrapped_nursery())
            stack.callback(nursery.cancel_scope.cancel)
            db = await relay.start(nursery)
        yield Scratch(directory, db, schema, location, relay.outage)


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


async def _hold_lock(path: str, seconds: float) -> None:
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
        while not connection.in_transaction:
            with suppress(sqlite3.OperationalError):  # Someone else is writing.
                connection.execute("BEGIN IMMEDIATE")
            await trio.sleep(0.001)
        await trio.sleep(seconds)


async def _drop_schema(url: str, schema: str) -> None:
    import asyncpg  # An optional dependency, which opening the client has proved present.

    async def drop() -> None:
        connection = await asyncpg.connect(
            _without(url, "connect_timeout"), timeout=10, command_timeout=60
        )
        try:
            await connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
        finally:
            await connection.close()

    with trio.CancelScope(shield=True):
        try:
            await trio.to_thread.run_sync(asyncio.run, drop())
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise actors.StoreError(f"could not drop the schema {schema}: {error}") from None


def _without(url: str, *options: str) -> str:
    address, _, query = url.partition("?")
    return f"{address}?{urlencode([each for each in parse_qsl(query) if each[0] not in options])}"


class _Relay:
    """A loopback port that forwards to the server, except during an outage."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._links: set[trio.CancelScope] = set()
        self._down = False

    async def start(self, nursery: trio.Nursery) -> str:
        """The URL that leads through the relay."""
        parts = urlsplit(self._url)
        query = dict(parse_qsl(parts.query))
        credentials, at, address = parts.netloc.rpartition("@")
        host = unquote(parts.hostname or "") or query.get("host") or os.environ.get("PGHOST")
        if not host or "," in host + address:
            raise actors.ConfigError("an outage needs a database URL that names exactly one host")
        port = int(parts.port or query.get("port") or os.environ.get("PGPORT") or 5432)
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(
            trio.serve_listeners, functools.partial(self._link, host, port), listeners
        )
        netloc = f"{credentials}{at}127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        return _without(parts._replace(netloc=netloc).geturl(), "host", "port")

    async def outage(self, seconds: float) -> None:
        self._down = True
        try:
            for link in self._links:
                link.cancel()
            await trio.sleep(seconds)
        finally:
            self._down = False

    async def _link(self, host: str, port: int, client: trio.SocketStream) -> None:
        if self._down:
            return
        with trio.CancelScope() as link, suppress(OSError):
            self._links.add(link)
            if host.startswith("/"):
                server = await trio.open_unix_socket(f"{host}/.s.PGSQL.{port}")
            else:
                server = await trio.open_tcp_stream(host, port)
            async with server, trio.open_nursery() as nursery:
                nursery.start_soon(_forward, client, server, link)
                nursery.start_soon(_forward, server, client, link)
        self._links.discard(link)


async def _forward(
    source: trio.SocketStream, sink: trio.SocketStream, link: trio.CancelScope
) -> None:
    with suppress(trio.BrokenResourceError):
        async for data in source:
            await sink.send_all(data)
    link.cancel()
