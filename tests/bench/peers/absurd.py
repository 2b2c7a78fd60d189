"""Absurd on PostgreSQL. A client has one connection, so each worker thread has its own.

Its asyncio client drains more slowly.
"""

import threading

import psycopg
from absurd_sdk import Absurd
from absurdctl import BUNDLED_SCHEMA_SQL

from tests.bench.probe import STEPS, Stopwatch, Tally, check, wait_until

QUEUE = "bench"


def workflows(url, jobs, clients, batch):
    done = threading.Event()
    ended, steps_run = Tally(jobs, done.set), Tally(0, None)

    def step():
        steps_run.tick()
        return 1

    def flow(parameters, context):
        for number in range(STEPS):
            context.step(f"step-{number}", step)
        ended.tick()

    workers = [Absurd(url, queue_name=QUEUE) for _ in range(clients)]
    options = {"batch_size": batch, "poll_interval": 0.01}
    threads = [threading.Thread(target=each.start_worker, kwargs=options) for each in workers]
    for worker in workers:
        worker.register_task("flow")(flow)

    with psycopg.connect(url, autocommit=True) as connection:

        def count(rows):
            return connection.execute(f"SELECT count(*) FROM absurd.{rows}").fetchone()[0]

        _fill(connection, jobs)
        connection.execute("ANALYZE")
        with Stopwatch() as watch:
            for thread in threads:
                thread.start()
            done.wait()
            wait_until(lambda: count(f"t_{QUEUE} WHERE state = 'completed'") == jobs)
        for worker, thread in zip(workers, threads, strict=True):
            worker.stop_worker()
            thread.join()
        check("steps stored", count(f"c_{QUEUE}"), jobs * STEPS)
    check("steps run", steps_run.count, jobs * STEPS)
    return watch.rate(jobs)


def _fill(connection, jobs):
    connection.execute(BUNDLED_SCHEMA_SQL)
    producer = Absurd(connection, queue_name=QUEUE)
    producer.create_queue()
    with connection.transaction():
        for number in range(jobs):
            producer.spawn("flow", number, queue=QUEUE)
