"""Limits hold across worker processes, by a record that is kept outside the queue."""

import time
from itertools import accumulate

import pytest
import trio

import actors
from actors import Breaker, QueuePolicy, Retry
from tests.support.processes import Record
from tests.support.stage import canary, claim_rounds
from tests.support.waiting import idle, reaches, until


async def occupy(record: Record, scope: str, error: str = "") -> None:
    """Stay until the test says go."""
    record.note(scope, 1)
    try:
        while not record.path.with_suffix(".go").exists():
            await trio.sleep(0.03)
        await trio.sleep(0.002)
    finally:
        record.note(scope, -1)
    if error == "pause":
        raise actors.RetryAfter(3600, pause="task")
    if error:
        raise RuntimeError(error)


def go(record):
    record.path.with_suffix(".go").touch()


POLICIES = {
    "plain": {},
    "one": {"max_concurrent": 1},
    "cap": {"max_concurrent": 3},
    "key cap": {"max_concurrent_per_key": 3},
    "bulkhead": {"max_in_flight": 2},
    "rate": {"rate_limit": "10/s", "retry": Retry(1)},
    "key rate": {"rate_limit_per_key": "10/s", "retry": Retry(1)},
    "budget": {"retry_budget": "7/h", "retry": Retry(base=0)},
    "key budget": {"retry_budget_per_key": "7/h", "retry": Retry(base=0)},
    "breaker": {"breaker": Breaker(4, cooldown=3600), "retry": Retry(1)},
    "probe": {"breaker": Breaker(1, cooldown=0.05), "retry": Retry(1)},
}
TASKS = {name: actors.task(name=name, **policy)(occupy) for name, policy in POLICIES.items()}
QUEUES = {"capped": QueuePolicy(max_concurrent=3), "rated": QueuePolicy(rate_limit="10/s")}


async def serve(url, options):
    async with actors.open_client(url) as client:
        await actors.serve_worker(client, [canary, *TASKS.values()], **options)


async def start_workers(client, url, processes, count=2, **options):
    workers = [
        processes.run(serve, url, {"queue_policies": QUEUES, **options}) for _ in range(count)
    ]

    async def all_there():
        return len((await client.snapshot()).workers) == count

    await until(all_there)
    return workers


def starts(record, scope):
    return [note for note in record.notes(scope) if note.value == 1]


def peak(record, scope):
    return max(accumulate(record.values(scope)))


def calls_by_scope(record, limit, queue):
    """One call for each scope of a kind of limit: a task, two keys, and a queue."""
    return {
        "task": TASKS[limit].bind(record, "task"),
        "a": TASKS[f"key {limit}"].bind(record, "a").options(key="a"),
        "b": TASKS[f"key {limit}"].bind(record, "b").options(key="b"),
        "queue": TASKS["plain"].bind(record, "queue").options(queue=queue),
    }


async def test_caps_are_shared(client, url, processes, record):
    await start_workers(client, url, processes, 3, concurrency=5)
    calls = calls_by_scope(record, "cap", "capped")
    await client.enqueue_many([*calls.values()] * 40)
    for scope in calls:
        await record.wait(scope, 3)
    await claim_rounds(client)
    go(record)
    await idle(client)
    assert {scope: peak(record, scope) for scope in calls} == dict.fromkeys(calls, 3)
    assert len({note.pid for scope in calls for note in starts(record, scope)}) == 3


async def test_max_in_flight_is_each_workers_own(client, url, processes, record):
    await start_workers(client, url, processes)
    await client.enqueue_many([TASKS["bulkhead"].bind(record, "x")] * 10)
    await record.wait("x", 4)
    await claim_rounds(client)
    pids = [note.pid for note in starts(record, "x")]
    assert [pids.count(pid) for pid in set(pids)] == [2, 2]


async def test_rates_are_shared_and_cost_no_attempt(client, url, processes, record):
    # No job ends before all have started, so each worker takes half.
    await start_workers(client, url, processes, concurrency=42)
    calls, began = calls_by_scope(record, "rate", "rated"), time.time()
    await client.enqueue_many([*calls.values()] * 21)
    for scope in calls:
        await record.wait(scope, 21)
    go(record)
    await idle(client)
    jobs = await client.find()
    assert {(job.state, job.attempts) for job in jobs} == {("completed", 1)}
    for scope in calls:
        # A busy machine can delay a note, and so bunch the notes up, but never make one early.
        assert all(note.at - began >= n // 10 for n, note in enumerate(starts(record, scope)))
        claims = sorted(
            job.started_at.timestamp() for job in jobs if job.arguments["scope"] == scope
        )
        assert min(last - first for first, last in zip(claims, claims[10:], strict=False)) >= 1


async def test_budgets_are_shared(client, url, processes, record):
    await start_workers(client, url, processes, concurrency=15)
    calls = [TASKS["budget"].bind(record, "task", "down")]
    calls += [TASKS["key budget"].bind(record, key, "down").options(key=key) for key in "ab"]
    await client.enqueue_many(calls * 10)
    for scope in "task", "a", "b":
        await record.wait(scope, 10)
    go(record)
    await idle(client)
    assert [len(starts(record, scope)) for scope in ("task", "a", "b")] == [17, 17, 17]


async def test_breakers_and_pauses_are_shared(client, url, processes, record):
    await start_workers(client, url, processes, concurrency=2)
    # Each worker sees two failures, and it takes four to open the breaker.
    await client.enqueue_many([TASKS["breaker"].bind(record, "bad", "down")] * 4)
    await record.wait("bad", 4)
    go(record)
    await client.enqueue(TASKS["rate"].bind(record, "bad", "pause"))
    await idle(client)
    await client.pause(task="plain")
    await client.enqueue_many(
        [TASKS[n].bind(record, "held") for n in ("breaker", "rate", "plain")] * 5
    )
    await client.enqueue_many([TASKS["cap"].bind(record, "free")] * 20)
    await record.wait("free", 40)
    assert not record.notes("held")


@pytest.mark.parametrize("task", ["one", "probe"])
async def test_a_rescue_frees_the_place_of_a_killed_holder(client, url, processes, record, task):
    workers = await start_workers(client, url, processes, lease=1)
    if task == "probe":
        tripped = Record(record.path.with_name("tripped"))
        go(tripped)
        await reaches(await client.enqueue(TASKS[task].bind(tripped, "x", "down")), "dead")
    await client.enqueue_many([TASKS[task].bind(record, "x")] * 5)
    (holder,) = await record.wait("x")
    await claim_rounds(client)
    assert len(record.notes("x")) == 1
    victim = next(worker for worker in workers if worker.pid == holder.pid)
    victim.kill()
    victim.join()
    record.note("x", -1)
    await until(lambda: len(starts(record, "x")) == 2)
    await claim_rounds(client)
    assert peak(record, "x") == 1
    go(record)
    await idle(client)
    assert len(await client.find(task=task, state="completed")) == 5
