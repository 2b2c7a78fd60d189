"""An application's mix: many tasks, queues, priorities and keys, under limits that never bind.

The n-th task or key has 1/n of the first one's jobs. Every task has a timeout, a quarter have a
rate, and a quarter a cap for each key.
"""

import contextlib
import random

import trio

import actors
from tests.bench import fleet, tasks
from tests.bench.ours import measured, with_client, work_off
from tests.bench.probe import LABEL, batches, skewed

SLOTS = 100
_LIMITS = [{}, {}, {"rate_limit": "10000000/s"}, {"max_concurrent_per_key": 10_000}]
_BUFFERS = "SELECT blks_hit + blks_read FROM pg_stat_database WHERE datname = current_database()"


def define(kinds=50, limits=True):
    def options(n):
        spread = {"queue": f"queue{n % 5}", "priority": n % 3, "timeout": 60} if kinds > 1 else {}
        return spread | (_LIMITS[n % 4] if limits else {})

    return [actors.task(name=f"kind{n}", **options(n))(tasks.work.function) for n in range(kinds)]


def calls(served, jobs, keys=1000):
    chance = random.Random(7)
    bound = [served[kind].bind(n, LABEL) for n, kind in enumerate(skewed(len(served), jobs))]
    if not keys:
        return bound
    tenants = chance.choices(range(keys), [1 / (n + 1) for n in range(keys)], k=jobs)
    return [call.options(key=f"tenant{key}") for call, key in zip(bound, tenants, strict=True)]


async def _store(client, calls):
    for batch in batches(len(calls)):
        await client.enqueue_many(calls[batch.start : batch.stop])


@with_client
async def drain(client, url, jobs, kinds=50, keys=1000, limits=True, slots=SLOTS):
    served = define(kinds, limits)
    await _store(client, calls(served, jobs, keys))
    async with measured(client, jobs, "completed") as result:
        await work_off(client, served, jobs, concurrency=slots)
    return result


@with_client
async def drain_by_fleet(client, url, jobs, workers, slots):
    await _store(client, calls(define(), jobs))
    return await fleet.work_off(client, url, jobs, workers, slots, define)


@with_client
async def arrivals(client, url, jobs):
    """Another client enqueues a hundred jobs at a time, and stays a thousand ahead at most."""
    served = define()
    waiting = calls(served, jobs)
    async with (
        actors.open_client(url) as producer,
        measured(client, jobs, "completed") as result,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(work_off, client, served, jobs)
        for batch in batches(jobs, 100):
            await producer.enqueue_many(waiting[batch.start : batch.stop])
            while batch.stop - tasks.tally.count > 1000:
                await trio.sleep(0.002)
    return result


@contextlib.contextmanager
def _snapshot(url, is_held=True):
    import psycopg  # here, so that the SQLite rows run without it

    with psycopg.connect(url) as connection:
        if is_held:
            connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            connection.execute("SELECT 1")
        yield connection


@with_client
async def drain_later(client, url, jobs, stored, snapshot):
    """The rate of the mix, once `stored` of its jobs are done."""
    served = define()
    with _snapshot(url, snapshot):
        await _store(client, calls(served, stored))
        await work_off(client, served, stored)
        await _store(client, calls(served, jobs))
        with _snapshot(url, is_held=False) as connection:
            connection.execute("ANALYZE")  # Plans depend on it, and autovacuum may or may not come.
        async with measured(client, jobs, "completed") as result:
            await work_off(client, served, jobs)
    return result


def lone_job(url, stored):
    """The buffers that the server touches for one job on an idle worker, after `stored` others."""
    import psycopg

    def buffers():
        # A connection reports its statistics as it closes.
        with psycopg.connect(url, autocommit=True) as connection:
            others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            while connection.execute(others).fetchone()[0] > 2:
                pass
            return connection.execute(_BUFFERS).fetchone()[0]

    @with_client
    async def run(client, url, rounds, size):
        async with actors.open_worker(client, [tasks.work]):
            for _ in range(rounds):
                sent = (tasks.work.bind(n, LABEL).options(key=f"k{n % 50}") for n in range(size))
                await (await client.enqueue_many(sent))[-1].result()
            await client.wait_idle()

    run(url, 1, 1)
    with _snapshot(url):
        run(url, stored // 1000, 1000)
        before = buffers()
        run(url, 300, 1)
        return {"value": (buffers() - before) / 300}


@with_client
async def rate(client, url, seconds):
    """The starts a second of a task that is limited to 100."""
    starts = []

    @actors.task(name="rated", rate_limit="100/s")
    async def rated() -> None:
        starts.append(trio.current_time())

    await client.enqueue_many([rated.bind()] * 200 * seconds)
    async with actors.open_worker(client, [rated]):
        await trio.sleep(seconds + 1)
    return {"value": sum(at > starts[-1] - seconds for at in starts) / seconds}
