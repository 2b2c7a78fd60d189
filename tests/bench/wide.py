"""Probes for work that no target names, to catch a cost that grows faster than the work."""

import subprocess
import sys
from datetime import timedelta

import trio

import actors
from tests.bench import tasks
from tests.bench.ours import count, fill, measured, with_client, work_off
from tests.bench.probe import LABEL, Stopwatch, check


@with_client
async def results(client, url, jobs):
    handles = await client.enqueue_many(tasks.work.bind(n, LABEL) for n in range(jobs))
    async with (
        measured(client, jobs, "completed") as result,
        actors.open_worker(client, [tasks.work]),
        trio.open_nursery() as nursery,
    ):
        for job in handles:
            nursery.start_soon(job.result)
    return result


@with_client
async def enqueue_while_draining(client, url, jobs):
    async with measured(client, jobs, "completed") as result, trio.open_nursery() as nursery:
        nursery.start_soon(work_off, client, [tasks.work], jobs)
        await fill(client, jobs)
    return result


@with_client
async def observed(client, url, jobs):
    async def middleware(job, call_next):
        await call_next()

    async def subscribe(events):
        async for _ in events:
            pass

    await fill(client, jobs)
    async with client.events(buffer=10_000) as events, trio.open_nursery() as nursery:
        nursery.start_soon(subscribe, events)
        async with measured(client, jobs, "completed") as result:
            await work_off(client, [tasks.work], jobs, middleware=[middleware])
        nursery.cancel_scope.cancel()
    return result


@with_client
async def cancel_all(client, url, jobs):
    await fill(client, jobs)
    async with measured(client, jobs, "cancelled") as result:
        await client.cancel_all(task="work")
    return result


@with_client
async def replay_all(client, url, jobs):
    await fill(client, jobs)
    await client.cancel_all(task="work")
    async with measured(client, jobs, "pending") as result:
        await client.replay_all(state="cancelled")
    return result


@with_client
async def purge(client, url, jobs):
    await fill(client, jobs)
    await work_off(client, [tasks.work], jobs)
    with Stopwatch() as watch:
        check("jobs purged", await client.purge(state="completed"), jobs)
    return watch.rate(jobs)


@with_client
async def prune(client, url, jobs):
    """From the worker's start, so any wait before its first pass is counted."""
    await fill(client, jobs)
    await work_off(client, [tasks.work], jobs)
    retention = actors.Retention(keep=1, min_age=timedelta(0))
    with Stopwatch() as watch:
        async with actors.open_worker(client, [tasks.work], retention=retention):
            while await count(client, "completed") > 1:
                await trio.sleep(0.02)
    return watch.rate(jobs)


@with_client
async def find_pages(client, url, jobs):
    await fill(client, jobs)
    found, before = 0, None
    with Stopwatch() as watch:
        while page := await client.find(state="pending", before=before):
            found, before = found + len(page), page[-1].id
    check("jobs found", found, jobs)
    return watch.rate(jobs)


@with_client
async def find_nothing(client, url, jobs):
    """Filters that match no job: the case in which a scan cannot stop early."""
    await fill(client, jobs)
    filters = [{"state": "dead"}, {"task": "x"}, {"queue": "x"}, {"key": "x"}, {"parent": 1}] * 4
    with Stopwatch() as watch:
        for each in filters:
            check("jobs found", len(await client.find(**each)), 0)
    return watch.rate(len(filters))


@with_client
async def start_up(client, url, jobs):
    """A new client and worker, up to their first job and closed again."""
    await fill(client, jobs)
    with Stopwatch() as watch:
        async with actors.open_client(url) as fresh:
            await work_off(fresh, [tasks.work], 1)
    return watch.rate(1)


@with_client
async def command_stats(client, url, jobs):
    await fill(client, jobs)
    with Stopwatch() as watch:
        await trio.run_process(_command("stats", "--db", url))
    return watch.rate(1)


@with_client
async def command_worker(client, url, jobs):
    await fill(client, jobs)
    command = _command("worker", "tests.bench.tasks:serve", "--db", url)
    async with trio.open_nursery() as nursery:
        with Stopwatch() as watch:
            await nursery.start(trio.run_process, command)
            while await count(client, "completed") < jobs:
                await trio.sleep(0.02)
        nursery.cancel_scope.cancel()
    return watch.rate(jobs)


def import_time(url, module):
    with Stopwatch() as watch:
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
    return {"value": 1000 * watch.seconds}


def _command(*arguments):
    return [sys.executable, "-m", "actors", *arguments]
