"""Carrying over the highest ids, so that the target gives out none that the source ever did."""

from collections.abc import Mapping

from actors.store.copying.tables import JOBS, copied_tables
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_SEQUENCE = "CAST(pg_get_serial_sequence(:table, 'id') AS regclass)"
_LAST_IN_SEQUENCE = f"SELECT pg_sequence_last_value({_SEQUENCE})"
_SET_SEQUENCE = f"SELECT setval({_SEQUENCE}, :id)"
_LAST_JOB = "SELECT last_id FROM actors_meta"
_SET_LAST_JOB = "UPDATE actors_meta SET last_id = :id"
_LAST_ON_SQLITE = "SELECT max(seq) FROM sqlite_sequence WHERE name = :table"
_SET_ON_SQLITE = [
    "DELETE FROM sqlite_sequence WHERE name = :table",
    "INSERT INTO sqlite_sequence VALUES (:table, :id)",
]


def read_highest(tx: Transaction) -> Operation[dict[str, int]]:
    """By table. The rows that had these ids may be long gone."""
    highest = {}
    for table in (each.name for each in copied_tables() if each.gives_ids):
        on_sqlite = _LAST_JOB if table == JOBS else _LAST_ON_SQLITE
        counter = _LAST_IN_SEQUENCE if tx.dialect.concurrent else on_sqlite
        [(given,)], [(stored,)] = yield [
            (counter, {"table": tx.dialect.full_name(table)}),
            (f"SELECT max(id) FROM {table}", {}),
        ]
        highest[table] = max(given or 0, stored or 0)
    return highest


def skip_past(tx: Transaction, highest: Mapping[str, int]) -> Operation[None]:
    own = yield from read_highest(tx)
    for table, last in highest.items():
        if last := max(last, own[table]):
            on_sqlite = [_SET_LAST_JOB] if table == JOBS else _SET_ON_SQLITE
            for statement in [_SET_SEQUENCE] if tx.dialect.concurrent else on_sqlite:
                yield statement, {"table": tx.dialect.full_name(table), "id": last}
