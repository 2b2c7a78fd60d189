"""What must hold of the stored rows after every commit, checked against the rows themselves."""

from collections import Counter, defaultdict, namedtuple

from actors.model.states import FINISHED
from actors.store.transaction import STATE_SUMS, STATES
from actors.store.workers import worker_of

Row = namedtuple(
    "Row",
    "id queue task key state phase token parent_id first_child children_left verdict result "
    "run_at started_at finished_at superseded unique_key",
)


def check(tx, caps):
    """A store operation that returns the jobs. `caps` gives caps by task: in all, and per key."""
    jobs = {
        row[0]: Row(*row) for row in (yield f"SELECT {', '.join(Row._fields)} FROM actors_jobs", {})
    }
    edges = yield "SELECT job_id, needs, strict, met FROM actors_edges", {}
    counts = yield f"SELECT queue, task, {STATE_SUMS} FROM actors_counts GROUP BY queue, task", {}
    workers = {each for (each,) in (yield "SELECT id FROM actors_workers", {})}

    counted = {
        (queue, task, state): number
        for queue, task, *numbers in counts
        for state, number in zip(STATES, numbers, strict=True)
        if number
    }
    assert counted == Counter((job.queue, job.task, job.state) for job in jobs.values())

    running = [job for job in jobs.values() if job.state == "running"]
    for task, (in_all, per_key) in caps.items():
        keys = Counter(job.key for job in running if job.task == task)
        assert not in_all or keys.total() <= in_all, (task, keys)
        assert not per_key or max(keys.values(), default=0) <= per_key, (task, keys)

    unfinished = [job for job in jobs.values() if job.state not in FINISHED]
    started = Counter(job.unique_key for job in running if job.unique_key and job.phase == 0)
    assert max(started.values(), default=0) <= 1, started
    children = Counter(job.parent_id for job in unfinished)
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
        elif job.state == "waiting":
            assert job.children_left == children[job.id] > 0, job
        else:
            assert not children[job.id], f"{job} has moved on without its children"
        if job.state == "blocked":
            assert waits[job.id], f"{job} waits for nothing"
            assert all(jobs[need].state not in FINISHED for need in waits[job.id]), job
        elif job.state not in FINISHED:
            assert not waits[job.id], f"{job} did not wait"
    for job in unfinished:
        parent = jobs.get(job.parent_id)
        assert not job.parent_id or parent, f"the parent of {job} was deleted"
        if parent and parent.verdict and parent.state == "waiting":
            assert job.verdict, f"{job} escaped the cancel of its parent"
    return jobs
