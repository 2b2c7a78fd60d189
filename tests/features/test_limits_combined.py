"""Limits and order where they meet suspects, replays, ageing and handlers that await jobs."""

import pytest
import trio

import actors
from actors import Limit
from tests.features.test_named_limits import sleeper
from tests.support.long import long
from tests.support.stage import ONCE, canary, claim_rounds
from tests.support.waiting import idle, result, until


def awaiter(call, **policy):
    @actors.task(name="awaiter", **policy)
    async def run(after: float = 0) -> None:
        await trio.sleep(after)
        await (await actors.current_job().client.enqueue(call)).result()

    return run


async def make_suspect(client, job):
    def mark(tx):
        yield "UPDATE actors_jobs SET crashes = 2 WHERE id = :id", {"id": job.id}

    await client._store.write(mark)


@pytest.mark.parametrize("cost", [1, 100])
async def test_a_suspect_has_its_turn_at_a_limit(autojump_clock, virtual, cost):
    disk = Limit("disk", max_concurrent=100)
    small, suspect = (sleeper(name, [], limits=[disk]) for name in ("small", "suspect"))
    await virtual.enqueue_many(
        small.bind("", 0.5 + n % 7 / 10).options(cost={disk: 20}) for n in range(200)
    )
    async with actors.open_worker(virtual, [small, suspect], grace=0):
        job = await virtual.enqueue(suspect.bind("", 0).options(cost={disk: cost}, delay=2))
        await make_suspect(virtual, job)
        await result(job, 6)


async def test_a_producer_that_does_not_know_of_the_order_cannot_start_two(client, stage):
    stage.task(ordered="strict")
    unaware = actors.task(name="work")(stage.tasks[-1].function)
    stage.hold("1", "2")
    async with stage.worker(client):
        await client.enqueue_many(unaware.bind(x).options(key="k", queue=x) for x in "12")
        await until(lambda: stage.started)
        await claim_rounds(client)
        assert len(stage.running) == 1


async def test_a_replayed_job_waits_for_one_that_is_in_backoff(autojump_clock, virtual, stage):
    work = stage.task(ordered="skip_dead", retry=actors.Retry(base=100))
    stage.fail("1", error=actors.GiveUp("no"), times=1)
    stage.fail("2", error=actors.RetryAfter(50), times=1)
    first, _ = await virtual.enqueue_many(work.bind(x).options(key="k") for x in "12")
    async with stage.worker(virtual):
        await trio.sleep(1)
        await first.replay()
        await virtual.wait_idle()
    assert stage.started == ["1", "2", "2", "1"]


async def test_ageing_holds_at_a_limit_that_tasks_share(autojump_clock, virtual):
    api = Limit("api", rate="2/s")
    high, low = sleeper("high", [], limits=[api], priority=3), sleeper("low", [], limits=[api])
    await virtual.enqueue_many(high.bind("", 0).options(delay=n / 2.2) for n in range(100))
    await virtual.enqueue_many([high.bind("", 0)] * 3)
    job = await virtual.enqueue(low.bind("", 0))
    policies = {"default": actors.QueuePolicy(ageing=1)}
    async with actors.open_worker(virtual, [high, low], queue_policies=policies):
        await result(job, 10)


@pytest.mark.parametrize(
    ("serves_inner", "per_key", "same_task"),
    [
        (True, False, False),
        (False, False, False),
        (False, True, False),
        (False, False, True),
        long(False, True, True),
    ],
)
async def test_a_large_job_keeps_no_room_from_a_job_that_it_waits_for(
    client, serves_inner, per_key, same_task
):
    disk = Limit("disk", max_concurrent=100, per_key=per_key)
    began, go_on = trio.Event(), trio.Event()
    inner = sleeper("inner", [], limits=[disk])
    large = inner if same_task else sleeper("large", [], limits=[disk])

    @actors.task(limits=[disk])
    async def outer() -> None:
        began.set()
        await go_on.wait()
        call = inner.bind("", 0).options(key="k")
        await (await actors.current_job().client.enqueue(call)).result()

    here, there = ([outer, inner], [large]) if serves_inner else ([outer], [inner, large])
    async with (
        actors.open_worker(client, here, grace=0, lease=2),
        actors.open_worker(client, {*there, canary}),
    ):
        await client.enqueue(outer.bind().options(key="k"))
        await began.wait()
        job = await client.enqueue(large.bind("", 0).options(cost={disk: 100}, key="k"))
        await claim_rounds(client)
        go_on.set()
        await result(job)


async def test_an_awaited_job_has_its_turn_at_a_limit(autojump_clock, virtual):
    api = Limit("api", rate="2/s")
    inner, flood = (sleeper(name, [], limits=[api]) for name in ("inner", "flood"))
    outer = awaiter(inner.bind("", 0))
    await virtual.enqueue_many([flood.bind("", 0)] * 100)
    async with (
        actors.open_worker(virtual, [flood]),
        actors.open_worker(virtual, [outer, inner], concurrency=1, grace=0),
    ):
        await result(await virtual.enqueue(outer.bind(after=1)), 5)


async def test_awaited_jobs_never_starve_a_large_one(autojump_clock, virtual):
    disk = Limit("disk", max_concurrent=100)
    inner, large = (sleeper(name, [], limits=[disk]) for name in ("inner", "large"))
    outer = awaiter(inner.bind("", 1))
    await virtual.enqueue_many(outer.bind().options(delay=n / 3) for n in range(60))
    async with actors.open_worker(virtual, [outer, inner, large], grace=0):
        await trio.sleep(1)
        await result(await virtual.enqueue(large.bind("", 0).options(cost={disk: 100})), 5)


@pytest.mark.parametrize("priority", [0, 5])
async def test_a_key_saves_up_for_a_large_job_of_another_task(autojump_clock, virtual, priority):
    disk, log = Limit("disk", max_concurrent=100, per_key=True), []
    small, large = (sleeper(name, log, limits=[disk]) for name in ("small", "large"))
    await virtual.enqueue_many(
        small.bind("small", 1 + n % 7 / 10).options(cost={disk: 20}, key="k", delay=n / 3.5)
        for n in range(100)
    )
    call = large.bind("large", 0).options(cost={disk: 100}, key="k", priority=priority)
    async with actors.open_worker(virtual, [small, large], grace=0):
        await trio.sleep(2)
        await result(await virtual.enqueue(call), 6)
        await trio.sleep(0.1)
    assert log[-1][0] == "small"


@pytest.mark.parametrize("ordered", ["strict", "skip_dead"])
async def test_a_slot_is_lent_to_the_jobs_ahead_of_an_ordered_one(client, stage, ordered):
    work = stage.task(ordered=ordered)

    @actors.task
    async def outer() -> None:
        calls = [work.bind(label).options(key="k") for label in "123"]
        await (await actors.current_job().client.enqueue_many(calls))[-1].result()

    async with actors.open_worker(client, [outer, work], concurrency=1, grace=0):
        await result(await client.enqueue(outer.bind()), 10)
    assert stage.started == ["1", "2", "3"]


@pytest.mark.parametrize(("declared", "override"), [(1, 2), (2, 1)])
async def test_a_keys_override_decides_whether_a_wait_can_end(
    autojump_clock, virtual, declared, override
):
    @actors.task(max_concurrent_per_key=declared, retry=ONCE)
    async def nest(depth: int) -> None:
        if depth:
            call = nest.bind(0).options(key="k", delay=5)
            await (await actors.current_job().client.enqueue(call)).result()

    async with actors.open_worker(virtual, [nest], grace=0):
        await virtual.set_limit(task=nest, key="k", max_concurrent=override)
        job = await virtual.enqueue(nest.bind(1).options(key="k"))
        await idle(virtual)
    causes = [error.message for error in (await job.info()).errors]
    assert ["max_concurrent_per_key=1" in cause for cause in causes] == [True] * (override == 1)


@pytest.mark.parametrize("why", ["batch too large", "limit lowered"])
async def test_keys_that_only_seem_open_do_not_bury_an_open_one(autojump_clock, virtual, why):
    tokens = Limit("tokens", rate=actors.Rate("100/h", burst=100), per_key=True)
    started = []

    @actors.batch_task(size=2, max_wait=0.01, limits=[tokens])
    async def work(labels: list[str]) -> None:
        started.extend(labels)

    def calls(label, cost):
        return [work.bind(label).options(key=f"{n:03}", cost={tokens: cost}) for n in range(250)]

    async with actors.open_worker(virtual, [work], concurrency=2):
        if why == "limit lowered":
            await virtual.set_limit(limit=tokens, rate=actors.Rate("10/h", burst=10))
        else:
            await virtual.enqueue_many(calls("first", 100))
            await idle(virtual)
        await virtual.enqueue_many(calls("held", 60) * 2)
        await trio.sleep(1)
        for key in ("200 open", "100 open"):
            await result(await virtual.enqueue(work.bind("open").options(key=key)), 0.1)
    assert "held" not in started
