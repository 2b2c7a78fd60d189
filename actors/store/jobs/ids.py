"""Job ids, which ascend and are never used twice."""

from collections.abc import Sequence

from actors.store.schema.migrate import check_version
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

# Both read the schema's version too, since a caller's own connection gets no other check.
_FROM_SEQUENCE = """
    SELECT (SELECT version FROM actors_meta), min(id),
        CASE WHEN max(id) - min(id) >= :count THEN array_agg(id) END
    FROM (
        SELECT nextval((SELECT CAST(pg_get_serial_sequence(:table, 'id') AS regclass))) AS id
        FROM generate_series(1, CAST(:count AS bigint))
    ) AS reserved"""
_HIGHEST = """
    SELECT version, max(last_id, coalesce((SELECT max(id) FROM actors_jobs), 0)) FROM actors_meta"""


def reserve_ids(tx: Transaction, count: int) -> Operation[Sequence[int]]:
    ids: Sequence[int]
    if tx.dialect.concurrent:
        table = tx.dialect.full_name("actors_jobs")
        [(version, first, scattered)] = yield _FROM_SEQUENCE, {"table": table, "count": count}
        ids = scattered or range(first, first + count)
    else:
        [(version, highest)] = yield _HIGHEST, {}
        ids = range(highest + 1, highest + 1 + count)
    check_version(version)
    return ids
