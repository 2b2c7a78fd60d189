"""Running statements on a caller's psycopg connection, however the caller has set it up."""

from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.rows import tuple_row

from actors.store.sql.dialects import Dialect
from actors.store.sql.operation import Query


class _Utf8Loader(Loader):
    def load(self, data: Buffer) -> str:
        return str(data, "utf-8")


def executor(
    connection: psycopg.Connection[Any], dialect: Dialect
) -> Callable[[Query], Sequence[Any]]:
    cursor = psycopg.Cursor(connection, row_factory=tuple_row)
    encoding = connection.info.encoding
    if encoding == "ascii":
        # SQL_ASCII means no encoding at all. psycopg then writes text as UTF-8 but reads it as
        # bytes, so a key that was read would not equal the key that was written.
        encoding = "utf-8"
        for text_type in ("text", "name"):
            cursor.adapters.register_loader(text_type, _Utf8Loader)

    def execute(query: Query) -> Sequence[Any]:
        statement, values = dialect.translate(query)
        # Behind a pooler, the next transaction may not find a prepared statement.
        cursor.execute(statement.encode(encoding), values, prepare=False)
        return cursor.fetchall() if cursor.description else []

    return execute
