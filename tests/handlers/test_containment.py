"""What goes wrong in a child process stays there."""

import ctypes
import os
import signal
import time

import cattrs
import pytest

import actors
from actors.worker.processes import runner, wire
from tests.support.stage import ONCE
from tests.support.waiting import result, until

MEGABYTE = 2**20
in_process = actors.task(runs_in="process", retry=ONCE)

if flag := os.environ.get("DIE_IN_IMPORTS"):
    try:
        os.unlink(flag)
        os.kill(os.getpid(), signal.SIGKILL)
    except FileNotFoundError:
        pass


@in_process
def overflow(how: str) -> list[str]:
    job, text = actors.current_job(), "x" * (40 * MEGABYTE)
    if how == "error":
        raise OSError(text)
    if how == "log":
        job.logger.warning(text)
    if how == "child":
        job.spawn_child(overflow.bind(how=text))
    if how == "item":
        job.emit(text)
    if how == "step":
        actors.blocking.current_job().step("large", lambda: text)
    return {"result": [text], "repeats": [text[:MEGABYTE]] * 40}.get(how, [])


@in_process
def fork_in_c_and_die(flag: str) -> str:
    if os.path.exists(flag):
        return "survived"
    open(flag, "x").close()
    if ctypes.CDLL(None).fork() == 0:
        time.sleep(60)
    os.kill(os.getpid(), signal.SIGKILL)


@in_process
def report_and_wait() -> None:
    actors.current_job().progress(os.getpid())
    time.sleep(60)


@pytest.fixture
async def local(sqlite_url):
    async with actors.open_client(sqlite_url) as client:
        yield client


@pytest.mark.parametrize("converter", [None, cattrs.Converter()], ids=["plain", "converter"])
async def test_nothing_oversize_reaches_the_worker(sqlite_url, monkeypatch, converter):
    def take(connection):
        if message := real_take(connection):
            sizes.append(len(message.body))
        return message

    sizes, real_take = [], wire.Connection._take
    monkeypatch.setattr(wire.Connection, "_take", take)
    expected = {how: ["PayloadError"] for how in ("result", "child", "item", "step")}
    expected |= {"error": ["OSError"], "log": []}
    async with (
        actors.open_client(sqlite_url, converter=converter) as client,
        actors.open_worker(client, [overflow], processes=1),
    ):
        if not converter:
            monkeypatch.setattr(client._codec, "write_result", lambda *_: "[]")
            expected["repeats"] = ["PayloadError"]
        for how, errors in expected.items():
            job = await client.enqueue(overflow.bind(how))
            await client.wait_idle()
            assert [error.type for error in (await job.info()).errors] == errors, how
            assert max(sizes) < 8 * MEGABYTE, how


async def test_a_fork_in_c_hides_no_death(local, tmp_path):
    async with actors.open_worker(local, [fork_in_c_and_die], processes=1):
        job = await local.enqueue(fork_in_c_and_die.bind(str(tmp_path / "flag")))
        assert await result(job) == "survived"
    assert (await job.info()).crashes == 1


async def pid_of(job):
    async def reported():
        return (await job.info()).progress

    return int((await until(reported)).done)


async def test_a_death_in_its_imports_costs_the_next_job_nothing(local, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_SECONDS_BETWEEN_STARTS", 0)
    monkeypatch.setenv("DIE_IN_IMPORTS", str(flag := tmp_path / "flag"))
    async with actors.open_worker(local, [report_and_wait, overflow], processes=1):
        await pid_of(first := await local.enqueue(report_and_wait.bind()))
        job = await local.enqueue(overflow.bind("nothing"))
        flag.touch()
        await first.cancel()
        await result(job)
    info = await job.info()
    assert (flag.exists(), info.attempts, info.crashes) == (False, 1, 0)


async def test_a_kill_during_a_drain_is_no_crash(local):
    async with actors.open_worker(local, [report_and_wait], processes=1) as worker:
        child = await pid_of(job := await local.enqueue(report_and_wait.bind()))
        await local.drain_worker(worker.id)
        await until(lambda: worker.draining)
        os.kill(child, signal.SIGKILL)
        await worker.wait_stopped()
    info = await job.info()
    assert (info.state, info.crashes) == ("pending", 0)
