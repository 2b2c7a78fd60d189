"""Deleting finished jobs, by retention or on request."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.states import FINISHED, Phase, State
from actors.model.steps import CALLED
from actors.model.work import Placement
from actors.store.history import deaths
from actors.store.limits import stored
from actors.store.sql.operation import Operation, chunks
from actors.store.transaction import STATE_SUMS, STATES, Transaction

_BATCH = 1000

_TREES = """
    WITH RECURSIVE tree(id, parent_id, state, task, finished_at, unique_for) AS (
        SELECT id, parent_id, state, task, finished_at, unique_for FROM actors_jobs WHERE id IN :ids
        UNION
        SELECT j.id, j.parent_id, j.state, j.task, j.finished_at, j.unique_for
        FROM tree SEEK actors_jobs j BY actors_children ON parent_id = tree.id
    ) SELECT id, parent_id, state, task, finished_at,
    state = 'completed' AND finished_at + unique_for > :now OR (
        SELECT 1 FROM actors_edges e INDEXED BY actors_edges_needs WHERE e.needs = tree.id
            AND (SELECT finished_at IS NULL FROM actors_jobs j WHERE j.id = e.job_id)
        ORDER BY e.met LIMIT 1
    ) IS NOT NULL FROM tree ORDER BY id DESC"""
# A replay of a parent that died in its finalize function reads the same children again,
# and that of a workflow needs those that it called.
_NEEDED_ABOVE = f"""
    SELECT id, (SELECT finished_at IS NULL FROM actors_jobs root WHERE root.id = j.root_id) OR (
        SELECT finished_at IS NULL
            OR state = 'dead' AND phase = {Phase.FINALIZE.value} AND children_failed = 0
            OR state <> 'completed' AND j.optional = {CALLED}
        FROM actors_jobs parent WHERE parent.id = j.parent_id
    ) FROM actors_jobs j WHERE id IN :ids"""
_LOCK = "SELECT id, finished_at, parent_id FROM actors_jobs WHERE id IN :ids {skip}"
# The state is disguised, to keep the planner off the index of dead jobs.
_DISOWN = "UPDATE actors_jobs SET children_failed = NULL WHERE id IN :ids AND state || '' = 'dead'"
_UNFINISHED = "SELECT id FROM actors_jobs WHERE id IN :ids AND finished_at IS NULL"
_DELETE = """
    DELETE FROM actors_jobs WHERE id IN :ids
    RETURNING id, queue, task, state, CASE WHEN ordered = 1 AND state = 'dead' THEN key END"""
_DELETE_BELONGINGS = [
    f"DELETE FROM {table} WHERE job_id IN :ids"
    for table in (
        "actors_edges",
        "actors_steps",
        "actors_signals",
        "actors_logs",
        "actors_tags",
        "actors_streams",
        "actors_stream_items",
    )
]
_KEEP_LAST_ID = "UPDATE actors_meta SET last_id = :id WHERE last_id < :id"
_GATHER_COUNTS = f"""
    WITH taken AS (
        DELETE FROM actors_counts WHERE (queue, task, writer) IN (
            SELECT queue, task, writer FROM actors_counts WHERE writer <> 0 {{skip}}
        ) RETURNING *
    ) SELECT queue, task, {STATE_SUMS} FROM taken GROUP BY queue, task"""
_EMPTY_COUNTS = f"FROM actors_counts WHERE {' AND '.join(f'{state} = 0' for state in STATES)}"
_ANY_UNTIDY = f"SELECT 1 {_EMPTY_COUNTS} OR writer <> 0 LIMIT 1"


class Member(NamedTuple):
    """A finished job of a tree."""

    id: int
    finished_at: float
    state: str
    task: str


Doomed = Sequence[Member]
"""Jobs to delete, children before their parents."""


def find_purgeable(tx: Transaction, ids: Sequence[int]) -> Operation[Doomed]:
    """These jobs with their descendants, less those that another job may yet need."""
    free = [job for job, needed in (yield _NEEDED_ABOVE, {"ids": ids}) if not needed]
    trees = yield from free_trees(free, math.inf)
    return sorted((job for tree in trees.values() for job in tree), reverse=True)


def free_trees(tops: list[int], now: float) -> Operation[dict[int, list[Member]]]:
    """The trees that can go whole, each under the highest of `tops` in it, children first.

    A job that at `now` still keeps its unique key, by `unique_for`, counts as needed.
    """
    rows = (yield _TREES, {"ids": tops, "now": now}) if tops else ()
    staying: set[int] = set()
    for job, parent, state, _, _, needed in rows:  # A child is newer than its parent.
        if needed or job in staying or state not in FINISHED:
            staying.update((job, parent))
    top_of = {top: top for top in tops if top not in staying}
    for job, parent, *_ in reversed(rows):
        if parent in top_of:
            top_of[job] = top_of[parent]
    trees: dict[int, list[Member]] = {}
    for job, _, state, task, finished_at, _ in rows:
        if job in top_of:
            trees.setdefault(top_of[job], []).append(Member(job, finished_at, state, task))
    return trees


def delete(tx: Transaction, jobs: Doomed) -> Operation[int]:
    """Delete the jobs that are not in use and have not been replayed since they were found."""
    ended = {job.id: job.finished_at for job in jobs}
    locked = yield _LOCK, {"ids": ended}
    parent_of = {job: parent for job, finished_at, parent in locked if finished_at == ended[job]}
    replayed: set[int] = set()
    if parents := {parent for parent in parent_of.values() if parent}:
        # A parent that has lost children must start from its first phase, should it be replayed.
        yield _DISOWN, {"ids": parents}
        replayed = {each for (each,) in (yield _UNFINISHED, {"ids": parents})}
    ids = [job for job, parent in parent_of.items() if parent not in replayed]
    if not ids:
        return 0
    deleted = yield _DELETE, {"ids": ids}
    yield from deaths.forget(tx, [job for job, _, _, state, _ in deleted if state == State.DEAD])
    for _, queue, task, state, held_key in deleted:
        tx.count(Placement(queue, task), state, -1)
        if held_key:
            stored.announce(tx, Scope(key=held_key))
    yield [(statement, {"ids": ids}) for statement in _DELETE_BELONGINGS]
    if not tx.dialect.concurrent:
        yield _KEEP_LAST_ID, {"id": max(ids)}
    return len(ids)


def batches(doomed: Doomed) -> list[Doomed]:
    return list(chunks(doomed, _BATCH))


def counts_need_tidying(tx: Transaction) -> Operation[bool]:
    return bool((yield _ANY_UNTIDY, {}))


def tidy_counts(tx: Transaction) -> Operation[None]:
    """Add up the rows that connections count in, and drop those that count nothing."""
    if tx.dialect.concurrent:
        tx.lock(["counts"])
        tx.count_again((yield _GATHER_COUNTS, {}))
    yield f"DELETE {_EMPTY_COUNTS} AND writer = 0", {}
