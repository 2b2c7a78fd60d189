"""Deleting all that is stored, as a framework does between tests."""

from actors.store.schema.migrate import VERSION, read_version
from actors.store.schema.tables import all_tables
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

# So that SQLite gives out no id twice.
_REMEMBER_LAST_ID = """
    UPDATE actors_meta SET last_id = (SELECT max(id) FROM actors_jobs)
    WHERE last_id < (SELECT max(id) FROM actors_jobs)"""


def empty(tx: Transaction) -> Operation[None]:
    if (yield from read_version(tx)) == VERSION:
        yield _REMEMBER_LAST_ID, {}
        yield [(f"DELETE FROM {x.name}", {}) for x in all_tables() if x.name != "actors_meta"]
