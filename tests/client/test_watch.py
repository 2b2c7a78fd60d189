"""What many watchers cost, and how a watch ends. test_styles.py has a watch in each style."""

import pytest
import trio
import trio.testing

import actors
from tests.support.stage import ONCE
from tests.support.waiting import until


async def follow(job, seen):
    async for info in job.watch():
        seen.append(info.state)


async def test_a_thousand_watchers_share_their_reads(client, url, stage, monkeypatch):
    work, reads, transact = stage.task(), [], client._store.driver.transact
    jobs = await client.enqueue_many(work.bind(str(n)) for n in range(500))
    seen = [[] for _ in range(1000)]

    def counting(*args, **kwargs):
        reads.append(None)
        return transact(*args, **kwargs)

    monkeypatch.setattr(client._store.driver, "transact", counting)
    async with actors.open_client(url) as other, trio.open_nursery() as nursery:
        for job, states in zip(jobs * 2, seen, strict=True):
            nursery.start_soon(follow, job, states)
        await until(lambda: all(seen))
        await other.cancel_all()
    assert seen == [["pending", "cancelled"]] * 1000
    assert len(reads) < 100


async def test_a_slow_watcher_skips_to_the_end(autojump_clock, virtual, stage):
    work = stage.task(retry=ONCE)
    stage.fail("a")
    watch = (await virtual.enqueue(work.bind("a"))).watch()
    assert (await anext(watch)).state == "pending"
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert [(info.state, len(info.errors)) async for info in watch] == [("dead", 1)]


async def test_on_virtual_time(autojump_clock, virtual):
    @actors.task
    async def slow() -> None:
        for hour in range(2):
            await trio.sleep(3600)
            actors.current_job().progress(hour + 1)
        await trio.sleep(3600)

    watch = (await virtual.enqueue(slow.bind().options(delay=60))).watch()
    async with actors.open_worker(virtual, [slow]):
        infos = [info async for info in watch]
    assert (infos[0].state, infos[-1].state) == ("scheduled", "completed")
    assert [x.progress.done for x in infos if x.progress and x.state == "running"] == [1, 2]


async def test_closing_the_client_ends_a_watch(sqlite_url, stage):
    seen = []

    async def follow_until_closed(job):
        with pytest.raises(actors.StoreError, match="closed"):
            await follow(job, seen)

    async with trio.open_nursery() as nursery, actors.open_client(sqlite_url) as client:
        nursery.start_soon(follow_until_closed, await client.enqueue(stage.task().bind("a")))
        await until(lambda: seen)
