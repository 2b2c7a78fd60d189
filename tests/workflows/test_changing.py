"""Deploys while workflows wait, `patched`, and `Restart`."""

import asyncio

import pytest
import trio

import actors
from actors.testing import run_job
from tests.support.connections import sql
from tests.support.waiting import reaches, result, until
from tests.workflows.flows import square
from tests.workflows.support import DAY, ONCE, children_of, started, suspended_at
from tests.workflows.test_errors import Work


async def test_patched_is_false_only_for_jobs_that_had_passed_it(autojump_clock, virtual):
    def version(is_new):
        @actors.task(name="flow")
        async def flow():
            job = actors.current_job()
            await job.receive("first")
            checked = is_new and await job.patched("check") and await job.step("check", bool, 1)
            await job.receive("second")
            await job.sleep("s", 1)
            return [checked, await job.patched("check")]

        return flow

    old = version(False)
    early, late = await virtual.enqueue_many([old.bind(), old.bind()])
    await late.signal("first")
    async with actors.open_worker(virtual, [old]):
        await suspended_at(early, "first")
        await suspended_at(late, "second")
    await early.signal("first")
    async with actors.open_worker(virtual, [version(True)]):
        for job, expected in ((early, True), (late, False)):
            await job.signal("second")
            assert await result(job) == [expected, expected]


@pytest.mark.parametrize("dropped", "abc")
async def test_a_dropped_step_is_passed_over_beside_a_branch_at_work(
    autojump_clock, virtual, dropped
):
    work = Work()

    def version(names):
        async def tick():
            while True:
                await trio.sleep(1)

        @actors.task(name="flow")
        async def flow():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tick)
                for name in names:
                    await work.step(name)
                nursery.cancel_scope.cancel()
            await actors.current_job().receive("go")

        return flow

    async with started(virtual, version("abc")) as job:
        await suspended_at(job, "go")
    await job.signal("go")
    async with actors.open_worker(virtual, [version("abc".replace(dropped, ""))]):
        await result(job)
    assert work.runs == list("abc")


async def test_a_cancelled_entry_that_nothing_cancels_ends_the_job(autojump_clock, virtual):
    def version(seconds):
        @actors.task(name="flow")
        async def flow():
            with trio.move_on_after(seconds):
                await actors.current_job().step("slow", trio.sleep, DAY)
            await actors.current_job().receive("go")

        return flow

    async with started(virtual, version(1)) as job:
        await suspended_at(job, "go")
    await job.signal("go")
    async with actors.open_worker(virtual, [version(float("inf"))]):
        with pytest.raises(actors.JobFailed, match="step 'slow': an earlier run cancelled it"):
            await result(job)


async def test_a_receive_that_was_dropped_takes_no_signal(autojump_clock, virtual):
    def version(names):
        @actors.task(name="flow")
        async def flow():
            return list(await actors.current_job().receive_any(names))

        return flow

    async with started(virtual, version(["yes"])) as job:
        await suspended_at(job, "yes")
    await job.signal("yes", 1)
    async with actors.open_worker(virtual, [version(["yes", "no"])]):
        assert await result(job) == ["yes", 1]


def _converse(job, task, heard, keys):
    keys = [*keys, job.idempotency_key("reply")]
    job.on_abort("undo", square.bind(1))
    for _ in range(2):
        if (message := job.receive("message")) is None:
            return [heard, len(set(keys))]
        heard = [*heard, job.step(f"reply-{message}", str, message)]
    try:
        raise actors.Restart(task.bind(heard, keys))
    except Exception:
        return ["swallowed"]


@actors.task
def talk_in_thread(heard: list[str], keys: list[str]) -> list:
    return _converse(actors.blocking.current_job(), talk_in_thread, heard, keys)


@actors.task(runs_in="process")
def talk_in_process(heard: list[str], keys: list[str]) -> list:
    return _converse(actors.blocking.current_job(), talk_in_process, heard, keys)


@pytest.mark.parametrize("talk", [talk_in_thread, talk_in_process], ids=["thread", "process"])
async def test_a_restart_keeps_the_job_and_its_unread_signals(client, url, talk):
    call = talk.bind([], []).options(unique_key="chat", key="acme")
    job = await client.enqueue(call)
    for message in range(5):
        await job.signal("message", message, unique_key="first" if message == 0 else None)
    async with actors.open_worker(client, [talk, square], processes=1):
        await until(lambda: sql(url, "SELECT 1 FROM actors_steps WHERE name = 'reply-4'"))
        assert (await client.enqueue(call)).id == job.id
        assert not await job.signal("message", 0, unique_key="first")
        await job.signal("message")
        assert await result(job) == [list("01234"), 3]
    info = await job.info()
    assert (info.key, info.errors, len(info.steps)) == ("acme", [], 4)
    assert await children_of(client, job) == []


async def test_a_restart_from_a_branch_may_be_delayed(autojump_clock):
    @actors.task(runs_in="asyncio", retry=ONCE)
    async def count(left: int) -> str:
        async def again():
            raise actors.Restart(count.bind(left - 1).options(delay=60))

        async with asyncio.TaskGroup() as group:
            if left:
                group.create_task(again())
        return "done"

    assert await run_job(count.bind(3)) == "done"
    assert 180 <= trio.current_time() < 181


@pytest.mark.parametrize("wrong", ["task", "queue"])
async def test_a_restart_as_something_else_is_refused(autojump_clock, virtual, wrong):
    @actors.task
    async def flow():
        raise actors.Restart(square.bind(1) if wrong == "task" else flow.bind().options(queue="b"))

    async with started(virtual, flow) as job:
        [error] = (await reaches(job, "dead")).errors
    assert wrong in error.message
