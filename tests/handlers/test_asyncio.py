"""`runs_in="asyncio"`: handlers on one asyncio loop, beside the worker's trio loop."""

import asyncio
import contextvars
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
import trio
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import actors
from actors.testing import open_test_client, run_job
from tests.handlers.jobs import ONCE, Greeting, double
from tests.support.waiting import reaches, result, until

on_asyncio = actors.task(runs_in="asyncio", retry=ONCE)


async def test_jobs_share_an_engine_and_enqueue_in_its_transactions(client, url):
    spelt = url.replace("://", "+asyncpg://") if "://" in url else f"sqlite+aiosqlite:///{url}"
    engine, loops = create_async_engine(spelt, pool_size=2, max_overflow=0), set()

    @on_asyncio
    async def query(number: int) -> int:
        loops.add(asyncio.get_running_loop())
        own = actors.aio.current_job().client
        async with AsyncSession(engine) as session, session.begin():
            job = await own.enqueue(double.bind(number), connection=session)
            base = await session.scalar(sqlalchemy.text("SELECT 100"))
        return base + await job.result()

    @on_asyncio
    async def dispose() -> None:
        await engine.dispose()

    async with actors.open_worker(client, [query, dispose, double], concurrency=4):
        jobs = await client.enqueue_many(query.bind(n) for n in range(8))
        assert [await result(job) for job in jobs] == [100 + 2 * n for n in range(8)]
        await result(await client.enqueue(dispose.bind()))
    assert len(loops) == 1


@pytest.mark.parametrize("how", ["timeout", "cancel", "shutdown"])
async def test_a_stop_arrives_as_cancelled_error_and_cleaning_up_may_wait(how, autojump_clock):
    steps = []

    @on_asyncio
    async def hang() -> None:
        try:
            steps.append("began")
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(2)
            steps.append("cleaned up")
            raise

    async with open_test_client() as client:
        job = await client.enqueue(hang.bind().options(timeout=5 if how == "timeout" else None))
        async with actors.open_worker(client, [hang], grace=0):
            await until(lambda: steps)
            if how == "cancel":
                await job.cancel()
                await reaches(job, "cancelled")
            elif how == "timeout":
                [error] = (await reaches(job, "dead")).errors
                assert error.type == "TimeoutError"
                assert "asyncio.Event().wait()" in error.traceback
        assert steps == ["began", "cleaned up"]
        assert how != "shutdown" or (await job.info()).state == "pending"


async def test_a_handler_that_swallows_a_cancel_gets_another(autojump_clock):
    @actors.task(runs_in="asyncio", retry=ONCE, timeout=1)
    async def stubborn() -> None:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    with pytest.raises(actors.JobFailed, match="TimeoutError"):
        await run_job(stubborn.bind())


async def test_nothing_that_a_handler_does_stops_the_loop(caplog):
    async def leave():
        raise SystemExit

    @on_asyncio
    async def misbehave(how: str) -> None:
        loop = asyncio.get_running_loop()
        if how == "callback":
            loop.call_soon(lambda: 1 / 0)
            await asyncio.sleep(0)
            raise KeyboardInterrupt
        task = asyncio.create_task(leave())
        if how == "cancelled":
            task.cancel()
        await task

    expected = {"callback": "KeyboardInterrupt", "cancelled": "RuntimeError", "exit": "SystemExit"}
    async with open_test_client() as client, actors.open_worker(client, [misbehave]):
        for how, kind in expected.items():
            job = await client.enqueue(misbehave.bind(how))
            assert (await reaches(job, "dead")).errors[0].type == kind
    assert "ZeroDivisionError" in caplog.text


async def test_the_loop_has_executors_and_subprocesses():
    @on_asyncio
    async def use() -> list[int]:
        loop, fired = asyncio.get_running_loop(), asyncio.Event()
        loop.call_later(-1, fired.set)
        await fired.wait()
        program = await asyncio.create_subprocess_exec("false")
        with ThreadPoolExecutor() as executor:
            own = await loop.run_in_executor(executor, abs, -2)
        return [await program.wait(), own, await asyncio.to_thread(abs, -3)]

    assert await run_job(use.bind()) == [1, 2, 3]


async def test_middleware_state_progress_and_children_work():
    tenant = contextvars.ContextVar("tenant")

    async def set_tenant(job, call_next):
        tenant.set(f"tenant {job.id}")
        await call_next()

    async def report(text: str, children: actors.aio.Children[int]) -> str:
        await asyncio.sleep(0)
        return f"{text}: {await children.results()}"

    @actors.task(runs_in="asyncio", finalize=report)
    async def parent() -> str:
        job = actors.aio.current_job()
        job.progress(1, 2)
        actors.current_job().spawn_children(double.bind(n) for n in (1, 2))
        return f"{job.state(Greeting).text}, {tenant.get()}"

    options = {"middleware": [set_tenant], "state": [Greeting("hello")]}
    async with (
        open_test_client() as client,
        actors.open_worker(client, [parent, double], **options),
    ):
        job = await client.enqueue(parent.bind())
        assert await result(job) == f"hello, tenant {job.id}: [2, 4]"
        assert (await job.info()).progress.total == 2


async def test_the_wrong_style_of_client_names_the_right_one():
    @on_asyncio
    async def mistaken() -> None:
        await actors.current_job().client.enqueue(double.bind(1))

    with pytest.raises(actors.JobFailed, match=r"actors\.aio\.current_job\(\)\.client"):
        await run_job(mistaken.bind())


async def test_sleeps_follow_a_virtual_clock(autojump_clock):
    @on_asyncio
    async def nap() -> None:
        await asyncio.sleep(3600)

    await run_job(nap.bind())
    assert trio.current_time() >= 3600


def test_a_loop_that_the_program_has_opened_is_the_one_used(tmp_path):
    """In a process of its own, since the whole of trio-asyncio patches asyncio."""
    program = """
        import asyncio, trio, actors
        from actors import trio_asyncio

        @actors.task(name="check", runs_in="asyncio", timeout=30)
        async def check() -> bool:
            job = actors.aio.current_job()
            await job.client.job(job.id).info()
            return asyncio.get_running_loop() is job.state(asyncio.AbstractEventLoop)

        async def main():
            async with (
                trio_asyncio.open_loop() as loop,
                actors.open_client("jobs.db") as client,
                actors.open_worker(client, [check], state=[loop]),
            ):
                assert await (await client.enqueue(check.bind())).result()

        trio.run(main)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
