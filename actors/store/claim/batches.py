"""Batches: the jobs of a batch task wait in the store until enough are ready, or one is overdue.

A batch is jobs of one group. To the rest of the worker it is just its first job, the leader, which
takes the slot and the start of a rate for them all. Here any other job is a batch of one.
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from actors.model.limit import Costs, read_costs
from actors.model.work import BATCH_BYTES, Claim
from actors.store.claim.groups import Details, Group
from actors.store.sql.operation import count_fitting


class Batch(NamedTuple):
    jobs: list[int]
    costs: Costs
    end: int  # The place in its group of the job after it.
    due_at: float = -math.inf  # For one that is not full.


def form(group: Group, start: int, end: int, largest: Mapping[str, int]) -> Iterator[Batch]:
    """The batches that these jobs of the group make. `largest` is the most that each may cost."""
    batching = group.lane.rules.batching if group.window else None
    while (start := skip_too_costly(group, start, end, largest)) < end:
        if not batching:
            costs = read_costs(group.details[start].costs)
            yield Batch(group.jobs[start : (start := start + 1)], costs, start)
            continue
        details = group.details[start : min(start + batching.size, end)]
        count = count_fitting([each.size for each in details], BATCH_BYTES)
        if largest and not _fits(_costs_of(details[:count]), largest):
            count = _count_affordable(details[:count], largest)
        due_at = -math.inf
        if start + count == end and count < batching.size:
            if group.unseen or end < len(group.jobs):
                return  # The jobs that would fill it are not to hand.
            due_at = min([each.ready_since for each in details]) + batching.max_wait
        costs = _costs_of(details[:count]) if largest else {}
        yield Batch(group.jobs[start : (start := start + count)], costs, start, due_at)


def skip_too_costly(group: Group, start: int, end: int, largest: Mapping[str, int]) -> int:
    """The place of the first of these jobs that could ever start."""
    while start < end and largest and not _fits(read_costs(group.details[start].costs), largest):
        start += 1
    return start


def join(leader: Claim, *others: Claim) -> Claim:
    """One claim for a batch. No job's own timeout may cut the call short for the others."""
    jobs = leader, *others
    timeouts = {each.timeout or math.inf for each in jobs}
    has_payloads = None not in [each.arguments for each in jobs]
    return leader._replace(
        origin=leader.origin._replace(others=others),
        arguments=leader.arguments if has_payloads else None,
        size=sum([each.size for each in jobs]),
        timeout=None if math.inf in timeouts else max(timeouts),
    )


def _count_affordable(jobs: Sequence[Details], largest: Mapping[str, int]) -> int:
    """How many of these could ever start together, under their named limits."""
    counts = range(1, len(jobs) + 1)
    return bisect.bisect(counts, False, key=lambda n: not _fits(_costs_of(jobs[:n]), largest))


def _fits(costs: Costs, largest: Mapping[str, int]) -> bool:
    return all(costs.get(name, 1) <= most for name, most in largest.items())


def _costs_of(jobs: Sequence[Details]) -> dict[str, int]:
    """Costs that are given add up. The jobs without one cost 1 together, as one call does."""
    totals: Counter[str] = Counter()
    given: Counter[str] = Counter()
    for job in jobs:
        totals.update(costs := read_costs(job.costs))
        given.update(costs.keys())
    return {name: total + (given[name] < len(jobs)) for name, total in totals.items()}
