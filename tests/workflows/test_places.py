"""Workflows run alike on trio, on asyncio, in threads and in processes."""

import pytest

import actors
from tests.support.waiting import reaches, result, until
from tests.workflows import flows


@pytest.mark.parametrize("flow", flows.EVERY_PLACE, ids=lambda flow: flow.function.__name__)
async def test_every_member_works_in_one_slot(client, tmp_path, flow):
    charges = tmp_path / "charges"
    async with actors.open_worker(client, [flow, flows.square], concurrency=1, processes=1):
        job = await client.enqueue(flow.bind(str(charges)))
        await reaches(job, "waiting")
        assert await job.signal("approval", True)
        assert await result(job) == [1, 9, 1, 4, 32]
    info = await job.info()
    assert [(step.name, step.kind) for step in info.steps] == [
        ("charge", "step"),
        ("approval", "receive"),
        ("pause", "sleep"),
        ("squares", "call"),
        ("square", "call"),
        ("double", "step"),
    ]
    assert (info.attempts, info.errors) == (1, [])
    assert len(charges.read_text().split()) == 1
    assert not await job.signal("approval", True)


@pytest.mark.parametrize("flow", flows.ENDLESS, ids=lambda flow: flow.function.__name__)
async def test_a_cancel_a_timeout_and_a_shutdown_stop_the_steps(sqlite_url, flow):
    async def under_way():
        async def has_steps():
            return (await job.info()).steps

        job = await client.enqueue(flow.bind())
        await until(has_steps)
        return job

    async with actors.open_client(sqlite_url) as client:
        async with actors.open_worker(client, [flow], processes=1, grace=0.01):
            cancelled = await under_way()
            await cancelled.cancel()
            await reaches(cancelled, "cancelled")
            with pytest.raises(actors.JobFailed, match="timed out"):
                await result(await client.enqueue(flow.bind().options(timeout=0.1)))
            interrupted = await under_way()
        info = await interrupted.info()
    assert (info.state, info.errors, info.crashes) == ("pending", [], 0)
