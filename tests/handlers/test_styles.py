"""The three calling styles, of a job's context and of `run_job`."""

import asyncio
import os
import threading
import traceback

import pytest
import trio
import uvloop

import actors
import actors.testing
from tests.handlers import jobs
from tests.support.waiting import result


def test_the_contexts_have_the_same_members():
    kinds = actors.JobContext, actors.aio.JobContext, actors.blocking.JobContext
    first, *rest = [{name for name in dir(kind) if name[0] != "_"} for kind in kinds]
    assert rest == [first, first]
    assert {"client", "progress", "state", "spawn_child"} <= first


async def test_a_plain_finalize_runs_in_a_thread_with_blocking_children():
    def add_up(_, children: actors.blocking.Children[int]) -> int:
        assert threading.current_thread() is not threading.main_thread()
        return sum(child.result for child in children) + sum(children.results())

    @actors.task(finalize=add_up, retry=jobs.ONCE)
    async def parent() -> None:
        actors.current_job().spawn_children(jobs.double.bind(n) for n in range(4))

    assert await actors.testing.run_job(parent.bind(), [jobs.double]) == 24


async def test_a_timeout_ends_a_threads_blocking_wait(sqlite_url):
    @actors.task(timeout=0.01, retry=jobs.ONCE)
    def wait_in_vain() -> None:
        actors.blocking.current_job().client.enqueue(jobs.double.bind(1)).result()

    async with actors.open_client(sqlite_url) as client, actors.open_worker(client, [wait_in_vain]):
        with pytest.raises(actors.JobFailed, match="TimeoutError"):
            await result(await client.enqueue(wait_in_vain.bind()), patience=10)


@actors.task(runs_in="asyncio", retry=actors.Retry(base=3600))
async def second_try(number: int) -> int:
    job = actors.aio.current_job()
    if job.attempt == 1:
        raise ConnectionError
    return await (await job.client.enqueue(jobs.double.bind(number))).result()


def test_run_job_blocks_in_a_plain_test():
    assert actors.testing.blocking.run_job(second_try.bind(2), [jobs.double]) == 4
    with pytest.raises(actors.JobFailed) as failure:
        actors.testing.blocking.run_job(jobs.fail.bind("awkward"))
    assert isinstance(failure.value.__cause__, jobs.Awkward)
    assert "raise errors[how]" in "".join(traceback.format_exception(failure.value.__cause__))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_run_job_runs_asyncio_handlers_on_the_tests_own_loop(run):
    run_job = actors.testing.aio.run_job

    @actors.task(runs_in="asyncio")
    async def take() -> str:
        return await actors.aio.current_job().state(asyncio.Future)

    async def main():
        future = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_later(0.01, future.set_result, "ours")
        together = run_job(take.bind(), state=[future]), run_job(second_try.bind(2), [jobs.double])
        assert await asyncio.gather(*together) == ["ours", 4]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run_job(take.bind(), state=[asyncio.Future()]), 0.05)
        assert await run_job(jobs.pid.bind()) != os.getpid()
        with pytest.raises(actors.ConfigError, match=r"await actors\.testing\.aio\.run_job"):
            await actors.testing.run_job(take.bind())

    run(main())


async def test_a_virtual_clock_waits_for_a_child(autojump_clock):
    with trio.fail_after(5):
        assert await actors.testing.run_job(jobs.pid.bind().options(timeout=1)) != os.getpid()
    with pytest.raises(actors.ConfigError, match=r"await actors\.testing\.run_job"):
        actors.testing.blocking.run_job(jobs.pid.bind())
