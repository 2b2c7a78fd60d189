"""SQLite's side of a transaction: plain blocking code, run in whichever thread owns it."""

import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from actors.rules.errors import Rejected, StoreAway, StoreError
from actors.store import schema
from actors.store.driver import Work
from actors.store.sql import Query, Sqlite, drive
from actors.store.transaction import Transaction

T = TypeVar("T")

DIALECT = Sqlite()


def explain(error: sqlite3.Error, location: str) -> StoreError:
    code = (getattr(error, "sqlite_errorcode", None) or 0) & 0xFF
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
        return StoreAway(f"{location}: the database is locked by another connection")
    if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError):
        return Rejected(f"{location}: {error}")
    if str(error).startswith("no such table: actors_"):
        return StoreError(f"{location}: {schema.NO_TABLES}")
    return StoreError(f"{location}: {error}")


def executor(connection: sqlite3.Connection) -> Callable[[Query], Sequence[Any]]:
    cursor = connection.cursor()
    cursor.row_factory = None
    return lambda query: cursor.execute(*DIALECT.translate(query)).fetchall()


def transact(
    connection: sqlite3.Connection, work: Work[T], clock: Callable[[], float], *, write: bool
) -> T:
    # A transaction that begins by reading cannot wait for the write lock later.
    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    try:
        result = drive(work(Transaction(DIALECT, clock())), executor(connection))
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
    return result
