"""What happens to a workflow at one moment from two sides leaves it neither asleep nor confused."""

import random

import pytest
import trio

import actors
from actors.model.steps import CALLED, RunEnd, StepRow
from actors.model.work import Ending, NewJob, Outcome, Placement, Spawn
from actors.store import workers
from actors.store.finish import finish
from actors.store.jobs.enqueue import enqueue
from actors.store.workflows.requests import Begin, Request, advance
from tests.support import invariants
from tests.support.claims import claim
from tests.support.connections import sql
from tests.support.waiting import idle

JOBS = 90
WINDOW = 0.03  # About as long as it takes to store a wait and suspend its job.


async def test_signals_race_with_suspensions_timeouts_and_cancels(postgres_url):
    reached = [trio.Event() for _ in range(JOBS)]
    cancelled, jitter = set(), random.Random(0)

    @actors.task
    async def wait(number: int) -> int:
        job = actors.current_job()
        reached[number].set()
        try:
            return await job.receive("go", int, timeout=WINDOW / 2 if number % 3 == 1 else None)
        except TimeoutError:
            return await job.receive("go", int)  # A signal that came too late is still there.

    async def cancel(job):
        await trio.sleep(jitter.uniform(0, WINDOW))
        if await job.cancel():
            cancelled.add(job.id)

    async def race(numbers):
        for number in numbers:
            job = await sender.enqueue(wait.bind(number))
            await reached[number].wait()
            async with trio.open_nursery() as nursery:
                if number % 3 == 2:
                    nursery.start_soon(cancel, first.job(job.id))
                await trio.sleep(jitter.uniform(0, WINDOW))
                await job.signal("go", number, unique_key="kept")

    async with (
        actors.open_client(postgres_url) as first,
        actors.open_client(postgres_url) as second,
        actors.open_client(postgres_url) as sender,
        actors.open_worker(first, [wait], concurrency=2),
        actors.open_worker(second, [wait], concurrency=2),
    ):
        async with trio.open_nursery() as nursery:
            for lane in range(5):
                nursery.start_soon(race, range(lane, JOBS, 5))
        await idle(sender)
        await sender._store.read(invariants.check, {})
        jobs = await sender.find(limit=JOBS)

    assert len(jobs) == JOBS
    for job in jobs:
        if job.state == "cancelled":
            assert job.id in cancelled
        else:
            assert (job.state, job.result) == ("completed", job.arguments["number"])
    taken = sql(postgres_url, "SELECT job_id FROM actors_signals WHERE taken = 1 ORDER BY 1")
    assert taken == sql(
        postgres_url, "SELECT job_id FROM actors_steps WHERE signal = 'go' ORDER BY 1"
    )


@pytest.mark.parametrize("ending", [Ending.SPAWNED, Ending.SUSPENDED])
async def test_a_child_that_waits_as_its_caller_returns_is_cancelled(client, ending):
    store, job = client._store, NewJob(Placement("default", "work"), "{}")
    token = workers.first_token(await store.write(workers.register, 1000.0, {"name": "w"}, {}))
    await store.write(enqueue, [job])
    [parent] = (await store.write(claim, token + 1, 1, ["work"], {})).claims
    called = job._replace(placement=job.placement._replace(optional=CALLED))
    call = StepRow(parent.id, 0, "call", 0, 1, "call")
    await store.write(
        advance, [Request(parent.id, parent.origin.token, begins=[Begin(call, None, [called])])]
    )
    [child] = (await store.write(claim, token + 2, 1, ["work"], {})).claims
    sleep = StepRow(child.id, 0, "sleep", 0, 1, "sleep")
    await store.write(advance, [Request(child.id, child.origin.token, begins=[Begin(sleep, 3600)])])

    if ending is Ending.SPAWNED:
        waits = Outcome(child, ending, "0", spawn=Spawn([job], False, False))
    else:
        waits = Outcome(child, ending, run_end=RunEnd(waits=[sleep.key]))
    await store.write(finish, [Outcome(parent, Ending.COMPLETED, "1"), waits])
    first, *descendants = sorted((await store.read(invariants.check, {})).jobs.values())
    assert (first.state, {each.state for each in descendants}) == ("completed", {"cancelled"})
