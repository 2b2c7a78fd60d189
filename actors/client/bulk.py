"""Cancelling, replaying, hastening and purging many jobs, a batch to a transaction.

Their order hides where the batches fall.
"""

import graphlib
from collections.abc import Callable, Mapping, Sequence

from actors.client.links.link import Link
from actors.model.states import FAILED, FINISHED, State
from actors.model.validation import MAX_ID
from actors.store.jobs import prune
from actors.store.jobs.cancel import cancel_listed
from actors.store.jobs.replay import find_ties
from actors.store.jobs.replay import replay as replay_jobs
from actors.store.jobs.run_now import run_now as run_jobs_now
from actors.store.search.filter import Filter
from actors.store.search.ids import find_ids
from actors.store.sql.operation import Operation, chunks
from actors.store.transaction import Transaction

OnProgress = Callable[[int], object]

_BATCH = 1000
_MAY_BE_DELAYED = frozenset({State.SCHEDULED, State.BLOCKED})


async def cancel(
    link: Link,
    match: Filter,
    on_progress: OnProgress | None,
    on_stopping: Callable[[int], object] | None,
) -> int:
    # Oldest first, or a parent would see its children end and move on before its own turn came.
    ids = await _list(link, match._replace(undecided=True), frozenset(State) - FINISHED)
    done = 0
    for batch in chunks(ids, _BATCH):
        reached, stopping = await link.write(cancel_listed, batch, match.state)
        done += reached
        if on_stopping:
            for job_id in stopping:
                on_stopping(job_id)
        if on_progress:
            on_progress(done)
    return done


async def replay(link: Link, match: Filter, on_progress: OnProgress | None) -> int:
    ids = await _replay_order(link, await _list(link, match, FAILED))
    return await _change(link, replay_jobs, ids, on_progress)


async def run_now(link: Link, match: Filter, on_progress: OnProgress | None) -> int:
    ids = await _list(link, match, _MAY_BE_DELAYED)
    return await _change(link, run_jobs_now, ids, on_progress)


async def purge(link: Link, match: Filter, on_progress: OnProgress | None) -> int:
    done, before = 0, MAX_ID
    while ids := await link.read(find_ids, match, _BATCH, before, FINISHED):
        done, before = done + await purge_ids(link, ids), ids[-1]
        if on_progress:
            on_progress(done)
    return done


async def purge_ids(link: Link, ids: list[int]) -> int:
    doomed = await link.read(prune.find_purgeable, ids)
    return sum([await link.write(prune.delete, jobs) for jobs in prune.batches(doomed)])


async def _change(
    link: Link,
    operation: Callable[[Transaction, Sequence[int]], Operation[Mapping[int, object]]],
    ids: list[int],
    on_progress: OnProgress | None,
) -> int:
    """Apply the operation a batch at a time, and count the jobs that it reports as changed."""
    done = 0
    for batch in chunks(ids, _BATCH):
        done += list((await link.write(operation, batch)).values()).count(True)
        if on_progress:
            on_progress(done)
    return done


async def _list(link: Link, match: Filter, states: frozenset[State]) -> list[int]:
    """The ids of all matching jobs, oldest first."""
    ids = [MAX_ID]
    while batch := await link.read(find_ids, match, 10 * _BATCH, ids[-1], states):
        ids += batch
    return ids[:0:-1]


async def _replay_order(link: Link, ids: list[int]) -> list[int]:
    """Each job after those it depends on. Of jobs with one unique key, only the newest."""
    keys: dict[int, tuple[str, ...]] = {}
    edges: list[tuple[int, int]] = []
    for batch in chunks(ids):
        their_keys, their_edges = await link.read(find_ties, batch)
        keys |= their_keys
        edges += their_edges
    newest = {keys[job]: job for job in sorted(keys)}
    ids = [job for job in ids if job not in keys or newest[keys[job]] == job]
    if all(need < job for job, need in edges):
        return ids
    needs: dict[int, list[int]] = {job: [] for job in ids}
    for job, need in edges:
        if job in needs and need in needs:
            needs[job].append(need)
    return list(graphlib.TopologicalSorter(needs).static_order())
