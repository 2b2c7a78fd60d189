"""The checks that hold of any job: it ends once, and starts only when it may."""

import itertools
import math
from collections.abc import Iterator

from actors import State
from actors.load.checker.evidence import DRIFT, Evidence
from actors.load.record import (
    ABORT,
    FINALIZE,
    Attempt,
    Kind,
    Trace,
)


def ended(run: Evidence) -> Iterator[str]:
    strangers = 0
    for job_id, job in run.jobs.items():
        spec = run.scenario.tasks.get(job.lane.task)
        strangers += job.due is None and not job.parent
        if job.state is None:
            yield f"{run.name(job_id)} is lost: the store does not have it"
        elif not job.state.finished:
            yield f"{run.name(job_id)} is stuck: it is still {job.state}"
        elif job.endings > 1:
            yield f"{run.name(job_id)} was ended {job.endings} times"
        elif job.state is not State.COMPLETED:
            continue
        elif run.done_at(job) == math.inf:
            yield f"{run.name(job_id)} is completed, but its handler never returned"
        elif spec and spec.offspring:
            spawned, found = spec.offspring.count, len(run.children.get(job_id, ()))
            if found != spawned:
                yield f"{run.name(job_id)} spawned {spawned} children, but has {found}"
    # The user's own handlers may enqueue jobs, which no producer knows of.
    synthetic = not any(spec.use for spec in run.scenario.tasks.values())
    if synthetic and strangers > run.history.in_doubt:
        yield f"the store has {strangers - run.history.in_doubt} jobs that nobody enqueued"


def repeats(run: Evidence) -> Iterator[str]:
    for job_id, job in run.jobs.items():
        if len(job.attempts) < 2:
            continue
        for old, new in itertools.pairwise(run.leased(job.attempts)):
            moved_on = new.phase > old.phase or _was_unfinished(run, job, old, new)
            explained = (moved_on and old.end <= new.start) or (run.leased_until(old) <= new.start)
            if not explained or new.phase < old.phase or new.start > job.ended_at:
                yield (
                    f"{run.name(job_id)} ran at {run.when(old.start)} "
                    f"and again at {run.when(new.start)}"
                )


def _was_unfinished(run: Evidence, job: Trace, old: Attempt, new: Attempt) -> bool:
    """Whether the old attempt ended in a way that calls for another."""
    has_failed = new.number > old.number
    if old.outcome is Kind.INTERRUPTED:  # By its timeout, or to make way for another job.
        return has_failed or run.policies[job.lane.task].preemptible
    if old.outcome is Kind.RETURNED and old.place_in_batch:
        # Middleware cannot see a row's error. The user's own task may also have snoozed the row.
        spec = run.scenario.tasks.get(job.lane.task)
        return has_failed or not (spec and spec.batch)
    return old.outcome in (Kind.FAILED, Kind.SUSPENDED)


def crashes(run: Evidence) -> Iterator[str]:
    """A job may be claimed and never start, so any other fault excuses one crash of each."""
    excuses = sum(strike.kind not in ("term", "snapshot") for strike in run.history.strikes)
    excuses += sum(end - start > run.options[x].lease / 2 for x, start, end in run.history.stalls)
    for job_id, job in run.jobs.items():
        spec = run.scenario.tasks.get(job.lane.task)
        if job.crashes > excuses and spec and not spec.use:  # A user's task may kill its child.
            yield f"{run.name(job_id)} has {job.crashes} crashes, after {excuses} other faults"


def early(run: Evidence) -> Iterator[str]:
    for job_id, job in run.jobs.items():
        if job.attempts and (early := job.not_before - job.attempts[0].start) > DRIFT:
            yield f"{run.name(job_id)} started {early:.3f} s early"


def dependencies(run: Evidence) -> Iterator[str]:
    for job_id, job in run.jobs.items():
        for need_id in job.needs if job.attempts else ():
            need = run.jobs[need_id]
            if need.state is not State.COMPLETED or run.done_at(need) > job.attempts[0].start:
                yield f"{run.name(job_id)} started before {run.name(need_id)} completed"


def finalizes(run: Evidence) -> Iterator[str]:
    for parent_id, child_ids in run.children.items():
        attempts = run.jobs[parent_id].attempts if parent_id in run.jobs else []
        began = next((each.start for each in attempts if each.phase == FINALIZE), None)
        if began is None:
            continue
        for child_id in child_ids:
            child = run.jobs[child_id]
            ends = [min(a.end, run.leased_until(a)) for a in run.leased(child.attempts)]
            if child.state is State.COMPLETED:
                ends.append(run.done_at(child))
            if not (child.state and child.state.finished) or max(ends, default=began) > began:
                yield f"{run.name(parent_id)} finalized before {run.name(child_id)} ended"


def cancels(run: Evidence) -> Iterator[str]:
    for root_id, root in run.jobs.items():
        if root.cancelled_at == math.inf:
            continue
        tree = [root_id]
        for job_id in tree:
            tree += run.children.get(job_id, ())
            for attempt in run.jobs[job_id].attempts:
                after = attempt.start - root.cancelled_at
                if after > run.scenario.slack and attempt.phase != ABORT and not run.late(attempt):
                    yield (
                        f"{run.name(job_id)} started {after:.3f} s after "
                        f"{run.name(root_id)} was cancelled"
                    )
