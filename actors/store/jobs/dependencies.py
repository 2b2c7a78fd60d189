"""Edges between jobs: checking and storing them, and following them."""

import graphlib
from collections.abc import Collection, Sequence

from actors.model.errors import ConfigError
from actors.model.states import FAILED, FINISHED
from actors.model.work import Entry, NeededId
from actors.store.jobs import same_job
from actors.store.jobs.entries import Entries
from actors.store.sql.operation import Operation, chunks
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_STATES = "SELECT id, state FROM actors_jobs WHERE id IN :ids"
# Whoever ends these jobs must wait for our edges to be committed, or we for their end.
_LOCKED_STATES = f"{_STATES} ORDER BY id {{lock}}"
_INSERT = """
    INSERT INTO actors_edges ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT DO NOTHING"""
# Each step is a subquery by key, which leaves the planner nothing to get wrong.
_ANCESTORS = """
    WITH RECURSIVE up(id, parent_id) AS (
        SELECT id, parent_id FROM actors_jobs WHERE id IN :ids
        UNION
        SELECT parent_id, (SELECT j.parent_id FROM actors_jobs j WHERE j.id = up.parent_id)
        FROM up WHERE parent_id IS NOT NULL
    ) SELECT id, parent_id FROM up WHERE parent_id IS NOT NULL"""
# A failure stops at jobs that have ended. A search for cycles does not, since they may be replayed.
_WAITS = """
    e.met < 1 AND e.strict >= :strict
    AND (:strict < 1 OR (SELECT finished_at IS NULL FROM actors_jobs j WHERE j.id = e.job_id))"""
_DEPENDENTS = f"""
    WITH RECURSIVE down(needs, job_id) AS (
        SELECT needs, job_id FROM actors_edges e INDEXED BY actors_edges_needs
        WHERE needs IN :ids AND {_WAITS}
        UNION
        SELECT e.needs, e.job_id FROM down
        SEEK actors_edges e BY actors_edges_needs ON needs = down.job_id
        WHERE {_WAITS}
    ) SELECT needs, job_id FROM down"""


def states_of(ids: Collection[int], *, lock: bool) -> Operation[dict[int, str]]:
    return dict((yield _LOCKED_STATES if lock else _STATES, {"ids": ids})) if ids else {}


def ancestors(ids: Collection[int]) -> Operation[Sequence[tuple[int, int]]]:
    """(child, parent) for these jobs and all above them."""
    return list((yield _ANCESTORS, {"ids": ids}))


def dependents(ids: Collection[int], *, strict: bool) -> Operation[Sequence[tuple[int, int]]]:
    """(job, its dependent) for all that still wait for these jobs, however far behind."""
    return list((yield _DEPENDENTS, {"ids": ids, "strict": int(strict)}))


def link(tx: Transaction, batch: Entries) -> Operation[set[int]]:
    """Check and store the edges of a batch. Returns the jobs that are blocked by them."""
    ids, new = batch.ids, {batch.ids[position] for position in batch.new}
    replaced = {holder.id for holder in batch.replaced}
    entries = {
        (ids[entry], ids[need.position] if isinstance(need, Entry) else need): entry
        for entry, needs in enumerate(batch.needs)
        for need in needs
    }
    # An id that was given as a number must be stored already, even if this batch now takes it.
    stored = {need for needs in batch.needs for need in needs if not isinstance(need, Entry)}
    stored |= {need for _, need in entries} - new
    states = yield from states_of(stored, lock=not tx.of_caller)

    def refuse(entry: int, problem: str) -> ConfigError:
        return ConfigError(f"entry {entry} ({batch.placements[entry].task}) {problem}")

    handles = [(entry, x.ref) for (_, x), entry in entries.items() if isinstance(x, NeededId)]
    lost = yield from same_job.find_lost([ref for _, ref in handles])
    for entry, ref in handles:
        if ref in lost:
            raise refuse(entry, f"depends on job {ref.id}, which was lost")
    for (job, need), entry in entries.items():
        if batch.successions.get(job) == need:
            raise refuse(entry, f"depends on job {need}, whose unique key it would take over")
        if need in stored and need not in states:
            raise refuse(entry, f"depends on job {need}, which does not exist")
        if states.get(need) in FAILED:
            raise refuse(entry, f"depends on job {need}, which is {states[need]}")

    parent = batch.family.parents[0] if batch.family else None
    edges = dict.fromkeys(entries, 1) | dict.fromkeys(batch.successions.items(), 0)
    unmet = [edge for edge in edges if states.get(edge[1]) not in FINISHED]
    if cycle := (yield from _find_cycle(unmet, new, parent)):
        members = set(cycle)
        involved = sorted({entry for edge, entry in entries.items() if members.issuperset(edge)})
        raise refuse(involved[0] if involved else 0, f"is in a cycle, of entries {involved[:10]}")

    # A duplicate that leaves the stored job as it is adds no edges to it.
    rows = [
        (job, need, strict, int(states.get(need) in FINISHED), int(need in new or not tx.of_caller))
        for (job, need), strict in edges.items()
        if job in new or job in replaced
    ]
    for chunk in chunks(rows):
        tx.defer(_INSERT, {"rows": Rows.of("job_id needs strict met checked", chunk)})
    return {job for job, _, _, met, _ in rows if not met}


def _find_cycle(
    edges: list[tuple[int, int]], new: set[int], parent: int | None
) -> Operation[list[int]]:
    """Jobs that would wait for each other for ever, through dependencies or as parents."""
    waits = list(edges)
    if parent is not None:
        waits += [(parent, child) for child in new]
    # Stored jobs can be in a cycle only if one gains something to wait for.
    frontier = {job for job, _ in waits} - new
    if all(need in new for _, need in edges) and frontier <= {parent}:
        frontier = set()
    seen = set(frontier)
    while frontier:
        above = yield from ancestors(frontier)
        behind = yield from dependents(frontier, strict=False)
        found = [(waiter, job) for job, waiter in (*above, *behind)]
        waits += found
        frontier = {waiter for waiter, _ in found} - seen
        seen |= frontier

    # The usual case needs no search: every job waits only for older ones.
    if all(job > need for job, need in waits):
        return []
    graph: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for job, need in waits:
        graph.add(job, need)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        cycle: list[int] = error.args[1]
        return cycle
    return []
