"""Handlers that hog the interpreter, the event loop or trio's threads, or that fork."""

import enum
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import trio

import actors
from actors.store.drivers.sqlite import stand_in, writer
from tests.support.connections import sql
from tests.support.long import long
from tests.support.processes import Processes, Record
from tests.support.waiting import idle, reaches, result, until

CROWD = 16


@actors.task
async def echo(text: str) -> str:
    return text


@actors.task
def compute(record: Record, together: bool) -> None:
    record.note("started")
    if together:
        _everyone.wait()
    record.note("computing")
    while not record.notes("enough"):
        sum(n * n for n in range(200_000))


_everyone = threading.Barrier(CROWD)


@actors.task
def fork_and_stay(record: Record) -> None:
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    record.note("forked", child)
    time.sleep(60)


@pytest.fixture
def record(tmp_path):
    return Record(tmp_path / "record")


@pytest.fixture
def processes():
    with Processes() as started:
        yield started


def last_heartbeat(url):
    if not url.startswith("postgres"):
        return max(each.stat().st_mtime for each in Path(url).parent.glob("*-worker-*"))
    return sql(url, "SELECT max(heartbeat_at) FROM actors_workers")[0][0]


@pytest.mark.parametrize("together", [False, long(True)], ids=["as they start", "after waiting"])
async def test_threads_that_compute_stop_no_heartbeat_outcome_or_other_writer(
    client, url, record, processes, together
):
    await client.enqueue_many([compute.bind(record, together)] * CROWD)
    processes.worker(url, [compute, echo], lease=15)
    await record.wait("computing", CROWD)
    before = last_heartbeat(url)
    jobs = await client.enqueue_many([echo.bind("a")] * 50)

    async def all_is_written():
        await client.enqueue(echo.bind("unserved").options(delay=3600))
        return len(await client.find(state="completed")) == len(jobs)

    await until(all_is_written)
    await until(lambda: last_heartbeat(url) > before)
    assert len(record.notes("started")) == CROWD


async def test_a_blocked_loop_keeps_its_lease(client, url):
    @actors.task
    async def block() -> None:
        began = time.time()
        while last_heartbeat(url) < began + 2 * lease:
            assert time.time() < began + 20, "the heartbeat has stopped"
            time.sleep(0.02)

    lease = 0.3
    async with actors.open_worker(client, [block], lease=lease):
        job = await client.enqueue(block.bind())
        await result(job)
    assert (await job.info()).errors == []


async def test_a_loop_that_makes_no_turn_for_too_long_gives_its_jobs_up(
    client, url, processes, monkeypatch
):
    monkeypatch.setattr("actors.worker.heartbeat.LONGEST_STALL", 0.2)

    @actors.task(retry=actors.Retry(attempts=1))
    async def block() -> None:
        deadline = time.monotonic() + 20
        while sql(url, "SELECT max(crashes) FROM actors_jobs") == [(0,)]:
            assert time.monotonic() < deadline, "nobody took the job"
            time.sleep(0.02)

    processes.worker(url, [echo], lease=0.3)  # It only rescues.
    await result(await client.enqueue(echo.bind("a")))
    async with actors.open_worker(client, [block], lease=0.3):
        job = await client.enqueue(block.bind())
        await result(job)
    assert (await job.info()).crashes == 1


async def test_a_worker_needs_none_of_trio_s_threads(client, url):
    release, limiter = threading.Event(), trio.to_thread.current_default_thread_limiter()

    @actors.task
    async def hog() -> None:
        await trio.to_thread.run_sync(release.wait)

    @actors.task
    def plain() -> str:
        return "ran"

    async with actors.open_worker(client, [hog, plain], lease=0.5):
        try:
            await client.enqueue_many([hog.bind()] * limiter.total_tokens)
            await until(lambda: not limiter.available_tokens)
            if url.startswith("postgresql"):
                others = "datname = current_database() AND pid <> pg_backend_pid()"
                sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
            before = last_heartbeat(url)
            assert await result(await client.enqueue(plain.bind())) == "ran"
            await until(lambda: last_heartbeat(url) > before)
        finally:
            release.set()
        await idle(client)


async def test_a_forked_child_holds_no_connection_of_a_killed_worker(
    postgres_url, record, processes
):
    theirs = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'doomed'"
    worker = processes.worker(f"{postgres_url}?application_name=doomed", [fork_and_stay])
    await until(
        lambda: sql(postgres_url, f"{theirs} AND query ~ '^SELECT CAST.txid_current_snapshot'")
    )
    first = last_heartbeat(postgres_url)
    await until(lambda: last_heartbeat(postgres_url) > first)  # So all its connections are made.
    async with actors.open_client(postgres_url) as client:
        await client.enqueue(fork_and_stay.bind(record))
    [note] = await record.wait("forked")
    try:
        assert sql(postgres_url, theirs)
        worker.kill()
        await until(lambda: not sql(postgres_url, theirs), 10)
    finally:
        os.kill(note.value, signal.SIGKILL)


def starve(watch):
    raise stand_in.Starved


@pytest.fixture
def starved(monkeypatch):
    """Every write to SQLite is made by the stand-in. Gives a function that finds its process."""

    monkeypatch.setattr(stand_in.StarvationWatch, "check", starve)
    others = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - others


async def test_the_stand_in_does_every_kind_of_write_and_ends_with_its_client(sqlite_url, starved):
    async def total(_: None, parts: actors.Children[str]) -> str:
        return "".join(await parts.results())

    @actors.task(finalize=total, max_concurrent=1, retry=actors.Retry(attempts=2, base=0))
    def parent() -> None:
        job = actors.current_job()
        if job.attempt == 1:
            raise OSError("once")
        job.spawn_children(map(echo.bind, "abc"))

    async with actors.open_client(sqlite_url, max_pending={"small": 1}) as client:
        keyed = echo.bind("a").options(unique_key="k", delay=3600, queue="small")
        job = await client.enqueue(keyed)
        assert (await client.enqueue(keyed)).duplicate
        with pytest.raises(actors.QueueFull):
            await client.enqueue(keyed.options(unique_key="other"))
        assert await job.cancel()
        async with actors.open_worker(client, [parent, echo]):
            assert await result(await client.enqueue(parent.bind())) == "abc"
            await result(await client.enqueue(echo.bind("a")))
            assert await job.replay()
            await reaches(job, "completed")
        assert len(starved()) == 1
    assert not starved()


async def test_the_stand_in_needs_none_of_the_user_s_classes(sqlite_url, starved):
    class Queue(enum.StrEnum):
        MAIL = "mail"

    class Level(enum.IntEnum):
        HIGH = 5

    call = echo.bind("a").options(queue=Queue.MAIL, priority=Level.HIGH)
    pressure = [actors.PressureSource(Queue.MAIL, lambda: 0.1)]
    async with actors.open_client(sqlite_url, max_pending={Queue.MAIL: Level.HIGH}) as client:
        job = await client.enqueue(call)
        async with actors.open_worker(client, [echo], concurrency=Level.HIGH, pressure=pressure):
            assert await result(job) == "a"
            await until(lambda: "mail" in str(sql(sqlite_url, "SELECT report FROM actors_workers")))


async def test_a_stand_in_that_was_killed_is_replaced(sqlite_url, starved):
    async with actors.open_client(sqlite_url) as client:
        [process] = starved()
        process.kill()
        await until(lambda: process.status() == psutil.STATUS_ZOMBIE)
        await client.enqueue(echo.bind("a"))
        assert len(await client.find()) == 1


async def test_beside_a_crowd_a_starved_writer_never_takes_the_lock(sqlite_url, monkeypatch):
    async with actors.open_client(sqlite_url) as client:
        statements = []
        client._store.driver._writer._connection.set_trace_callback(statements.append)
        monkeypatch.setattr(stand_in.StarvationWatch, "check", starve)
        monkeypatch.setattr(stand_in, "_CROWD", 1)
        monkeypatch.setattr(writer, "_RUN_SECONDS", -1)
        await client.enqueue(echo.bind("a"))
        assert "BEGIN IMMEDIATE" not in statements
        assert len(await client.find()) == 1
