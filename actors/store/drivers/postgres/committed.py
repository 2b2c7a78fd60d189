"""Wakeups from callers' own transactions, which must not `NOTIFY`.

A `NOTIFY` holds a server-wide lock through its commit, so that no two commits share a sync, and it
forbids two-phase commit. So such a transaction leaves a row with its id, and workers often ask
which of those have been committed since the snapshot of their last look. That writes nothing, and
passes over no older row.
"""

from actors.store.sql.operation import Operation, Query, repeatable
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

SOURCES = {"actors_wakeups": "topics", "actors_inbox": f"'{Topic.INBOX}'"}
"""Tables with an index on `stamp`, the writer's transaction; and SQL for the topics of a row."""

_LEAVE = """
    INSERT INTO actors_wakeups (stamp, topics) VALUES (txid_current(), :topics)
    ON CONFLICT DO NOTHING"""

_NOW, _THEN = "txid_current_snapshot()", "CAST(:since AS txid_snapshot)"
# The upper bound leaves out rows that were restored from another server, with ids of its future.
_BEGUN_SINCE = f"stamp >= txid_snapshot_xmax({_THEN}) AND stamp < txid_snapshot_xmax({_NOW})"
_WERE_UNDER_WAY = f"stamp = ANY(ARRAY(SELECT txid_snapshot_xip({_THEN})))"
_NEW_TOPICS = " UNION ".join(
    f"SELECT {topics} FROM {table} WHERE {condition}"
    for table, topics in SOURCES.items()
    for condition in (_BEGUN_SINCE, _WERE_UNDER_WAY)
)
_LOOK = f"SELECT CAST({_NOW} AS text), array_to_string(ARRAY({_NEW_TOPICS}), ' ')"

_BATCH = 5000
# Every worker has had time to look at a row that lies so many transactions back.
_OLD = f"SELECT stamp FROM actors_wakeups WHERE stamp < txid_snapshot_xmin({_NOW}) - 1000"
_DELETE_OLD = f"""
    DELETE FROM actors_wakeups WHERE stamp = ANY(ARRAY({_OLD} LIMIT {_BATCH} {{skip}}))
    RETURNING 1"""


def leave_wakeups(tx: Transaction) -> None:
    if tx.wakeups:
        tx.defer(_LEAVE, {"topics": " ".join(sorted(tx.wakeups))})


def look(since: str | None) -> Query:
    """Gives the snapshot for the next look, and the topics, with spaces between them."""
    return _LOOK, {"since": since}


@repeatable
def delete_old(tx: Transaction) -> Operation[bool]:
    """Returns whether there may be more."""
    return len((yield _DELETE_OLD, {})) >= _BATCH
