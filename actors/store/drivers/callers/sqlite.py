"""The adapter for sqlite3, which aiosqlite, Django and SQLAlchemy are built on too."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from actors.store.drivers.callers.adapter import SAVEPOINT, Adapter, Brackets
from actors.store.drivers.sqlite.connection import DIALECT, executor
from actors.store.sql.operation import Query

# It begins with a write, so that the lock is waited for before anything is read.
_SAVEPOINT = SAVEPOINT._replace(
    begin=[*SAVEPOINT.begin, "UPDATE actors_meta SET version = version WHERE false"]
)
_COMMITTED_AT_ONCE = Brackets(["BEGIN IMMEDIATE"], ["COMMIT"], ["ROLLBACK"])
_LEFT_OPEN = _COMMITTED_AT_ONCE._replace(end=[])


def brackets(connection: Any) -> Brackets:
    if connection.in_transaction:
        return _SAVEPOINT
    if connection.isolation_level is None or getattr(connection, "autocommit", None) is True:
        return _COMMITTED_AT_ONCE
    # An INSERT would open a transaction here for the caller to commit, and so do we.
    return _LEFT_OPEN


def adapt(connection: sqlite3.Connection) -> Adapter:
    execute = executor(connection)
    callers_factory = connection.text_factory

    def execute_reading_str(query: Query) -> Sequence[Any]:
        connection.text_factory = str
        try:
            return execute(query)
        finally:
            connection.text_factory = callers_factory

    return Adapter(
        DIALECT, brackets(connection), execute if callers_factory is str else execute_reading_str
    )
