"""How workers tell whether others are alive."""

import os
import signal
import time
from pathlib import Path

import pytest
import trio

import actors
from actors.model.errors import StoreAway
from actors.store import workers
from actors.store.drivers.postgres.driver import _BlockingConnection
from tests.support.connections import connect, sql
from tests.support.processes import Record
from tests.support.stage import canary
from tests.support.waiting import reaches, result, until


@actors.task
async def hang(record: Record, forks: bool = False) -> None:
    if forks and (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    record.note("started", forks and child)
    await trio.sleep_forever()


def worker_files(path):
    return list(Path(path).parent.glob("*-worker-*"))


async def heard_at(client):
    return max(each.heartbeat_at for each in (await client.snapshot()).workers)


async def beats(client, seconds):
    """Wait until the workers have been heard from for this long."""

    async def is_over():
        return (await heard_at(client) - first).total_seconds() > seconds

    first = await heard_at(client)
    await until(is_over)


@pytest.mark.parametrize("forks", [False, True])
async def test_on_sqlite_a_killed_worker_s_jobs_wait_for_no_lease(
    sqlite_url, record, processes, forks
):
    async with actors.open_client(sqlite_url) as client:
        job = await client.enqueue(hang.bind(record, forks))
        doomed = processes.worker(sqlite_url, [hang], lease=3600)
        [note] = await record.wait("started")
        try:
            doomed.kill()
            async with actors.open_worker(client, [canary]):
                assert (await reaches(job, "pending")).crashes == 1
                await until(lambda: len(worker_files(sqlite_url)) == 1)
        finally:
            if forks:
                os.kill(note.value, signal.SIGKILL)
    assert not worker_files(sqlite_url)


async def test_on_sqlite_an_idle_worker_stays_alive_and_commits_nothing(sqlite_url):
    def version():
        return connection.execute("PRAGMA data_version").fetchone()

    async with actors.open_client(sqlite_url) as client:
        with connect(sqlite_url) as connection:
            async with actors.open_worker(client, [canary], lease=0.3):
                await beats(client, 0.1)
                before = version()
                await beats(client, 0.6)
                assert version() == before
                assert await result(await client.enqueue(canary.bind())) is None


async def test_a_worker_whose_file_is_deleted_keeps_its_jobs(sqlite_url, stage):
    work = stage.task()
    stage.hold("a")
    async with actors.open_client(sqlite_url) as client, stage.worker(client, lease=0.5):
        job = await client.enqueue(work.bind("a"))
        await stage.starts("a")
        worker_files(sqlite_url)[0].unlink()
        await until(lambda: worker_files(sqlite_url))
        await beats(client, 0.3)
        assert (stage.running, (await job.info()).crashes) == (["a"], 0)


@pytest.mark.parametrize("step", [-3600, 3600])
async def test_when_the_clock_steps_only_a_silent_worker_loses_its_lease(
    sqlite_url, monkeypatch, step
):
    real_time = time.time
    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [canary], lease=0.3) as quick,
        actors.open_worker(client, [canary], lease=2) as slow,
    ):
        await beats(client, 0.4)
        await client._store.write(workers.register, 0.3, {"name": "silent"}, {})
        monkeypatch.setattr(time, "time", lambda: real_time() + step)
        await until(lambda: len(sql(sqlite_url, "SELECT id FROM actors_workers")) < 3)
        assert sql(sqlite_url, "SELECT id FROM actors_workers") == [(quick.id,), (slow.id,)]
        assert (quick.id, slow.id) == (1, 2)


@pytest.fixture
def no_connection_for_heartbeats(monkeypatch):
    def refuse(self):
        raise StoreAway("too many connections")

    monkeypatch.setattr(_BlockingConnection, "_connect", refuse)


@pytest.mark.usefixtures("no_connection_for_heartbeats")
async def test_with_no_connection_for_its_heartbeat_it_keeps_its_lease_and_hears_of_its_loss(
    postgres_url, stage
):
    work = stage.task()
    stage.hold("a")
    async with actors.open_client(postgres_url) as client, stage.worker(client, lease=0.5):
        await client.enqueue(work.bind("a"))
        await stage.starts("a")
        await beats(client, 0.6)
        assert stage.running == ["a"]
        await trio.to_thread.run_sync(sql, postgres_url, "UPDATE actors_workers SET lease = 0")
        await until(lambda: stage.ended)


async def test_a_worker_that_cannot_renew_claims_nothing_until_it_can(postgres_url):
    refuse = "ALTER TABLE actors_workers ADD CONSTRAINT stale CHECK (report IS NULL) NOT VALID"
    async with actors.open_client(postgres_url) as client:
        sql(postgres_url, refuse)
        async with actors.open_worker(client, [canary], lease=2) as worker:
            await until(lambda: not worker._runtime.lease.is_kept)
            job = await client.enqueue(canary.bind())
            with pytest.raises(TimeoutError):
                await job.result(timeout=0.2)
            allow = "ALTER TABLE actors_workers DROP CONSTRAINT stale"
            await trio.to_thread.run_sync(sql, postgres_url, allow)
            await result(job)
