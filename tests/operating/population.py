"""A database with jobs in every state, and the check that they all finish after a copy."""

import hashlib
import multiprocessing
import os
import signal
from contextlib import closing

import trio

import actors
from actors.store.copying.tables import copied_tables
from tests.support.connections import connect, is_postgres
from tests.support.waiting import idle, until

UNIT = 100
"""The jobs of one of each group below. The last of them is left running."""
_UNITS_AT_ONCE = 100
_MOST_RUNNING = 100

tokens = actors.Limit("tokens", max_concurrent=1000)


@actors.task(name="double")
async def double(number: int) -> int:
    return 2 * number


@actors.task(name="limited", queue="later", rate_limit="1000000/s", limits=[tokens])
async def limited(number: int) -> int:
    return number


@actors.task(name="keyed", queue="later", max_concurrent_per_key=20)
async def keyed(number: int) -> int:
    return number


@actors.task(name="fail", retry=actors.Retry(attempts=1))
async def fail() -> None:
    raise actors.GiveUp("as planned")


async def add_up(_: None, children: actors.Children[int]) -> None:
    assert sum(await children.results()) == 72


@actors.task(name="tree", finalize=add_up)
async def tree() -> None:
    actors.current_job().spawn_children(double.bind(n).options(queue="later") for n in range(9))


@actors.task(name="flow")
async def flow() -> None:
    job = actors.current_job()
    first_run_in = await job.step("where", lambda: job.client.location)
    await job.receive("go")
    assert await job.receive("note", str) == "sent before the copy"
    assert first_run_in != job.client.location, "the step ran again"


@actors.task(name="crash", queue="doomed")
async def crash() -> None:
    if multiprocessing.parent_process():
        os.kill(os.getpid(), signal.SIGKILL)


TASKS = [double, limited, keyed, fail, tree, flow, crash]


async def populate(url, units):
    async with actors.open_client(url) as client:
        for first in range(0, units, _UNITS_AT_ONCE):
            await _add_started_jobs(client, min(_UNITS_AT_ONCE, units - first))
        await client.enqueue_many([crash.bind()] * units)
        doomed = multiprocessing.get_context("spawn").Process(target=_die_with_jobs, args=[url])
        doomed.start()
        await trio.to_thread.run_sync(doomed.join)
        for first in range(0, units, _UNITS_AT_ONCE):
            await _add_waiting_jobs(client, min(_UNITS_AT_ONCE, units - first))
        await client.pause(task="keyed", key="tenant-0")

        async def nobody_is_alive():
            return not any(worker.alive for worker in (await client.snapshot()).workers)

        await until(nobody_is_alive)
        counts = (await client.snapshot()).counts
    assert all(counts.values()) and sum(counts.values()) == UNIT * units, counts
    return counts


async def _add_started_jobs(client, units):
    """For each unit 30 completed jobs, 2 dead, a tree of 10 and 2 workflows."""

    async def all_have_run():
        counts = (await client.snapshot()).queues["default"]
        return counts["pending"] == counts["running"] == 0

    calls = [*map(double.bind, range(30)), fail.bind(), fail.bind(), tree.bind()]
    await client.enqueue_many([call.options(tags=["old"]) for call in calls] * units)
    flows = await client.enqueue_many([flow.bind()] * 2 * units)
    async with actors.open_worker(client, TASKS, queues=["default"]):
        await until(all_have_run, 600)
    await _signal_all(flows, "note", "sent before the copy")


async def _add_waiting_jobs(client, units):
    """For each unit 30 pending jobs, 10 blocked, 10 scheduled and 5 cancelled."""
    for_each_unit = [
        *(limited.bind(n).options(cost={tokens: n + 1}) for n in range(10)),
        *(keyed.bind(n).options(key=f"tenant-{n}") for n in range(20)),
        *(double.bind(n).options(delay=0.1) for n in range(10)),
        *(double.bind(n).options(queue="unwanted") for n in range(5)),
    ]
    jobs = await client.enqueue_many(for_each_unit * units)
    needed = [job for n, job in enumerate(jobs) if n % len(for_each_unit) < 10]
    await client.enqueue_many(double.bind(1).options(depends_on=[job]) for job in needed)
    await client.cancel_all(queue="unwanted")


def _die_with_jobs(url):
    async def serve():
        async with actors.open_client(url) as client:
            options = {"queues": ["doomed"], "concurrency": _MOST_RUNNING, "lease": 0.5}
            await actors.serve_worker(client, TASKS, **options)

    trio.run(serve)


async def _signal_all(jobs, name, value=None):
    async with trio.open_nursery() as nursery:
        for job in jobs:
            nursery.start_soon(job.signal, name, value)


async def finish(url, units, schema=None, patience=60, lease=15):
    """Run all that is left, and check that nothing was lost and nothing new has failed."""
    async with actors.open_client(url, schema=schema) as client:
        assert await client.resume(task="keyed", key="tenant-0")
        page = {}
        while flows := await client.find(task="flow", limit=1000, **page):
            await _signal_all([client.job(each.id) for each in flows], "go")
            page = {"before": flows[-1].id}
        async with actors.open_worker(client, TASKS, lease=lease):
            await idle(client, patience)
        counts = (await client.snapshot()).counts
    ends = {"completed": 93 * units, "dead": 2 * units, "cancelled": 5 * units}
    assert {state: count for state, count in counts.items() if count} == ends, counts


def fingerprints(url, schema=None):
    """For each table, its number of rows and a hash of them that no order changes."""
    found = {}
    with connect(url) as connection:
        for table in copied_tables():
            if table.name == "actors_counts":  # Its rows are merged. Snapshots show their sums.
                continue
            columns = ", ".join(each for each in table.types if each != "lease")
            count = total = 0
            with closing(connection.cursor(*["rows"] * is_postgres(url))) as cursor:
                cursor.execute(
                    f"SELECT {columns} FROM {f'{schema}.' if schema else ''}{table.name}"
                )
                while rows := cursor.fetchmany(2000):
                    count += len(rows)
                    hashes = (hashlib.sha1(repr(row).encode()).digest() for row in rows)
                    total += sum(map(int.from_bytes, hashes))
            found[table.name] = count, total
    return found
