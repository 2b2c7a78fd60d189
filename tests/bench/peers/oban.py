"""oban on uvloop, with 1,000 slots."""

import asyncio

import oban
import oban.schema
import uvloop
from psycopg_pool import AsyncConnectionPool

from tests.bench.probe import LABEL, Stopwatch, Tally, batches, check


def drain(url, jobs):
    return uvloop.run(_drain(url, jobs))


async def _drain(url, jobs):
    done = asyncio.Event()
    tally = Tally(jobs, done.set)

    @oban.job()
    async def work(number, label):
        tally.tick()

    async with AsyncConnectionPool(url, min_size=4, open=False) as pool:
        await oban.schema.install(pool)
        # The stager is what wakes a queue that starts with a backlog; by default, in a second.
        instance = oban.Oban(pool=pool, queues={"default": 1000}, stager={"interval": 0.05})
        for batch in batches(jobs):
            await instance.enqueue_many([work.new(number, LABEL) for number in batch])
        with Stopwatch() as watch:
            async with instance:
                await done.wait()
        async with pool.connection() as connection:
            completed = "SELECT count(*) FROM oban_jobs WHERE state = 'completed'"
            check("jobs completed", await (await connection.execute(completed)).fetchone(), (jobs,))
    return watch.rate(jobs)
