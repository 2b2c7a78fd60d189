"""A step's own retries and timeout, and those of calls."""

import asyncio
import threading
import time

import pytest
import trio

import actors
from actors import Retry, Step
from actors.testing import run_job
from tests.support.waiting import reaches, result, until
from tests.workflows.flows import square
from tests.workflows.support import DAY, ONCE, children_of, started
from tests.workflows.test_errors import Work


async def test_the_handler_sees_only_the_last_try(autojump_clock, virtual):
    work = Work(charge=5)

    @actors.task
    async def flow():
        step = Step("charge", retry=Retry(attempts=3, base=DAY, cap=DAY))
        return await actors.current_job().step(step, work, "charge")

    async with started(virtual, flow) as job:
        await reaches(job, "waiting")
        assert "the next try of its step 'charge'" in await job.why()
        with pytest.raises(actors.JobFailed, match="charge"):
            await result(job, 3 * DAY)
        assert (len(work.runs), len((await job.info()).errors)) == (3, 1)
        await job.replay()
        assert await result(job, 3 * DAY) == "charge"
    assert len(work.runs) == 6


async def test_the_count_of_tries_survives_the_worker(client):
    work = Work(charge=9)

    async def charge():
        if len(work.runs) == 2 and not hung.is_set():
            hung.set()
            await trio.sleep_forever()
        await work("charge")

    @actors.task
    async def flow():
        try:
            await actors.current_job().step(Step("charge", Retry(attempts=4, base=0)), charge)
        except ConnectionError:
            return len(work.runs)

    hung = trio.Event()
    async with started(client, flow) as job:
        await hung.wait()
    async with actors.open_worker(client, [flow]):
        assert await result(job) == 4


@pytest.mark.parametrize("error", [actors.GiveUp("no"), KeyError("no")], ids=repr)
async def test_an_error_that_the_retry_does_not_cover_is_final(autojump_clock, error):
    tries = []

    async def fail():
        tries.append(1)
        raise error

    @actors.task
    async def flow():
        await actors.current_job().step(Step("s", Retry(on=(OSError,))), fail)

    with pytest.raises(actors.JobFailed, match="no"):
        await run_job(flow.bind())
    assert tries == [1]


SLOW = Step("slow", retry=Retry(attempts=2, base=0), timeout=0.05)


def _spin():
    while True:
        time.sleep(0.01)


async def _awaiting(job, function, *args):
    try:
        await job.step(SLOW, function, *args)
    except TimeoutError as error:
        return str(error)


def _blocking():
    try:
        actors.blocking.current_job().step(SLOW, _spin)
    except TimeoutError as error:
        return str(error)


@actors.task
async def on_trio():
    return await _awaiting(actors.current_job(), trio.sleep, DAY)


@actors.task(runs_in="asyncio")
async def on_asyncio():
    return await _awaiting(actors.aio.current_job(), asyncio.sleep, DAY)


@actors.task(runs_in="asyncio")
async def plain_from_asyncio():
    return await _awaiting(actors.aio.current_job(), _spin)


@actors.task
def in_thread():
    return _blocking()


@actors.task(runs_in="process")
def in_process():
    return _blocking()


async def test_a_step_times_out_in_every_place(sqlite_url):
    flows = [on_trio, on_asyncio, plain_from_asyncio, in_thread, in_process]
    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, flows, processes=1),
    ):
        for job in await client.enqueue_many(flow.bind() for flow in flows):
            assert await result(job) == "step 'slow' timed out after 0.05 s"
            assert (await job.steps())[0].error.attempt == 2


async def test_a_stuck_step_is_left_behind(sqlite_url):
    release = threading.Event()

    @actors.task(retry=ONCE)
    def flow():
        try:
            actors.blocking.current_job().step(Step("stuck", timeout=0.05), release.wait)
        except TimeoutError:
            return actors.blocking.current_job().step("next", str, "went on")

    async with actors.open_client(sqlite_url) as client, started(client, flow) as job:
        try:
            assert await result(job) == "went on"
        finally:
            release.set()


async def test_a_call_that_times_out_cancels_its_children(client):
    @actors.task
    async def flow():
        job = actors.current_job()
        calls = [square.bind(2), square.bind(3).options(delay=DAY)]
        try:
            await job.call_many("squares", calls, timeout=0.3)
        except TimeoutError:
            return await job.receive("go")

    async def have_ended():
        states = [child.state for child in await children_of(client, job)]
        return states[1:] == ["cancelled"]

    async with started(client, flow, square) as job:
        await until(have_ended)
        await job.signal("go", "late")
        assert await result(job) == "late"


async def test_a_call_can_return_its_failures(autojump_clock):
    @actors.task(retry=ONCE)
    async def invert(number: int) -> float:
        return 1 / number

    @actors.task(retry=ONCE)
    async def flow():
        job = actors.current_job()
        results = await job.call_many("c", map(invert.bind, [2, 0, 4]), return_exceptions=True)
        await job.sleep("s", 1)
        return [x.error.type if isinstance(x, actors.JobFailed) else x for x in results]

    assert await run_job(flow.bind(), [invert]) == [0.5, "ZeroDivisionError", 0.25]


async def test_a_call_that_is_refused_can_be_caught(client):
    held = square.bind(1).options(unique_key="k", delay=DAY)

    @actors.task(retry=ONCE)
    async def flow():
        try:
            await actors.current_job().call("c", held)
        except actors.DuplicateJob:
            await actors.current_job().sleep("s", 0.01)
            return "held"

    await client.enqueue(held)
    async with started(client, flow, square) as job:
        assert await result(job) == "held"


async def test_a_step_inside_a_step_is_kept_through_the_outer_ones_tries(autojump_clock):
    work = Work(second=2)

    async def outer():
        return [await work.step("first"), await work.step("second")]

    @actors.task(retry=ONCE)
    async def flow():
        return await actors.current_job().step(Step("outer", Retry(base=0)), outer)

    assert await run_job(flow.bind()) == ["first", "second"]
    assert work.runs == ["first", "second", "second", "second"]


async def test_a_try_can_pause_other_jobs(client):
    async def ask():
        raise actors.RetryAfter(DAY, pause="task")

    @actors.task
    async def flow():
        await actors.current_job().step(Step("ask", Retry(cap=DAY)), ask)

    async with started(client, flow) as job:
        await reaches(job, "waiting")
        other = await client.enqueue(flow.bind())
        assert "a handler asked to wait" in await other.why()


@pytest.mark.parametrize("own_error", [False, True])
async def test_one_replay_tries_every_failed_call_again(autojump_clock, virtual, own_error):
    outage = True

    @actors.task(retry=ONCE)
    async def fetch(number: int) -> int:
        if outage:
            raise ConnectionError
        return number

    @actors.task(retry=ONCE, runs_in="asyncio")
    async def flow():
        calls = (actors.aio.current_job().call(f"c{n}", fetch.bind(n)) for n in range(3))
        results = await asyncio.gather(*calls, return_exceptions=True)
        if errors := [each for each in results if isinstance(each, Exception)]:
            raise RuntimeError(len(errors)) if own_error else errors[0]
        return results

    async with started(virtual, flow, fetch) as job:
        await reaches(job, "dead")
        outage = False
        await job.replay()
        assert await result(job) == [0, 1, 2]


async def test_a_replay_keeps_a_timeout_that_another_branch_went_on_from(autojump_clock, virtual):
    @actors.task(retry=Retry(attempts=2))
    async def flow():
        async def listen():
            try:
                await job.receive("paid", timeout=60)
            except TimeoutError:
                expired.set()

        async def release():
            await expired.wait()
            await job.step("release", str)
            raise RuntimeError("a bug")

        job, expired = actors.current_job(), trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            nursery.start_soon(release)

    async with started(virtual, flow) as job:
        with pytest.raises(actors.JobFailed):
            await result(job, DAY)
    await job.replay()
    assert [step.state for step in await job.steps()] == ["failed", "done"]
