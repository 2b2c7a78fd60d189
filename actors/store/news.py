"""News of jobs that have become ready, and of keys that are no longer held.

It keeps workers' outlooks up to date, so that they need not search the ready index for arrivals.
What a transaction notes (`Transaction.note_ready`, `freed_keys`) becomes one row, stamped with the
transaction's number. A reader keeps a bookmark of which transactions it has seen, so it also finds
one that commits long after it began.

On SQLite ids commit in order. So there new jobs need no row: they are those past the last id seen.
"""

import json
from collections.abc import Sequence, Set
from typing import NamedTuple

from actors.model.work import Ready
from actors.store.sql.operation import Operation, Query, repeatable
from actors.store.transaction import Transaction

KEPT_SECONDS = 30.0
"""A row stays at least this long after its commit."""

# Past these, looking at the ready index afresh costs less.
_MOST_ROWS, _MOST_NEW_JOBS = 5000, 20_000

_BOOKMARK = """
    SELECT {snapshot}, (SELECT max(id) FROM actors_jobs), {own_stamp},
        (SELECT max(id + 0) FROM actors_news WHERE stamp = {own_stamp})"""
_OF_OTHERS = """
    SELECT first_id, ready, freed FROM actors_news
    WHERE heard_by <> :worker AND (stamp <> :own OR id > :last_of_own)"""
_SINCE = f"""
    {_OF_OTHERS} AND stamp >= :first_unseen UNION ALL {_OF_OTHERS} AND stamp IN :under_way
    LIMIT {_MOST_ROWS}"""
_NEW_JOBS = f"""
    SELECT queue, task, rank, key, min(id), count(*), 0 FROM actors_jobs NOT INDEXED
    WHERE id > :newest AND id <= :newest + {_MOST_NEW_JOBS} AND state = 'pending'
    GROUP BY 1, 2, 3, 4 ORDER BY 5"""
# A database that was restored on another server has stamps from that one's future.
_OLD = "stamp < :oldest OR stamp > :first_unseen + 100000000"
_ANY_OLD = f"SELECT 1 FROM actors_news WHERE {_OLD} LIMIT 1"
_FORGET = f"""
    DELETE FROM actors_news WHERE id IN (
        SELECT id FROM actors_news WHERE {_OLD} LIMIT 5000 {{skip}}
    )"""


class News(NamedTuple):
    ready: Sequence[Ready] = ()
    freed: Set[str] = frozenset()
    """Keys. The empty one stands for a change that may concern any job."""


class Bookmark(NamedTuple):
    """A PostgreSQL snapshot, and the highest id. On SQLite no transaction is ever under way."""

    oldest: int
    first_unseen: int
    under_way: list[int]
    newest: int
    # The transaction that made it may write more news, as a test's never-ending one does.
    own: int
    last_of_own: int


def bookmark(tx: Transaction) -> Operation[Bookmark]:
    tx.write_counts()
    [(snapshot, newest, own, last_of_own)] = yield _BOOKMARK, {}
    oldest, first_unseen, under_way = snapshot.split(":")
    others = [int(each) for each in under_way.split(",") if each]
    if own and own < int(first_unseen):
        others.append(own)
    return Bookmark(int(oldest), int(first_unseen), others, newest or 0, own or 0, last_of_own or 0)


def read_since(tx: Transaction, last: Bookmark, worker: int) -> Operation[News | None]:
    """None if there is too much. Read a new bookmark first, so that nothing falls in between."""
    parameters = {**last._asdict(), "worker": worker}
    queries: list[Query] = [(_SINCE, parameters)]
    if not tx.dialect.concurrent:
        queries.append((_NEW_JOBS, parameters))
    rows, *new_jobs = yield queries
    if len(rows) == _MOST_ROWS:
        return None
    ready = [tuple.__new__(Ready, row) for each in new_jobs for row in each]
    freed: set[str] = set()
    for first_id, of_jobs, of_keys in rows:
        for *group, first, jobs, is_suspect in json.loads(of_jobs):
            ready.append(tuple.__new__(Ready, (*group, first or first_id, jobs, is_suspect)))
        freed.update(json.loads(of_keys))
    return News(ready, freed)


def follows(new: Bookmark, last: Bookmark, tx: Transaction) -> bool:
    """Whether `read_since` covers all between the two. A database can go back in time."""
    has_read_all_jobs = tx.dialect.concurrent or new.newest <= last.newest + _MOST_NEW_JOBS
    return new.first_unseen >= last.first_unseen and has_read_all_jobs


def any_before(tx: Transaction, mark: Bookmark) -> Operation[bool]:
    return bool((yield _ANY_OLD, mark._asdict()))


@repeatable
def forget_before(tx: Transaction, mark: Bookmark) -> Operation[None]:
    """Delete some of the rows that had been committed when the bookmark was made."""
    yield _FORGET, mark._asdict()
