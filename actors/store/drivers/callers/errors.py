"""Turning each library's errors into the store's."""

import sqlite3

from actors.model.errors import ActorsError, StoreError
from actors.store.drivers.callers.adapter import is_a
from actors.store.drivers.postgres import errors as postgres_errors
from actors.store.drivers.sqlite import connection as sqlite_connection

LOCATION = sqlite_connection.CALLERS_CONNECTION
FAILED_TRANSACTION = (
    f"{LOCATION}: its transaction has already failed; roll it back first, with rollback() or by "
    "leaving its `with` block. To carry on after an error, put that statement in a savepoint"
)

_CANNOT_SERIALIZE = "40001"
_IN_FAILED_TRANSACTION = "25P02"


class _PostgresError(Exception):
    def __init__(self, error: BaseException) -> None:
        super().__init__(str(error))
        self.sqlstate = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def explained(error: BaseException) -> BaseException:
    """The store's error for a library's. Any other is returned as it is."""
    if is_a(error, "sqlalchemy.exc", "PendingRollbackError"):
        return StoreError(FAILED_TRANSACTION)
    # Django and SQLAlchemy raise errors of their own from the driver's.
    cause: BaseException | None = error
    while isinstance(cause, Exception) and not isinstance(cause, ActorsError):
        if isinstance(cause, sqlite3.Error):
            return sqlite_connection.explain(cause, LOCATION)
        if _is_from_postgres(cause):
            return _explain_postgres(_PostgresError(cause)) or error
        cause = cause.__cause__
    return error


def _is_from_postgres(error: Exception) -> bool:
    return (
        is_a(error, "psycopg", "Error")
        or is_a(error, "psycopg2", "Error")
        or is_a(error, "asyncpg", "PostgresError", "InterfaceError")
        or isinstance(error, ConnectionError)  # asyncpg lets these through.
    )


def _explain_postgres(error: _PostgresError) -> StoreError | None:
    if error.sqlstate == _CANNOT_SERIALIZE:
        return None  # That is for the caller to catch, since only they can start over.
    if error.sqlstate == _IN_FAILED_TRANSACTION:
        return StoreError(FAILED_TRANSACTION)
    return postgres_errors.explain(error, LOCATION)
