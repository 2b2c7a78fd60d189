"""Running an operation inside a caller's own transaction, on the caller's own connection."""

import contextlib
import functools
import sqlite3
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import trio

from actors.model.errors import ConfigError, Contended, StoreError
from actors.store.drivers.bridge import run_on_callers_loop
from actors.store.drivers.postgres import errors as postgres_errors
from actors.store.drivers.sqlite import connection as sqlite_connection
from actors.store.sql.dialects import TABLES_SCHEMA, Dialect, Postgres, channel_of
from actors.store.sql.operation import Operation, Query
from actors.store.transaction import Transaction

T = TypeVar("T")

Work = Callable[[Transaction], Operation[T]]

_LOCATION = sqlite_connection.CALLERS_CONNECTION
_LONGEST_WAIT = 120.0
_MOST_TRIES = 20
_NOW_AND_SCHEMA = f"SELECT {{clock}}, {TABLES_SCHEMA}"


class _Psycopg(Postgres):
    def _placeholder(self, name: str, names: list[str]) -> str:
        names.append(name)
        return "%s"

    def _qualify(self, text: str) -> str:
        return super()._qualify(text.replace("%s", "\0")).replace("%", "%%").replace("\0", "%s")


@functools.lru_cache(maxsize=64)
def _dialect(kind: type[Postgres], schema: str | None) -> Postgres:
    return kind(schema)


def _is(connection: object, module: str, *names: str) -> bool:
    """Whether it is of one of a library's classes, without importing the library."""
    library = sys.modules.get(module)
    return library is not None and isinstance(connection, tuple(getattr(library, n) for n in names))


def _sqlite_brackets(connection: Any) -> tuple[list[str], list[str], list[str]]:
    """The statements to run before the work, after it, and after its failure."""
    if connection.in_transaction:
        # A write, so that the lock is waited for before anything is read.
        begin = ["SAVEPOINT actors", "UPDATE actors_meta SET version = version WHERE false"]
        return begin, ["RELEASE actors"], ["ROLLBACK TO actors", "RELEASE actors"]
    # Where an INSERT would open a transaction for the caller to commit, so do we.
    autocommit = (
        connection.isolation_level is None or getattr(connection, "autocommit", None) is True
    )
    return ["BEGIN IMMEDIATE"], ["COMMIT"] if autocommit else [], ["ROLLBACK"]


def _postgres_brackets(in_transaction: bool) -> tuple[list[str], list[str], list[str]]:
    if in_transaction:
        return ["SAVEPOINT actors"], ["RELEASE actors"], ["ROLLBACK TO actors", "RELEASE actors"]
    return ["BEGIN"], ["COMMIT"], ["ROLLBACK"]


def _bracketed(tx: Transaction, work: Work[T], begin: list[str], end: list[str]) -> Operation[T]:
    for statement in begin:
        yield statement, {}
    if tx.dialect.concurrent:
        [(tx.now, schema)] = yield _NOW_AND_SCHEMA, {"schema": tx.dialect.schema}
    else:
        tx.now = time.time()  # Now that the write lock is ours.
    result = yield from work(tx)
    tx.write_counts()
    if tx.dialect.concurrent and tx.wakeups:
        yield f"NOTIFY {channel_of(schema)}, 'caller {' '.join(sorted(tx.wakeups))}'", {}
    for statement in end:
        yield statement, {}
    return result


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, sqlite3.Error):
        return sqlite_connection.explain(error, _LOCATION)
    # A failure to serialize is for the caller to catch, since only they can start over.
    if isinstance(error, Exception) and getattr(error, "sqlstate", "40001") != "40001":
        return postgres_errors.explain(error, _LOCATION)
    return error


def _raise_unless_worth_retrying(error: BaseException, tries: int) -> None:
    explained = _explained(error)
    if not isinstance(explained, Contended) or tries == _MOST_TRIES:
        raise explained from (None if explained is error else error)


def run(connection: Any, schema: str | None, work: Work[T]) -> T:
    """On a sqlite3 or psycopg connection. A failure leaves its transaction as it was."""
    dialect: Dialect
    execute: Callable[[Query], Sequence[Any]]
    if isinstance(connection, sqlite3.Connection):
        if (own := connection.text_factory) is not str:
            connection.text_factory = str
            try:
                return run(connection, schema, work)
            finally:
                connection.text_factory = own
        dialect, execute = sqlite_connection.DIALECT, sqlite_connection.executor(connection)
        begin, end, undo = _sqlite_brackets(connection)
    elif _is(connection, "psycopg", "Connection"):
        from actors.store.drivers import psycopg_connection

        if connection.info.pipeline_status:
            raise ConfigError("enqueue_on needs its replies at once; call it outside the pipeline")
        dialect = _dialect(_Psycopg, schema)
        execute = psycopg_connection.executor(connection, dialect)
        idle = connection.info.transaction_status.name == "IDLE"
        begin, end, undo = _postgres_brackets(not (idle and connection.autocommit))
    else:
        raise ConfigError(
            f"enqueue_on takes a sqlite3 or psycopg 3 connection, not {type(connection).__name__}"
        )

    for tries in range(1, _MOST_TRIES + 1):
        try:
            tx = Transaction(dialect, time.time(), of_caller=True)
            return tx.run(_bracketed(tx, work, begin, end), execute)
        except BaseException as error:
            with contextlib.suppress(Exception):
                for statement in undo:
                    execute((statement, {}))
            _raise_unless_worth_retrying(error, tries)
    raise AssertionError


async def run_async(dialect: Dialect, connection: Any, work: Work[T]) -> T:
    """On an aiosqlite or asyncpg connection, of the same kind of database as `dialect`."""
    if not dialect.concurrent and _is(connection, "aiosqlite", "Connection"):
        begin, end, undo = _sqlite_brackets(connection)

        async def fetch(statement: str, values: Sequence[Any]) -> Sequence[Any]:
            async with connection.cursor() as cursor:
                cursor.row_factory = None
                await cursor.execute(statement, values)
                return list(await cursor.fetchall())

    elif dialect.concurrent and _is(connection, "asyncpg", "Connection"):
        begin, end, undo = _postgres_brackets(connection.is_in_transaction())

        async def fetch(statement: str, values: Sequence[Any]) -> Sequence[Any]:
            return list(await connection.fetch(statement, *values))

    else:
        library = "asyncpg" if dialect.concurrent else "aiosqlite"
        raise ConfigError(
            f"connection= takes an {library} connection to this client's database, "
            f"not {type(connection).__module__}.{type(connection).__name__}; "
            "for sqlite3 and psycopg, use actors.enqueue_on"
        )

    async def execute(query: Query) -> Sequence[Any]:
        return await fetch(*dialect.translate(query))

    async def transact() -> T:
        for tries in range(1, _MOST_TRIES + 1):
            try:
                tx = Transaction(dialect, time.time(), of_caller=True)
                return await tx.run_async(_bracketed(tx, work, begin, end), execute)
            except BaseException as error:
                with contextlib.suppress(Exception):
                    for statement in undo:
                        await execute((statement, {}))
                _raise_unless_worth_retrying(error, tries)
        raise AssertionError

    await trio.lowlevel.checkpoint_if_cancelled()
    with trio.CancelScope(shield=True, deadline=trio.current_time() + _LONGEST_WAIT):
        return await run_on_callers_loop(transact)
    raise StoreError(f"{_LOCATION}: the database did not answer in time")
