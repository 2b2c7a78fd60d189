"""pgqueuer on uvloop and asyncpg, with its default logged tables."""

import asyncio
import json
import time
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager

from tests.bench.probe import (
    BATCH,
    LABEL,
    NAP_SECONDS,
    PRODUCERS,
    Stopwatch,
    Tally,
    Timesheet,
    batches,
    check,
    skewed,
)


def drain(url, jobs, slots=None, threaded=False, kinds=1):
    """Without `slots`, it runs any number at once, in batches of 1,000."""
    return uvloop.run(_drain(url, jobs, slots, threaded=threaded, kinds=kinds))


def busy(url, jobs, slots):
    timesheet = Timesheet()
    uvloop.run(_drain(url, jobs, slots, timesheet))
    return timesheet.busy(slots)


def enqueue_many(url, jobs):
    return uvloop.run(_enqueue(url, jobs, _fill))


def enqueue(url, jobs):
    return uvloop.run(_enqueue(url, jobs, _fill_singly))


def _held_to(slots):
    return {
        "max_concurrent_tasks": slots,
        "batch_size": slots // 2,  # the most that it allows
        "dequeue_timeout": timedelta(milliseconds=1),  # once full, it waits this long to look again
    }


async def _drain(url, jobs, slots, timesheet=None, threaded=False, kinds=1):
    """With a `timesheet`, each job sleeps. If `threaded`, each calls a plain function."""
    # A pool lets it fetch and log at once. For enqueueing, one connection is faster.
    async with asyncpg.create_pool(url, min_size=5, max_size=5) as pool:
        queries = Queries.from_asyncpg_pool(pool)
        await queries.install()
        await _fill(queries, jobs, kinds)
        manager = QueueManager(queries)
        # Its own drain mode can sleep out a poll at the end; a shutdown flushes at once.
        tally = Tally(jobs, manager.shutdown.set)
        first_start = None

        async def work(job):
            nonlocal first_start
            first_start = first_start or time.perf_counter()
            if threaded:  # It takes only async handlers, and this is the way that it advises.
                await asyncio.to_thread(json.loads, job.payload)
            else:
                json.loads(job.payload)
            if timesheet:
                began = time.perf_counter()
                await asyncio.sleep(NAP_SECONDS)
                timesheet.note(began)
            tally.tick()

        for kind in range(kinds):
            manager.entrypoint(f"work{kind}")(work)
        options = _held_to(slots) if slots else {"batch_size": BATCH}
        started = time.perf_counter()
        await manager.run(**options)
        # It first checks its tables, in many round trips. The runs with slots are short, and some
        # are remote, so they leave that out.
        seconds = time.perf_counter() - (first_start if slots else started)
        done = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"
        check("jobs completed", await pool.fetchval(done), jobs)
    return {"value": jobs / seconds}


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


async def _fill(queries, jobs, kinds=1):
    of_job = skewed(kinds, jobs) if kinds > 1 else None
    for batch in batches(jobs):
        payloads = [_payload(number) for number in batch]
        if of_job:
            own = of_job[batch.start : batch.stop]
            await queries.enqueue([f"work{n}" for n in own], payloads, [n % 3 for n in own])
        else:
            await queries.enqueue(["work0"] * len(batch), payloads, [0] * len(batch))


async def _fill_singly(queries, jobs):
    async def produce(first):
        for number in range(first, jobs, PRODUCERS):
            await queries.enqueue("work", _payload(number))

    await asyncio.gather(*map(produce, range(PRODUCERS)))
