"""The check of ordered tasks: the jobs of one key run one after another, oldest first."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from actors import State
from actors.load.checker.evidence import Evidence
from actors.load.record import (
    Attempt,
    Trace,
)


def turns(run: Evidence) -> Iterator[str]:
    by_key: defaultdict[tuple[str, str | None], list[tuple[int, Attempt]]] = defaultdict(list)
    for job_id, job in run.jobs.items():
        if (policy := run.policies.get(job.lane.task)) and policy.ordered:
            # A late start may be that of a claim which has since been taken away.
            prompt = [(job_id, each) for each in job.attempts if not run.late(each)]
            by_key[job.lane.task, job.lane.key] += prompt
    for (task, key), attempts in by_key.items():
        attempts.sort(key=lambda each: each[1].start)
        faults = _out_of_turn(run, attempts, is_strict=run.policies[task].ordered == "strict")
        for fault in itertools.islice(faults, 1):  # Any others may only follow from it.
            yield f"key {key}: {fault}"


def _out_of_turn(
    run: Evidence, attempts: list[tuple[int, Attempt]], *, is_strict: bool
) -> Iterator[str]:
    passed: set[int] = set()
    newest = 0
    for (last_id, last), (job_id, attempt) in itertools.pairwise(attempts):
        if job_id == last_id:
            continue
        passed.add(last_id)
        newest = max(newest, last_id)
        started = f"{run.name(job_id)} started at {run.when(attempt.start)}"
        if attempt.start < min(last.end, run.leased_until(last)):
            yield f"{started}, while {run.name(last_id)} ran"
        elif job_id in passed:
            yield f"{started}, but had lost its key to {run.name(last_id)}"
        elif job_id < newest and _was_stored_first(run.jobs[job_id], run.jobs[newest]):
            yield f"{started}, after the newer {run.name(newest)}"
        elif is_strict and run.jobs[last_id].state is State.DEAD:
            yield f"{started}, past the dead {run.name(last_id)}"


def _was_stored_first(older: Trace, newer: Trace) -> bool:
    """Of two enqueues that overlap, the one with the lower ids may commit last."""
    if not (older.enqueue and newer.enqueue):
        return False
    return older.enqueue == newer.enqueue or older.enqueue.acknowledged <= newer.enqueue.sent
