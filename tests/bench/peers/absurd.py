"""Absurd on PostgreSQL. A client has one connection, so each worker has a client of its own."""

import asyncio

import psycopg
import uvloop
from absurd_sdk import Absurd, AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL

from tests.bench.probe import STEPS, Stopwatch, Tally, check, wait_until

QUEUE = "bench"


def workflows(url, jobs, clients, slots, batch):
    with psycopg.connect(url, autocommit=True) as connection:

        def count(rows):
            return connection.execute(f"SELECT count(*) FROM absurd.{rows}").fetchone()[0]

        def all_completed():
            return count(f"t_{QUEUE} WHERE state = 'completed'") == jobs

        _fill(connection, jobs)
        result = uvloop.run(_drain(url, jobs, clients, slots, batch, all_completed))
        check("steps stored", count(f"c_{QUEUE}"), jobs * STEPS)
    return result


def _fill(connection, jobs):
    connection.execute(BUNDLED_SCHEMA_SQL)
    producer = Absurd(connection, queue_name=QUEUE)
    producer.create_queue()
    with connection.transaction():
        for number in range(jobs):
            producer.spawn("flow", number, queue=QUEUE)
    connection.execute("ANALYZE")


async def _drain(url, jobs, clients, slots, batch, all_completed):
    done = asyncio.Event()
    ended, steps_run = Tally(jobs, done.set), Tally(0, None)

    async def step():
        steps_run.tick()
        return 1

    async def flow(parameters, context):
        for number in range(STEPS):
            await context.step(f"step-{number}", step)
        ended.tick()

    workers = [AsyncAbsurd(url, queue_name=QUEUE) for _ in range(clients)]
    for worker in workers:
        worker.register_task("flow")(flow)
        await worker.list_queues()  # It connects, which is not timed.
    async with asyncio.TaskGroup() as group:
        with Stopwatch() as watch:
            for worker in workers:
                options = {"concurrency": slots, "batch_size": batch, "poll_interval": 0.01}
                group.create_task(worker.start_worker(**options))
            await done.wait()
            await asyncio.to_thread(wait_until, all_completed)
        for worker in workers:
            worker.stop_worker()
    check("steps run", steps_run.count, jobs * STEPS)
    return watch.rate(jobs)


def workflows_in_threads(url, jobs, clients, batch):
    import threading

    done = threading.Event()
    ended, steps_run = Tally(jobs, done.set), Tally(0, None)

    def flow(parameters, context):
        for number in range(STEPS):
            context.step(f"step-{number}", lambda: steps_run.tick() or 1)
        ended.tick()

    with psycopg.connect(url, autocommit=True) as connection:

        def count(rows):
            return connection.execute(f"SELECT count(*) FROM absurd.{rows}").fetchone()[0]

        _fill(connection, jobs)
        workers = [Absurd(url, queue_name=QUEUE) for _ in range(clients)]
        options = {"batch_size": batch, "poll_interval": 0.01}
        with Stopwatch() as watch:
            for worker in workers:
                worker.register_task("flow")(flow)
                threading.Thread(target=worker.start_worker, kwargs=options, daemon=True).start()
            done.wait()
            wait_until(lambda: count(f"t_{QUEUE} WHERE state = 'completed'") == jobs)
        for worker in workers:
            worker.stop_worker()
        check("steps stored", count(f"c_{QUEUE}"), jobs * STEPS)
    check("steps run", steps_run.count, jobs * STEPS)
    return watch.rate(jobs)
