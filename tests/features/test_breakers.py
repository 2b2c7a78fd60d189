"""Breakers: closed, open and half-open."""

import pytest
import trio

import actors
from actors import Breaker
from tests.support.stage import AT_ONCE, ONCE, claim_rounds, hold_for, states
from tests.support.waiting import idle, reaches, result


async def trip(client, stage, work, times=1, **options):
    stage.fail("bad")
    for job in await client.enqueue_many([work.bind("bad").options(**options)] * times):
        await reaches(job, "dead")


async def test_jobs_wait_unclaimed_until_a_probe_succeeds(autojump_clock, virtual, stage):
    work = stage.task(breaker=Breaker(failures=3, cooldown=600, probes=2), retry=ONCE)
    stage.hold("x")
    async with stage.worker(virtual):
        await trip(virtual, stage, work, 3)
        jobs = await virtual.enqueue_many([work.bind("x")] * 10)
        await trio.sleep_until(599)
        assert {(i.state, i.attempts) for i in await virtual.find(limit=10)} == {("pending", 0)}
        await trio.sleep_until(700)
        assert stage.running == ["x", "x"]
        stage.release()
        stage.hold("x")
        await trio.sleep(1)
        assert len(stage.running) == 8
        stage.release()
        await idle(virtual)
    assert await states(*jobs) == ["completed"] * 10


async def test_a_failed_probe_opens_it_for_another_cooldown(autojump_clock, virtual, stage):
    work = stage.task(breaker=Breaker(failures=1, cooldown=100), retry=AT_ONCE)
    stage.fail("x", times=4)
    job = await virtual.enqueue(work.bind("x"))
    async with stage.worker(virtual):
        await job.result()
    assert stage.times == pytest.approx([0, 100, 200, 300, 400], abs=2)


async def test_failures_outside_the_window_do_not_add_up(autojump_clock, virtual, stage):
    work = stage.task(breaker=Breaker(failures=3, window=60, cooldown=3600), retry=ONCE)
    async with stage.worker(virtual):
        for _ in range(3):
            await trip(virtual, stage, work, 2)
            await trio.sleep(61)
        assert await result(await virtual.enqueue(work.bind("x"))) == "x"


@pytest.mark.parametrize("error", [actors.GiveUp("no"), actors.Snooze(0)])
async def test_give_up_and_snooze_do_not_trip_it(autojump_clock, virtual, stage, error):
    work = stage.task(breaker=Breaker(failures=1, cooldown=3600))
    stage.fail("x", error=error, times=3)
    await virtual.enqueue_many([work.bind("x")] * 5)
    async with stage.worker(virtual, concurrency=1):
        await virtual.wait_idle()
    assert stage.times[-1] < 60


async def test_a_timeout_trips_it(autojump_clock, virtual, stage):
    work = stage.task(breaker=Breaker(failures=1, cooldown=600), timeout=5, retry=ONCE)
    stage.hold("slow")
    await virtual.enqueue_many([work.bind("slow"), work.bind("next")])
    async with stage.worker(virtual, concurrency=1):
        await virtual.wait_idle()
    assert stage.times == pytest.approx([0, 605], abs=1)


async def test_a_straggler_does_not_close_it(client, stage):
    work = stage.task(breaker=Breaker(failures=2, cooldown=3600), retry=ONCE)
    stage.hold("straggler")
    async with stage.worker(client):
        straggler = await client.enqueue(work.bind("straggler"))
        await stage.starts("straggler")
        await trip(client, stage, work, 2)
        stage.release()
        await result(straggler)
        job = await client.enqueue(work.bind("x"))
        await claim_rounds(client)
        assert await states(job) == ["pending"]
        assert (await hold_for(client, "breaker")).until is not None


async def test_one_keys_outage_stops_no_other(client, stage):
    work = stage.task(breaker=Breaker(failures=2, cooldown=3600, per_key=True), retry=ONCE)
    async with stage.worker(client):
        await trip(client, stage, work, 1, key="up")
        await trip(client, stage, work, 2, key="down")
        jobs = await client.enqueue_many(work.bind(key).options(key=key) for key in ("down", "up"))
        await result(jobs[1])
        await claim_rounds(client)
        assert await states(*jobs) == ["pending", "completed"]
        assert (await hold_for(client, "breaker")).key == "down"


@pytest.mark.parametrize("ending", ["cancel", "give up", "snooze", "shutdown"])
async def test_a_probe_that_says_nothing_makes_way_for_one_more(client, stage, ending):
    work = stage.task(breaker=Breaker(failures=1, cooldown=0.05), retry=ONCE)
    stage.hold("probe", "x")
    stage.fail("probe", error=actors.Snooze(3600) if ending == "snooze" else actors.GiveUp("no"))
    async with stage.worker(client):
        await trip(client, stage, work)
        probe, *_ = await client.enqueue_many(work.bind(label) for label in ["probe", *"xxx"])
        await stage.starts("probe")
        if ending == "cancel":
            await probe.cancel()
        elif ending != "shutdown":
            stage.release("probe")
        if ending != "shutdown":
            await stage.starts("x")
            await claim_rounds(client)
            assert stage.running == ["x"]
    await probe.cancel()
    stage.release()
    async with stage.worker(client):
        await idle(client)
    assert len(await client.find(task=work, state="completed")) == 3


async def test_an_open_breaker_outlasts_a_long_quiet_spell(autojump_clock, virtual, stage):
    work = stage.task(breaker=Breaker(failures=1, cooldown=30, per_key=True), retry=ONCE)
    stage.hold("x")
    async with stage.worker(virtual):
        await trip(virtual, stage, work, key="k")
        await trio.sleep(3600)
        await virtual.enqueue_many([work.bind("x").options(key="k")] * 5)
        await trio.sleep(10)
        assert stage.running == ["x"]


async def test_bad_jobs_do_not_keep_the_breaker_open(client, stage):
    breaker = actors.Breaker(failures=3, cooldown=0.02)
    work = stage.task(breaker=breaker, max_concurrent=1, retry=actors.Retry(attempts=50, base=0))
    stage.fail("a", "b", "c")
    *_, good = await client.enqueue_many(map(work.bind, ["a", "b", "c", "good"]))
    async with stage.worker(client):
        await result(good)
    assert stage.started.index("good") <= 3 + 2


async def test_a_budget_that_is_raised_forgets_the_old_one_s_debt(autojump_clock, virtual, stage):
    stage.fail("bad")
    stage.fail("once", "later", times=1)
    old = stage.task(retry_budget="3/d", retry=actors.Retry(base=0))
    async with stage.worker(virtual):
        await virtual.enqueue(old.bind("bad"))
        await virtual.wait_idle()
    stage.tasks.pop()
    new = stage.task(retry_budget="60/m", retry=actors.Retry(base=0))
    async with stage.worker(virtual):
        await virtual.enqueue(new.bind("once"))
        await trio.sleep(2)
        assert await result(await virtual.enqueue(new.bind("later"))) == "later"
