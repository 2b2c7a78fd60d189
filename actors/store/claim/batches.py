"""Batches: the jobs of a batch task wait in the store until enough are ready, or one is overdue.

A batch is jobs of one key group. To the rest of the claim it is just its first job, the leader,
which takes the slot and the start of a rate for them all.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from actors.model.limiter import HoldReason, Limiter
from actors.model.policy import Batching
from actors.model.work import BATCH_BYTES, Claim
from actors.store.claim.groups import Details, KeyGroup
from actors.store.schema.indexes import READY
from actors.store.sql.operation import Operation, count_fitting
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_JOBS_PER_CLAIM = 2000

_FIRST_JOBS = f"""(
    SELECT run_at FROM actors_jobs INDEXED BY actors_ready
    WHERE {READY} AND queue = r.queue AND task = r.task AND rank = r.rank AND key = r.key
    ORDER BY {{place}} LIMIT %s
) AS first"""
_READY = f"""
    SELECT r.n, (SELECT count(*) FROM {_FIRST_JOBS % ":most"}),
        (SELECT min(run_at) FROM {_FIRST_JOBS % ":size"})
    FROM {{rows}}"""
_ANY_LARGE = "SELECT 1 FROM actors_jobs WHERE id IN :ids AND {payload_size} > :small"


def most_per_claim(batching: Batching) -> int:
    return max(1, _JOBS_PER_CLAIM // batching.size)


def add_limiters(
    tx: Transaction, groups: Sequence[KeyGroup], batching: Batching
) -> Operation[None]:
    """Give each group a limiter that admits the batches which are ready."""
    size = batching.size
    most = size * math.ceil(most_per_claim(batching) / len(groups))
    rows = Rows.of("queue task rank key", [each.name for each in groups], n=range(len(groups)))
    for n, jobs, ready_since in (yield _READY, {"rows": rows, "most": most, "size": size}):
        group = groups[n]
        due_at = ready_since + batching.max_wait if jobs else math.inf
        ready = jobs // size or int(due_at <= tx.now)
        scope = group.lane.queue, group.lane.task, group.key
        until = math.inf if ready else due_at
        group.limiters.append(Limiter.with_capacity(scope, ready, HoldReason.BATCH, until))


def are_small(jobs: Sequence[int], size: int) -> Operation[bool]:
    """Whether any `size` of these jobs fit in a batch's bytes."""
    return not (yield _ANY_LARGE, {"ids": jobs, "small": BATCH_BYTES // size})


def form(group: KeyGroup, batching: Batching, details: Mapping[int, Details], now: float) -> None:
    """Put the group's locked jobs in batches, and leave only the leaders in `locked`."""
    jobs = group.locked[::-1]
    formed: list[list[int]] = []
    while jobs:
        sizes = (details[job].size for job in jobs[: batching.size])
        fitting = count_fitting(sizes, BATCH_BYTES) if details else batching.size
        count = _count_affordable(group, jobs[:fitting])
        batch, jobs = jobs[:count], jobs[count:]
        is_short = not jobs and count < batching.size and not group.is_single
        if is_short and not group.exhausted:  # The jobs that would fill it are yet to be locked.
            if formed:
                group.cursor = batch[0]
            else:
                formed.append(batch)
        elif not is_short or min(details[x].ready_since for x in batch) + batching.max_wait <= now:
            formed.append(batch)
    group.locked = [batch[0] for batch in reversed(formed)]
    group.batches = {**(group.batches or {}), **{batch[0]: batch[1:] for batch in formed}}
    for batch in formed if group.costs else ():
        assert group.costs
        group.costs[batch[0]] = _costs_of(group, batch)


def join(leader: Claim, others: Sequence[Claim]) -> Claim:
    """One claim for a batch. No job's own timeout may cut the call short for the others."""
    jobs = leader, *others
    timeouts = {each.timeout or math.inf for each in jobs}
    has_payloads = None not in [each.arguments for each in jobs]
    return leader._replace(
        origin=leader.origin._replace(others=tuple(others)),
        arguments=leader.arguments if has_payloads else None,
        size=sum([each.size for each in jobs]),
        timeout=None if math.inf in timeouts else max(timeouts),
    )


def _count_affordable(group: KeyGroup, jobs: list[int]) -> int:
    """How many of these could ever start together, under their named limits."""
    count = len(jobs)
    for limiter in group.limiters:
        if limiter.name and group.costs:
            largest, given, has_plain_job = limiter.largest_cost, 0, False
            for n, job in enumerate(jobs[:count]):
                cost = group.costs[job].get(limiter.name)
                given, has_plain_job = given + (cost or 0), has_plain_job or cost is None
                if given + has_plain_job > largest:
                    count = n
                    break
    return count


def _costs_of(group: KeyGroup, batch: list[int]) -> dict[str, int]:
    """Costs that are given add up. The jobs without one cost 1 together, as one call does."""
    assert group.costs
    totals: Counter[str] = Counter()
    given: Counter[str] = Counter()
    for job in batch:
        totals.update(group.costs[job])
        given.update(group.costs[job].keys())
    return {name: total + (given[name] < len(batch)) for name, total in totals.items()}
