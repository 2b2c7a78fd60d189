"""Bringing a job's start forward: `run_now`, and the `max_delay` of a debounce."""

from datetime import timedelta

import pytest
import trio

import actors
from tests.support.stage import START, states
from tests.support.waiting import reaches, result


async def test_run_now_ends_a_delay_and_a_backoff(client, stage):
    stage.fail("x", error=actors.RetryAfter(3600), times=1)
    job = await client.enqueue(stage.task().bind("x").options(delay=3600))
    async with stage.worker(client):
        assert await job.run_now()
        await stage.starts("x")
        await reaches(job, "scheduled")
        assert await job.run_now()
        assert await result(job) == "x"
    assert not await job.run_now()
    assert (await client.snapshot()).counts["scheduled"] == 0
    with pytest.raises(actors.JobNotFound):
        await client.job(job.id + 1).run_now()


async def test_a_blocked_job_loses_its_delay_but_not_its_dependency(autojump_clock, virtual, stage):
    work = stage.task()
    need = await virtual.enqueue(work.bind("need").options(delay=10))
    job = await virtual.enqueue(work.bind("x").options(depends_on=[need], delay=3600))
    assert [await job.run_now(), await job.run_now()] == [True, False]
    async with stage.worker(virtual):
        await job.result()
    assert stage.times_of("x") == pytest.approx([10])


async def test_run_now_leaves_a_workflows_sleep_alone(autojump_clock, virtual):
    @actors.task
    async def nap() -> None:
        await actors.current_job().sleep("nap", 3600)

    job = await virtual.enqueue(nap.bind())
    async with actors.open_worker(virtual, [nap]):
        await reaches(job, "waiting")
        assert not await job.run_now()
        await trio.sleep(60)
        assert await states(job) == ["waiting"]


def debounced(task, label, **options):
    return task.bind(label).options(unique_key="u", on_duplicate="replace", max_delay=25, **options)


async def test_max_delay_counts_from_the_first_enqueue_of_each_job(autojump_clock, virtual, stage):
    work = stage.task()
    stage.hold("24")
    async with stage.worker(virtual):
        for second in range(0, 56, 4):
            # The job that starts at 25 is still running at 28, so that call becomes its successor.
            await virtual.enqueue_many([debounced(work, x, delay=10) for x in ("-", str(second))])
            if second == 32:
                stage.release()
            await trio.sleep(4)
    assert stage.started == ["24", "52"]
    assert stage.times == pytest.approx([25, 53])


async def test_max_delay_bounds_a_run_at_too(client, stage):
    work, far = stage.task(), START + timedelta(days=36500)
    for _ in range(2):
        info = await (await client.enqueue(debounced(work, "x", run_at=far))).info()
        assert (info.run_at - info.created_at).total_seconds() == pytest.approx(25)
    with pytest.raises(actors.ConfigError, match='max_delay needs on_duplicate="replace"'):
        await client.enqueue(work.bind("x").options(unique_key="u", max_delay=1))
