"""What is pruned, what is kept, and that nothing grows under steady load."""

import gc
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import trio

import actors
from actors import Retention
from actors.store.jobs import retention
from tests.support.effort import stored_rows
from tests.support.long import long_on
from tests.support.stage import ONCE, states
from tests.support.waiting import idle, reaches, result, until

NOTHING = Retention(keep=0, min_age=0)


async def labels(client):
    return sorted(job.arguments["label"] for job in await client.find(limit=10_000))


async def pruned_to(client, *expected):
    async def few_enough():
        return len(await labels(client)) <= len(expected)

    await until(few_enough)
    assert await labels(client) == sorted(expected)


async def test_a_job_goes_only_when_outside_both_bounds(autojump_clock, virtual, stage):
    work = stage.task()
    async with stage.worker(virtual, retention=Retention(keep=3, min_age=timedelta(hours=1))):
        for label in "abcdef":
            await result(await virtual.enqueue(work.bind(label)))
            await trio.sleep(1)
        await trio.sleep_until(3590)
        assert await labels(virtual) == list("abcdef")
        await trio.sleep(3600)
        assert await labels(virtual) == list("def")
        assert (await virtual.snapshot()).counts["completed"] == 3


async def test_age_counts_from_the_end_of_a_job(autojump_clock, virtual, stage):
    job = await virtual.enqueue(stage.task().bind("x").options(delay=7200))
    async with stage.worker(virtual, retention=Retention(keep=0, min_age=3600)):
        await trio.sleep(7200 + 3500)
        assert await states(job) == ["completed"]


async def test_dead_jobs_stay_and_ids_are_not_reused(client, stage):
    work = stage.task(retry=ONCE)
    stage.fail("dead")
    dead, cancelled, done = await client.enqueue_many(map(work.bind, ["dead", "cancelled", "done"]))
    await cancelled.cancel()
    async with stage.worker(client, retention=NOTHING, lease=1):
        await pruned_to(client, "dead")
    with pytest.raises(actors.JobNotFound):
        await done.result()
    assert await dead.purge()
    assert (await client.enqueue(work.bind("new"))).id > done.id


async def test_trees_go_together_and_needed_jobs_stay(client, stage):
    parent, work = stage.task("parent", steps=["finalize"]), stage.task(retry=ONCE)
    stage.spawn("root", work.bind("quick"), work.bind("slow"))
    stage.spawn("lenient", work.bind("dead child"), optional=True)
    stage.fail("dead child")
    stage.hold("slow")
    await client.enqueue_many([parent.bind("root"), parent.bind("lenient")])
    async with stage.worker(client, lease=1):
        await stage.starts("slow", "lenient:finalize")
    await client.enqueue(work.bind("unneeded"))
    async with stage.worker(client, retention=NOTHING, lease=1):
        await pruned_to(client, "root", "quick", "slow", "lenient", "dead child")
        stage.release()
        await pruned_to(client, "lenient", "dead child")
    assert "root:finalize" in stage.ended


async def test_a_dependent_runs_and_replays_whatever_was_pruned(autojump_clock, virtual, stage):
    work = stage.task(retry=ONCE)
    stage.fail("x", times=1)
    needs = await virtual.enqueue_many([work.bind("a"), work.bind("b").options(delay=60)])
    job = await virtual.enqueue(work.bind("x").options(depends_on=needs))
    async with stage.worker(virtual, retention=NOTHING):
        await trio.sleep(50)
        assert await labels(virtual) == ["a", "b", "x"]
        await trio.sleep(50)
        assert await labels(virtual) == ["x"]
    await job.replay()
    async with stage.worker(virtual):
        assert await result(job) == "x"


async def test_jobs_that_must_stay_do_not_block_the_pruning_of_later_ones(
    autojump_clock, virtual, stage
):
    work = stage.task()
    needed = await virtual.enqueue_many([work.bind("needed")] * 2500)
    await virtual.enqueue(work.bind("far").options(depends_on=needed, delay=86400))
    async with stage.worker(virtual, retention=NOTHING):
        await reaches(needed[-1], "completed")
        await trio.sleep(1)
        await virtual.enqueue(work.bind("unneeded"))
        await trio.sleep(3)
    assert set(await labels(virtual)) == {"needed", "far"}


async def test_purge_spares_what_is_unfinished_or_needed(client, stage):
    work = stage.task()
    stage.spawn("root", work.bind("done"), work.bind("later").options(delay=3600))
    root, _ = await client.enqueue_many([work.bind("root"), work.bind("alone")])
    async with stage.worker(client, grace=30):
        await stage.starts("done", "alone")
    assert await client.purge(task=work) == 1
    assert await labels(client) == ["done", "later", "root"]
    await root.cancel()
    assert await root.purge()
    assert not any((await client.snapshot()).counts.values())


@long_on("postgres")
async def test_no_table_grows_under_steady_load_on_two_workers(url, client, stage, monkeypatch):
    monkeypatch.setattr("actors.store.news.KEPT_SECONDS", 1.0)
    work = stage.task(steps=["finalize"])
    stage.spawn("root", work.bind("child"), work.bind("child"))
    options = {"retention": Retention(keep=10, min_age=0), "lease": 2}
    async with (
        actors.open_client(url) as other,
        stage.worker(client, **options),
        stage.worker(other, **options),
    ):
        for n in range(10):
            roots = [work.bind("root").options(key=f"{n}.{m}", unique_key="u") for m in range(30)]
            await client.enqueue_many([*roots, work.bind("x").options(depends_on=roots)])
            await idle(client)
        await until(lambda: max(stored_rows(url).values()) < 100)
    assert stage.started.count("root:finalize") == 300


@actors.task
async def echo(text: str) -> str:
    actors.current_job().progress(1, 1)
    return text


@pytest.mark.long
async def test_the_wal_and_memory_stay_bounded_while_someone_watches(sqlite_url):
    wal_sizes, blocks = [], []

    async def watch(watcher):
        while True:
            await watcher.snapshot()
            await watcher.find(state="dead")
            wal_sizes.append(Path(f"{sqlite_url}-wal").stat().st_size)
            await trio.sleep(0.005)

    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_client(sqlite_url) as watcher,
        client.events(buffer=10),
        actors.open_worker(client, [echo], retention=NOTHING),
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(watch, watcher)
        for batch in range(40):
            await client.enqueue_many([echo.bind("x" * 2000)] * 500)
            await idle(client)
            if 6 <= batch % 30 < 10:
                gc.collect()
                blocks.append(sys.getallocatedblocks())
        nursery.cancel_scope.cancel()
    # Over 200 MB pass through the log, and a leak of one object per job would be 15,000.
    assert max(wal_sizes) < 64 * 2**20
    # The least of a few readings leaves out what maintenance has in hand at one moment.
    assert min(blocks[4:]) - min(blocks[:4]) < 10_000


async def test_old_jobs_that_must_stay_do_not_push_out_the_newest(autojump_clock, virtual, stage):
    work = stage.task(retry=ONCE)
    stage.spawn("root", *[work.bind("old")] * 10, work.bind("bad").options(delay=1))
    stage.fail("bad")
    async with stage.worker(virtual, retention=Retention(keep=3, min_age=0)):
        await reaches(await virtual.enqueue(work.bind("root")), "dead")
        jobs = await virtual.enqueue_many([work.bind("new")] * 3)
        await trio.sleep(60)
    assert await states(*jobs) == ["completed"] * 3


async def test_a_stall_does_not_put_pruning_off(autojump_clock, virtual, stage, monkeypatch):
    stalls, find_prunable = iter([600]), retention.find_prunable

    def stalled(tx, sweep, *bounds):
        if seconds := next(stalls, 0):
            autojump_clock.jump(seconds)
            return retention.Found([], sweep)
        return (yield from find_prunable(tx, sweep, *bounds))

    monkeypatch.setattr(retention, "find_prunable", stalled)
    work = stage.task()
    async with stage.worker(virtual, retention=NOTHING):
        await trio.sleep(601)
        await result(await virtual.enqueue(work.bind("a")))
        await pruned_to(virtual)


async def test_dead_max_age_deletes_dead_jobs_and_their_trees(client, stage, monkeypatch):
    monkeypatch.setattr(retention, "_WINDOW", 2)
    work = stage.task(retry=ONCE)
    stage.fail("dead", "needed")
    stage.spawn("failed", work.bind("child"), work.bind("dead"))
    stage.spawn("lenient", work.bind("dead"), optional=True)
    stage.spawn("open", work.bind("needed"), work.bind("later").options(delay=3600), optional=True)
    await client.enqueue_many(map(work.bind, ["open", "failed", "lenient", "dead", "dead", "done"]))
    async with stage.worker(client, retention=Retention(min_age=0, dead_max_age=0)):
        await stage.starts("needed", *["dead"] * 4)
        await pruned_to(client, "open", "needed", "later", "done")


async def test_dead_max_age_counts_from_the_end_and_spares_a_fresh_result(
    autojump_clock, virtual, stage
):
    work = stage.task(retry=ONCE)
    stage.fail("dead", "dead child")
    stage.spawn("lenient", work.bind("dead child"), optional=True)
    await virtual.enqueue_many([work.bind("dead").options(delay=100), work.bind("lenient")])
    async with stage.worker(virtual, retention=Retention(min_age=1000, dead_max_age=100)):
        await trio.sleep_until(190)
        assert await labels(virtual) == ["dead", "dead child", "lenient"]
        await trio.sleep_until(220)
        assert await labels(virtual) == ["dead child", "lenient"]
        await trio.sleep_until(1020)
        assert await labels(virtual) == []
