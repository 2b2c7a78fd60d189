"""More keys than an outlook can remember, with its bounds made small."""

import random
from collections import Counter

import pytest
import trio

from tests.support.waiting import idle, result, until


@pytest.fixture(autouse=True)
def small_outlook(monkeypatch):
    bounds = {"_MOST_GROUPS": 8, "_FEWEST_PER_WINDOW": 4, "_MOST_HELD": 10}
    for name, value in bounds.items():
        monkeypatch.setattr(f"actors.store.claim.outlook.{name}", value)


@pytest.mark.parametrize(
    "policy", [{}, {"max_concurrent_per_key": 1}, {"ordered": "strict"}], ids=str
)
async def test_each_key_keeps_its_order_while_more_arrive(client, stage, policy):
    work, chance = stage.task(**policy), random.Random(1)
    keys = [f"{chance.randrange(100):02}" for _ in range(400)]
    calls = [work.bind(f"{key} {n:03}").options(key=key) for n, key in enumerate(keys)]
    await client.enqueue_many(calls[:200])
    async with stage.worker(client, concurrency=8), stage.worker(client, concurrency=8):
        for start in range(200, 400, 50):
            await client.enqueue_many(calls[start : start + 50])
        await idle(client)
    assert Counter(label[:2] for label in stage.started) == Counter(keys)
    for key in set(keys) if policy else ():
        own = [label for label in stage.started if label.startswith(key)]
        assert own == sorted(own)


async def test_every_key_has_a_turn_before_any_has_a_third(autojump_clock, virtual, stage):
    work = stage.task()
    await virtual.enqueue_many(
        work.bind(str(n % 200)).options(key=str(n % 200)) for n in range(800)
    )
    async with stage.worker(virtual, concurrency=3):
        await virtual.wait_idle()
    assert len(set(stage.started[:400])) == 200
    assert trio.current_time() == 0


async def test_keys_that_are_held_and_forgotten_come_back(autojump_clock, virtual, stage):
    work = stage.task(rate_limit_per_key="1/5s")
    for n in range(50):
        await virtual.pause(key=f"paused {n}")
    paused = await virtual.enqueue_many(
        work.bind("paused").options(key=f"paused {n}") for n in range(50)
    )
    await virtual.enqueue_many(work.bind("rated").options(key=str(n % 100)) for n in range(200))
    async with stage.worker(virtual, concurrency=4):
        await until(lambda: len(stage.ended) == 100, 1)
        await result(await virtual.enqueue(work.bind("new").options(key="new")), 0.1)
        await virtual.resume(key="paused 7")
        await result(paused[7], 0.1)
        await until(lambda: stage.started.count("rated") == 200, 6)
