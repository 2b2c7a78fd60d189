"""The adapters for Django and SQLAlchemy, which wrap a driver's connection and open it late."""

from collections.abc import Sequence
from typing import Any

from actors.model.errors import ConfigError, StoreError
from actors.store.drivers.callers import postgres, sqlite
from actors.store.drivers.callers.adapter import Adapter, is_a
from actors.store.drivers.callers.errors import FAILED_TRANSACTION
from actors.store.sql.dialects import Dialect
from actors.store.sql.operation import Query


def adapt_django(connection: Any, schema: str | None) -> Adapter:
    if connection.vendor not in ("sqlite", "postgresql"):
        raise ConfigError(f"jobs are kept in SQLite or PostgreSQL, not {connection.display_name}")
    if connection.needs_rollback:
        raise StoreError(FAILED_TRANSACTION)
    # As before any query, Django checks the connection's health and its thread, or connects.
    connection.cursor().close()
    inner = connection.connection
    with connection.wrap_database_errors:
        if connection.vendor == "sqlite":
            driver = sqlite.adapt(inner)
        elif is_a(inner, "psycopg", "Connection"):
            driver = postgres.adapt_psycopg(inner, schema)
        else:
            driver = postgres.adapt_psycopg2(inner, schema)

    def execute(query: Query) -> Sequence[Any]:
        # Django replaces a broken connection only if it has seen the error.
        with connection.wrap_database_errors:
            return driver.execute(query)

    return Adapter(driver.dialect, driver.brackets, execute)


def adapt_sqlalchemy_session(session: Any, schema: str | None) -> Adapter:
    from sqlalchemy.exc import UnboundExecutionError

    try:
        connection = session.connection()
    except UnboundExecutionError:
        raise ConfigError(
            "this session has no one engine; pass the connection to the jobs' database, "
            'as in session.connection(bind_arguments={"bind": engine})'
        ) from None
    return adapt_sqlalchemy(connection, schema)


def adapt_sqlalchemy(connection: Any, schema: str | None) -> Adapter:
    """Statements go through SQLAlchemy, so that it knows of the transaction and of a lost link."""
    if not connection.in_transaction():
        connection.begin()  # Now, since a listener may answer it with a BEGIN of its own.
    pooled, driver = connection.connection, connection.dialect.driver
    dialect: Dialect
    if driver == "pysqlite":
        dialect, brackets = sqlite.DIALECT, sqlite.brackets(pooled.driver_connection)
    elif driver == "aiosqlite":  # Only the sqlite3 connection inside it tells of `autocommit`.
        dialect, brackets = sqlite.DIALECT, sqlite.brackets(pooled.driver_connection._conn)
    elif driver in ("psycopg", "psycopg2"):
        dialect = postgres.psycopg_dialect(schema)
        brackets = postgres.psycopg_brackets(pooled.driver_connection)
    elif driver == "asyncpg":
        # asyncpg itself hears of SQLAlchemy's transaction only with the first statement.
        begun = pooled.driver_connection.is_in_transaction()
        dialect = postgres.asyncpg_dialect(schema)
        brackets = postgres.brackets(in_transaction=begun or not pooled.dbapi_connection.autocommit)
    else:
        raise ConfigError(
            f"SQLAlchemy's {connection.dialect.name}+{driver} is not supported; use sqlite, "
            "sqlite+aiosqlite, postgresql+psycopg, postgresql+psycopg2 or postgresql+asyncpg"
        )

    def execute(query: Query) -> Sequence[Any]:
        statement, values = dialect.translate(query)
        result = connection.exec_driver_sql(statement, tuple(values))
        return list(map(tuple, result)) if result.returns_rows else []

    return Adapter(dialect, brackets, execute)
