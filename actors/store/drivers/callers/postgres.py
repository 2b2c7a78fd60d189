"""The adapters for PostgreSQL's libraries. Each works however the caller has set it up."""

import functools
from collections.abc import Sequence
from typing import Any

from actors.model.errors import ConfigError
from actors.store.drivers.callers.adapter import SAVEPOINT, Adapter, AsyncAdapter, Brackets
from actors.store.sql.dialects import Postgres
from actors.store.sql.operation import Query

_COMMITTED_AT_ONCE = Brackets(["BEGIN"], ["COMMIT"], ["ROLLBACK"])
_IDLE = 0  # libpq's status for a connection that is in no transaction.


class _Psycopg(Postgres):
    def _placeholder(self, name: str, names: list[str]) -> str:
        names.append(name)
        return "%s"

    def _finish(self, text: str) -> str:
        return super()._finish(text.replace("%s", "\0")).replace("%", "%%").replace("\0", "%s")


psycopg_dialect = functools.lru_cache(maxsize=64)(_Psycopg)
asyncpg_dialect = functools.lru_cache(maxsize=64)(Postgres)


def brackets(*, in_transaction: bool) -> Brackets:
    return SAVEPOINT if in_transaction else _COMMITTED_AT_ONCE


def psycopg_brackets(connection: Any) -> Brackets:
    """For psycopg 2 and 3, which unless in autocommit begin a transaction at any statement."""
    return brackets(
        in_transaction=not connection.autocommit or connection.info.transaction_status != _IDLE
    )


def adapt_psycopg(connection: Any, schema: str | None) -> Adapter:
    from psycopg import Cursor

    dialect = psycopg_dialect(schema)
    cursor, encoding = _plain_cursor(Cursor, connection)

    def execute(query: Query) -> Sequence[Any]:
        statement, values = dialect.translate(query)
        # Behind a pooler, the next transaction may not find a prepared statement.
        cursor.execute(statement.encode(encoding), values, prepare=False)
        return cursor.fetchall() if cursor.pgresult.nfields else []

    return Adapter(dialect, psycopg_brackets(connection), execute)


def adapt_async_psycopg(connection: Any, schema: str | None) -> AsyncAdapter:
    from psycopg import AsyncCursor

    dialect = psycopg_dialect(schema)
    cursor, encoding = _plain_cursor(AsyncCursor, connection)

    async def execute(query: Query) -> Sequence[Any]:
        statement, values = dialect.translate(query)
        await cursor.execute(statement.encode(encoding), values, prepare=False)
        return await cursor.fetchall() if cursor.pgresult.nfields else []

    return AsyncAdapter(dialect, psycopg_brackets(connection), execute)


def _plain_cursor(cursor_class: type[Any], connection: Any) -> tuple[Any, str]:
    """A psycopg 3 cursor that gives tuples and `str`, and the encoding for its statements."""
    from psycopg.rows import tuple_row

    if connection.info.pipeline_status:
        raise ConfigError("enqueueing needs its replies at once; do it outside the pipeline")
    cursor = cursor_class(connection, row_factory=tuple_row)
    if (encoding := connection.info.encoding) != "ascii":
        return cursor, encoding
    # SQL_ASCII means no encoding at all. psycopg then writes text as UTF-8 but reads it as
    # bytes, so a key that was read would not equal the key that was written.
    for text_type in ("text", "name"):
        cursor.adapters.register_loader(text_type, _utf8_loader())
    return cursor, "utf-8"


@functools.cache
def _utf8_loader() -> type[Any]:
    from psycopg.adapt import Loader

    class Utf8Loader(Loader):
        def load(self, data: Any) -> str:
            return str(data, "utf-8")

    return Utf8Loader


def adapt_psycopg2(connection: Any, schema: str | None) -> Adapter:
    from psycopg2 import extensions

    dialect = psycopg_dialect(schema)
    cursor = connection.cursor(cursor_factory=extensions.cursor)
    if psycopg_brackets(connection) is _COMMITTED_AT_ONCE:
        # Even in autocommit, `with connection:` is a transaction. Only a statement reveals it.
        cursor.execute("SELECT 1")

    def execute(query: Query) -> Sequence[Any]:
        cursor.execute(*dialect.translate(query))
        return cursor.fetchall() if cursor.description else []

    return Adapter(dialect, psycopg_brackets(connection), execute)


def adapt_asyncpg(connection: Any, schema: str | None) -> AsyncAdapter:
    dialect = asyncpg_dialect(schema)

    async def execute(query: Query) -> Sequence[Any]:
        statement, values = dialect.translate(query)
        rows: Sequence[Any] = await connection.fetch(statement, *values)
        return rows

    return AsyncAdapter(dialect, brackets(in_transaction=connection.is_in_transaction()), execute)
