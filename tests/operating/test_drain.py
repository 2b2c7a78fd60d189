"""`drain_worker`, `actors drain` and `actors workers`."""

import json

import pytest
import trio

import actors
from tests.support import command
from tests.support.connections import sql
from tests.support.waiting import result, until

READY = "is ready"


async def draining(client):
    return [worker.id for worker in (await client.snapshot()).workers if worker.draining]


async def test_a_drained_worker_ends_its_jobs_and_its_block_goes_on(client, url, stage):
    work = stage.task()
    stage.hold("first")
    async with stage.worker(client, grace=600, lease=2) as worker:
        first = await client.enqueue(work.bind("first"))
        await stage.starts("first")
        assert worker.ready and not worker.draining and not await draining(client)
        with actors.blocking.open_client(url) as other:
            assert await trio.to_thread.run_sync(other.drain_worker, worker.id)
        assert await until(lambda: draining(client)) == [worker.id]
        assert worker.draining and not worker.ready
        assert await client.drain_worker(worker.id), "asking twice does no harm"
        later = await client.enqueue(work.bind("later"))
        stage.release()
        await worker.wait_stopped()
        assert await result(first) == "first"
        assert (await later.info()).state == "pending"
        assert (await client.snapshot()).workers == ()
        assert not await client.drain_worker(worker.id)


async def test_jobs_that_outlast_the_grace_go_back_and_serve_worker_returns(
    virtual, autojump_clock, stage
):
    job = await virtual.enqueue(stage.task().bind("slow"))
    stage.hold("slow")
    async with trio.open_nursery() as nursery:
        worker, other = [
            await nursery.start(actors.serve_worker, virtual, tasks)
            for tasks in (stage.tasks, stage.tasks[:1])
        ]
        await stage.starts("slow")
        began = trio.current_time()
        await virtual.drain_worker(worker.id)
        assert await until(lambda: draining(virtual)) == [worker.id]
        await worker.wait_stopped()
        assert trio.current_time() - began == pytest.approx(worker.grace, abs=1)
        assert other.ready
        await virtual.drain_worker(other.id)
    info = await job.info()
    assert (info.state, info.crashes, info.errors) == ("pending", 0, [])


async def test_a_worker_that_leaves_its_block_shows_as_draining(virtual, autojump_clock, stage):
    async def release_once_it_shows():
        await until(lambda: draining(virtual))
        stage.release()

    job = await virtual.enqueue(stage.task().bind("slow"))
    stage.hold("slow")
    async with trio.open_nursery() as nursery, stage.worker(virtual, grace=600):
        await stage.starts("slow")
        nursery.start_soon(release_once_it_shows)
    assert (await job.info()).state == "completed"


@pytest.mark.parametrize("bad", ["7", 0, True, None, 2**63])
async def test_an_id_is_a_whole_number(virtual, autojump_clock, bad):
    with pytest.raises(actors.ConfigError, match="id="):
        await virtual.drain_worker(bad)


def listed(shell):
    with actors.blocking.open_client(shell.url) as client:
        return client.snapshot().workers


def test_the_command_drains_even_a_blocked_worker_and_explains_each_refusal(shell):
    shell.run("enqueue", "shop:block_the_loop")
    worker = shell.start("worker", "shop", "--stop-timeout", "1s")
    worker.expect("handler began")
    profile = json.dumps({"name": "old:1", "concurrency": 1, "tasks": [], "queues": None})
    for row in ("7, 0, 0, 15", "8, 0, 0, 1e12"):
        sql(shell.url, f"INSERT INTO actors_workers VALUES ({row}, '{profile}', NULL, '')")
    done = shell.run("drain", 7, 9, 1, code=4)
    assert "Asked worker 1 " in done.stdout
    for complaint in ("worker 7 is not alive", "no worker has the id 9"):
        assert complaint in done.stderr
    assert worker.wait(60) == 6
    rows = [line.split() for line in shell.run("workers").stdout.splitlines()[1:]]
    assert [(row[0], row[2]) for row in rows] == [
        ("1", "silent"),  # Its process is gone.
        ("7", "silent"),
        ("8", "alive"),
    ]


def test_a_supervisor_replaces_no_drained_process_and_ends_with_the_last(shell):
    supervisor = shell.start("worker", "shop:serve", "--processes", 2, "--lease", 2)
    supervisor.expect(READY, times=2)
    with actors.blocking.open_client(shell.url) as client:
        client.drain_worker(1)
        supervisor.expect("is not replaced")
        assert (shell.directory / "closed").exists(), "the set-up function has run to its end"
        assert [worker.id for worker in listed(shell)] == [2]
        client.drain_worker(2)
    assert supervisor.wait(60) == 0
    assert supervisor.log.count(READY) == 2


def test_a_signal_after_a_drain_does_not_cut_the_grace_short(shell):
    shell.run("enqueue", "shop:wait_for", '{"path": "go"}')
    worker = shell.start("worker", "shop", "--lease", 2)
    worker.expect("handler began")
    with actors.blocking.open_client(shell.url) as client:
        client.drain_worker(1)
        worker.expect("stopping, with 1 running")
        worker.terminate()
        beat = command.until(lambda: listed(shell)[0].draining and listed(shell)[0].heartbeat_at)
        command.until(lambda: listed(shell)[0].heartbeat_at > beat)
        (shell.directory / "go").touch()
        assert worker.wait(60) == 0
        assert client.job(1).result(timeout=5) == "released"
