"""What must hold of the stored rows after every commit, checked against the rows themselves."""

import json
from collections import Counter, defaultdict, namedtuple

from actors.model.states import FINISHED
from actors.model.steps import CALLED, UNDOES, StepRow, signals_of
from actors.store.transaction import STATE_SUMS, STATES
from actors.store.workers import worker_of

Row = namedtuple(
    "Row",
    "id queue task key state phase token parent_id first_child children_left verdict result "
    "run_at started_at finished_at superseded unique_key optional",
)
Signal = namedtuple("Signal", "id job_id name taken stored_at value")
Stored = namedtuple("Stored", "jobs steps signals")


def check(tx, caps):
    """A store operation that gives the rows. `caps` has caps by task: in all, and per key."""
    jobs = {
        row[0]: Row(*row) for row in (yield f"SELECT {', '.join(Row._fields)} FROM actors_jobs", {})
    }
    edges = yield "SELECT job_id, needs, strict, met FROM actors_edges", {}
    counts = yield f"SELECT queue, task, {STATE_SUMS} FROM actors_counts GROUP BY queue, task", {}
    workers = {each for (each,) in (yield "SELECT id FROM actors_workers", {})}
    steps = list(
        map(StepRow._make, (yield f"SELECT {', '.join(StepRow._fields)} FROM actors_steps", {}))
    )
    signals = yield f"SELECT {', '.join(Signal._fields)} FROM actors_signals", {}
    signals = list(map(Signal._make, signals))
    followups = defaultdict(set)
    for job_id, kind in (yield "SELECT job_id, kind FROM actors_followups", {}):
        followups[kind].add(job_id)

    counted = {
        (queue, task, state): number
        for queue, task, *numbers in counts
        for state, number in zip(STATES, numbers, strict=True)
        if number
    }
    assert counted == Counter((job.queue, job.task, job.state) for job in jobs.values())

    deaths = dict((yield "SELECT job_id, cause FROM actors_deaths", {}))
    assert deaths.keys() == {job.id for job in jobs.values() if job.state == "dead"}
    by_cause = yield "SELECT cause, sum(jobs) FROM actors_death_counts GROUP BY cause", {}
    assert {cause: number for cause, number in by_cause if number} == Counter(deaths.values())

    running = [job for job in jobs.values() if job.state == "running"]
    for task, (in_all, per_key) in caps.items():
        keys = Counter(job.key for job in running if job.task == task)
        assert not in_all or keys.total() <= in_all, (task, keys)
        assert not per_key or max(keys.values(), default=0) <= per_key, (task, keys)

    unfinished = [job for job in jobs.values() if job.state not in FINISHED]
    started = Counter(job.unique_key for job in running if job.unique_key and job.phase == 0)
    assert max(started.values(), default=0) <= 1, started
    # The parent and dependents of a job that used complete_on hear of it later.
    awaited = {job.id for job in unfinished} | (followups["completed"] & jobs.keys())
    children = Counter(jobs[each].parent_id for each in awaited)
    spawned = {jobs[each].parent_id for each in awaited if jobs[each].optional != CALLED}
    waits = defaultdict(list)
    for job_id, need, strict, met in edges:
        if not met:
            waits[job_id].append(need)
        elif strict and need in jobs:
            assert jobs[need].state == "completed", (jobs[job_id], jobs[need])

    for job in jobs.values():
        assert (job.finished_at is not None) == (job.state in FINISHED), job
        assert (job.token is not None) == (job.state == "running"), job
        if job.state == "running":
            assert worker_of(job.token) in workers, f"no lease covers {job}"
            assert job.started_at >= job.run_at or tx.dialect.concurrent, job
        if job.state == "completed":
            assert job.result is not None, job
        elif job.phase == 0 and (job.state == "running" or not job.verdict):
            assert (job.children_left or 0) == children[job.id], f"{job} miscounts its children"
            assert job.id not in spawned, f"{job} has moved on without its children"
        elif job.state == "waiting":
            assert (job.children_left or 0) == children[job.id], f"{job} miscounts its children"
            assert job.children_left or job.id in followups["to undo"], f"{job} waits for no child"
        else:
            assert not children[job.id], f"{job} has moved on without its children"
        if job.state == "blocked":
            assert waits[job.id], f"{job} waits for nothing"
            assert awaited.issuperset(waits[job.id]), job
        elif job.state not in FINISHED:
            assert not waits[job.id], f"{job} did not wait"
    for job in unfinished:
        parent = jobs.get(job.parent_id)
        assert not job.parent_id or parent, f"the parent of {job} was deleted"
        if parent and parent.verdict and parent.state == "waiting":
            told = job.verdict or job.id in followups["to cancel"] or job.optional == UNDOES
            assert told, f"{job} escaped the cancel of its parent"

    check_calls(jobs, steps, awaited)
    check_waiters(jobs, steps, [x for x in signals if x.job_id not in followups["signalled"]])
    return Stored(jobs, {step[:4]: step for step in steps}, {each.id: each for each in signals})


def check_calls(jobs, steps, unfinished):
    for step in steps:
        assert step.job_id in jobs, f"{step} outlived its job"
        if step.last_child:
            ids = unfinished.intersection(json.loads(step.child_ids))
            left = sum(jobs[each].parent_id == step.job_id for each in ids)
            assert step.children_left == left, f"{step} miscounts its children"


def check_waiters(jobs, steps, signals):
    waits = defaultdict(list)
    for step in steps:
        if step.state == "awaited":
            assert jobs[step.job_id].state == "waiting", f"nobody awaits {step}"
            waits[step.job_id].append(step)
    for job in jobs.values():
        if job.state != "waiting" or job.phase or job.verdict:
            continue
        assert waits[job.id], f"{job} was left asleep with nothing to wake it"
        unread = [each for each in signals if each.job_id == job.id and not each.taken]
        for wait in waits[job.id]:
            assert wait.children_left != 0, f"{job} was left asleep after its children"
            for signal in unread if wait.kind == "receive" else ():
                in_time = wait.due_at is None or signal.stored_at <= wait.due_at
                wanted = in_time and signal.name in signals_of(wait.name)
                assert not wanted, f"{job} was left asleep beside {signal}"
