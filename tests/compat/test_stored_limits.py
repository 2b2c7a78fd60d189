"""Costs, order, overrides, tags, logs and schedules in the files of versions 2 and 3 still hold."""

import pytest

import actors
from tests.compat.test_formats import load
from tests.support.waiting import result

tokens = actors.Limit("tokens", rate="100000/s", max_concurrent=100)


@actors.task(name="hook", queue="hooks", ordered="strict", limits=[tokens])
async def hook(number: int) -> int:
    return number


@pytest.mark.parametrize("version", [2, 3])
async def test_stored_limits_and_their_jobs_are_whole(url, version):
    load(url, version)
    async with actors.open_client(url) as client:
        dead, behind, costly = (client.job(x.id) for x in (await client.find(tag="acme"))[::-1])
        assert [(line.level, line.text) for line in await dead.logs()] == [("INFO", "sending 1")]
        limits = [each for each in await client.limits() if each.limit == "tokens"]
        assert [(each.key, each.max_concurrent) for each in limits] == [(None, 50), ("ash", 9)]
        [schedule] = [each for each in await client.schedules() if each.stored]
        assert (schedule.name, schedule.task, schedule.paused) == ("hourly", "hook", True)

        async with actors.open_worker(client, [hook], lease=0.5):
            assert f"ordered behind job {dead.id}, which is dead" in await behind.why()
            assert "a job costs 80, and it now admits at most 50" in await costly.why()
            await dead.replay()
            await client.reset_limit(limit=tokens)
            jobs = [dead, behind, costly, await client.run_schedule("hourly")]
            assert [await result(job) for job in jobs] == [1, 2, 3, 4]
