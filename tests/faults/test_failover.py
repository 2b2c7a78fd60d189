"""A real standby that is behind is promoted under load, and nobody helps the queue."""

import contextlib
import itertools

import pytest
import trio

import actors
from tests.support.connections import sql
from tests.support.postgres import HOST, Cluster, Standby
from tests.support.waiting import idle, until

pytestmark = pytest.mark.long


@actors.task
async def plain(number: int) -> int:
    await trio.sleep(0.05)
    return number


@actors.task(max_concurrent=5)
async def capped(number: int) -> int:
    await trio.sleep(0.05)
    return number


@actors.task(ordered="strict")
def in_order(number: int) -> int:
    return number


@actors.task
async def flow(number: int) -> int:
    job = actors.current_job()
    await job.step("first", trio.sleep, 0.2)
    await job.sleep("pause", 0.2)
    return await job.call("child", plain.bind(number))


TASKS = [plain, capped, in_order, flow]


@pytest.mark.usefixtures("postgres_installed")
@pytest.mark.parametrize("lost_jobs", [8, 400])
async def test_the_queue_drains_and_no_handle_gives_another_s_result(processes, lost_jobs):
    async def produce():
        for first in itertools.count(step=len(TASKS)):
            calls = [x.bind(n).options(key="k") for n, x in enumerate(TASKS, first)]
            with contextlib.suppress(actors.StoreError):
                jobs.update(enumerate(await client.enqueue_many(calls), first))
            await trio.sleep(0.02)

    async def enqueues(count):
        goal = len(jobs) + count
        await until(lambda: len(jobs) >= goal)

    jobs = {}
    with Cluster({"fsync": "off"}) as primary, Standby(primary) as standby:
        both = f"{HOST}:{primary.port},{HOST}:{standby.port}"
        url = primary.url.replace(f"{HOST}:{primary.port}", both)
        url += "?target_session_attrs=read-write"
        async with actors.open_client(url) as client:
            for _ in range(2):
                processes.worker(url, TASKS, lease=5)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(produce)
                await enqueues(300)
                await trio.to_thread.run_sync(standby.fall_behind)
                await until(lambda: not sql(primary.url, "TABLE pg_stat_replication"))
                [(replicated,)] = sql(standby.url, "SELECT count(*) FROM actors_jobs")
                processes.worker(url, TASKS, lease=5)  # The standby never hears of this one.
                await enqueues(lost_jobs)
                await trio.to_thread.run_sync(primary.stop, "immediate")
                await trio.to_thread.run_sync(standby.promote)
                await enqueues(lost_jobs + 300)
                nursery.cancel_scope.cancel()
            await idle(client, 60)

            async def all_are_back():
                return len((await client.snapshot()).workers) == 3

            await until(all_are_back)
            stored = await client.find(limit=10_000)
            assert {(job.state, job.crashes) for job in stored} == {("completed", 0)}
            lost = 0
            for number, job in jobs.items():
                try:
                    assert await job.result() == number
                except actors.JobNotFound:
                    lost += 1
            assert lost_jobs <= lost < len(jobs) - replicated / 2
