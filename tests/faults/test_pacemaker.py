"""A worker whose heartbeat never gets a turn, as beside hundreds of threads that compute."""

import sys
import threading
from contextlib import closing

import psutil
import pytest
import trio

import actors
from actors.store.pacemaker import Pacemaker
from actors.store.workers import Identity
from actors.worker import heartbeat
from actors.worker.heartbeat import Heartbeat
from tests.faults.test_managed_postgres import role_in
from tests.faults.test_processes import freeze
from tests.support.connections import sql
from tests.support.processes import Processes
from tests.support.waiting import idle, result, until

CROWD, LEASE = 8, 0.5
WORKER_ROW = """
    INSERT INTO actors_workers (id, instance, joined_at, heartbeat_at, lease, profile)
    OVERRIDING SYSTEM VALUE VALUES (1, 'name', 0, 0, 1, '{}')"""


@actors.task
def wait_for_ever() -> None:
    threading.Event().wait()


@actors.task
def plain() -> None:
    pass


def skip_beat(self, transact):
    return 0.1


async def serve_without_heartbeat(url):
    Heartbeat._beat = skip_beat
    Heartbeat._beat_in_its_place = lambda self: trio.sleep_forever()
    async with actors.open_client(url) as client:
        await actors.serve_worker(client, [wait_for_ever], lease=LEASE)


async def has_outlived_its_lease(client):
    workers = (await client.snapshot()).workers
    return any((x.heartbeat_at - x.started_at).total_seconds() > 2 * LEASE for x in workers)


@pytest.fixture
def new_children():
    others = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - others


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGSTOP")
@pytest.mark.parametrize("fate", ["SIGSTOP", "SIGKILL"])
async def test_it_keeps_its_lease_until_it_is_frozen_or_dead(client, url, fate):
    job, *_ = await client.enqueue_many([wait_for_ever.bind()] * CROWD)
    with Processes() as processes:
        worker = psutil.Process(processes.run(serve_without_heartbeat, url).pid)
        await until(lambda: has_outlived_its_lease(client))
        pacemakers = worker.children()
        assert len(pacemakers) == url.startswith("postgres")
        assert not any(url in " ".join(each.cmdline()) for each in pacemakers)
        if fate == "SIGSTOP":
            await freeze(worker, url)
        else:
            worker.kill()

        async def is_rescued():
            return (await job.info()).crashes

        async with actors.open_worker(client, [plain], lease=LEASE):
            await until(is_rescued)
    await until(lambda: all(map(has_ended, pacemakers)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_the_pacemaker_starts_for_a_crowd_and_ends_with_its_worker(client, url, new_children):
    everyone = threading.Barrier(CROWD)

    @actors.task
    def gather() -> None:
        everyone.wait()

    async with actors.open_worker(client, [plain, gather], lease=LEASE):
        await client.enqueue_many([gather.bind()] * CROWD)
        await idle(client)
        assert len(new_children()) == url.startswith("postgres")
    assert not new_children()
    assert "actors-pulse" not in [thread.name for thread in threading.enumerate()]


async def test_the_pacemaker_gets_a_new_password_once_its_own_has_expired(postgres_url):
    passwords = ["first"]
    renewed_at = "SELECT heartbeat_at FROM actors_workers"
    with role_in(postgres_url) as (url, rotate):
        async with actors.open_client(url, password=lambda: passwords[-1]) as client:
            worker = Identity(1, "name")
            sql(postgres_url, WORKER_ROW)
            with closing(Pacemaker(client._store.driver, beat=0, timeout=10)) as pacemaker:
                passwords.append("second")
                rotate("second")
                await until(lambda: pacemaker.pulse(worker) or sql(postgres_url, renewed_at)[0][0])


async def test_a_worker_with_few_threads_starts_no_process(client, url, new_children):
    async with actors.open_worker(client, [plain]):
        await result(await client.enqueue(plain.bind()))
        assert not new_children()


async def test_a_loop_that_is_taken_for_dead_gets_no_pulse(client, monkeypatch):
    monkeypatch.setattr(Heartbeat, "_beat", skip_beat)
    async with actors.open_worker(client, [plain], lease=LEASE) as worker:
        beat = Heartbeat(
            worker._runtime.lease, worker._runtime.settings, dict, worker._runtime.drain
        )
        assert await until(beat._needs_pulses)
        monkeypatch.setattr(heartbeat, "LONGEST_STALL", 0)
        assert not beat._needs_pulses()
