"""What there is to copy. It is read from the schema, so a new table or column comes along."""

import functools
import sqlite3
from contextlib import closing
from typing import NamedTuple

from actors.store.schema import version_1
from actors.store.schema.migrate import MIGRATIONS

JOBS = "actors_jobs"

LEFT_OUT = {
    "actors_meta": "each database has its own version, and ids.py carries the last id over",
    "actors_migrations": "each database has its own version",
    "actors_copies": "it is about the copy itself",
    "actors_receipts": "they are of connections to the source",
    "actors_key_news": "it only tells running workers what has changed",
    "actors_preemptions": "they lapse with the workers that made them",
}

# For each declared type, one that holds all of its values.
_WIDEST = {
    "smallint": "bigint",
    "integer": "bigint",
    "bigint": "bigint",
    "double precision": "double precision",
    "text": "text",
}


class Table(NamedTuple):
    name: str
    types: dict[str, str]
    """Of each column, in order."""
    key: list[str]
    """The primary key's columns. A copy goes on from the last key that it stored."""
    gives_ids: bool
    """Whether the database numbers its rows."""


@functools.cache
def copied_tables() -> list[Table]:
    """Both databases get their tables from the same statements, so SQLite can speak for both."""
    with closing(sqlite3.connect(":memory:")) as model:
        for migration in MIGRATIONS.values():
            for statement in migration.STATEMENTS:
                model.execute(statement.format_map(version_1.FRAGMENTS["sqlite"]))
        made = model.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
        return [
            _describe(model, name, statement)
            for name, statement in made
            if name.startswith("actors_") and name not in LEFT_OUT
        ]


def _describe(model: sqlite3.Connection, name: str, statement: str) -> Table:
    columns = model.execute("SELECT name, type, pk FROM pragma_table_info(?)", [name]).fetchall()
    types = {column: _WIDEST[declared.lower()] for column, declared, _ in columns}
    key = [column for column, _, place in sorted(columns, key=lambda each: each[2]) if place]
    assert key, f"{name} needs a primary key to be copied, or a place in LEFT_OUT"
    return Table(name, types, key, name == JOBS or "AUTOINCREMENT" in statement)
