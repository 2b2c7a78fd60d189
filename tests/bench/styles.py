"""Probes for the blocking and asyncio clients. asyncio runs on its stock loop."""

import asyncio
import contextlib

import actors
from tests.bench import tasks
from tests.bench.probe import LABEL, PRODUCERS, Stopwatch, batches, check
from tests.support.connections import connect, is_postgres


@contextlib.contextmanager
def measured(url, client, jobs):
    """Time the block, check that it stored `jobs` jobs, and fill in a result."""
    result, commits = {}, client.commits
    with Stopwatch() as watch:
        yield result
    result.update(watch.rate(jobs), commits=(client.commits - commits) / jobs)
    with connect(url) as connection:
        check("jobs", connection.execute("SELECT count(*) FROM actors_jobs").fetchone()[0], jobs)


@contextlib.contextmanager
def connected(url):
    with actors.blocking.open_client(url) as client:
        client.snapshot()
        yield client


def calls(numbers):
    call = tasks.shape("work", 1).call
    return [call(number) for number in numbers]


def enqueue_on(url, jobs):
    with connected(url) as client, connect(url) as connection:
        if not is_postgres(url):
            connection.execute("PRAGMA synchronous = FULL")
        with measured(url, client, jobs) as result:
            for number in range(jobs):
                actors.enqueue_on(connection, [tasks.work.bind(number, LABEL)])
                connection.commit()
    return result | {"commits": 1}


def blocking_enqueue(url, jobs):
    with connected(url) as client, measured(url, client, jobs) as result:
        for number in range(jobs):
            client.enqueue(tasks.work.bind(number, LABEL))
    return result


def blocking_enqueue_many(url, jobs):
    with connected(url) as client, measured(url, client, jobs) as result:
        for batch in batches(jobs):
            client.enqueue_many(calls(batch))
    return result


def aio_enqueue(url, jobs):
    async def produce(client, first):
        for number in range(first, jobs, PRODUCERS):
            await client.enqueue(tasks.work.bind(number, LABEL))

    async def main():
        async with actors.aio.open_client(url) as client:
            with measured(url, client, jobs) as result:
                await asyncio.gather(*(produce(client, first) for first in range(PRODUCERS)))
        return result

    return asyncio.run(main())


def aio_enqueue_many(url, jobs):
    async def main():
        async with actors.aio.open_client(url) as client:
            with measured(url, client, jobs) as result:
                for batch in batches(jobs):
                    await client.enqueue_many(calls(batch))
        return result

    return asyncio.run(main())
