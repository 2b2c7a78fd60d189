"""Who gets a free slot, who gets the next start of a limit, and ageing."""

import random
from collections import Counter

import pytest
import trio

import actors
from actors import Limit, QueuePolicy
from actors.store.claim.turns import QueueTurns
from tests.support.effort import metered_client
from tests.support.stage import claim_rounds, hold_for
from tests.support.waiting import idle, result, until


@pytest.mark.parametrize("part", ["key", "queue"])
async def test_long_jobs_do_not_take_every_slot(client, stage, part):
    work = stage.task()
    stage.hold("long")
    calls = [work.bind(x).options(**{part: x}) for x in ["long"] * 50 + ["short"] * 200]
    jobs = await client.enqueue_many(calls)
    async with stage.worker(client, concurrency=10):
        await result(jobs[-1])
        assert stage.started[:200].count("long") == 5
        await until(lambda: stage.running == ["long"] * 10)  # No slot idles.


async def test_slots_follow_weights(client, stage):
    work = stage.task()
    stage.hold("a", "b")
    await client.enqueue_many(work.bind(x).options(queue=x) for x in "ab" * 20)
    async with stage.worker(client, concurrency=8, queue_policies={"b": QueuePolicy(weight=3)}):
        await until(lambda: len(stage.started) == 8)
    assert Counter(stage.started) == {"a": 2, "b": 6}


async def test_priority_comes_before_the_fewest_running(client, stage):
    work = stage.task()
    stage.hold("high", "low")
    calls = [work.bind("low").options(key="b"), work.bind("high").options(key="a", priority=1)]
    await client.enqueue_many(calls * 5)
    async with stage.worker(client, concurrency=4):
        await until(lambda: len(stage.started) == 4)
        assert stage.running == ["high"] * 4


@pytest.mark.parametrize("rate", ["10/s", "2000/s"])
async def test_a_busy_queue_has_turns_at_its_tasks_rate(autojump_clock, virtual, stage, rate):
    mail = stage.task(rate_limit=rate)

    @actors.task(queue="main")
    async def other() -> None:
        await trio.sleep(0.003)

    await virtual.enqueue_many([mail.bind("bulk").options(queue="bulk")] * 500)
    await virtual.enqueue_many([other.bind()] * 30)
    await virtual.enqueue_many([mail.bind("main").options(queue="main", priority=9)] * 500)
    async with actors.open_worker(virtual, [mail, other], grace=0):
        await until(lambda: len(stage.started) >= 300, 60)
    assert stage.started[200:300].count("main") == pytest.approx(50, abs=12)


@pytest.mark.parametrize("shared", ["queue", "limit"])
async def test_workers_with_different_tasks_take_turns_at_a_cap(client, stage, shared):
    limits = [Limit("lock", max_concurrent=1)] if shared == "limit" else []
    a, b = (stage.task(name, limits=limits) for name in "ab")
    policies = {"default": QueuePolicy(max_concurrent=1)} if shared == "queue" else None
    stage.hold("first")
    await client.enqueue_many([a.bind("first"), *[a.bind("a"), b.bind("b")] * 10])
    async with actors.open_worker(client, [a], queue_policies=policies):
        await stage.starts("first")
        async with actors.open_worker(client, [b, stage.tasks[0]]):
            await claim_rounds(client)
            stage.release()
            await idle(client)
    assert stage.started[1:11].count("b") >= 4
    assert stage.peak == 1


async def test_turns_at_a_limit_keep_a_queues_priorities(autojump_clock, virtual, stage):
    limit = Limit("api", rate="10/s")
    low, high = stage.task("low", limits=[limit]), stage.task("high", limits=[limit], priority=1)
    await virtual.enqueue_many([low.bind("low"), high.bind("high")] * 5)
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert stage.started == ["high"] * 5 + ["low"] * 5


async def test_a_lane_that_cannot_use_its_turn_wastes_none(autojump_clock, virtual, stage):
    limit = Limit("api", rate="10/s")
    stuck, busy = stage.task("stuck", limits=[limit]), stage.task("busy", limits=[limit])
    await virtual.pause(key="paused")
    await virtual.enqueue_many([stuck.bind("stuck").options(key="paused")] * 5)
    jobs = await virtual.enqueue_many([busy.bind("busy")] * 50)
    async with stage.worker(virtual):
        await result(jobs[-1], 5.5)


@pytest.mark.parametrize("of_queue", [False, True])
async def test_snoozing_jobs_do_not_use_up_a_rate(autojump_clock, virtual, stage, of_queue):
    polls = stage.task("polls", rate_limit=None if of_queue else "10/s")
    fresh = stage.task("fresh") if of_queue else polls
    labels = [f"snoozer {n}" for n in range(5)]
    stage.fail(*labels, error=actors.Snooze(0.01))
    await virtual.enqueue_many(map(polls.bind, labels))
    jobs = await virtual.enqueue_many([fresh.bind("fresh")] * 20)
    policies = {"default": QueuePolicy(rate_limit="10/s")} if of_queue else None
    async with stage.worker(virtual, queue_policies=policies):
        await result(jobs[-1], 7)
        stage.started.clear()
        await trio.sleep(2)
    assert set(stage.started) == set(labels)


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("apart", ["nothing", "key", "task"])
async def test_a_waiting_job_gains_priority(autojump_clock, virtual, stage, concurrency, apart):
    work = stage.task()
    other = stage.task("other") if apart == "task" else work
    low = other.bind("old").options(key="low" if apart == "key" else None)
    await virtual.enqueue_many([low] * 2)
    await trio.sleep(35)
    await virtual.enqueue_many([other.bind("young").options(key=low._placement.key or None)] * 4)
    await virtual.enqueue_many(work.bind(str(n)).options(priority=n) for n in (1, 2, 2, 4, 5))
    policies = {"default": QueuePolicy(ageing=10)}
    async with stage.worker(virtual, queue_policies=policies, concurrency=concurrency):
        await virtual.wait_idle()
    assert stage.started == ["5", "4", "old", "old", "2", "2", "1", *["young"] * 4]
    assert {job.priority for job in await virtual.find(limit=20)} == {0, 1, 2, 4, 5}


async def test_ageing_ends_starvation(client, stage):
    work = stage.task()
    await client.enqueue_many(work.bind("low").options(priority=-n) for n in range(20))
    await trio.sleep(0.05)
    await client.enqueue_many([work.bind("high").options(priority=5)] * 20)
    policies = {"default": QueuePolicy(ageing=0.001)}
    async with stage.worker(client, queue_policies=policies, concurrency=1):
        await idle(client)
    assert stage.started == ["low"] * 20 + ["high"] * 20


async def test_full_slots_show_as_a_hold(client, stage):
    work = stage.task()
    stage.hold("x")
    jobs = await client.enqueue_many([work.bind("x")] * 3)
    async with stage.worker(client, concurrency=2):
        assert (await hold_for(client, "slots")).detail == "all 2 slots are busy"
        assert await jobs[-1].why() == "It waits for a free slot: all 2 slots are busy."


async def test_a_capped_key_with_many_priorities_is_walked_once(url, stage):
    work = stage.task(max_concurrent_per_key=1)

    async def rows_to_run(others):
        stage.hold("capped")
        async with metered_client(url) as (client, meter), stage.worker(client):
            for _ in range(others):
                await result(await client.enqueue(work.bind("x").options(key="open")))
        return meter.rows

    async with actors.open_client(url) as client:
        calls = [work.bind("capped").options(key="capped", priority=n) for n in range(2000)]
        await client.enqueue_many(calls)
    assert await rows_to_run(20) < 8 * await rows_to_run(1)


async def test_any_key_that_opens_is_found_among_many_held_ones(url, client, stage):
    work, ordered = stage.task(rate_limit_per_key="1/h"), stage.task("ordered", ordered="strict")
    keys = [str(n) for n in range(400)]
    await client.enqueue_many(work.bind("down").options(key=key) for key in keys * 2)
    heads = await client.enqueue_many(
        ordered.bind("head").options(key=key, delay=3600) for key in keys
    )
    behind = await client.enqueue_many(ordered.bind("behind").options(key=key) for key in keys)
    await client.pause(key="paused")
    paused = await client.enqueue(work.bind("paused").options(key="paused"))
    delayed = await client.enqueue(work.bind("delayed").options(key="late", delay=3600, priority=3))
    async with stage.worker(client), actors.open_client(url) as operator:
        await until(lambda: len(stage.ended) == 400)
        await claim_rounds(client)
        # A worker would next walk the keys after 10 seconds.
        await operator.resume(key="paused")
        await result(paused, 5)
        await operator.job(delayed.id).run_now()
        await result(delayed, 5)
        await operator.job(heads[7].id).cancel()
        await result(behind[7], 5)
        await operator.set_limit(task=work, key="9", rate="none")
        with trio.fail_after(5):
            await until(lambda: stage.started.count("down") == 401)


def test_shares_are_those_of_giving_out_slots_one_by_one():
    seeded = random.Random(1)
    for _ in range(500):
        weights = {
            name: seeded.choice([1, 1, 2, 7, 100]) for name in "abcde"[: seeded.randint(2, 5)]
        }
        running = Counter({name: seeded.choice([0, 0, 3, 200]) for name in weights})
        slots, expected = seeded.choice([1, 2, 5, 50, 300]), Counter()
        for _ in range(slots):
            expected[min(weights, key=lambda x: (running[x] + expected[x]) / weights[x])] += 1
        assert list(QueueTurns().share(slots, weights, running).items()) == list(expected.items())
