"""Handlers that run on an asyncio loop or in child processes."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import actors
from tests.bench import tasks
from tests.bench.ours import measured, with_client
from tests.bench.probe import LABEL, Stopwatch, batches

COMPUTE_SECONDS = 0.05


@actors.task(name="on_asyncio", runs_in="asyncio")
async def on_asyncio(number: int, label: str) -> None:
    tasks.tally.tick()


@actors.task(name="in_thread")
def in_thread(number: int, label: str) -> None: ...


@actors.task(name="in_process", runs_in="process")
def in_process(number: int, label: str) -> None: ...


def compute(number: int, label: str) -> None:
    until = time.process_time() + COMPUTE_SECONDS
    while time.process_time() < until:
        sum(range(1000))


computing = actors.task(compute, name="computing", runs_in="process")


async def _fill(client, task, jobs):
    for batch in batches(jobs):
        await client.enqueue_many([task.bind(number, LABEL) for number in batch])


@with_client
async def drain_on_asyncio(client, url, jobs):
    await _fill(client, on_asyncio, jobs)
    done = tasks.expect(jobs)
    async with (
        measured(client, jobs, "completed") as result,
        actors.open_worker(client, [on_asyncio]),
    ):
        await done.wait()
    return result


@with_client
async def drain_two_at_a_time(client, url, jobs, name):
    """The children are long-lived, so the time that they take to start is left out."""
    task = globals()[name]
    await client.pause(task=task)
    await _fill(client, task, jobs)
    slots = {"processes": 2} if task.policy.runs_in else {"concurrency": 2}
    async with (
        actors.open_worker(client, [task], **slots),
        measured(client, jobs, "completed") as result,
    ):
        await client.resume(task=task)
        for last in (jobs, jobs - 1):  # `wait_idle` would read the counts all along.
            await client.job(last).result()
        await client.wait_idle()
    return result


def bare_pool(url, jobs):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compute, range(8), [LABEL] * 8))
        with Stopwatch() as watch:
            list(pool.map(compute, range(jobs), [LABEL] * jobs))
    return watch.rate(jobs)
