"""The adapter for sqlite3, which aiosqlite, Django and SQLAlchemy are built on too."""

import functools
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from actors.store.drivers.callers.adapter import SAVEPOINT, Adapter, Brackets
from actors.store.sql.dialects import Sqlite
from actors.store.sql.operation import Query

DIALECT = Sqlite()

# It begins with a write, so that the lock is waited for before anything is read.
_SAVEPOINT = SAVEPOINT._replace(
    begin=[*SAVEPOINT.begin, "UPDATE actors_meta SET version = version WHERE false"]
)
_COMMITTED_AT_ONCE = Brackets(["BEGIN IMMEDIATE"], ["COMMIT"], ["ROLLBACK"])
_LEFT_OPEN = _COMMITTED_AT_ONCE._replace(end=[])
_SAVEPOINT_STATEMENTS = frozenset([*_SAVEPOINT.begin, *_SAVEPOINT.end])


def brackets(connection: Any) -> Brackets:
    if connection.in_transaction:
        return _SAVEPOINT
    if connection.isolation_level is None or getattr(connection, "autocommit", None) is True:
        return _COMMITTED_AT_ONCE
    # An INSERT would open a transaction here for the caller to commit, and so do we.
    return _LEFT_OPEN


def adapt(connection: sqlite3.Connection) -> Adapter:
    cursor = connection.cursor()
    cursor.row_factory = None

    def execute(query: Query) -> Sequence[Any]:
        if query[0] in _SAVEPOINT_STATEMENTS:  # Half of an enqueue's, with nothing to translate.
            cursor.execute(query[0])
            return ()
        return cursor.execute(*DIALECT.translate(query)).fetchall()

    if connection.text_factory is str:
        return Adapter(DIALECT, brackets(connection), execute)
    return Adapter(DIALECT, brackets(connection), functools.partial(_as_str, connection, execute))


def _as_str(
    connection: sqlite3.Connection, execute: Callable[[Query], Sequence[Any]], query: Query
) -> Sequence[Any]:
    callers_factory, connection.text_factory = connection.text_factory, str
    try:
        return execute(query)
    finally:
        connection.text_factory = callers_factory
