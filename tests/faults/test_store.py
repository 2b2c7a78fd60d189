"""A store that is locked, full, damaged or raced."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import trio

import actors
from actors.model.errors import StoreAway
from actors.model.history import Failure
from actors.model.work import Ending, Outcome, Report
from actors.store import rescue, workers
from actors.store.finish import finish
from actors.store.jobs.reports import store_unless_locked
from tests.support.claims import claim
from tests.support.connections import connect, is_postgres, sql
from tests.support.processes import Processes, Record
from tests.support.waiting import idle, result, until


@actors.task
async def double(n: int) -> int:
    return 2 * n


@actors.task
async def held(record: Record, until_note: str, size: int = 1) -> str:
    record.note("started")
    await record.wait(until_note)
    record.note("returned")
    return "x" * size


async def claim_and_go_silent(client, url):
    """A worker that has claimed one job and let its lease run out."""
    store = client._store
    worker_id = await store.write(workers.register, 60, {"name": "silent"}, {})
    [claimed] = (await store.write(claim, workers.first_token(worker_id), 1, [double.name])).claims
    sql(url, "UPDATE actors_workers SET heartbeat_at = heartbeat_at - 61")
    assert [each.id for each in await store.read(rescue.find_silent)] == [worker_id]
    return worker_id, claimed


async def test_a_job_completes_between_a_rescuer_s_read_and_its_write(client, url):
    job = await client.enqueue(double.bind(1))
    worker_id, claimed = await claim_and_go_silent(client, url)
    await client._store.write(finish, [Outcome(claimed, Ending.COMPLETED, "2")])
    before = await job.info()
    await client._store.write(rescue.rescue, worker_id, 60)
    assert await job.info() == before
    assert (before.state, before.crashes) == ("completed", 0)


async def test_a_job_completes_inside_a_rescuer_s_transaction(postgres_url):
    async def complete():
        async with actors.open_client(postgres_url) as other:
            await other._store.write(finish, [Outcome(claimed, Ending.COMPLETED, "2")])

    def raced_rescue(tx):
        rescuing, rows = rescue.rescue(tx, worker_id, 60), None
        while rows != [(job.id, claimed.origin.token)]:
            rows = [tuple(row) for row in (yield rescuing.send(rows))]
        with ThreadPoolExecutor() as pool:  # It has just seen the job running.
            pool.submit(trio.run, complete).result()
        try:
            while True:
                rows = yield rescuing.send(rows)
        except StopIteration as stop:
            return stop.value

    async with actors.open_client(postgres_url) as client:
        job = await client.enqueue(double.bind(1))
        worker_id, claimed = await claim_and_go_silent(client, postgres_url)
        assert await client._store.write(raced_rescue) == ("silent", 0)
        info = await job.info()
        assert (info.state, info.crashes) == ("completed", 0)


async def test_a_heartbeat_between_a_rescuer_s_read_and_its_write_keeps_the_job(client, url):
    job = await client.enqueue(double.bind(1))
    worker_id, _ = await claim_and_go_silent(client, url)
    assert (await client._store.write(workers.renew, workers.Identity(worker_id), {})).has_lease
    assert await client._store.write(rescue.rescue, worker_id, 60) is None
    assert (await job.info()).state == "running"


async def test_no_ending_of_a_superseded_attempt_is_written(client, url):
    job = await client.enqueue(double.bind(1))
    worker_id, stale = await claim_and_go_silent(client, url)
    await client._store.write(rescue.rescue, worker_id, 60)
    _, current = await claim_and_go_silent(client, url)
    endings = [
        Outcome(stale, Ending.COMPLETED, "0"),
        Outcome(stale, Ending.FAILED, failure=Failure("OSError", "stale")),
        Outcome(stale, Ending.SNOOZED, delay=60),
        Outcome(stale, Ending.RELEASED),
    ]
    before = await job.info()
    assert [await client._store.write(finish, [each]) for each in endings] == [0] * 4
    assert await job.info() == before
    # One worker can hold both attempts, and their outcomes can share a batch.
    await client._store.write(finish, [*endings, Outcome(current, Ending.COMPLETED, "2")])
    assert await result(job) == 2
    sql(url, "DELETE FROM actors_workers")
    counts = (await client.snapshot()).counts
    assert (counts["completed"], counts["running"]) == (1, 0)


async def test_a_damaged_row_dies_alone_and_can_be_replayed(client, url):
    damage = ["""'{"n":'""", "'[1]'", "''", """'{"n":1} x'""", f"'{'[' * 100_000}'"]
    if not is_postgres(url):
        damage += ["x'ff00'", "CAST(x'ff' AS text)"]
    good = await client.enqueue_many(map(double.bind, range(3)))
    bad = await client.enqueue_many([double.bind(0)] * len(damage))
    for job, text in zip(bad, damage, strict=True):
        sql(url, f"UPDATE actors_jobs SET arguments = {text} WHERE id = {job.id}")
    async with actors.open_worker(client, [double]):
        await idle(client)
        assert [await job.result() for job in good] == [0, 2, 4]
        dead = await client.find(state="dead")
        assert [[error.type for error in info.errors] for info in dead] == [["PayloadError"]] * len(
            bad
        )
        sql(url, """UPDATE actors_jobs SET arguments = '{"n":4}' WHERE state = 'dead'""")
        assert await client.replay_all() == len(bad)
        assert [await result(job) for job in bad] == [8] * len(bad)


async def test_workers_wait_out_another_program_s_write_lock(sqlite_url, tmp_path):
    record, late = Record(tmp_path / "record"), []

    async def enqueue_late():
        late.append(await client.enqueue(double.bind(1)))

    async with actors.open_client(sqlite_url) as client:
        calls = [held.bind(record, "locked"), held.bind(record, "recovered")]
        jobs = await client.enqueue_many(calls * 2)
        with Processes() as processes:
            processes.worker(sqlite_url, [held], concurrency=2)
            async with (
                actors.open_worker(client, [held, double], concurrency=2, lease=1),
                trio.open_nursery() as nursery,
            ):
                await record.wait("started", 4)
                with connect(sqlite_url) as other:
                    other.execute("BEGIN IMMEDIATE")
                    record.note("locked")
                    nursery.start_soon(enqueue_late)
                    turns, end = 0, time.monotonic() + 3
                    while time.monotonic() < end:
                        await trio.sleep(0.005)
                        assert (await jobs[0].info()).state == "running"
                        turns += 1
                    assert turns > 40, "the event loop waited for the lock"
                assert await result((await until(lambda: late))[0]) == 2
                await trio.sleep(1.5)  # Time for a rescue that must not come.
                record.note("recovered")
                await idle(client)
        assert [(await job.info()).crashes for job in jobs] == [0] * 4
    assert len(record.notes("started")) == 4


async def test_a_worker_leaves_although_it_cannot_write(sqlite_url, tmp_path):
    record = Record(tmp_path / "record")
    async with actors.open_client(sqlite_url) as client:
        job = await client.enqueue(held.bind(record, "locked"))
        with connect(sqlite_url) as other, trio.fail_after(20):
            async with actors.open_worker(client, [held], lease=0.5, grace=0):
                await record.wait("started")
                other.execute("BEGIN IMMEDIATE")
                record.note("locked")
                await record.wait("returned")
        async with actors.open_worker(client, [held], lease=0.5):
            assert await result(job) == "x"


async def test_outcomes_are_kept_while_the_disk_is_full(sqlite_url, tmp_path, caplog):
    record = Record(tmp_path / "record")

    async def limit_pages(pages):  # The limit belongs to the connection, and never shrinks a file.
        statement = f"PRAGMA max_page_count = {pages}"
        await client._store.driver._writing.call(lambda each: each.execute(statement).fetchall())

    async with actors.open_client(sqlite_url) as client:
        jobs = await client.enqueue_many([held.bind(record, "full", 100_000)] * 3)
        async with actors.open_worker(client, [held, double], lease=1):
            await record.wait("started", 3)
            await limit_pages(1)
            record.note("full")
            with trio.fail_after(10), pytest.raises(actors.StoreError, match="disk is full"):
                await client.enqueue_many(map(double.bind, range(5000)))
            await until(lambda: "disk is full" in caplog.text)
            assert [info.state for info in await client.find()] == ["running"] * 3
            await limit_pages(2**30)
            assert [len(await result(job)) for job in jobs] == [100_000] * 3
            assert await result(await client.enqueue(double.bind(1))) == 2
    assert len(record.notes("started")) == 3


async def test_a_stale_cost_report_meets_a_job_that_now_follows_in_a_batch(client, url):
    await client.enqueue(double.bind(1))
    _, stale = await claim_and_go_silent(client, url)
    sql(url, "UPDATE actors_jobs SET token = token + 1, charged = 'follows'")
    await client._store.write(store_unless_locked, [Report(stale, costs={"tokens": 5})])
    assert sql(url, "SELECT charged FROM actors_jobs") == [("follows",)]


async def test_a_worker_that_keeps_losing_the_write_lock_keeps_its_jobs(sqlite_url, stage):
    work, tries = stage.task(), []
    stage.hold("a")

    def lose_the_lock(work):
        tries.append(time.monotonic())
        raise StoreAway("the database is locked by another connection")

    async with actors.open_client(sqlite_url) as starved, actors.open_client(sqlite_url) as other:
        job = await other.enqueue(work.bind("a"))
        async with actors.open_worker(starved, [work], lease=0.5):
            await stage.starts("a")
            with mock.patch.object(starved._store.driver._writer, "write", lose_the_lock):
                async with actors.open_worker(other, [double], lease=0.5):
                    await until(lambda: tries and tries[-1] > tries[0] + 2)
            stage.release()
            await result(job)
        assert (stage.started, (await job.info()).crashes) == (["a"], 0)
