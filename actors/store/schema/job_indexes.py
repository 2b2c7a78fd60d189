"""The indexes that upgrades add to `actors_jobs`, where PostgreSQL may build them afterwards.

Building one in the upgrade's transaction would stop every client for as long as it takes to read
the table. `drivers/postgres/indexing.py` builds them while the workers go on.
"""

import re

from actors.store.schema import version_2, version_3
from actors.store.schema.changes import filled_in
from actors.store.sql.dialects import TABLES_SCHEMA
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction

_MOST_BYTES_AT_ONCE = 16 * 2**20
# These cannot wait, since without them each claim would read the whole table.
_FOR_CLAIMS = "actors_ordered", "actors_running_unusual"


def _added_by_upgrades() -> dict[str, str]:
    """A unique index is not among them, since it does more than speed queries up."""
    statements = {}
    for change in (*version_2.STATEMENTS, *version_3.STATEMENTS):
        if not isinstance(change, str):
            continue
        if made := re.match(r"CREATE INDEX (\w+)\s+ON actors_jobs\b", change):
            statements[made[1]] = filled_in(change, "postgres")
        # One that was left for later may never have been built.
        elif dropped := re.match(r"DROP INDEX IF EXISTS (\w+)", change):
            statements.pop(dropped[1], None)
    return {name: text for name, text in statements.items() if name not in _FOR_CLAIMS}


STATEMENTS = _added_by_upgrades()

_JOBS = f"to_regclass(quote_ident({TABLES_SCHEMA}) || '.actors_jobs')"
BUILT = f"""
    SELECT (SELECT CAST(relname AS text) FROM pg_class WHERE oid = indexrelid) FROM pg_index
    WHERE indrelid = (SELECT {_JOBS}) AND indisvalid"""
_IS_OWNER = f"SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = (SELECT {_JOBS})"
_SIZE = f"SELECT pg_relation_size({_JOBS})"


def left_for_later(tx: Transaction) -> Operation[list[str]]:
    """The statements that an upgrade of these tables is to skip."""
    [(size,)] = yield _SIZE, {"schema": tx.dialect.schema}
    return list(STATEMENTS.values()) if size > _MOST_BYTES_AT_ONCE else []


@reads_clock_itself
def can_build_any(tx: Transaction) -> Operation[bool]:
    """Whether any is missing, and this role may add it."""
    schema = {"schema": tx.dialect.schema}
    built, [(is_owner,)] = yield [(BUILT, schema), (_IS_OWNER, schema)]
    return bool(is_owner and STATEMENTS.keys() - {name for (name,) in built})
