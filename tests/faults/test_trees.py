"""Trees and graphs under races, crashes and size."""

import contextlib
import os
import random
import sqlite3
from collections import Counter
from contextlib import suppress

import psycopg
import pytest
import trio

import actors
from tests.support.effort import metered_client
from tests.support.long import long_on, seeds
from tests.support.processes import Record
from tests.support.stage import ONCE, error_types, states
from tests.support.waiting import idle, reaches, result, until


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


async def test_random_forests_keep_the_promises(url, client, processes, record):
    pick, roots = random.Random(1), []
    workers = [processes.worker(url, [wander], concurrency=8) for _ in range(2)]
    for step in range(20):
        roots += await client.enqueue_many(graph(record, pick, 4, 3))
        for _ in range(3):
            job = client.job(pick.choice(await client.find(limit=60)).id)
            with suppress(actors.ConfigError):
                await pick.choice([job.cancel, job.replay, job.replay])()
        await record.wait("finalize", step // 2)
        if step == 10:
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


class Tangle:
    """Jobs that use every option at once, on each other, and end in every way."""

    def __init__(self, seed, unit):
        self.pick, self.ids, self.running, self.peak = random.Random(seed), [], [], 0
        self.unit, self.overlaps = unit, []

        async def run(depth: int, unique_key: str | None) -> None:
            job = actors.current_job()
            self.ids.append(job.id)
            if depth:
                job.spawn_children(self.calls(depth - 1), optional=self.pick.random() < 0.3)
            await self.act(unique_key and (job.task, unique_key))

        async def step(_: None, children: actors.Children = None) -> None:
            await self.act(None)

        policy = {"retry": actors.Retry(3, base=unit), "breaker": actors.Breaker(cooldown=unit)}
        steps = [{}, {"finalize": step}, {"abort": step}, {"finalize": step, "abort": step}]
        self.tasks = [actors.task(name=str(n), **s, **policy)(run) for n, s in enumerate(steps)]

    async def act(self, key):
        if key and key in self.running:
            self.overlaps.append(key)
        self.running.append(key)
        self.peak = max(self.peak, len(self.running))
        try:
            await trio.sleep(self.pick.random() * self.unit)
        finally:
            self.running.remove(key)
        if self.pick.random() < 0.25:
            raise self.pick.choice([RuntimeError(), actors.Snooze(self.unit), actors.GiveUp()])

    def calls(self, depth):
        pick, calls = self.pick, []
        for _ in range(pick.randint(0, 3)):
            key = pick.choice([None, None, None, "a", "b"])
            known = calls + self.ids[-3:] * (pick.random() < 0.3)
            call = pick.choice(self.tasks).bind(depth, key)
            calls.append(
                call.options(
                    unique_key=key,
                    on_duplicate=pick.choice(["keep", "replace"]) if key else "keep",
                    delay=pick.choice([None, None, 2 * self.unit]),
                    expires_in=pick.choice([None, None, None, 3 * self.unit]),
                    fail_fast=pick.random() < 0.5,
                    depends_on=pick.sample(known, min(len(known), pick.randint(0, 2))),
                )
            )
        return calls

    async def meddle(self, client):
        with suppress(actors.ConfigError):
            self.ids += [job.id for job in await client.enqueue_many(self.calls(2))]
        with suppress(actors.ConfigError, actors.DuplicateJob, actors.JobNotFound):
            job = client.job(self.pick.choice(self.ids[-30:] or [1]))
            await self.pick.choice([job.cancel, job.replay, job.replay, job.purge])()
        await trio.sleep(self.pick.random() * self.unit)

    async def check(self, client, other, rounds):
        """Meddle while one worker stays and another comes and goes; then nothing may be left."""
        options = {"grace": 0, "queue_policies": {"default": actors.QueuePolicy(max_concurrent=6)}}
        async with actors.open_worker(client, self.tasks, concurrency=4, **options):
            for _ in range(rounds):
                async with actors.open_worker(other, self.tasks, **options):
                    for _ in range(15):
                        await self.meddle(self.pick.choice([client, other]))
                await other.replay_all(state="dead")
            await idle(client, patience=4000 * self.unit)
        jobs = await client.find(limit=10_000)
        assert Counter(job.state for job in jobs) == +Counter((await client.snapshot()).counts)
        assert all(job.state.finished for job in jobs)
        assert self.peak <= 6
        assert not self.overlaps


@pytest.mark.parametrize("seed", seeds(4, quick=1))
async def test_no_mix_of_options_strands_a_job(autojump_clock, virtual, seed):
    await Tangle(seed, unit=1).check(virtual, virtual, rounds=5)


@long_on("sqlite")
async def test_no_mix_of_options_strands_a_job_between_two_clients(url, client):
    async with actors.open_client(url) as other:
        await Tangle(0, unit=0.01).check(client, other, rounds=3)


@actors.task
async def nothing(n: int = 0) -> None:
    pass


@actors.task
async def family(size: int) -> None:
    actors.current_job().spawn_children(nothing.bind(n) for n in range(size))


async def test_cancelling_a_big_family_stays_linear_after_analyze(url):
    size = 2000
    async with actors.open_client(url) as client:
        job = await client.enqueue(family.bind(size))
        async with actors.open_worker(client, [family]):
            await reaches(job, "waiting")
    connect = psycopg.connect if url.startswith("postgresql") else sqlite3.connect
    with contextlib.closing(connect(url)) as connection:
        connection.execute("ANALYZE")
        connection.commit()
    async with metered_client(url) as (client, meter):
        assert await client.job(job.id).cancel()
        assert await client.purge() == size + 1
    assert meter.rows < 300 * size
