"""Trees and graphs under races, crashes and size."""

import os
import random
from collections import Counter
from contextlib import suppress

import pytest
import trio

import actors
from tests.support.effort import metered_client
from tests.support.processes import Record
from tests.support.stage import ONCE, error_types, states
from tests.support.waiting import idle, reaches, result, until

pytest_plugins = ["tests.support.stage"]


@pytest.mark.parametrize("ending", ["error", "timeout", "cancel", "expiry"])
async def test_a_waiter_moves_on_however_its_job_ends(client, stage, ending):
    work = stage.task(retry=ONCE)
    options = {
        "error": {},
        "timeout": {"timeout": 0.01},
        "cancel": {"delay": 3600},
        "expiry": {"queue": "unserved", "expires_in": 0.01},
    }
    doomed = work.bind("doomed").options(key="doomed", **options[ending])
    stage.fail("doomed") if ending == "error" else stage.hold("doomed")
    stage.spawn("strict", doomed)
    stage.spawn("lenient", doomed, optional=True)
    calls = [work.bind("strict"), work.bind("lenient"), work.bind("x").options(depends_on=[doomed])]
    *waiters, _ = await client.enqueue_many([*calls, doomed])
    async with stage.worker(client, queues=["default"]):
        if ending == "cancel":
            await reaches(waiters[0], "waiting")
            await reaches(waiters[1], "waiting")
            assert await client.cancel_all(key="doomed") == 3
        await idle(client)
    assert await states(*waiters) == ["dead", "completed", "cancelled"]


@actors.task
async def crash() -> None:
    os._exit(1)


async def test_waiters_move_on_when_a_job_reaches_the_crash_limit(url, client, stage, processes):
    work = stage.task(steps=["abort"])
    stage.spawn("root", crash.bind())
    async with stage.worker(client, lease=0.3):
        root = await client.enqueue(work.bind("root"))
        await reaches(root, "waiting")
        (child,) = await client.find(parent=root.id)
        dependent = await client.enqueue(work.bind("x").options(depends_on=[child.id]))
        worker = processes.worker(url, [crash], lease=0.3)

        async def restart_until_dead():
            nonlocal worker
            if not worker.is_alive():
                worker = processes.worker(url, [crash], lease=0.3)
            return await states(root) == ["dead"]

        await until(restart_until_dead, patience=60)
    assert await error_types(client.job(child.id)) == ["WorkerLost"]
    assert await states(dependent) == ["cancelled"]
    assert "root:abort" in stage.started


@actors.task
async def meet(record: Record, count: int) -> int:
    record.note("child")
    await record.wait("child", count)
    await record.wait("go")
    return 1


async def add_up(record: Record, children: actors.Children[int]) -> int:
    record.note("finalize")
    await record.wait("finish")
    return sum(await children.results())


@actors.task(finalize=add_up)
async def gather(record: Record, count: int) -> Record:
    record.note("first phase")
    actors.current_job().spawn_children([meet.bind(record, count)] * count)
    return record


async def test_children_that_finish_together_on_two_workers_finalize_once(
    url, client, processes, record
):
    for _ in range(2):
        processes.worker(url, [gather, meet], concurrency=10, lease=15)
    record.note("go")
    record.note("finish")
    assert await result(await client.enqueue(gather.bind(record, 20))) == 20
    assert len({note.pid for note in record.notes("child")}) == 2
    assert len(record.notes("finalize")) == 1


async def test_a_tree_survives_a_kill_at_each_stage(url, client, processes, record):
    def restart(old=None):
        if old:
            old.kill()
            old.join()
        return processes.worker(url, [gather, meet], lease=0.5)

    root = await client.enqueue(gather.bind(record, 3))
    worker = restart()
    await record.wait("child", 3)
    worker = restart(worker)
    await record.wait("child", 6)
    assert await states(root) == ["waiting"]

    # The pause keeps the tree at the moment just after the last child's commit.
    await client.pause(task=gather)
    record.note("go")
    await reaches(root, "pending")
    worker = restart(worker)
    await client.resume(task=gather)
    await record.wait("finalize")
    restart(worker)
    record.note("finish")
    assert await result(root) == 3
    assert [len(record.notes(step)) for step in ("first phase", "finalize")] == [1, 2]


async def test_a_spawn_that_commits_after_the_cancel_does_not_escape(url, client, stage):
    go = trio.Event()

    async def abort(_: None) -> None:
        stage.started.append("aborted")

    @actors.task(abort=abort)
    async def grandchild() -> None:
        stage.started.append("spawning")
        with trio.move_on_after(30, shield=True):
            await go.wait()
        actors.current_job().spawn_children([work.bind("escaped")] * 5)

    work = stage.task()
    stage.tasks.append(grandchild)
    stage.spawn("root", work.bind("child"))
    stage.spawn("child", grandchild.bind())
    async with actors.open_client(url) as operator, stage.worker(client):
        root = await operator.enqueue(work.bind("root"))
        await stage.starts("spawning")
        await root.cancel()
        go.set()
        await idle(client)
    assert stage.started == ["root", "child", "spawning", "aborted"]
    assert {job.state for job in await client.find()} == {"cancelled"}


@actors.task
async def grow() -> None:
    actors.current_job().spawn_children([grow.bind()] * 2)


async def test_cancelling_a_tree_that_grows_on_two_workers_stops_it(url, client, processes):
    for _ in range(2):
        processes.worker(url, [grow], concurrency=8, lease=15)

    async def has_grown():
        return (await client.snapshot()).counts["waiting"] > 30

    for _ in range(4):
        root = await client.enqueue(grow.bind())
        await until(has_grown)
        await root.cancel()
        await idle(client)
    counts = (await client.snapshot()).counts
    assert {state for state, count in counts.items() if count} == {"cancelled"}


async def test_settling_a_child_does_not_visit_its_siblings(url, stage):
    work = stage.task()
    stage.spawn("root", *[work.bind("idle").options(queue="idle")] * 20_000)
    stage.spawn("root", *[work.bind("child").options(queue="busy")] * 10)
    async with actors.open_client(url) as client, stage.worker(client, queues=["default"]):
        root = await client.enqueue(work.bind("root"))
        await reaches(root, "waiting")
    async with metered_client(url) as (client, meter):
        async with stage.worker(client, queues=["busy"], concurrency=1):
            await stage.starts(*["child"] * 10)
        assert len(await client.find(parent=root.id, limit=5)) == 5
        assert not await client.find(parent=root.id + 1)
    assert meter.rows < 10_000


async def finish(value: tuple[Record, int], children: actors.Children) -> None:
    value[0].note("finalize", actors.current_job().id)
    if value[1] % 11 == 0:
        raise actors.GiveUp("in finalize")


async def undo(value: tuple[Record, int]) -> None:
    value[0].note("abort", actors.current_job().id)


@actors.task(finalize=finish, abort=undo, retry=actors.Retry(2, base=0), max_concurrent=12)
async def wander(record: Record, seed: int, depth: int) -> tuple[Record, int]:
    job, pick = actors.current_job(), random.Random(seed)
    await trio.sleep(pick.random() / 100)
    if pick.random() < 0.15 / job.attempt**2:
        raise RuntimeError("unlucky")
    if depth:
        job.spawn_children(graph(record, pick, 3, depth - 1), optional=pick.random() < 0.3)
    return record, seed


def graph(record, pick, size, depth):
    calls = []
    for _ in range(size):
        call = wander.bind(record, pick.getrandbits(32), pick.randint(0, depth))
        needs = pick.sample(calls, min(len(calls), pick.choice([0, 0, 1, 2])))
        calls.append(call.options(depends_on=needs, fail_fast=pick.random() < 0.5))
    return calls


@pytest.mark.parametrize("seed", [1, 2])
async def test_random_forests_keep_the_promises(url, client, processes, record, seed):
    pick, roots = random.Random(seed), []
    workers = [processes.worker(url, [wander], concurrency=8) for _ in range(2)]
    for step in range(30):
        roots += await client.enqueue_many(graph(record, pick, 4, 3))
        for _ in range(3):
            job = client.job(pick.choice(await client.find(limit=60)).id)
            with suppress(actors.ConfigError):
                await pick.choice([job.cancel, job.replay, job.replay])()
        await record.wait("finalize", step // 2)
        if step == 15:
            workers[0].kill()
            processes.worker(url, [wander], concurrency=8)
    await idle(client, patience=60)
    assert workers[1].is_alive()

    jobs = {job.id: job for job in await client.find(limit=10_000)}
    counts = (await client.snapshot()).counts
    assert {root.id for root in roots} <= set(jobs)
    assert Counter(job.state for job in jobs.values()) == +Counter(counts)
    finalized, aborted = set(record.values("finalize")), set(record.values("abort"))
    parents = {job.parent_id for job in jobs.values()}
    for job in jobs.values():
        assert job.state.finished
        if job.state == "completed":
            assert job.id in finalized
        elif job.id in parents | finalized:
            assert job.id in aborted, job
