"""Middleware that calls a workflow's handler a second time."""

import pytest

import actors
from tests.support.waiting import result
from tests.workflows import flows
from tests.workflows.support import ONCE, started


async def twice(job, call_next):
    await call_next()
    await call_next()


@pytest.mark.parametrize("flow", flows.EVERY_PLACE, ids=lambda flow: flow.function.__name__)
async def test_the_second_call_gets_what_the_first_stored(sqlite_url, tmp_path, flow):
    charges = tmp_path / "charges"
    async with actors.open_client(sqlite_url) as client:
        job = await client.enqueue(flow.bind(str(charges)))
        await job.signal("approval", True)
        tasks = [flow, flows.square]
        async with actors.open_worker(client, tasks, processes=1, middleware=[twice]):
            assert await result(job, 10) == [1, 9, 1, 4, 32]
        assert (await job.info()).errors == []
    assert len(charges.read_text().split()) == 1


async def test_middleware_keeps_its_own_steps_and_signals(autojump_clock, virtual):
    async def receiving(job, call_next):
        seen.append(await job.receive("number"))
        await call_next()

    async def stepping(job, call_next):
        seen.append(await job.step("double", flows.double, 5))
        await call_next()

    @actors.task(retry=ONCE)
    async def flow() -> None:
        seen.append(await actors.current_job().receive("number"))

    seen = []
    job = await virtual.enqueue(flow.bind())
    for number in (1, 2, 3):
        await job.signal("number", number)
    async with actors.open_worker(virtual, [flow], middleware=[receiving, twice, stepping]):
        await result(job)
    assert seen == [1, 10, 2, 10, 2]


async def test_a_second_call_undoes_neither_a_suspension_nor_a_fault(autojump_clock, virtual):
    async def stubborn(job, call_next):
        try:
            await call_next()
        except (actors.Suspended, actors.ConfigError):
            await call_next()

    @actors.task
    async def flow() -> None:
        job = actors.current_job()
        await job.sleep("nap", 5)
        await job.step("double", flows.double, 1)
        passes.append(job.attempt)
        await job.step("double", flows.double, 1)

    passes = []
    async with started(virtual, flow, middleware=[stubborn]) as job:
        with pytest.raises(actors.JobFailed, match="used twice"):
            await result(job)
    assert passes == [1]
