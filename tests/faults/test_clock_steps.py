"""The clock of a SQLite machine is set back an hour."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import actors
from tests.support.stage import canary
from tests.support.waiting import reaches, result, until

HOUR = timedelta(hours=1)


@pytest.fixture
def step_back(monkeypatch):
    real_time = time.time
    return lambda: monkeypatch.setattr(time, "time", lambda: real_time() - HOUR.total_seconds())


@pytest.mark.parametrize("beside_a_worker", [True, False])
async def test_lengths_of_time_start_over_and_instants_stay(
    sqlite_url, stage, step_back, beside_a_worker
):
    async def waits():
        now, schedules = (await client.snapshot()).at, await client.schedules()
        ends = [(await job.info()).run_at for job in jobs] + [x.next_at for x in schedules]
        return [end - now > HOUR / 2 for end in ends]

    async def is_put_right():
        return await waits() == [False, False, True, False, True, False]

    work = stage.task()
    stage.fail("snoozes", error=actors.Snooze(600))
    soon = datetime.now(UTC) + timedelta(minutes=10)
    async with actors.open_client(sqlite_url) as client:
        for name, when in [
            ("a", timedelta(minutes=10)),
            ("b", f"{soon.minute} {soon.hour} * * *"),
            ("c", "*/10 * * * *"),
        ]:
            await client.set_schedule(actors.Schedule(name, when, canary.bind()))
        calls = [canary.bind().options(delay=600), canary.bind().options(run_at=soon)]
        jobs = await client.enqueue_many([work.bind("snoozes"), *calls])
        async with stage.worker(client):
            await reaches(jobs[0], "scheduled")
            if beside_a_worker:
                step_back()
                await until(is_put_right)
        if not beside_a_worker:
            step_back()
            assert all(await waits())
        async with stage.worker(client):
            await until(is_put_right)
            await result(await client.enqueue(canary.bind()))
