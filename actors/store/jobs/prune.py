"""Deleting finished jobs, by retention or on request."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.states import FINISHED, Phase, State
from actors.model.steps import CALLED
from actors.model.work import Placement
from actors.store.history import deaths
from actors.store.limits import stored
from actors.store.schema.indexes import PARKED
from actors.store.sql.operation import Operation, chunks
from actors.store.transaction import STATE_SUMS, STATES, Transaction

_WINDOW = 1000

_PRUNABLE_COUNT = "SELECT coalesce(sum(completed + cancelled), 0) FROM actors_counts"
_SCAN = """
    SELECT id, created_at, state, parent_id FROM actors_jobs WHERE id > :after
    ORDER BY id LIMIT :limit"""
_SCAN_DEAD = f"""
    SELECT id, created_at, coalesce(root_id, id) FROM actors_jobs INDEXED BY actors_parked
    WHERE {PARKED} AND state = 'dead' AND {{place}} > :after ORDER BY {{place}} LIMIT :limit"""
_ENDED_BY = "SELECT id, state FROM actors_jobs WHERE id IN :ids AND finished_at <= :cutoff"
_TREES = """
    WITH RECURSIVE tree(id, parent_id, state, finished_at, unique_for) AS (
        SELECT id, parent_id, state, finished_at, unique_for FROM actors_jobs WHERE id IN :ids
        UNION
        SELECT j.id, j.parent_id, j.state, j.finished_at, j.unique_for
        FROM tree SEEK actors_jobs j BY actors_children ON parent_id = tree.id
    ) SELECT id, parent_id, state, finished_at,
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


class Doomed(NamedTuple):
    """Jobs to delete, children before their parents, with when each ended."""

    jobs: list[tuple[int, float]]
    resume: "Sweep | None" = None


class Sweep(NamedTuple):
    """How far a pass over the jobs has come."""

    after: int = 0
    staying: int = 0  # Old jobs that must stay, which take no place among the newest `keep`.


def find_prunable(tx: Transaction, sweep: Sweep, keep: int, min_age: float) -> Operation[Doomed]:
    """Whole trees among the next jobs after an id that are outside both bounds of retention."""
    excess = int((yield _PRUNABLE_COUNT, {})[0][0]) - keep - sweep.staying
    if excess <= 0:
        return Doomed([])
    cutoff = tx.now - min_age
    window = {"after": sweep.after, "limit": _WINDOW}
    rows = [row for row in (yield _SCAN, window) if row[1] <= cutoff]
    prunable = {State.COMPLETED, State.CANCELLED}
    roots = [job for job, _, state, parent in rows if state in prunable and not parent]
    trees = yield from _free_trees(roots, prunable, cutoff, tx.now)
    jobs: list[tuple[int, float]] = []
    going: set[int] = set()
    staying = 0
    for job, _, state, _ in rows:
        if tree := trees.get(job):
            if len(jobs) + len(tree) + staying > excess:
                return Doomed(jobs)
            jobs += tree
            going.update(member for member, _ in tree)
        elif state in prunable and job not in going:
            staying += 1
    more = len(rows) == _WINDOW
    return Doomed(jobs, Sweep(rows[-1][0], sweep.staying + staying) if more else None)


def find_long_dead(
    tx: Transaction, sweep: Sweep, max_age: float, min_age: float
) -> Operation[Doomed]:
    """The trees of the next dead jobs after an id, of which every job ended `max_age` ago.

    Under a root that is not dead itself, a tree is also kept for `min_age`, as any result is.
    """
    cutoff = tx.now - max_age
    window = {"after": sweep.after, "limit": _WINDOW}
    rows = [row for row in (yield _SCAN_DEAD, window) if row[1] <= cutoff]
    if not rows:
        return Doomed([])
    roots = yield _ENDED_BY, {"ids": {root for _, _, root in rows}, "cutoff": cutoff}
    dead = [root for root, state in roots if state == State.DEAD]
    others = [root for root, state in roots if state != State.DEAD]
    trees = yield from _free_trees(dead, FINISHED, cutoff, tx.now)
    trees |= yield from _free_trees(others, FINISHED, min(cutoff, tx.now - min_age), tx.now)
    jobs = [job for tree in trees.values() for job in tree]
    return Doomed(jobs, Sweep(rows[-1][0]) if len(rows) == _WINDOW else None)


def find_purgeable(tx: Transaction, ids: Sequence[int]) -> Operation[Doomed]:
    """These jobs with their descendants, less those that another job may yet need."""
    free = [job for job, needed in (yield _NEEDED_ABOVE, {"ids": ids}) if not needed]
    trees = yield from _free_trees(free, FINISHED, math.inf, math.inf)
    return Doomed(sorted((job for tree in trees.values() for job in tree), reverse=True))


def _free_trees(
    tops: list[int], states: Collection[State], cutoff: float, now: float
) -> Operation[dict[int, list[tuple[int, float]]]]:
    """The trees that can go whole, each under the highest of `tops` in it, children first.

    A job that at `now` still keeps its unique key, by `unique_for`, counts as needed.
    """
    rows = (yield _TREES, {"ids": tops, "now": now}) if tops else ()
    staying: set[int] = set()
    for job, parent, state, finished_at, needed in rows:  # A child is newer than its parent.
        if needed or job in staying or state not in states or finished_at > cutoff:
            staying.update((job, parent))
    top_of = {top: top for top in tops if top not in staying}
    for job, parent, *_ in reversed(rows):
        if parent in top_of:
            top_of[job] = top_of[parent]
    trees: dict[int, list[tuple[int, float]]] = {}
    for job, _, _, finished_at, _ in rows:
        if job in top_of:
            trees.setdefault(top_of[job], []).append((job, finished_at))
    return trees


def delete(tx: Transaction, jobs: Sequence[tuple[int, float]]) -> Operation[int]:
    """Delete the jobs that are not in use and have not been replayed since they were found."""
    ended = dict(jobs)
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


def batches(doomed: Doomed) -> list[Sequence[tuple[int, float]]]:
    return list(chunks(doomed.jobs, _WINDOW))


def counts_need_tidying(tx: Transaction) -> Operation[bool]:
    return bool((yield _ANY_UNTIDY, {}))


def tidy_counts(tx: Transaction) -> Operation[None]:
    """Add up the rows that connections count in, and drop those that count nothing."""
    if tx.dialect.concurrent:
        tx.lock(["counts"])
        tx.count_again((yield _GATHER_COUNTS, {}))
    yield f"DELETE {_EMPTY_COUNTS} AND writer = 0", {}
