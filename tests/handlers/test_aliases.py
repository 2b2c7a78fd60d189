"""A task serves the jobs that are stored under its aliases, under its own limits."""

import pytest
import trio

import actors
from actors.testing import open_test_client
from tests.support.waiting import idle, reaches, result, until


async def nothing() -> None: ...


old = actors.task(nothing, name="old", max_concurrent=50, rate_limit="1000/s")


def renamed(function, **policy):
    return actors.task(function, name="new", aliases=["old"], **policy)


@pytest.mark.parametrize("cap", ["max_concurrent", "max_concurrent_per_key", "max_in_flight"])
async def test_the_names_share_a_cap(client, cap):
    running, most, gate = set(), [], trio.Semaphore(0)

    async def hold() -> None:
        running.add(job_id := actors.current_job().id)
        most.append(len(running))
        await gate.acquire()
        running.remove(job_id)

    new = renamed(hold, **{cap: 3})
    async with actors.open_worker(client, [old]):
        pass  # It leaves the old name's own, wider limits behind.
    await client.enqueue_many(task.bind().options(key="k") for task in (old, new) * 5)
    async with actors.open_worker(client, [new]):
        for started in range(3, 11):
            await until(lambda started=started: len(most) >= started)
            assert (await client.snapshot()).counts["running"] == 3
            gate.release()
        gate.release(), gate.release()
        await idle(client)
    assert max(most) == 3


@pytest.mark.parametrize("option", ["rate_limit", "rate_limit_per_key"])
async def test_the_names_share_a_rate(autojump_clock, option):
    new = renamed(nothing, **{option: "1/m"})

    async def seconds_for(tasks):
        began = trio.current_time()
        async with open_test_client() as client:
            await client.enqueue_many(task.bind().options(key="k") for task in tasks)
            async with actors.open_worker(client, [new]):
                await client.wait_idle()
        return trio.current_time() - began

    under_one_name = await seconds_for([new] * 6)
    assert under_one_name > 200
    assert await seconds_for([old, new] * 3) == pytest.approx(under_one_name)
    assert await seconds_for([old] * 6) == pytest.approx(under_one_name)


async def test_a_pause_of_the_task_holds_its_alias_and_retry_after_holds_both(autojump_clock):
    starts = []

    async def back_off() -> None:
        starts.append(trio.current_time())
        if len(starts) == 1:
            raise actors.RetryAfter(600, pause="task")

    new = renamed(back_off)
    async with open_test_client() as client, actors.open_worker(client, [new]):
        await client.pause(task=new)
        first = await client.enqueue(old.bind())
        await trio.sleep(100)
        assert not starts
        await client.resume(task=new)
        await reaches(first, "scheduled")
        await result(await client.enqueue(new.bind()), patience=1000)
        assert (await first.info()).task == "old"
    assert starts[1] - starts[0] == pytest.approx(600, abs=1)


async def test_a_name_has_one_task():
    with pytest.raises(actors.ConfigError, match=r'aliases=\["app'):
        actors.task(nothing, aliases="old")
    async with open_test_client() as client:
        with pytest.raises(actors.ConfigError, match="alias 'old'"):
            await actors.serve_worker(client, [old, renamed(nothing)])
