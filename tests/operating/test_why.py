"""`job.why()` names what a job waits for."""

from datetime import timedelta

import pytest
import trio

import actors
from tests.support.stage import ONCE
from tests.support.waiting import until


async def why_once(job, text):
    async def says_so():
        return text in await job.why()

    await until(says_so)
    return await job.why()


async def test_jobs_that_are_not_pending(client, stage):
    work, fragile = stage.task(retry=actors.Retry(base=3600)), stage.task("fragile", retry=ONCE)
    stage.hold("child")
    stage.spawn("parent", work.bind("child"))
    stage.fail("retry", error=actors.RetryAfter(600))
    stage.fail("snooze", error=actors.Snooze(600))
    stage.fail("dead")
    delayed = await client.enqueue(work.bind("x").options(delay=7200))
    blocked = await client.enqueue(work.bind("x").options(depends_on=[delayed]))
    retry, snooze, parent = await client.enqueue_many(map(work.bind, ["retry", "snooze", "parent"]))
    dead = await client.enqueue(fragile.bind("dead"))
    assert "UTC (in 120 min)" in await why_once(delayed, "It is delayed until")
    assert await blocked.why() == f"It waits for its dependency: job {delayed.id} (scheduled)."
    async with stage.worker(client):
        await why_once(retry, "in backoff, and its retry is due at")
        await why_once(snooze, "snoozing until")
        await why_once(dead, "it is dead")
        await stage.starts("child")
        [child] = await client.find(parent=parent)
        assert await parent.why() == f"It waits for its child: job {child.id} (running)."
        assert "running on worker" in await client.job(child.id).why()
    with pytest.raises(actors.JobNotFound):
        await client.job(999).why()


async def test_a_workflows_waits(autojump_clock, virtual):
    @actors.task
    async def order() -> None:
        job = actors.current_job()
        await job.receive("approval", timeout=timedelta(days=3))
        await job.sleep("cooling-off", timedelta(days=1))

    job = await virtual.enqueue(order.bind())
    async with actors.open_worker(virtual, [order]):
        await trio.sleep(1)
        assert "the signal 'approval' until 2030-01-04 00:00:00 UTC" in await job.why()
        await job.signal("approval")
        await trio.sleep(1)
        assert "sleep 'cooling-off', which lasts until 2030-01-02" in await job.why()


async def test_pending_jobs(autojump_clock, virtual, stage):
    tokens = actors.Limit("tokens", rate="100/m")
    costly, local = stage.task(limits=[tokens]), stage.task("local", max_in_flight=1)
    stage.hold("local")
    _, large = await virtual.enqueue_many(
        costly.bind("x").options(cost={tokens: n}) for n in (1, 100)
    )
    _, second = await virtual.enqueue_many([local.bind("local")] * 2)
    await virtual.pause(key="k")
    paused = await virtual.enqueue(local.bind("x").options(key="k"))
    assert "waits for a worker for queue 'default', task 'work'" in await large.why()
    async with stage.worker(virtual):
        await trio.sleep(1)
        assert await large.why() == (
            "It is held by limit 'tokens' (rate 100/m), "
            "at least until 2030-01-01 00:01:00 UTC (in 59 s)."
        )
        assert "max_in_flight" in await second.why()
        assert await paused.why() == "It is held by the pause of key 'k', until that is resumed."
