"""Our side of the workflow rows. Steps do nothing, so what is timed is storing them."""

import asyncio
import contextlib
import sqlite3
import statistics
import time

import trio

import actors
from tests.bench import tasks
from tests.bench.ours import fill, measured, with_client, work_off
from tests.bench.probe import LABEL, STEPS, Tally, batches, check, pauses

steps_run = Tally(0, None)


def plain_step(number: int) -> int:
    steps_run.tick()
    return number


async def async_step(number: int) -> int:
    steps_run.tick()
    return number


@actors.task(name="flow")
async def flow(steps: int) -> None:
    job = actors.current_job()
    for number in range(steps):
        await job.step(f"step-{number}", async_step, number)
    tasks.tally.tick()


@actors.task(name="threaded_flow")
def threaded_flow(steps: int) -> None:
    job = actors.blocking.current_job()
    for number in range(steps):
        job.step(f"step-{number}", plain_step, number)
    tasks.tally.tick()


@actors.task(name="listener")
async def listener() -> None:
    sent = await actors.current_job().receive("sent", int)
    tasks.waits.append(time.monotonic_ns() - sent)
    tasks.tally.tick()


@actors.task(name="echo")
async def echo(number: int) -> int:
    return number


@actors.task(name="limited_on_trio")
async def limited_on_trio(calls: int) -> int:
    job, semaphore, results = actors.current_job(), trio.Semaphore(20), []

    async def call(number):
        async with semaphore:
            results.append(await job.call(f"call-{number}", echo.bind(number)))

    async with trio.open_nursery() as nursery:
        for number in range(calls):
            nursery.start_soon(call, number)
    return sum(results)


@actors.task(name="limited_on_asyncio", runs_in="asyncio")
async def limited_on_asyncio(calls: int) -> int:
    job, semaphore = actors.aio.current_job(), asyncio.Semaphore(20)

    async def call(number):
        async with semaphore:
            return await job.call(f"call-{number}", echo.bind(number))

    return sum(await asyncio.gather(*map(call, range(calls))))


replies = {}


@actors.task(name="talk")
async def talk(first: int) -> None:
    job = actors.current_job()
    for turn in range(first, first + 50):
        await job.receive("message")
        await job.step(f"reply-{turn}", reply, turn)
    raise actors.Restart(talk.bind(first + 50))


async def reply(turn: int) -> str:
    replies[turn].set()
    return "a reply " * 100


@with_client
async def limited_calls(client, url, calls, loop):
    """The milliseconds that one workflow takes over its calls, twenty at a time."""
    task = limited_on_trio if loop == "trio" else limited_on_asyncio
    async with actors.open_worker(client, [task, echo]):
        began = time.perf_counter()
        check("sum", await (await client.enqueue(task.bind(calls))).result(), sum(range(calls)))
        return {"value": 1000 * (time.perf_counter() - began)}


@with_client
async def conversation(client, url, turn):
    """The median milliseconds from a message to its reply, over the ten turns up to this one."""
    times = []
    async with actors.open_worker(client, [talk], grace=0):
        job = await client.enqueue(talk.bind(0))
        for each in range(turn):
            while (await job.info()).state != actors.State.WAITING:
                await trio.sleep(0.002)
            replies[each], began = trio.Event(), time.perf_counter()
            await job.signal("message")
            await replies[each].wait()
            times.append(time.perf_counter() - began)
    return {"value": 1000 * statistics.median(times[-10:])}


@with_client
async def drain(client, url, jobs, slots, steps=STEPS, threaded=False):
    task = threaded_flow if threaded else flow
    for batch in batches(jobs):
        await client.enqueue_many(task.bind(steps) for _ in batch)
    async with measured(client, jobs, "completed") as result:
        await work_off(client, [task], jobs, concurrency=slots)
    check("steps run", steps_run.count, jobs * steps)
    with _connect(url) as connection:
        [stored] = connection.execute("SELECT count(*) FROM actors_steps").fetchone()
    check("steps stored", stored, jobs * steps)
    return result


def one_long(url, steps):
    """The milliseconds that one workflow takes."""
    result = drain(url, jobs=1, slots=1, steps=steps)
    return result | {"value": 1000 / result["value"]}


@with_client
async def drain_beside_listeners(client, url, jobs, slots):
    [last] = await client.find(task="listener", limit=1)
    await fill(client, jobs)
    async with measured(client, jobs, "completed") as result:
        await work_off(client, [tasks.work, listener], jobs, concurrency=slots)
    # The crowd is made of copies, so see that a copy behaves as the real one would.
    await client.job(last.id).signal("sent", 0)
    await work_off(client, [listener], 1)
    return result


@with_client
async def listeners(client, url, stored):
    """A fixture: one workflow that waits for a signal, and copies of its rows."""
    async with actors.open_worker(client, [listener]):
        [job] = await _suspended(client, 1)
    with _connect(url) as connection:
        columns = _columns(connection, "actors_jobs", but="id")
        connection.execute(
            f"""WITH RECURSIVE copies (n) AS (
                SELECT 2 UNION ALL SELECT n + 1 FROM copies WHERE n < {stored})
            INSERT INTO actors_jobs ({columns})
            SELECT {columns} FROM copies, (SELECT * FROM actors_jobs LIMIT 1) AS original"""
        )
        columns = _columns(connection, "actors_steps", but="job_id")
        connection.execute(
            f"""INSERT INTO actors_steps (job_id, {columns})
            SELECT id, {columns} FROM (SELECT id FROM actors_jobs WHERE id <> {job.id}) AS copies,
                (SELECT * FROM actors_steps LIMIT 1) AS original"""
        )
        connection.commit()


@with_client
async def latency(client, url, samples, signal):
    """From a signal to the line after its `receive`, or else from an enqueue to the start."""
    async with actors.open_worker(client, [listener, tasks.stamp]):
        jobs = await _suspended(client, samples)
        done = tasks.expect(samples)
        for job, pause in zip(jobs, pauses(samples), strict=True):
            await trio.sleep(pause / 4)
            if signal:
                await job.signal("sent", time.monotonic_ns())
            else:
                await client.enqueue(tasks.stamp.bind(time.monotonic_ns(), LABEL))
        await done.wait()
    return {"value": statistics.median(tasks.waits) / 1e6}


async def _suspended(client, count):
    jobs = await client.enqueue_many(listener.bind() for _ in range(count))
    while (await client.snapshot()).counts[actors.State.WAITING] < count:
        await trio.sleep(0.01)
    return jobs


def _connect(url):
    if "://" not in url:
        return contextlib.closing(sqlite3.connect(url))
    import psycopg  # here, so that the SQLite rows run without it

    return psycopg.connect(url)


def _columns(connection, table, but):
    description = connection.execute(f"SELECT * FROM {table} LIMIT 0").description
    return ", ".join(column[0] for column in description if column[0] != but)
