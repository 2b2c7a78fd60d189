"""Seeks in the ready index, which `groups.py` pictures. Each query serves many lanes or groups.

Suspects are kept out of that index, in one of their own.
"""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from actors.model.validation import MAX_ID
from actors.store.claim.groups import BEFORE_ANY_RANK, MANY, Details, Group, Lane, Window
from actors.store.schema.indexes import READY, SUSPECT
from actors.store.sql.operation import Operation, Query, together
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

UNEXPIRED = "coalesce(expires_at > {now}, true)"
_IN_LANE = f"""
    actors_jobs INDEXED BY actors_ready WHERE {READY} AND queue = r.queue AND task = r.task"""
_IN_GROUP = f"{_IN_LANE} AND rank = r.rank AND key = r.key"

_NEXT_RANK = (
    f"(SELECT rank FROM {_IN_LANE} AND rank > r.rank ORDER BY rank, key, {{place}} LIMIT 1)"
)
_RANKS = f"""
    WITH RECURSIVE walk(n, steps, queue, task, rank) AS (
        SELECT n, steps, queue, task, {_NEXT_RANK} FROM {{rows}} UNION ALL
        SELECT n, steps - 1, queue, task, {_NEXT_RANK} FROM walk r
        WHERE steps > 1 AND rank IS NOT NULL
    ) SELECT n, rank FROM walk WHERE rank IS NOT NULL"""
_NEXT_KEY = f"""(
    SELECT key FROM {_IN_LANE} AND rank = r.rank AND key %s r.key
        AND {{place}} BETWEEN r.oldest AND r.newest
    ORDER BY key, {{place}} LIMIT 1)"""
_KEYS = f"""
    WITH RECURSIVE walk(n, steps, queue, task, rank, id, oldest, newest, key) AS (
        SELECT n, steps, queue, task, rank, id, oldest, newest, {_NEXT_KEY % ">="} FROM {{rows}}
        UNION ALL
        SELECT n, steps - 1, queue, task, rank, id, oldest, newest, {_NEXT_KEY % ">"} FROM walk r
        WHERE steps > 1 AND key IS NOT NULL
    ) SELECT n, key, %s FROM walk r WHERE key IS NOT NULL"""
# In whole microseconds, since SQLite would round a float in JSON.
_DETAILS = """
    id, CAST(run_at * 1000000 - 1 AS bigint) AS micros, costs,
    CASE WHEN :sizes = 1 THEN {payload_size} ELSE 0 END AS size"""
_AS_LISTS = """(
    SELECT CAST(
        {json_list}({gather}(id), {gather}(micros), {gather}(costs), {gather}(size)) AS text
    ) FROM (%s) AS jobs)"""
_PROBES_CHOSEN_FROM = 200
# `IS TRUE` keeps this on the primary key. A replacement can move a job to another queue, and a
# failover can give its id to another job.
_NAMED = """actors_jobs WHERE id = r.id AND (
    %s AND queue = r.queue AND task = r.task AND rank = r.rank AND key = r.key) IS TRUE %%s"""


class Order(StrEnum):
    """Each is the source of a group's next jobs, with a gap for one more condition."""

    OLDEST = f"{_IN_GROUP} AND {{place}} >= r.id %s ORDER BY {{place}}"
    NEWEST = f"{_IN_GROUP} AND {{place}} <= r.id %s ORDER BY {{place}} DESC"
    # A breaker's probe tests the service, and so must not be one bad job again and again.
    LEAST_FAILED = f"""
        actors_jobs WHERE id {{in_begin}}
            SELECT id FROM {OLDEST % ""} LIMIT {_PROBES_CHOSEN_FROM}
        {{in_end}} AND (state = 'pending') IS TRUE %s ORDER BY failures, id"""
    # These give one job, which has been named.
    PICKED = _NAMED % READY
    SUSPECT = _NAMED % SUSPECT


class Reading(NamedTuple):
    """How to read a group's next jobs. Groups that are read alike share a query."""

    depth: int
    order: Order = Order.OLDEST
    has_details: bool = False
    has_sizes: bool = False
    locks: bool = False


class Found(NamedTuple):
    jobs: list[int]
    details: list[Details] | tuple[()]
    how: Reading


def order_of(lane: Lane) -> Order:
    return Order.NEWEST if lane.rules.lifo else Order.OLDEST


def next_jobs(order: Order, locks: bool, columns: str = "id") -> str:
    """The query for the next `:depth` jobs of the group in row `r`."""
    source = order.value % (f"AND {UNEXPIRED}" if locks else "")
    return f"SELECT {columns} FROM {source} LIMIT :depth {'{skip}' if locks else ''}"


@functools.cache
def _gathering(statement: str, order: Order, has_details: bool, locks: bool) -> str:
    if has_details:
        return statement % (_AS_LISTS % next_jobs(order, locks, _DETAILS))
    return statement % f"{{list_begin}} {next_jobs(order, locks)} {{list_end}}"


def _query(tx: Transaction, statement: str, reading: Reading, rows: Rows) -> Query:
    text = _gathering(statement, reading.order, reading.has_details, reading.locks)
    sizes = int(reading.has_sizes)
    return text, {"rows": rows, "depth": reading.depth, "sizes": sizes, "now": tx.now_if_known}


def _unpack(tx: Transaction, reading: Reading, values: Iterable[Any]) -> list[Found]:
    if not reading.has_details:
        return [tuple.__new__(Found, (x, (), reading)) for x in map(tx.dialect.read_list, values)]
    found = []
    for jobs, micros, costs, sizes in map(json.loads, values):
        columns = zip([each / 1e6 for each in micros or ()], costs or (), sizes or (), strict=True)
        found.append(Found(jobs or [], [tuple.__new__(Details, x) for x in columns], reading))
    return found


def rows_of(groups: Sequence[Group]) -> Rows:
    places = [(x.lane.queue, x.lane.task, x.rank, x.key, x.picked or x.head) for x in groups]
    return Rows.of("queue task rank key id", places, n=range(len(groups)))


def read_jobs(
    tx: Transaction, alike: Mapping[Reading, Sequence[Group]]
) -> Operation[dict[Group, Found]]:
    if not alike:
        return {}
    statement = "SELECT n, %s FROM {rows}"
    replies = yield [_query(tx, statement, how, rows_of(groups)) for how, groups in alike.items()]
    return {
        groups[n]: found
        for (how, groups), rows in zip(alike.items(), replies, strict=True)
        for (n, _), found in zip(rows, _unpack(tx, how, [row[1] for row in rows]), strict=True)
    }


def read_ranks(lanes: Sequence[tuple[str, str, int, int]]) -> Operation[list[list[int]]]:
    """For each queue and task, the ranks past the one given, up to so many."""
    ranks: list[list[int]] = [[] for _ in lanes]
    rows = Rows.of("queue task rank steps", lanes, n=range(len(lanes)))
    for n, rank in (yield _RANKS, {"rows": rows}):
        ranks[n].append(rank)
    return ranks


def first_groups(
    tx: Transaction, lanes: Sequence[Lane], most: int, *, for_each_rank: bool = False
) -> Operation[list[Group]]:
    """About `most` groups of each lane, shared among its best ranks unless that is for each."""
    if not lanes:
        return []
    found = yield from read_ranks([(*lane.name, BEFORE_ANY_RANK, most) for lane in lanes])
    walks = []
    for lane, ranks in zip(lanes, found, strict=True):
        if windows := [Window(lane, rank, next_key="") for rank in ranks]:
            steps = most if for_each_rank else -(-most // len(ranks))
            walks.append(walk(tx, Reading(1), windows, steps))
    rows = [row for page in (yield from together(*walks)) for row in page]
    return [Group(x.lane, x, x.rank, key, jobs[0], MANY) for x, key, (jobs, _, _) in rows if jobs]


def walk(
    tx: Transaction, reading: Reading, windows: Sequence[Window], steps: int
) -> Operation[list[tuple[Window, str, Found]]]:
    """The next page of each window's round: `steps` keys in order, each with its first jobs."""
    lifo = reading.order is Order.NEWEST
    pages = []
    for x in windows:
        ids = x.oldest, x.newest, MAX_ID if lifo else x.oldest
        pages.append((*x.lane.name, x.rank, x.next_key, min(steps, x.most_jobs), *ids))
    given = Rows.of("queue task rank key steps oldest newest id", pages, n=range(len(pages)))
    rows = yield _query(tx, _KEYS, reading, given)
    found = _unpack(tx, reading, [row[2] for row in rows])
    return [(windows[row[0]], row[1], jobs) for row, jobs in zip(rows, found, strict=True)]
