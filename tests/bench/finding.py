"""Probes for `find`: a few jobs, in several states, behind many others."""

import statistics
from datetime import timedelta

import actors
from tests.bench import tasks
from tests.bench.ours import batches, with_client, work_off
from tests.bench.probe import LABEL, Stopwatch, check

EACH = 5  # Needles in each of four states.


@actors.task(name="needle")
async def needle(number: int, label: str) -> None:
    await tasks.work(number, label)


@with_client
async def haystack(client, url, stored):
    """A fixture. The hay is pending, delayed or completed, and has 1,000 keys and tags."""
    call = needle.bind(0, LABEL).options(key="needle", tags=["needle"])
    later = timedelta(days=30)
    await client.enqueue_many([call] * EACH)
    await client.cancel_all()
    for options in ({}, {"delay": later}, {"queue": "idle"}):
        await client.enqueue_many([call.options(**options)] * EACH)
    await work_off(client, [needle], EACH, queues=["default"])
    for options in ({}, {"delay": later}, {"queue": "idle"}):
        for batch in batches(stored // 3):
            await client.enqueue_many(
                tasks.work.bind(n, LABEL).options(
                    key=str(n % 1000), tags=[str(n % 1000)], **options
                )
                for n in batch
            )
    await work_off(client, [tasks.work], stored // 3, queues=["default"], concurrency=500)
    return {}


@with_client
async def find(client, url, by):
    seconds = []
    for _ in range(41):
        with Stopwatch() as watch:
            found = await client.find(**{by: "needle"})
        check("jobs found", len(found), 4 * EACH)
        seconds.append(watch.seconds)
    return {"value": 1000 * statistics.median(seconds)}
