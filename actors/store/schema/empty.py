"""Deleting all that is stored, as a framework does between tests."""

import re

from actors.store.schema.migrate import MIGRATIONS, read_version
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_ABOUT_THE_TABLES = ("actors_meta", "actors_migrations")
# So that SQLite gives out no id twice.
_REMEMBER_LAST_ID = """
    UPDATE actors_meta SET last_id = (SELECT max(id) FROM actors_jobs)
    WHERE last_id < (SELECT max(id) FROM actors_jobs)"""


def empty(tx: Transaction) -> Operation[None]:
    version = yield from read_version(tx)
    if version:
        yield _REMEMBER_LAST_ID, {}
    for number in range(1, version + 1):
        for table in re.findall(r"CREATE TABLE (\w+)", " ".join(MIGRATIONS[number].STATEMENTS)):
            if table not in _ABOUT_THE_TABLES:
                yield f"DELETE FROM {table}", {}
