"""A database that loses its last commits while workers and clients have it open."""

import contextlib
import sqlite3
import threading

import pytest
import trio

import actors
from actors.store import rescue, workers
from tests.support.backups import back_up
from tests.support.connections import connect, sql
from tests.support.waiting import idle, result, until

LEASE = 1.0


@actors.task
async def echo(text: str) -> str:
    return text


def apart(function, *args):
    """The workers' transactions must be able to end while it waits for them."""
    return trio.to_thread.run_sync(function, *args)


async def test_jobs_whose_outcomes_were_lost_run_again_and_free_their_cap(client, url, stage):
    work = stage.task(max_concurrent=2)
    stage.hold("a", "b")
    async with stage.worker(client, lease=LEASE):
        jobs = await client.enqueue_many(map(work.bind, "abc"))
        await stage.starts("a", "b")
        restore = await apart(back_up, url)
        stage.release()
        await idle(client)
        await apart(restore)
        await idle(client)
    infos = [await job.info() for job in jobs]
    assert [(x.state, x.attempts, x.crashes) for x in infos] == [("completed", 1, 0)] * 3
    assert sorted(stage.started) == list("aabbcc")


async def test_an_attempt_whose_claim_was_lost_is_stopped(client, url, stage):
    work = stage.task()
    stage.hold("lost")
    async with stage.worker(client, lease=LEASE) as worker:
        restore = await apart(back_up, url)
        await client.enqueue(work.bind("lost"))
        await stage.starts("lost")
        await apart(restore)
        later = await client.enqueue(work.bind("later"))
        await until(lambda: "lost" in stage.ended and not worker.running)
        assert await result(later) == "later"


async def test_workers_that_were_lost_get_ids_that_none_has_had(client, url):
    restore = back_up(url)
    async with contextlib.AsyncExitStack() as stack:
        fleet = [
            await stack.enter_async_context(actors.open_worker(client, [echo], lease=LEASE))
            for _ in range(3)
        ]
        before = {each.id for each in fleet}
        await apart(restore)
        await until(lambda: before.isdisjoint(each.id for each in fleet))
        listed = sorted(each.id for each in (await client.snapshot()).workers)
        assert listed == sorted(each.id for each in fleet)
        assert await result(await client.enqueue(echo.bind("a"))) == "a"


async def test_a_worker_neither_keeps_nor_ends_the_lease_of_another_with_its_id(client, url):
    store, restore = client._store, back_up(url)
    lost = workers.Identity(await store.write(workers.register, 60, {}, {}, "lost"), "lost")
    await apart(restore)
    assert await store.write(workers.register, 60, {}, {}, "other") == lost.id
    assert not (await store.write(workers.renew, lost, {})).has_lease
    await store.write(rescue.retire, lost, (), {})
    assert sql(url, "SELECT instance, report FROM actors_workers") == [("other", None)]


async def test_no_token_comes_again_with_a_worker_s_id(client, url, stage):
    work, tokens = stage.task(), []
    await client.enqueue(work.bind("a"))
    restore = back_up(url)
    stage.hold("a")
    for runs in (1, 2):
        async with stage.worker(client) as worker:
            await stage.starts(*"a" * runs)
            tokens += sql(url, "SELECT token FROM actors_jobs")
            assert worker.id == 1
        await apart(restore)
    assert tokens[0] != tokens[1]


async def assert_is_lost(client, job):
    uses = [
        job.result,
        lambda: job.result(timeout=0),
        job.info,
        job.why,
        job.logs,
        job.cancel,
        job.replay,
        job.run_now,
        job.purge,
        job.watch().__anext__,
        job.stream().__anext__,
        lambda: job.signal("go"),
    ]
    for use in uses:
        with pytest.raises(actors.JobNotFound), trio.fail_after(9):
            await use()
    with pytest.raises(actors.ConfigError, match="was lost"):
        await client.enqueue(echo.bind("after it").options(depends_on=[job]))


@pytest.mark.parametrize("options", [{}, {"delay": 3600}, {"unique_key": "k"}], ids=str)
async def test_a_handle_never_stands_for_another_job(client, url, options):
    restore = back_up(url)
    lost = await client.enqueue_many([echo.bind("for Ada").options(**options)] * 2)
    await apart(restore)
    later = await client.enqueue_many([echo.bind("for Bob")] * 2)
    assert {job.id for job in lost} <= {job.id for job in later}
    for job in lost:
        await assert_is_lost(client, job)
    async with actors.open_worker(client, [echo]):
        assert [await result(job) for job in later] == ["for Bob"] * 2
    await assert_is_lost(client, lost[0])


def test_nor_does_one_from_a_transaction_that_was_rolled_back(sqlite_url):
    with actors.blocking.open_client(sqlite_url) as client, connect(sqlite_url) as connection:
        lost = client.enqueue(echo.bind("for Ada"), connection=connection)
        connection.rollback()
        assert client.enqueue(echo.bind("for Bob")).id == lost.id
        with pytest.raises(actors.JobNotFound):
            lost.info()
        with pytest.raises(actors.ConfigError, match="was lost"):
            client.enqueue(echo.bind("after it").options(depends_on=[lost]))


async def test_the_manual_s_backup_ends_under_load(sqlite_url, tmp_path):
    def keep_enqueuing():
        with actors.blocking.open_client(sqlite_url) as other:
            while not done.is_set():
                other.enqueue(echo.bind("more"))
                busy.set()

    busy, done = threading.Event(), threading.Event()
    async with actors.open_client(sqlite_url) as client, trio.open_nursery() as nursery:
        await client.enqueue_many([echo.bind("x" * 1000)] * 10_000)
        nursery.start_soon(apart, keep_enqueuing)
        try:
            await until(busy.is_set)
            await apart(sql, sqlite_url, f"VACUUM INTO '{tmp_path}/copy.db'")
        finally:
            done.set()
    with contextlib.closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        [(rows,)] = copy.execute("SELECT count(*) FROM actors_jobs")
    async with actors.open_client(str(tmp_path / "copy.db")) as restored:
        assert (await restored.snapshot()).counts["pending"] == rows > 10_000
