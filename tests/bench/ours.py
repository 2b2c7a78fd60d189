"""Our side of each target: the public interface, with default durability, history and leases."""

import contextlib
import functools
import sqlite3
import statistics
import time
from datetime import timedelta

import psutil
import trio

import actors
import actors.worker.worker  # As the peers', it is loaded before anything is timed.
from tests.bench import tasks
from tests.bench.probe import (
    LABEL,
    PRODUCERS,
    Stopwatch,
    batches,
    check,
    idle_load,
    latency_result,
    pauses,
    start_helper,
)
from tests.bench.terminal import open_dashboard


def with_client(function):
    """Make a probe of `async def function(client, url, ...)`."""

    @functools.wraps(function)
    def probe(url, *arguments, **options):
        async def main():
            async with actors.open_client(url) as client:
                return await function(client, url, *arguments, **options)

        return trio.run(main)

    return probe


async def count(client, state):
    return (await client.snapshot()).counts[actors.State(state)]


async def fill(client, calls, shape="work", family=1):
    call = tasks.shape(shape, family).call
    for batch in batches(calls):
        await client.enqueue_many([call(number) for number in batch])


@contextlib.asynccontextmanager
async def measured(client, jobs, state, runs_per_job=1):
    """Time the block, check that it brought `jobs` more jobs to `state`, and fill in a result."""
    result, before = {}, await count(client, state)
    commits = client.commits
    with Stopwatch() as watch:
        yield result
    runs = jobs * runs_per_job
    result.update(watch.rate(runs), commits=(client.commits - commits) / runs)
    check(f"jobs {state}", await count(client, state) - before, jobs)


async def work_off(client, served, runs, **options):
    # Leaving the block commits the last outcomes. `wait_idle` would wait for held jobs too.
    done = tasks.expect(runs)
    async with actors.open_worker(client, served, **options):
        await done.wait()


@with_client
async def drain(client, url, jobs, slots=None, shape="work", family=1, dashboard=False):
    """`family=None` makes all the jobs one tree."""
    kind = tasks.shape(shape, family or jobs)
    calls = max(1, jobs // kind.jobs_per_call)
    jobs = calls * kind.jobs_per_call
    await fill(client, calls, shape, kind.jobs_per_call)
    options = {"concurrency": slots} if slots else {}
    options["queue_policies"] = kind.queue_policies
    with open_dashboard(url) if dashboard else contextlib.nullcontext():
        async with measured(client, jobs, "completed", kind.runs_per_job) as result:
            await work_off(client, kind.tasks, jobs * kind.runs_per_job, **options)
    check("runs", tasks.tally.count, jobs * kind.runs_per_job)
    return result


def busy(url, jobs, slots, shape):
    return drain(url, jobs, slots, shape) | tasks.timesheet.busy(slots)


@with_client
async def enqueue_many(client, url, jobs, shape="work"):
    async with measured(client, jobs, "pending") as result:
        await fill(client, jobs, shape)
    return result


@with_client
async def enqueue(client, url, jobs, producers=PRODUCERS):
    async def produce(first):
        for number in range(first, jobs, producers):
            await client.enqueue(tasks.work.bind(number, LABEL))

    async with measured(client, jobs, "pending") as result, trio.open_nursery() as nursery:
        for first in range(producers):
            nursery.start_soon(produce, first)
    return result


@with_client
async def enqueue_on(client, url, jobs):
    with contextlib.closing(sqlite3.connect(url)) as connection:
        connection.execute("PRAGMA synchronous = FULL")
        async with measured(client, jobs, "pending") as result:
            for number in range(jobs):
                connection.execute("BEGIN")
                actors.enqueue_on(connection, [tasks.work.bind(number, LABEL)])
                connection.commit()
    return result | {"commits": 1}


@with_client
async def latency(client, url, samples, remote):
    done = tasks.expect(samples)
    async with actors.open_worker(client, [tasks.stamp]):
        if remote:
            await trio.to_thread.run_sync(start_helper(_send_from_afar, url, samples).join)
        else:
            await _send(client, samples)
        await done.wait()
        return latency_result(tasks.waits, await trio.to_thread.run_sync(idle_load))


async def _send(client, samples):
    for pause in pauses(samples):
        await trio.sleep(pause)
        await client.enqueue(tasks.stamp.bind(time.monotonic_ns(), LABEL))


@with_client
async def _send_from_afar(client, url, samples):
    await _send(client, samples)


@with_client
async def snapshot(client, url):
    seconds = []
    for _ in range(21):
        with Stopwatch() as watch:
            await client.snapshot()
        seconds.append(watch.seconds)
    return {"value": 1000 * statistics.median(seconds)}


@with_client
async def memory(client, url, jobs, slots, tenths=False):
    """The most megabytes resident while working off `jobs` of a backlog made elsewhere."""
    process, marks = psutil.Process(), []

    def mark():
        marks.append((time.perf_counter(), process.memory_info().rss / 1e6))
        tasks.tally.expected += jobs // 10
        if len(marks) == 11:
            finish()

    done = tasks.expect(0)
    finish, tasks.tally.on_last = tasks.tally.on_last, mark
    commits = client.commits
    mark()
    async with actors.open_worker(client, [tasks.work], concurrency=slots):
        await done.wait()
    times, sizes = zip(*marks[:11], strict=True)
    result = {"value": max(sizes), "commits": (client.commits - commits) / tasks.tally.count}
    if tenths:
        rates = [jobs / 10 / (times[n + 1] - times[n]) for n in range(10)]
        result["jobs/s by tenth"] = rates
        result["last tenth / first"] = rates[-1] / rates[0]
        result["MB by tenth"] = sizes[1:]
    return result


@with_client
async def backlog(client, url, stored):
    """A fixture: pending jobs."""
    await fill(client, stored)


@with_client
async def crowd(client, url, stored):
    """A fixture: a quarter each of finished, held, delayed and blocked jobs, in the same queue."""
    share, later = stored // 4, timedelta(days=30)
    await fill(client, share)
    await work_off(client, [tasks.work], share, concurrency=500)
    await client.pause(task="held")
    for batch in batches(share):
        await client.enqueue_many(tasks.held.bind(n, LABEL) for n in batch)
        calls = [tasks.work.bind(n, LABEL) for n in batch]
        delayed = await client.enqueue_many(call.options(delay=later) for call in calls)
        await client.enqueue_many(
            call.options(depends_on=[job]) for call, job in zip(calls, delayed, strict=True)
        )
