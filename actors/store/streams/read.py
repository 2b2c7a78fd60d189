"""Reading streams, for many readers at once."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.streams.head import Head
from actors.store.transaction import Transaction

PAGE_ITEMS = 1000
_PAGE_BYTES = 2**20

# One statement, so that a head and its job are of the same moment.
_HEADS = """
    SELECT id, created_at, token, finished_at IS NOT NULL,
        (SELECT head FROM actors_streams s WHERE s.job_id = j.id)
    FROM actors_jobs j WHERE id IN :ids"""
_OF_FIRST = """(
    SELECT %s FROM actors_stream_items WHERE job_id = :id AND number > :after
    ORDER BY number LIMIT 1)"""
_PAGE = f"""
    SELECT number, step, resets_from, value FROM actors_stream_items
    WHERE job_id = :id AND number > :after AND number <= :last
        AND number < {_OF_FIRST % "number"} + :limit
        AND bytes_so_far <= {_OF_FIRST % "bytes_so_far"} + {_PAGE_BYTES}
    ORDER BY number"""


class Position(NamedTuple):
    job_id: int
    after: int
    created_by: float = math.inf  # As in a `JobRef`.


class Page(NamedTuple):
    items: Sequence[Sequence[Any]]
    """The number, step, `resets_from` and JSON of each."""
    is_last: bool
    """Whether the job has ended, and no item comes after these."""


@reads_clock_itself
def read_pages(
    tx: Transaction, positions: Collection[Position], limit: int = PAGE_ITEMS
) -> Operation[dict[Position, Page]]:
    """The items that follow each position. Jobs that do not exist are left out."""
    jobs, created_at = {}, {}
    heads = yield _HEADS, {"ids": {each.job_id for each in positions}}
    for job, created, token, has_ended, text in heads:
        created_at[job] = created
        head = Head.read(text)
        last_stored = head.last
        marks = head.close_tries() if token != head.token else []
        jobs[job] = last_stored, marks, head.last, bool(has_ended)
    known = [x for x in positions if x.job_id in jobs and created_at[x.job_id] <= x.created_by]
    queries = {
        each: (_PAGE, {"id": each.job_id, "after": each.after, "last": last, "limit": limit})
        for each in known
        if (last := jobs[each.job_id][0]) > each.after
    }
    found = dict(zip(queries, (yield list(queries.values())), strict=True)) if queries else {}
    pages = {}
    for position in known:
        last_stored, marks, last, has_ended = jobs[position.job_id]
        items: list[Any] = list(found.get(position, ()))
        if (reached := items[-1][0] if items else position.after) >= last_stored:
            items += [mark[:4] for mark in marks if mark.number > reached][: limit - len(items)]
        reached = items[-1][0] if items else position.after
        pages[position] = Page(items, has_ended and reached >= last)
    return pages
