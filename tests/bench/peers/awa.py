"""awa, whose engine is in Rust. The clock stops when the last handler has run."""

import asyncio
from dataclasses import dataclass

import uvloop
from awa import AsyncClient

from tests.bench.probe import LABEL, Stopwatch, Tally, batches


@dataclass
class Work:
    number: int
    label: str


def drain(url, jobs, slots):
    return uvloop.run(_drain(url, jobs, slots))


async def _drain(url, jobs, slots):
    client, done = AsyncClient(url), asyncio.Event()
    tally = Tally(jobs, done.set)
    await client.migrate()
    await client.install_queue_storage()

    @client.task(Work, queue="work")
    async def work(job):
        tally.tick()

    for batch in batches(jobs):
        await client.enqueue_many_copy([Work(number, LABEL) for number in batch], queue="work")
    with Stopwatch() as watch:
        await client.start([("work", slots)], poll_interval_ms=5)
        await done.wait()
    await client.shutdown()
    return watch.rate(jobs)
