"""News of keys that may have a job to start, for workers that have set many held keys aside.

A transaction notes a key in `tx.key_news` when it makes one of its jobs ready, or lifts what held
it. That becomes one row, stamped with the transaction's number. A reader keeps a bookmark of which
transactions it has seen, so it also finds one that commits long after it began.
"""

import json
from typing import NamedTuple

from actors.store.sql.operation import Operation, repeatable
from actors.store.transaction import Transaction

KEPT_SECONDS = 30.0
"""A row stays at least this long after its commit."""

_BOOKMARK = "SELECT {snapshot}"
_SINCE = """
    SELECT news FROM actors_key_news WHERE stamp >= :first_unseen
    UNION ALL SELECT news FROM actors_key_news WHERE stamp IN :under_way"""
# A database that was restored on another server has stamps from that one's future.
_OLD = "stamp < :oldest OR stamp > :first_unseen + 100000000"
_ANY_OLD = f"SELECT 1 FROM actors_key_news WHERE {_OLD} LIMIT 1"
_FORGET = f"""
    DELETE FROM actors_key_news WHERE stamp IN (
        SELECT stamp FROM actors_key_news WHERE {_OLD} LIMIT 5000 {{skip}}
    )"""


class News(NamedTuple):
    task: str  # Empty for every task.
    key: str  # Empty for every key.
    rank: int


class Bookmark(NamedTuple):
    """A PostgreSQL snapshot. On SQLite no transaction is ever under way."""

    oldest: int
    first_unseen: int
    under_way: list[int]

    @classmethod
    def parse(cls, text: str) -> "Bookmark":
        oldest, first_unseen, under_way = text.split(":")
        return cls(int(oldest), int(first_unseen), [int(x) for x in under_way.split(",") if x])


def bookmark(tx: Transaction) -> Operation[Bookmark]:
    tx.write_counts()
    [(text,)] = yield _BOOKMARK, {}
    return Bookmark.parse(text)


def read_since(tx: Transaction, last: Bookmark) -> Operation[tuple[set[News], Bookmark]]:
    tx.write_counts()
    # The bookmark comes first, so what commits in between is read twice, and not never.
    [(text,)], rows = yield [(_BOOKMARK, {}), (_SINCE, last._asdict())]
    return {News(*each) for (news,) in rows for each in json.loads(news)}, Bookmark.parse(text)


def any_before(tx: Transaction, mark: Bookmark) -> Operation[bool]:
    return bool((yield _ANY_OLD, mark._asdict()))


@repeatable
def forget_before(tx: Transaction, mark: Bookmark) -> Operation[None]:
    """Delete some of the rows that had been committed when the bookmark was made."""
    yield _FORGET, mark._asdict()
