"""A job's tags, and the count of its replays from the start, are columns and no longer headers."""

import json

from actors.store.schema.changes import Change
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_PAGE = """
    SELECT id, headers FROM actors_jobs WHERE id > :after AND headers LIKE :pattern
    ORDER BY id LIMIT 5000"""
_SAVE = """
    UPDATE actors_jobs SET headers = r.headers, tags = r.tags, resets = r.resets
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end}"""


def _split(text: str) -> tuple[str | None, str | None, str | None]:
    headers = json.loads(text)
    tags, restarts = headers.pop("actors-tags", None), headers.pop("actors-restarts", None)
    resets = json.dumps({"restarts": int(restarts)}) if restarts else None
    return json.dumps(headers) if headers else None, tags, resets


def _move_out_of_headers(tx: Transaction) -> Operation[None]:
    after = 0
    while page := (yield _PAGE, {"after": after, "pattern": '%"actors-%'}):
        rows = [(job, *_split(text)) for job, text in page]
        tx.defer(_SAVE, {"rows": Rows.of("id headers tags resets", rows)})
        after = page[-1][0]


CHANGES: list[Change] = [
    "ALTER TABLE actors_jobs ADD COLUMN tags text",
    "ALTER TABLE actors_jobs ADD COLUMN resets text",  # See model/resets.py.
    _move_out_of_headers,
]
