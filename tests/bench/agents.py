"""Streams, and handlers on the caller's own loop."""

import asyncio
import statistics
import time

import trio

import actors
import actors.worker.hosted  # It is loaded before anything is timed.
from tests.bench import tasks
from tests.bench.handlers import on_asyncio
from tests.bench.ours import with_client
from tests.bench.probe import LABEL, Stopwatch, batches, check, pauses, processes, start_helper


@actors.task(name="stamps")
async def stamps(samples: int) -> None:
    for pause in pauses(samples):
        await trio.sleep(pause)
        actors.current_job().emit(time.monotonic_ns())


@actors.task(name="talk")
async def talk(items: int) -> None:
    job = actors.current_job()
    for _ in range(items):
        job.emit(LABEL)
        await trio.lowlevel.checkpoint()  # As a model's tokens do, each comes by itself.


@with_client
async def latency(client, url, samples):
    """From `emit` to a reader in another process."""
    job, waits = await client.enqueue(stamps.bind(samples)), processes.SimpleQueue()
    start_helper(_read_from_afar, url, job.id, waits)
    await trio.to_thread.run_sync(waits.get)
    async with actors.open_worker(client, [stamps]):
        nanoseconds = await trio.to_thread.run_sync(waits.get)
    check("items", len(nanoseconds), samples)
    return {"value": statistics.median(nanoseconds) / 1e6}


@with_client
async def _read_from_afar(client, url, job_id, waits):
    waits.put("ready")
    waits.put([time.monotonic_ns() - item.value async for item in client.job(job_id).stream()])


@with_client
async def streams(client, url, streams, jobs):
    """`jobs` items in all, until each stream's reader has had the last of its own."""

    async def read(job):
        check("items", len([item async for item in job.stream()]), jobs // streams)

    talkers = await client.enqueue_many([talk.bind(jobs // streams)] * streams)
    with Stopwatch() as watch:
        async with (
            actors.open_worker(client, [talk], concurrency=streams),
            trio.open_nursery() as nursery,
        ):
            for job in talkers:
                nursery.start_soon(read, job)
    return watch.rate(jobs)


def drain_on_callers_loop(url, jobs):
    async def main():
        async with actors.aio.open_client(url) as client:
            for batch in batches(jobs):
                await client.enqueue_many([on_asyncio.bind(number, LABEL) for number in batch])
            tasks.tally.restart(jobs, (done := asyncio.Event()).set)
            with Stopwatch() as watch:
                async with actors.aio.open_worker(client, [on_asyncio]):
                    await done.wait()
            check("completed", (await client.snapshot()).counts[actors.State.COMPLETED], jobs)
        return watch.rate(jobs)

    return asyncio.run(main())
