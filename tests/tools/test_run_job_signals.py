"""`run_job(signals=)`."""

import pytest
import trio

import actors
import actors.testing.blocking


def test_signals_are_sent_in_order_as_the_workflow_waits_for_them():
    @actors.task
    async def review() -> list:
        job, heard = actors.current_job(), []
        while not heard or heard[-1][0] != "approve":
            heard.append(await job.receive_any(["approve", "comment"], timeout=60))
        with pytest.raises(TimeoutError):
            await job.receive("comment", timeout=60)
        return [value for _, value in heard]

    signals = [("comment", 1), ("comment", 2), ("unwanted", 0), ("approve", 3)]
    assert actors.testing.blocking.run_job(review.bind(), signals=signals) == [1, 2, 3]


async def test_a_signal_reaches_a_child_and_a_run_that_stays_at_work(autojump_clock):
    @actors.task
    async def child() -> str:
        return await actors.current_job().receive("second", str)

    @actors.task
    async def parent() -> str:
        job = actors.current_job()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(job.step, "busy", trio.sleep_forever)
            first = await job.receive("first", str)
            nursery.cancel_scope.cancel()
        return first + await job.call("child", child.bind())

    signals = [("second", "b"), ("first", "a")]
    assert await actors.testing.run_job(parent.bind(), [child], signals=signals) == "ab"
    with pytest.raises(actors.ConfigError, match=r"signals=\[\('second', value\)\]"):
        await actors.testing.run_job(parent.bind(), [child], signals=signals[1:])
    with pytest.raises(actors.ConfigError, match="give pairs"):
        await actors.testing.run_job(parent.bind(), signals={"first": "a"})
