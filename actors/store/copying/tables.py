"""What there is to copy. It is read from the schema, so a new table or column comes along."""

import functools

from actors.store.schema.tables import Table, all_tables

JOBS = "actors_jobs"

LEFT_OUT = {
    "actors_meta": "each database has its own version, and ids.py carries the last id over",
    "actors_copies": "it is about the copy itself",
    "actors_receipts": "they are of connections to the source",
    "actors_news": "it only tells running workers what has changed",
    "actors_wakeups": "it only wakes running workers",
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


@functools.cache
def copied_tables() -> list[Table]:
    return [
        table._replace(types={column: _WIDEST[kind] for column, kind in table.types.items()})
        for table in all_tables()
        if table.name not in LEFT_OUT
    ]
