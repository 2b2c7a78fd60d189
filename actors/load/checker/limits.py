"""The checks of caps, rates and budgets. A batch counts once, by its first job."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import actors
from actors.load.checker.evidence import DRIFT, Evidence
from actors.load.record import (
    RUN,
    Attempt,
    Trace,
)

# An attempt, and what it counts for.
Charge = tuple[Attempt, int]


def caps(run: Evidence) -> Iterator[str]:
    for owner, cap, attempts in _limited(run, "max_concurrent"):
        yield from _cap(run, owner, cap, _one_each(attempts))
    for owner, cap, attempts in _limited(run, "max_in_flight"):
        for process, own in _by_process(attempts).items():
            yield from _cap(run, f"{owner}, in {run.worker(process)}", cap, _one_each(own))
    # The user's own code may await a job and lend it its slot, which the record does not show.
    cannot_lend = (each for lane, each in run.by_lane.items() if not _is_users_own(run, lane.task))
    for process, own in _by_process(itertools.chain(*cannot_lend)).items():
        yield from _cap(run, run.worker(process), run.options[process].concurrency, _one_each(own))


def batch_sizes(run: Evidence) -> Iterator[str]:
    for lane, attempts in run.by_lane.items():
        if (spec := run.scenario.tasks.get(lane.task)) and spec.batch:
            for each in attempts:
                if each.place_in_batch == spec.batch.size + 1:
                    yield f"task {lane.task}: the batch at {run.when(each.start)} was past its size"


def rates(run: Evidence) -> Iterator[str]:
    for owner, rate, attempts in _limited(run, "rate_limit"):
        yield from _rate(run, owner, rate, _one_each(attempts), bursts_every_period=False)


def named_limits(run: Evidence) -> Iterator[str]:
    for (owner, limit), charges in _charges(run).items():
        if limit.max_concurrent:
            yield from _cap(run, owner, limit.max_concurrent, charges)
        if limit.rate:
            yield from _rate(run, owner, limit.rate, charges, bursts_every_period=True)


def budgets(run: Evidence) -> Iterator[str]:
    """A retry is paid for at the failure and starts later, so only the total is bounded."""
    if not any(p.retry_budget or p.retry_budget_per_key for p in run.policies.values()):
        return
    retries = {
        id(new)
        for job in run.jobs.values()
        for old, new in itertools.pairwise(run.leased(job.attempts))
        # The record does not show which failures of a batch shared one retry.
        if new.phase == RUN and new.number > old.number and not old.place_in_batch
    }
    for owner, rate, attempts in _limited(run, "retry_budget"):
        began = min((each.start for each in attempts), default=0.0)
        for n, start in enumerate(sorted(a.start for a in attempts if id(a) in retries)):
            earned = (start - began + DRIFT) * rate.count / rate.period
            if n + 1 > max(1, rate.count) + rate.burst + earned + 0.01:
                yield f"{owner}: {n + 1} retries by {run.when(start)}, past its budget {rate}"
                break


def _limited(run: Evidence, option: str) -> Iterator[tuple[str, Any, list[Attempt]]]:
    """Each queue, task and key that sets `option`, with its value and its attempts."""
    groups: defaultdict[tuple[str, Any], list[Attempt]] = defaultdict(list)
    for (task, queue, key), attempts in run.by_lane.items():
        policy = run.policies.get(task)
        for owner, limit in (
            (f"queue {queue}", getattr(run.scenario.queues.get(queue), option, None)),
            (f"task {task}", getattr(policy, option, None)),
            (f"task {task}, key {key}", getattr(policy, f"{option}_per_key", None)),
        ):
            if limit:
                groups[owner, limit] += attempts
    return ((owner, limit, attempts) for (owner, limit), attempts in groups.items())


def _is_users_own(run: Evidence, task: str) -> bool:
    spec = run.scenario.tasks.get(task)
    return spec is None or spec.use is not None


def _one_each(attempts: list[Attempt]) -> list[Charge]:
    return [(each, 1) for each in attempts if each.place_in_batch <= 1]


def _charges(run: Evidence) -> dict[tuple[str, actors.Limit], list[Charge]]:
    """The attempts under each named limit, or under each of its keys."""
    charges: defaultdict[tuple[str, actors.Limit], list[Charge]] = defaultdict(list)
    for job in run.jobs.values():
        policy = run.policies.get(job.lane.task)
        for limit in policy.limits if policy else ():
            owner = f"limit {limit.name}" + (f", key {job.lane.key}" if limit.per_key else "")
            charges[owner, limit] += [(x, _cost(run, job, x, limit)) for x in job.attempts]
    return charges


def _cost(run: Evidence, job: Trace, attempt: Attempt, limit: actors.Limit) -> int:
    """The least that the attempt can have counted for."""
    if job.costs and limit.name in job.costs:
        return job.costs[limit.name]
    # The user's own code may give or report any cost, and an enqueue in doubt left no record.
    is_unknown = _is_users_own(run, job.lane.task) or (job.due is None and not job.parent)
    return 0 if is_unknown or attempt.place_in_batch > 1 else 1


def _cap(run: Evidence, owner: str, cap: int, charges: list[Charge]) -> Iterator[str]:
    leased = [(each, cost) for each, cost in charges if run.leased_until(each) > each.start]
    starts, begun = _running_totals((each.start, cost) for each, cost in leased)
    ends, ended = _running_totals((min(x.end, run.leased_until(x)), cost) for x, cost in leased)
    for start, total in zip(starts, begun[1:], strict=True):
        if (in_use := total - ended[bisect.bisect(ends, start)]) > cap:
            yield f"{owner}: {in_use:,} in use at {run.when(start)}, past its cap of {cap:,}"
            return


def _rate(
    run: Evidence,
    owner: str,
    rate: actors.Rate,
    charges: list[Charge],
    *,
    bursts_every_period: bool,
) -> Iterator[str]:
    starts, totals = _running_totals(
        (each.start, cost) for each, cost in charges if each.phase == RUN and not run.late(each)
    )
    count = math.ceil(rate.count)
    period = rate.period * count / rate.count
    # Slack may hide an excess in one period, but not in many.
    for periods in (2**n for n in range((totals[-1] // count).bit_length())):
        most = periods * count + rate.burst * (periods if bursts_every_period else 1)
        window = periods * period - run.scenario.slack
        for first, start in enumerate(starts):
            after = bisect.bisect_left(starts, start + window)
            if (total := totals[after] - totals[first]) > most:
                span = f"from {run.when(start)} to {run.when(starts[after - 1])}"
                yield f"{owner}: {total:,} started {span}, past {rate}"
                return


def _running_totals(events: Iterable[tuple[float, int]]) -> tuple[list[float], list[int]]:
    """The times in order, and the sum of the first n costs for each n from 0."""
    in_order = sorted(events)
    totals = itertools.accumulate((cost for _, cost in in_order), initial=0)
    return [at for at, _ in in_order], list(totals)


def _by_process(attempts: Iterable[Attempt]) -> dict[int, list[Attempt]]:
    groups = defaultdict(list)
    for attempt in attempts:
        groups[attempt.process].append(attempt)
    return groups
