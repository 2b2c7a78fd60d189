"""Which adapter fits the object that a caller holds, and what to say when none does.

A library is never imported to find out: an object can only be of one that is loaded.
"""

import functools
import sqlite3
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from actors.model.errors import ConfigError
from actors.store.drivers.callers import frameworks, postgres, sqlite
from actors.store.drivers.callers.adapter import Adapter, is_a
from actors.store.drivers.callers.work import JoinedWork

T = TypeVar("T")

Adapt = Callable[[Any, str | None], Adapter]
Runner = Callable[[JoinedWork[T]], Awaitable[T]]

_BLOCKING = (
    "a connection of sqlite3, psycopg or psycopg2, SQLAlchemy's Session or Connection, "
    "or django.db.connection"
)
_ASYNC = (
    "a connection of aiosqlite, asyncpg or async psycopg, "
    "or SQLAlchemy's AsyncSession or AsyncConnection"
)

# Objects that give connections or belong to one, and how to get from each to the connection.
_NEAR_MISSES = [
    ("sqlalchemy", "Engine", "with engine.begin() as connection"),
    ("sqlalchemy", "Pool", "with engine.begin() as connection"),
    ("sqlalchemy.orm", "sessionmaker", "with Session.begin() as session"),
    ("sqlalchemy.orm", "SessionTransaction", "transaction.session"),
    ("sqlalchemy.ext.asyncio", "AsyncEngine", "async with engine.begin() as connection"),
    ("sqlalchemy.ext.asyncio", "async_sessionmaker", "async with Session.begin() as session"),
    ("asyncpg", "Pool", "async with pool.acquire() as connection, connection.transaction()"),
    ("psycopg_pool", "ConnectionPool", "with pool.connection() as connection"),
    ("psycopg_pool", "AsyncConnectionPool", "async with pool.connection() as connection"),
    ("psycopg2.pool", "AbstractConnectionPool", "connection = pool.getconn()"),
    ("django.db", "ConnectionHandler", 'django.db.connections["default"]'),
    ("django.db.backends.utils", "CursorWrapper", "django.db.connection"),
    ("sqlite3", "Cursor", "cursor.connection"),
    ("psycopg", "Cursor", "cursor.connection"),
    ("psycopg", "AsyncCursor", "cursor.connection"),
    ("psycopg2.extensions", "cursor", "cursor.connection"),
]


def adapt(connection: Any, schema: str | None) -> Adapter:
    if isinstance(connection, sqlite3.Connection):
        return sqlite.adapt(connection)
    if adapt_it := _find_blocking(connection):
        return adapt_it(connection, schema)
    if _find_async(connection):
        raise ConfigError(
            f"{_name(connection)} is async, and this call blocks; write "
            "`await actors.aio.enqueue_on(connection, calls)`, or give it to a client of "
            "actors.aio.open_client or actors.open_client"
        )
    raise _refusal(connection, _BLOCKING)


def async_runner(connection: Any) -> Runner[Any]:
    if runner := _find_async(connection):
        return runner
    if is_blocking(connection):
        raise ConfigError(
            f"{_name(connection)} blocks, and this call is async; write "
            "`actors.enqueue_on(connection, calls)` with no await, in the thread that uses the "
            f"connection, or give {_ASYNC}"
        )
    raise _refusal(connection, _ASYNC)


def is_blocking(connection: Any) -> bool:
    return isinstance(connection, sqlite3.Connection) or bool(_find_blocking(connection))


def _find_blocking(connection: Any) -> Adapt | None:
    if is_a(connection, "psycopg", "Connection"):
        return postgres.adapt_psycopg
    if is_a(connection, "psycopg2.extensions", "connection"):
        return postgres.adapt_psycopg2
    if is_a(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        return frameworks.adapt_sqlalchemy_session
    if is_a(connection, "sqlalchemy", "Connection"):
        return frameworks.adapt_sqlalchemy
    if is_a(connection, "django.db.backends.base.base", "BaseDatabaseWrapper"):
        return frameworks.adapt_django
    if is_a(connection, "django.utils.connection", "ConnectionProxy") and hasattr(
        connection, "ops"
    ):
        return frameworks.adapt_django
    return None


def _find_async(connection: Any) -> Runner[Any] | None:
    if is_a(connection, "asyncpg", "Connection"):  # True of a pool's connections too.
        return lambda joined: joined.run_async(postgres.adapt_asyncpg(connection, joined.schema))
    if is_a(connection, "psycopg", "AsyncConnection"):
        return lambda joined: joined.run_async(
            postgres.adapt_async_psycopg(connection, joined.schema)
        )
    if is_a(connection, "aiosqlite", "Connection"):
        return functools.partial(_run_in_aiosqlite, connection)
    if is_a(connection, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        connection = connection()  # Here, since its scope is usually the calling task.
    if is_a(connection, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection"):
        return functools.partial(connection.run_sync, _run_blocking)
    return None


async def _run_in_aiosqlite(connection: Any, joined: JoinedWork[T]) -> T:
    joined.is_in_thread = True
    # It has no public way to run a function in its thread, and one hop is far cheaper than many.
    result: T = await connection._execute(_run_blocking, connection._conn, joined)
    return result


def _run_blocking(connection: Any, joined: JoinedWork[T]) -> T:
    return joined.run(adapt(connection, joined.schema))


def _refusal(connection: object, wanted: str) -> ConfigError:
    for module, name, spelling in _NEAR_MISSES:
        if is_a(connection, module, name):
            return ConfigError(
                f"{_name(connection)} has no transaction for a job to join; "
                f"give what you get from `{spelling}`"
            )
    return ConfigError(f"give {wanted}, not {_name(connection)}")


def _name(connection: object) -> str:
    """Never its repr, which may show a password."""
    kind = type(connection)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
