"""SQLite's side of a transaction: plain blocking code, run in whichever thread owns it."""

import contextlib
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from actors.model.errors import Rejected, StoreAway, StoreError, StoreLost
from actors.store.copying import marks
from actors.store.drivers.driver import Committed, Work
from actors.store.schema import migrate
from actors.store.sql.dialects import OwnSqlite
from actors.store.sql.operation import Query
from actors.store.transaction import Transaction

DIALECT = OwnSqlite()

CALLERS_CONNECTION = "the caller's connection"
LOCKED = "the database is locked by another connection"

_OLDEST_VERSION = (3, 35, 0)  # The first with RETURNING.
_NO_JSON = "this Python's SQLite was built without JSON functions; use one with 3.38 or later"
_BEGIN_IMMEDIATE = (
    "begin it with BEGIN IMMEDIATE (in Django, put "
    '"transaction_mode": "IMMEDIATE" in the database\'s OPTIONS)'
)


def _too_old() -> str | None:
    if sqlite3.sqlite_version_info >= _OLDEST_VERSION:
        return None
    return (
        f"this Python has SQLite {sqlite3.sqlite_version}, and actors needs 3.35 or later; "
        "use a newer build of Python, or PostgreSQL"
    )


def check_library(location: str) -> None:
    """Refuse a SQLite that cannot run our SQL, before any file is touched."""
    if reason := _too_old():
        raise StoreError(f"{location}: {reason}")
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute("SELECT * FROM json_each('[]')")
        except sqlite3.Error as error:
            raise explain(error, location) from None


def explain(error: sqlite3.Error, location: str) -> StoreError:
    if reason := _too_old():
        return StoreError(f"{location}: {reason}")
    if str(error).startswith(("no such table: json_", "no such function: json_")):
        return StoreError(f"{location}: {_NO_JSON}")
    extended_code = getattr(error, "sqlite_errorcode", None) or 0
    code = extended_code & 0xFF
    # Our own writes all begin with BEGIN IMMEDIATE.
    if location == CALLERS_CONNECTION and extended_code == sqlite3.SQLITE_BUSY_SNAPSHOT:
        return StoreAway(
            f"{location}: its transaction began by reading, and cannot write because another "
            f"connection has written since; {_BEGIN_IMMEDIATE}"
        )
    if location == CALLERS_CONNECTION and code == sqlite3.SQLITE_BUSY:
        return StoreAway(
            f"{location}: {LOCKED}. Either the connection's timeout ran out, or its transaction "
            f"began by reading and so cannot wait for the lock; if so, {_BEGIN_IMMEDIATE}"
        )
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
        return StoreAway(f"{location}: {LOCKED}")
    if extended_code == sqlite3.SQLITE_CONSTRAINT_TRIGGER and marks.is_refusal(error):
        return StoreLost(f"{location}: {error}")
    if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError):
        return Rejected(f"{location}: {error}")
    if str(error).startswith("no such table: actors_"):
        return migrate.NoTables.at(location)
    return StoreError(f"{location}: {error}")


Fetch = Callable[[sqlite3.Cursor], Sequence[Any]]


def executor(
    connection: sqlite3.Connection, fetch: Fetch = sqlite3.Cursor.fetchall
) -> Callable[[Query], Sequence[Any]]:
    cursor = connection.cursor()
    cursor.row_factory = None
    return lambda query: fetch(cursor.execute(*DIALECT.translate(query)))


def transact(
    connection: sqlite3.Connection, work: Work, clock: Callable[[], float], *, write: bool
) -> Committed:
    # A transaction that begins by reading cannot wait for the write lock later.
    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    return run_and_commit(connection, work, clock)


def run_and_commit(
    connection: sqlite3.Connection,
    work: Work,
    clock: Callable[[], float],
    fetch: Fetch = sqlite3.Cursor.fetchall,
) -> Committed:
    """The rest of a transaction that has begun."""
    tx = Transaction(DIALECT, clock())
    try:
        result = tx.run(work(tx), executor(connection, fetch))
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
    return Committed(result, tx.effects())
