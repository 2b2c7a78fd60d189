"""A step that is a plain function is stopped as a `def` handler is. The tests move the clock."""

import threading

import pytest
import trio

import actors
from tests.support.stage import ONCE
from tests.worker import test_thread_timeouts
from tests.worker.test_thread_timeouts import TIMEOUT, really

ASYNC_PLACES = ["trio", "asyncio"]

rig = test_thread_timeouts.rig


def use_workflow(rig, place):
    """Make the rig's task a workflow, which would shrug off any failure of its one step."""

    def in_thread() -> str:
        try:
            return actors.blocking.current_job().step("act", rig.handle)
        except Exception:
            return "shrugged"

    async def on_loop() -> str:
        job = actors.aio.current_job() if place == "asyncio" else actors.current_job()
        try:
            return await job.step("act", rig.handle)
        except Exception:
            return "shrugged"

    options = {"runs_in": place} if place == "asyncio" else {}
    function = in_thread if place == "thread" else on_loop
    rig.task = actors.task(function, name="flow", timeout=TIMEOUT, retry=ONCE, **options)


@pytest.mark.parametrize("place", ["thread", *ASYNC_PLACES])
async def test_a_timeout_interrupts_it_and_again_if_it_carries_on(mock_clock, rig, place):
    def carry_on():
        try:
            rig.spin()
        except BaseException:
            try:
                swallowed.set()
                rig.spin()
            finally:
                ended.set()

    swallowed, ended = threading.Event(), threading.Event()
    use_workflow(rig, place)
    async with rig.worker():
        try:
            job = await rig.start(carry_on)
            await rig.advance(TIMEOUT, 1)
            assert await trio.to_thread.run_sync(swallowed.wait, 5)
            await rig.advance(1)
            error = await rig.assert_times_out(job)
            await rig.advance(5)
            assert await trio.to_thread.run_sync(ended.wait, 5)
        finally:
            rig.over = True
    assert place == "asyncio" or "in spin" in error.traceback
    assert (await job.info()).steps == []


@pytest.mark.parametrize("place", ASYNC_PLACES)
async def test_a_shutdown_abandons_it_and_does_not_hand_its_job_back(mock_clock, rig, place):
    async def work(task_status):
        async with rig.worker():
            task_status.started(await rig.start(rig.spin, timeout=None))
        left.set()

    async def has_left():
        mock_clock.jump(0.1)
        return left.is_set()

    left = trio.Event()
    use_workflow(rig, place)
    async with trio.open_nursery() as nursery:
        try:
            job = await nursery.start(work)
            await really(has_left)
            assert (await job.info()).state == "running"
        finally:
            rig.over = True


@pytest.mark.parametrize("place", ASYNC_PLACES)
async def test_one_that_returns_before_it_is_interrupted_is_stored(mock_clock, rig, place):
    use_workflow(rig, place)
    async with rig.worker():
        job = await rig.start(rig.spin)
        await rig.advance(TIMEOUT, 0.1)
        rig.over = True
        assert [step.name for step in (await rig.end_of(job)).steps] == ["act"]
