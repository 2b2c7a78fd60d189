"""Today's tables, as the migrations leave them."""

import functools
import sqlite3
from contextlib import closing
from typing import NamedTuple

from actors.store.schema.migrate import migrate
from actors.store.sql.dialects import Sqlite
from actors.store.transaction import Transaction


class Table(NamedTuple):
    name: str
    types: dict[str, str]
    """Of each column, in order, as declared."""
    key: list[str]
    """The primary key's columns."""
    gives_ids: bool
    """Whether the database numbers its rows."""


@functools.cache
def all_tables() -> list[Table]:
    """Both databases get the same ones, so a SQLite database in memory can speak for both."""
    with closing(sqlite3.connect(":memory:")) as model:
        dialect = Sqlite()
        tx = Transaction(dialect, 0.0)
        tx.run(migrate(tx), lambda query: model.execute(*dialect.translate(query)).fetchall())
        made = model.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
        return [_describe(model, name, sql) for name, sql in made if name.startswith("actors_")]


def _describe(model: sqlite3.Connection, name: str, statement: str) -> Table:
    columns = model.execute("SELECT name, type, pk FROM pragma_table_info(?)", [name]).fetchall()
    types = {column: declared.lower() for column, declared, _ in columns}
    key = [column for column, _, place in sorted(columns, key=lambda each: each[2]) if place]
    return Table(name, types, key, name == "actors_jobs" or "AUTOINCREMENT" in statement)
