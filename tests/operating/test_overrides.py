"""Whose limits hold: the newest live worker's code, or an operator's override."""

import logging

import pytest
import trio

import actors
from actors import Limit, LimitValues
from actors.model.limiter import Scope
from actors.store import workers
from tests.support.stage import claim_rounds
from tests.support.waiting import idle, until

SILENT = {"name": "silent", "tasks": [], "queues": None, "concurrency": 1}


async def len_of(label: str) -> int:
    return len(label)


async def rates(client):
    return [each.rate for each in await client.limits()]


async def test_the_newest_live_workers_limits_hold(client, stage, caplog):
    caplog.set_level(logging.INFO, "actors")
    stage.task(rate_limit="1/m")
    async with stage.worker(client):
        async with actors.open_worker(client, [actors.task(name="work", rate_limit="9/s")(len_of)]):
            assert await rates(client) == ["9/s"]
        assert await rates(client) == ["1/m"]
    assert await rates(client) == ["1/m"]
    assert {
        "the limits of task 'work' are now rate 1/m",
        "the limits of task 'work' changed from rate 1/m to rate 9/s",
        "the limits of task 'work' changed from rate 9/s to rate 1/m",
    } == {message for message in caplog.messages if "limits" in message}


async def test_a_limit_that_is_taken_away_wakes_the_workers_it_held(client, stage):
    work = stage.task(max_concurrent=2)
    stage.hold("x")
    await client.enqueue_many([work.bind("x")] * 6)
    async with stage.worker(client):
        await stage.starts("x", "x")
        async with actors.open_worker(client, [actors.task(name="work")(len_of)], queues=["none"]):
            await stage.starts(*"x" * 6)


async def test_a_killed_workers_limits_go_with_it(url, client, stage):
    stage.task(rate_limit="1/m")
    loose = {Scope(task="work"): actors.TaskPolicy(name="work", rate_limit="9/s").shared()}
    async with stage.worker(client, lease=1):
        await client._store.write(workers.register, 0.3, SILENT, loose)
        assert await rates(client) == ["9/s"]

        async def is_back():
            return await rates(client) == ["1/m"]

        await until(is_back)


@pytest.mark.parametrize("target", ["task", "queue", "limit"])
async def test_an_override_beats_the_code_and_survives_deploys(client, stage, target):
    work = stage.task(limits=[Limit("api", max_concurrent=9)], max_concurrent=8)
    name = {target: {"task": "work", "queue": "default", "limit": "api"}[target]}
    stage.hold("x")
    async with stage.worker(client):
        await client.set_limit(**name, max_concurrent=2)
    await client.enqueue_many([work.bind("x")] * 10)
    async with stage.worker(client):
        await stage.starts("x", "x")
        await claim_rounds(client)
        [info] = [each for each in await client.limits() if each.override]
        assert (info.max_concurrent, info.override) == (2, LimitValues(None, 2))
        assert info.declared.max_concurrent == {"task": 8, "queue": None, "limit": 9}[target]
        assert (info.in_use, info.pending, info.hold.reason) == (2, 8, "cap")
        assert await client.reset_limit(**name)
        await until(lambda: len(stage.running) == 8)
        assert not await client.reset_limit(**name)


@pytest.mark.parametrize("target", ["task", "queue", "limit"])
async def test_an_override_can_single_out_one_key(client, stage, target):
    work = stage.task(limits=[Limit("api", max_concurrent=50)])
    name = {target: {"task": "work", "queue": "default", "limit": "api"}[target]}
    stage.hold("flood", "calm")
    async with stage.worker(client):
        await client.set_limit(**name, key="flood", max_concurrent=1)
        await client.enqueue_many(work.bind(x).options(key=x) for x in ["flood", "calm"] * 3)
        await stage.starts("flood", *["calm"] * 3)
        await claim_rounds(client)
        assert stage.running.count("flood") == 1
        [info] = [each for each in await client.limits() if each.key]
        assert (info.key, info.in_use) == ("flood", 1)
        await client.reset_limit(**name, key="flood")
        await stage.starts(*["flood"] * 3)


async def test_an_override_reaches_a_plain_drain(client, stage):
    work = stage.task()
    async with stage.worker(client):
        await client.enqueue(work.bind("first"))
        await idle(client)
        await client.set_limit(task=work, rate="1/h")
        await client.enqueue_many([work.bind("x")] * 5)
        await stage.starts("x")
        await claim_rounds(client)
    assert stage.started == ["first", "x"]


async def test_a_raised_rate_owes_nothing_of_the_old(autojump_clock, virtual, stage):
    api = Limit("api", rate="10/h", per_key=True)
    work = stage.task(limits=[api])
    await virtual.enqueue_many([work.bind("x").options(key="k", cost={api: 5})] * 3)
    async with stage.worker(virtual):
        await trio.sleep(1)
        await virtual.set_limit(limit=api, max_concurrent=7)
        await virtual.set_limit(limit=api, rate="100/s")
        await virtual.wait_idle()
    assert stage.times[-1] < 1.5
    [info] = await virtual.limits()
    assert (info.per_key, info.rate, info.max_concurrent) == (True, "100/s", 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "wrok", "rate": "1/s"}, "unknown task 'wrok'; did you mean 'work'"),
        ({"queue": "defualt", "rate": "1/s"}, "did you mean 'default'"),
        ({"limit": "token", "rate": "1/s"}, "did you mean 'tokens'"),
        ({"task": "work", "queue": "default", "rate": "1/s"}, "exactly one"),
        ({"key": "k", "rate": "1/s"}, "exactly one"),
        ({"task": "work"}, "give a rate"),
        ({"task": "work", "rate": "fast"}, "rate='fast'"),
        ({"task": "work", "max_concurrent": -1}, "max_concurrent=-1"),
    ],
)
async def test_a_mistake_is_refused(autojump_clock, virtual, stage, arguments, message):
    stage.task(limits=[Limit("tokens", rate="1/s")])
    async with stage.worker(virtual):
        with pytest.raises(actors.ConfigError, match=message):
            await virtual.set_limit(**arguments)
    assert not any(each.override for each in await virtual.limits())


async def test_the_log_tells_an_override_from_a_change_of_code(client, stage, caplog):
    stage.task(max_concurrent=100)

    async def is_logged(text):
        async def is_there():
            return text in caplog.messages

        await until(is_there)

    async with stage.worker(client):
        await client.set_limit(task="work", max_concurrent=50)
        await is_logged("task 'work' is now overridden with cap 50; the code declares cap 100")
        async with actors.open_worker(client, [actors.task(name="work", max_concurrent=9)(len_of)]):
            await is_logged(
                "the limits of task 'work' changed from cap 100 to cap 9, "
                "but its override still holds: cap 50"
            )
            await client.reset_limit(task="work")
            await is_logged(
                "task 'work' is no longer overridden with cap 50; the code declares cap 9"
            )
