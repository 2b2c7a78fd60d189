"""What is special to the asyncio client: its cancels, its groups and its thread."""

import asyncio
import contextlib
import random
import threading

import pytest
import uvloop

import actors
from tests.support.connections import connect, is_postgres, sql


@actors.task
async def note(number: int) -> None:
    pass


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request, url):
    def run(scenario, **options):
        async def main():
            async with actors.aio.open_client(url, **options) as client:
                return await scenario(client)

        return request.param(main())

    return run


async def stored(client):
    return {info.arguments["number"]: info.id for info in await client.find(limit=10_000)}


@contextlib.contextmanager
def locked(url):
    with connect(url) as connection:
        connection.execute("LOCK actors_jobs" if is_postgres(url) else "BEGIN IMMEDIATE")
        yield


def test_a_job_is_stored_exactly_if_its_enqueue_returns(run):
    async def scenario(client):
        acknowledged, chance = {}, random.Random(0)

        async def enqueue(number):
            if number % 3:
                job = await client.enqueue(note.bind(number))
            else:
                job, _ = await client.enqueue_many(
                    [note.bind(number).options(unique_key=str(number))] * 2
                )
            acknowledged[number] = job.id
            await asyncio.Event().wait()  # A cancel that came too late must still end this.

        for first in range(0, 300, 10):
            tasks = [asyncio.create_task(enqueue(first + n)) for n in range(10)]
            for task in tasks:
                await asyncio.sleep(chance.choice([0, 0, 0, 0.001]))
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
        await client.enqueue(note.bind(-1))
        assert acknowledged.items() <= (await stored(client)).items()
        assert (await stored(client)).keys() - acknowledged.keys() == {-1}
        assert len(acknowledged) < 300

    run(scenario)


def test_a_cancel_that_comes_too_late(run, url):
    def once_committed(count, action):
        """Hold the loop up until the commit, so that `action` comes before the reply."""

        def wait_and_act():
            while sql(url, "SELECT count(*) FROM actors_jobs") != [(count,)]:
                pass
            action()

        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, wait_and_act)

    async def enqueue_twice(client, jobs):
        once_committed(1, asyncio.current_task().cancel)
        for number in (1, 2):
            jobs.append(await client.enqueue(note.bind(number)))

    async def scenario(client):
        jobs = []
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(enqueue_twice(client, jobs))
        assert await stored(client) == {1: jobs[0].id}

        async with asyncio.timeout(None) as timeout:
            once_committed(2, timeout._on_timeout)
            job = await client.enqueue(note.bind(3))
        assert timeout.expired()
        assert (await job.info()).state == "pending"  # The cancel ended with its block.

    run(scenario)


def test_one_caller_s_cancel_or_error_is_not_its_neighbours(run, url):
    async def scenario(client):
        calls = [note.bind(0), note.bind(1), note.bind(2).options(queue="full"), note.bind(3)]
        await client.enqueue(note.bind(-1).options(queue="full"))
        with locked(url):
            tasks = [asyncio.create_task(client.enqueue(call)) for call in calls]
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.02):
                    await tasks[1]
        with pytest.raises(actors.QueueFull):
            await tasks[2]
        await asyncio.gather(tasks[0], tasks[3])
        assert sorted(await stored(client)) == [-1, 0, 3]

    run(scenario, max_pending={"full": 1})


def test_tasks_share_commits_and_get_their_own_ids(run):
    async def scenario(client):
        before = client.commits
        jobs = await asyncio.gather(*(client.enqueue(note.bind(n)) for n in range(200)))
        assert client.commits - before == 1
        assert await stored(client) == {n: job.id for n, job in enumerate(jobs)}

    run(scenario)


def test_closing_ends_the_waits_of_other_tasks(run, url):
    async def scenario(client):
        async with actors.aio.open_client(url) as inner:
            job = await inner.enqueue(note.bind(1))
            waits = [asyncio.create_task(each) for each in (job.result(), inner.wait_idle())]
            await job.info()
        for wait in waits:
            with pytest.raises(actors.StoreError, match="closed"):
                await wait

    run(scenario)


def test_a_cancelled_open_leaves_no_thread(sqlite_url):
    async def hold_open():
        async with actors.aio.open_client(sqlite_url):
            await asyncio.Event().wait()

    async def main():
        for delay in (0, 0.001, 0.005, 0.02):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(delay):
                    await hold_open()

    before = set(threading.enumerate())
    asyncio.run(main())
    for thread in set(threading.enumerate()) - before:
        if thread.name == "actors-client":
            thread.join(10)
            assert not thread.is_alive()
