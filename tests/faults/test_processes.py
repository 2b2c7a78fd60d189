"""Workers that are killed, frozen, stalled and interrupted, as real processes."""

import os
import random
import signal
import threading
import time

import psutil
import pytest
import trio

import actors
from tests.support.connections import connect, is_postgres
from tests.support.long import long
from tests.support.processes import Processes, Record, exit_code
from tests.support.waiting import idle, result, until

ONCE = actors.Retry(attempts=1)


@actors.task(retry=ONCE)
async def held(record: Record) -> int:
    """Runs until the test notes its process as released."""
    record.note("started", actors.current_job().attempt)
    try:
        await until(lambda: os.getpid() in record.values("release"))
    finally:
        record.note("unwound")
    return os.getpid()


@actors.task(retry=ONCE)
async def deaf(record: Record, fail: bool) -> int:
    """Like `held`, but it runs to its end although it is cancelled."""
    with trio.CancelScope(shield=True):
        await held(record)
    actors.current_job().progress(1, 1, str(os.getpid()))
    if fail and record.notes("started")[0].pid == os.getpid():
        raise OSError("stale")
    return os.getpid()


@actors.task
async def whoami() -> int:
    return os.getpid()


@actors.task(retry=ONCE)
async def nap(seconds: float) -> None:
    await trio.sleep(seconds)


@actors.task(retry=ONCE)
async def block_the_loop(seconds: float) -> None:
    await trio.sleep(0.01)
    time.sleep(seconds)


@actors.task(retry=ONCE)
async def crash() -> None:
    await trio.sleep(0.02)
    os._exit(1)


@pytest.fixture
def record(tmp_path):
    return Record(tmp_path / "record")


@pytest.fixture
def processes():
    with Processes() as running:
        yield running


async def test_a_killed_worker_s_job_runs_again_with_no_attempt_spent(
    client, url, record, processes
):
    job = await client.enqueue(held.bind(record))
    # A gap in the heir's heartbeats starts its wait afresh. With this lease, a second is no gap.
    victim = processes.worker(url, [held], lease=3)
    await record.wait("started")
    victim.kill()
    heir = processes.worker(url, [held], lease=3)
    record.note("release", heir.pid)
    assert await result(job) == heir.pid
    info = await job.info()
    assert (info.attempts, info.crashes, info.errors) == (1, 1, [])
    assert record.values("started") == [1, 1]
    [worker] = (await client.snapshot()).workers
    assert (info.started_at - worker.started_at).total_seconds() < 2 * worker.lease


@pytest.mark.parametrize("leases", [3, long(10)])
async def test_a_job_of_several_leases_beside_an_idle_worker_runs_once(client, url, record, leases):
    async def both_alive():
        return {worker.id for worker in (await client.snapshot()).workers if worker.alive} == ids

    # They share a process, since one that the machine held up alone would rightly lose the job.
    async with (
        actors.open_client(url) as other,
        actors.open_worker(client, [held], lease=0.5) as first,
        actors.open_worker(other, [held], lease=0.5) as second,
    ):
        ids = {first.id, second.id}
        job = await client.enqueue(held.bind(record))
        [start] = await record.wait("started")
        await trio.sleep(leases * 0.5)
        await until(both_alive)
        record.note("release", start.pid)
        assert await result(job) == start.pid
    assert len(record.notes("started")) == 1


async def freeze(process, url):
    with connect(url) as connection:
        # Frozen with SQLite's write lock in hand, a process would stop all the others too.
        if not is_postgres(url):
            connection.execute("BEGIN IMMEDIATE")
        os.kill(process.pid, signal.SIGSTOP)
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


async def test_a_superseded_worker_changes_nothing_and_carries_on(client, url, record, processes):
    jobs = await client.enqueue_many(
        [deaf.bind(record, False), deaf.bind(record, True), held.bind(record)]
    )
    old = processes.worker(url, [deaf, held, whoami], lease=0.6)
    await record.wait("started", 3)
    await freeze(old, url)
    new = processes.worker(url, [deaf, held], lease=15)
    await record.wait("started", 6)
    os.kill(old.pid, signal.SIGCONT)
    assert [note.pid for note in await record.wait("unwound")] == [old.pid], "not cancelled"
    record.note("release", old.pid)
    await record.wait("unwound", 3)
    for _ in range(2):
        assert await result(await client.enqueue(whoami.bind())) == old.pid
    for job in jobs:
        info = await job.info()
        assert (info.state, info.result, info.errors, info.progress) == ("running", None, [], None)
    record.note("release", new.pid)
    assert [await result(job) for job in jobs] == [new.pid] * 3


async def test_a_stalled_loop_is_logged_and_kills_no_neighbour(client, url, processes, caplog):
    jobs = await client.enqueue_many([*[nap.bind(0.05)] * 9, block_the_loop.bind(3 * 0.3)])
    processes.worker(url, [whoami], lease=0.3)  # It only rescues.
    await result(await client.enqueue(whoami.bind()))
    async with actors.open_worker(client, [nap, block_the_loop], lease=0.3, grace=0):
        assert [await result(job) for job in jobs[:9]] == [None] * 9
    assert any("stalled" in line for line in caplog.messages)


async def test_a_stall_is_logged_while_a_heartbeat_waits_for_the_store(client, url, caplog):
    async with actors.open_worker(client, [nap], lease=0.3):
        with connect(url) as connection:
            connection.execute("UPDATE actors_workers SET lease = lease")
            await until(lambda: "keeps trying the store" in caplog.text)
            time.sleep(3 * 0.3)
            await until(lambda: "stalled" in caplog.text, 5)


async def test_a_job_that_kills_its_worker_dies_alone(client, url, processes):
    good = await client.enqueue_many([nap.bind(0.1)] * 10)
    culprit = await client.enqueue(crash.bind())
    good += await client.enqueue_many([nap.bind(0.1)] * 10)

    async def restart_in_a_loop():
        while True:
            await exit_code(processes.worker(url, [nap, crash], lease=0.3), 60)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(restart_in_a_loop)
        await idle(client, 60)
        nursery.cancel_scope.cancel()
    info = await culprit.info()
    assert (info.state, info.errors[-1].type) == ("dead", "WorkerLost")
    assert 5 <= info.crashes <= 7  # Its 21 jobs are halved until it runs alone.
    assert [(await job.info()).state for job in good] == ["completed"] * 20


async def test_a_job_is_cancelled_in_another_process(client, url, record, processes):
    job = await client.enqueue(held.bind(record))
    processes.worker(url, [held])
    await record.wait("started")
    await job.cancel()
    with pytest.raises(actors.JobCancelled):
        await result(job)
    assert len(record.notes("unwound")) == 1


async def test_a_cancel_outlives_the_worker_that_ignored_it(client, url, record, processes):
    job = await client.enqueue(deaf.bind(record, False))
    victim = processes.worker(url, [deaf], lease=0.5)
    await record.wait("started")
    await job.cancel()
    victim.kill()
    processes.worker(url, [deaf], lease=0.5)
    with pytest.raises(actors.JobCancelled):
        await result(job)
    assert len(record.notes("started")) == 1


async def enqueue_forever(url, record):
    async with actors.open_client(url) as client:
        while True:
            record.note(
                "enqueued", [job.id for job in await client.enqueue_many([nap.bind(0)] * 7)]
            )


async def test_an_enqueue_that_returned_survives_a_kill(client, url, record, processes):
    producer = processes.run(enqueue_forever, url, record)
    await record.wait("enqueued", 20)
    producer.kill()
    await exit_code(producer)
    stored = {info.id for info in await client.find(limit=100_000)}
    assert {job_id for batch in record.values("enqueued") for job_id in batch} <= stored
    assert len(stored) % 7 == 0


async def open_together(url, record):
    record.note("ready")
    await record.wait("ready", 10)
    async with actors.open_client(url) as client:
        await client.enqueue(whoami.bind())


async def test_ten_processes_open_an_empty_database_together(url, record, processes):
    openers = [processes.run(open_together, url, record) for _ in range(10)]
    assert [await exit_code(opener) for opener in openers] == [0] * 10
    async with actors.open_client(url) as client:
        assert (await client.snapshot()).counts["pending"] == 10


async def under_load(url, record):
    record.note("running")
    async with actors.open_client(url) as client, actors.open_worker(client, [nap, whoami]):
        record.note("loaded")
        while True:
            jobs = await client.enqueue_many([nap.bind(0.001), whoami.bind()] * 20)
            await jobs[-1].result()


def user_program(url, record):
    threading.excepthook = lambda failure: record.note("thread", repr(failure.exc_value))
    try:
        trio.run(under_load, url, record)
    except* KeyboardInterrupt:
        record.note("interrupted")


@pytest.mark.parametrize("times", [12, long(100)])
async def test_ctrl_c_at_a_random_moment_exits_every_time(url, tmp_path, processes, times):
    async def interrupt(turns):
        for turn in turns:
            record = Record(tmp_path / f"record-{turn}")
            process = processes.run(user_program, url, record)
            await record.wait("loaded" if turn % 4 else "running")  # Some hit it as it opens.
            await trio.sleep(random.uniform(0, 0.04 if turn % 4 else 0.01))
            os.kill(process.pid, signal.SIGINT)
            assert await exit_code(process) == 0
            assert record.notes("interrupted")
            assert not record.values("thread")

    async with trio.open_nursery() as nursery:
        for first in range(2):
            nursery.start_soon(interrupt, range(first, times, 2))


@actors.task
async def spin(record: Record) -> None:
    record.note("started")
    while True:
        time.sleep(0.001)


async def test_ctrl_c_breaks_into_a_handler_that_never_yields(client, url, record, processes):
    job = await client.enqueue(spin.bind(record))
    process = processes.worker(url, [spin], lease=15)
    await record.wait("started")
    os.kill(process.pid, signal.SIGINT)
    await exit_code(process)
    info = await job.info()
    assert (info.state, info.attempts, info.crashes) == ("pending", 0, 0)
