"""pgqueuer on uvloop and asyncpg, in batches of 1,000, with its default logged tables."""

import asyncio
import json

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager

from tests.bench.probe import BATCH, LABEL, PRODUCERS, Stopwatch, Tally, batches, check


def drain(url, jobs):
    return uvloop.run(_drain(url, jobs))


def enqueue_many(url, jobs):
    return uvloop.run(_enqueue(url, jobs, _fill))


def enqueue(url, jobs):
    return uvloop.run(_enqueue(url, jobs, _fill_singly))


async def _drain(url, jobs):
    # A pool lets it fetch and log at once. For enqueueing, one connection is faster.
    async with asyncpg.create_pool(url, min_size=5, max_size=5) as pool:
        queries = Queries.from_asyncpg_pool(pool)
        await queries.install()
        await _fill(queries, jobs)
        manager = QueueManager(queries)
        # Its own drain mode can sleep out a poll at the end; a shutdown flushes at once.
        tally = Tally(jobs, manager.shutdown.set)

        @manager.entrypoint("work")
        async def work(job):
            json.loads(job.payload)
            tally.tick()

        with Stopwatch() as watch:
            await manager.run(batch_size=BATCH)
        done = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"
        check("jobs completed", await pool.fetchval(done), jobs)
    return watch.rate(jobs)


async def _enqueue(url, jobs, fill):
    connection = await asyncpg.connect(url)
    try:
        queries = Queries.from_asyncpg_connection(connection)
        await queries.install()
        with Stopwatch() as watch:
            await fill(queries, jobs)
        check("jobs stored", await connection.fetchval("SELECT count(*) FROM pgqueuer"), jobs)
    finally:
        await connection.close()
    return watch.rate(jobs)


def _payload(number):
    return json.dumps([number, LABEL]).encode()


async def _fill(queries, jobs):
    for batch in batches(jobs):
        payloads = [_payload(number) for number in batch]
        await queries.enqueue(["work"] * len(batch), payloads, [0] * len(batch))


async def _fill_singly(queries, jobs):
    async def produce(first):
        for number in range(first, jobs, PRODUCERS):
            await queries.enqueue("work", _payload(number))

    await asyncio.gather(*map(produce, range(PRODUCERS)))
