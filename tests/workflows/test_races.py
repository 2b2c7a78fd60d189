"""Several waits at once, and what later runs make of them."""

import asyncio
import concurrent.futures
import contextlib
import functools
import gc

import pytest
import trio

import actors
from actors.testing import run_job
from tests.support.waiting import reaches, result
from tests.workflows.flows import square
from tests.workflows.support import DAY, ONCE, children_of, started, suspended_at


async def race_on_trio(**waits):
    winners = []

    async def run(name):
        await waits[name]()
        winners.append(name)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for name in waits:
            nursery.start_soon(run, name)
    return winners


async def race_on_asyncio(**waits):
    tasks = {asyncio.ensure_future(wait()): name for name, wait in waits.items()}
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
    return [tasks[task] for task in done]


both_loops = pytest.mark.parametrize(
    ("task", "current_job", "race"),
    [
        (actors.task(retry=ONCE), actors.current_job, race_on_trio),
        (actors.task(retry=ONCE, runs_in="asyncio"), actors.aio.current_job, race_on_asyncio),
    ],
    ids=["trio", "asyncio"],
)


@both_loops
@pytest.mark.parametrize("winner", ["timer", "signal"])
async def test_a_race_has_one_winner_on_every_run(
    autojump_clock, virtual, task, current_job, race, winner
):
    seen = []

    @task
    async def flow():
        job = current_job()
        seen.extend(await race(timer=lambda: job.sleep("t", 60), signal=lambda: job.receive("go")))
        for n in range(8):
            await job.sleep(f"later-{n}", 60)

    async with started(virtual, flow) as job:
        await trio.sleep(30 if winner == "signal" else 90)
        await job.signal("go")
        await result(job, DAY)
    assert seen == [winner] * 9


@both_loops
@pytest.mark.parametrize("sent_early", [True, False])
async def test_races_in_a_loop_lose_no_signal(
    autojump_clock, virtual, task, current_job, race, sent_early
):
    runs = []

    @task
    async def flow():
        job, winners = current_job(), []
        for _ in range(6):
            winners += await race(a=lambda: job.receive("a"), b=lambda: job.receive("b"))
        runs.append(winners)
        for n in range(4):
            await job.sleep(f"later-{n}", 1)

    async with started(virtual, flow) as job:
        for name in "abbaab":
            await job.signal(name)
            if not sent_early:
                await trio.sleep(1)
        await result(job)
    assert sorted(runs[0]) == list("aaabbb")
    assert runs == [runs[0] if sent_early else list("abbaab")] * 5


@both_loops
async def test_a_call_that_ended_first_wins_though_no_worker_saw_it(
    autojump_clock, virtual, task, current_job, race
):
    @task
    async def flow():
        job = current_job()
        return await race(
            timer=lambda: job.sleep("t", 60), call=lambda: job.call("c", square.bind(2))
        )

    async with started(virtual, flow) as job:
        await suspended_at(job, "c")
    async with actors.open_worker(virtual, [square]):
        await trio.sleep(120)
    async with actors.open_worker(virtual, [flow]):
        assert await result(job) == ["call"]


@pytest.mark.parametrize("then", ["returns", "waits", "restarts"])
async def test_a_child_that_loses_a_race_is_cancelled(client, then):
    @actors.task
    async def flow(has_raced: bool = False):
        job = actors.current_job()
        slow = square.bind(2).options(delay=DAY)
        if not has_raced:
            await race_on_trio(call=lambda: job.call("c", slow), go=lambda: job.receive("go"))
            if then == "restarts":
                raise actors.Restart(flow.bind(True))
        if then != "returns":
            await job.receive("end")

    async with started(client, flow, square) as job:
        await suspended_at(job, "c")
        await job.signal("go")
        [child] = await children_of(client, job)
        await reaches(client.job(child.id), "cancelled")
        await job.signal("end")
        await result(job)


async def test_a_child_outlives_an_attempt_that_is_retried(autojump_clock):
    async def fail_once():
        if actors.current_job().attempt == 1:
            raise ConnectionError

    @actors.task
    async def flow():
        job = actors.current_job()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(job.call, "c", square.bind(2).options(delay=DAY))
            await trio.sleep(1)
            await job.step("s", fail_once)

    await run_job(flow.bind(), [square])


async def test_a_wait_that_is_left_behind_ends_quietly(autojump_clock, virtual, caplog):
    @actors.task(runs_in="asyncio")
    async def flow():
        job = actors.aio.current_job()
        stop = asyncio.create_task(job.receive("stop"))
        await job.sleep("s", 1)
        return stop.done()

    async with started(virtual, flow) as job:
        assert await result(job) is False
    gc.collect()
    assert not caplog.records


async def test_a_branch_that_is_slow_to_begin_its_wait_is_in_the_race(sqlite_url):
    @actors.task
    async def flow():
        job = actors.current_job()

        async def late():
            await trio.sleep(0.02)
            await job.sleep("timer", 0.01)

        return await race_on_trio(never=lambda: job.receive("never"), late=late)

    async with actors.open_client(sqlite_url) as client, started(client, flow) as job:
        assert await result(job) == ["late"]


async def test_branches_in_a_nursery_sleep_side_by_side(autojump_clock):
    ran = []

    async def note(n: int) -> None:
        ran.append(n)

    async def branch(n):
        job = actors.current_job()
        await job.step(f"before-{n}", note, n)
        await job.sleep(f"sleep-{n}", 60 + n % 3)
        await job.step(f"after-{n}", note, -n)

    @actors.task
    async def flow():
        async with trio.open_nursery() as nursery:
            for n in range(1, 31):
                nursery.start_soon(branch, n)

    await run_job(flow.bind())
    assert sorted(ran) == [n for n in range(-30, 31) if n]
    assert 62 <= trio.current_time() < 63


async def in_task_group(*waits):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(wait) for wait in waits]
    return [task.result() for task in tasks]


def swallowing(*waits):
    return asyncio.gather(*waits, return_exceptions=True)


async def one_by_one(*waits):
    return [await task for task in list(map(asyncio.create_task, waits))]


@pytest.mark.parametrize("gather", [asyncio.gather, in_task_group, swallowing, one_by_one])
async def test_asyncio_waits_for_several_things(autojump_clock, virtual, gather, caplog):
    @actors.task(runs_in="asyncio", retry=ONCE)
    async def flow():
        job = actors.aio.current_job()
        return await gather(job.sleep("s", 60), job.receive("go"), job.call("c", square.bind(3)))

    async with started(virtual, flow, square) as job:
        await trio.sleep(30)
        assert sorted(step.name for step in (await job.info()).steps) == ["c", "go", "s"]
        await job.signal("go", 1)
        assert await result(job, 31) == [None, 1, 9]
    gc.collect(0)
    assert not caplog.records


async def test_threads_wait_for_several_things(autojump_clock, virtual):
    @actors.task(retry=ONCE)
    def flow():
        job = actors.blocking.current_job()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            waits = [pool.submit(job.sleep, f"s{n}", 60) for n in range(3)]
            waits.append(pool.submit(job.call, "c", square.bind(3)))
        return [each.result() for each in waits]

    async with started(virtual, flow, square) as job:
        assert await result(job, 100) == [None, None, None, 9]


async def test_a_suspension_lets_running_steps_finish(autojump_clock):
    ran = []

    async def slow() -> None:
        ran.append("began")
        await trio.sleep(5)
        ran.append("ended")

    @actors.task
    async def flow():
        job = actors.current_job()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(job.sleep, "sleep", 60)
            nursery.start_soon(job.step, "slow", slow)

    await run_job(flow.bind())
    assert ran == ["began", "ended"]


@both_loops
@pytest.mark.parametrize("turns", range(12))
async def test_a_step_cancelled_at_any_moment_lets_the_job_suspend(
    autojump_clock, virtual, task, current_job, race, turns
):
    sleep = trio.sleep if race is race_on_trio else asyncio.sleep

    async def dawdle():
        for _ in range(turns):
            await sleep(0)

    @task
    async def flow():
        job = current_job()
        await race(step=lambda: job.step("step", sleep, 0), other=dawdle)
        await job.receive("go")

    async with started(virtual, flow) as job:
        await suspended_at(job, "go")


async def test_two_receives_at_once_cannot_share_a_name(autojump_clock):
    @actors.task
    async def flow():
        job = actors.current_job()
        await race_on_trio(a=lambda: job.receive("a"), b=lambda: job.receive_any(["a", "b"]))

    with pytest.raises(actors.JobFailed, match="two receives are waiting for 'a'"):
        await run_job(flow.bind())


@pytest.mark.parametrize(("seconds", "winner"), [(5, "step"), (100, "timer")])
async def test_a_step_can_race_a_wait(autojump_clock, seconds, winner):
    seen = []

    @actors.task(retry=ONCE, timeout=None)
    async def flow():
        job = actors.current_job()
        winners = await race_on_trio(
            step=lambda: job.step("work", trio.sleep, seconds), timer=lambda: job.sleep("t", 10)
        )
        seen.extend(winners)
        for n in range(12):
            await job.sleep(f"later-{n}", 10)

    await run_job(flow.bind())
    assert seen == [winner] * 13


async def nested_on_trio(job, work):
    with trio.move_on_after(10):
        await job.step("first", trio.sleep, 8)
        with trio.move_on_after(5):
            await work()
        return "the step timed out"
    return "all timed out"


async def nested_on_asyncio(job, work):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(10):
            await job.step("first", asyncio.sleep, 8)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(5):
                    await work()
            return "the step timed out"
    return "all timed out"


async def nested_across_tasks(job, work):
    async def branch():
        await job.step("first", asyncio.sleep, 8)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(work(), 5)
        verdicts.append("the step timed out")

    verdicts = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(10), asyncio.TaskGroup() as group:
            group.create_task(branch())
    return verdicts[0] if verdicts else "all timed out"


@pytest.mark.parametrize("entry", ["step", "receive"])
@pytest.mark.parametrize("nested", [nested_on_trio, nested_on_asyncio, nested_across_tasks])
async def test_of_nested_timeouts_the_same_one_fires_on_every_run(autojump_clock, nested, entry):
    """A stored step takes no time, so on a later run the inner one is due first."""
    is_trio, verdicts = nested is nested_on_trio, []

    @actors.task(retry=ONCE, **({} if is_trio else {"runs_in": "asyncio"}))
    async def flow():
        job = (actors if is_trio else actors.aio).current_job()
        step = functools.partial(job.step, "slow", (trio if is_trio else asyncio).sleep, DAY)
        receive = functools.partial(job.receive, "never")
        verdicts.append(await nested(job, step if entry == "step" else receive))
        await job.sleep("one", 1)
        await job.sleep("two", 1)

    await run_job(flow.bind())
    assert verdicts == ["all timed out"] * 3
