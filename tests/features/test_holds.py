"""Pauses, back-pressure, and what held jobs cost."""

import pytest
import trio

import actors
from actors.store.claim.outlook import Outlook
from actors.testing import open_test_client
from tests.support.effort import metered_client, stored_rows
from tests.support.long import long, long_on
from tests.support.stage import ONCE, claim_rounds, hold_for, states
from tests.support.waiting import idle, result, until


@pytest.mark.parametrize(
    "scope",
    [{"queue": "q"}, {"task": "a"}, {"key": "k"}, {"task": "a", "key": "k"}],
    ids="+".join,
)
async def test_a_pause_holds_just_its_scope_until_resumed(url, client, stage, scope):
    tasks = {name: stage.task(name) for name in "ab"}
    lanes = [{"queue": q, "task": t, "key": k} for q in "qr" for t in "ab" for k in "kl"]
    free = {str(lane) for lane in lanes if not scope.items() <= lane.items()}
    async with actors.open_client(url) as operator, stage.worker(client):
        await operator.pause(**scope)
        await operator.pause(**scope)
        await client.enqueue_many(
            tasks[lane["task"]].bind(str(lane)).options(queue=lane["queue"], key=lane["key"])
            for lane in lanes
        )
        await stage.starts(*free)
        await claim_rounds(client)
        assert set(stage.started) == free
        hold = await hold_for(client, "pause")
        assert {part: getattr(hold, part) for part in lanes[0] if getattr(hold, part)} == scope
        await operator.resume(**scope)
        await idle(client)
        assert not (await client.snapshot()).holds
    assert len(stage.started) == 8


async def test_a_pause_lets_running_jobs_finish_and_each_pause_needs_its_resume(
    autojump_clock, virtual, stage
):
    work = stage.task()
    stage.hold("running")
    async with stage.worker(virtual):
        running = await virtual.enqueue(work.bind("running"))
        await stage.starts("running")
        await virtual.pause(task=work)
        await virtual.pause(queue="default")
        later = await virtual.enqueue(work.bind("later").options(delay=5))
        stage.release()
        await virtual.resume(task=work)
        await trio.sleep(3600)
        assert await states(running, later) == ["completed", "pending"]
        await virtual.resume(queue="default")
        await result(later, patience=2)


async def test_a_pause_keeps_a_rate_and_a_resume_does_not_reset_it(autojump_clock, virtual, stage):
    work = stage.task(rate_limit="1/h")
    await virtual.enqueue_many([work.bind("x")] * 2)
    async with stage.worker(virtual):
        await stage.starts("x")
        await virtual.pause(task=work)
        await virtual.resume(task=work)
        await virtual.wait_idle()
    assert stage.times[1] >= 3600


async def test_max_pending_refuses_the_whole_batch_until_there_is_room(url, stage):
    work = stage.task(queue="mail")
    keyed = work.bind("keyed").options(unique_key="u")
    async with actors.open_client(url, max_pending={"mail": 3}) as client:
        await client.enqueue_many([keyed, work.bind("later").options(delay=3600)])
        with pytest.raises(actors.QueueFull, match="mail"):
            await client.enqueue_many(
                [work.bind("x").options(queue="other")] + [work.bind("x")] * 2
            )
        assert len(await client.find()) == 2
        last = await client.enqueue(work.bind("last"))
        with pytest.raises(actors.QueueFull):
            await client.enqueue(work.bind("x"))
        assert (await client.enqueue(keyed)).duplicate
        await client.enqueue_many([work.bind("x").options(queue="other")] * 10)
        await last.cancel()
        await client.enqueue(work.bind("x"))


async def test_max_pending_is_exact_for_callers_at_the_same_moment(url, stage):
    work, stored = stage.task(), []

    async def offer(client):
        try:
            stored.append(await client.enqueue(work.bind("x")))
        except actors.QueueFull:
            return

    async with (
        actors.open_client(url, max_pending={"default": 10}) as one,
        actors.open_client(url, max_pending={"default": 10}) as other,
    ):
        async with trio.open_nursery() as nursery:
            for client in [one, other] * 15:
                nursery.start_soon(offer, client)
        assert len(stored) == len(await one.find()) == 10


async def test_pressure_holds_low_priorities_first(client, stage):
    work, level = stage.task(), [1.0]
    sources = [
        actors.PressureSource("calm", lambda: 0),
        actors.PressureSource("db", lambda: level[0]),
    ]
    await client.enqueue_many(work.bind(str(n)).options(priority=n) for n in (-1, 0, 3, 10))
    async with stage.worker(client, pressure=sources):
        for level[0], label in (1.0, "10"), (0.82, "3"), (0.75, "0"):
            await stage.starts(label)
            await claim_rounds(client)
            assert stage.started[-1] == label
        assert "db" in (await hold_for(client, "pressure")).detail
        level[0] = 0.1
        await idle(client)


@pytest.mark.parametrize("value", [lambda: 1 / 0, lambda: float("nan"), lambda: None])
async def test_a_broken_pressure_source_does_not_stop_the_worker(
    autojump_clock, virtual, stage, value
):
    work = stage.task()
    async with stage.worker(virtual, pressure=[actors.PressureSource("broken", value)]):
        job = await virtual.enqueue(work.bind("x").options(priority=10, delay=2))
        assert await result(job) == "x"


async def hold_every_way(client, stage, each):
    """Enqueue `each` jobs behind every kind of hold. Five of them may start."""
    held = [
        stage.task("rate", rate_limit="1/d").bind("x"),
        stage.task("keyed", rate_limit_per_key="1/d").bind("x").options(key="k"),
        stage.task("cap", max_concurrent=1).bind("forever"),
        stage.task("bulkhead", max_in_flight=1).bind("forever"),
        stage.task("breaker", breaker=actors.Breaker(1, cooldown=3600), max_concurrent=1).bind(
            "bad"
        ),
        stage.task("paused").bind("x"),
        stage.task("free").bind("x").options(key="paused"),
        stage.tasks[-1].bind("x").options(delay=3600),
        stage.task("unknown").bind("x"),
    ]
    stage.tasks.pop()
    stage.hold("forever")
    stage.fail("bad")
    await client.pause(task="paused")
    await client.pause(key="paused")
    await client.enqueue_many(call for call in held for _ in range(each))


async def test_held_jobs_are_not_visited_to_start_another(url, stage):
    async with actors.open_client(url) as client:
        await hold_every_way(client, stage, 10_000)
    async with metered_client(url) as (client, meter), stage.worker(client):
        await until(lambda: len(stage.started) == 5)
        await result(await client.enqueue(stage.tasks[-1].bind("b").options(priority=-1)))
    assert meter.rows < 10_000


async def shut_out_keys(client, stage, work, keys):
    stage.fail("down", error=actors.RetryAfter(3600, pause="key"))
    calls = [work.bind("down").options(key=f"down {n}") for n in range(keys)]
    await client.enqueue_many(calls * 2)


@pytest.mark.parametrize("concurrency", [long(1), 100])
async def test_many_held_keys_do_not_slow_an_open_one(autojump_clock, virtual, stage, concurrency):
    work = stage.task(rate_limit_per_key="20/s", retry=ONCE)
    await shut_out_keys(virtual, stage, work, 1000)
    async with stage.worker(virtual, concurrency=concurrency):
        await trio.sleep(0.1)
        await virtual.enqueue_many([work.bind("up").options(key="down 5, but up")] * 41)
        await trio.sleep(2 / 0.9)
    assert stage.times_of("up")[0] == pytest.approx(0.1, abs=0.01)
    assert (stage.started.count("up"), stage.started.count("down")) == (41, 1000)


async def test_each_of_many_keys_reaches_its_rate(autojump_clock, virtual, stage):
    work = stage.task(rate_limit_per_key="10/s")
    await virtual.enqueue_many(work.bind("x").options(key=str(n % 500)) for n in range(3000))
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert 0.5 <= max(stage.times) - min(stage.times) <= 0.5 / 0.9


async def test_a_retry_and_a_resume_are_found_among_many_held_keys(autojump_clock, virtual, stage):
    work = stage.task(rate_limit_per_key="20/s")
    await shut_out_keys(virtual, stage, work, 1000)
    stage.fail("again", error=actors.Snooze(0.1), times=1)
    await virtual.pause(key="paused")
    paused = await virtual.enqueue(work.bind("paused").options(key="paused"))
    async with stage.worker(virtual):
        await trio.sleep(0.01)
        await result(await virtual.enqueue(work.bind("again").options(key="k")), 0.5)
        await virtual.resume(key="paused")
        await result(paused, 0.5)


@long_on("postgres")
@pytest.mark.parametrize(("tasks", "keys"), [long(1, 600), (6, 100)])
async def test_held_keys_are_not_visited_again(url, stage, monkeypatch, tasks, keys):
    async def rows_to_start_others():
        async with metered_client(url) as (client, meter), stage.worker(client):
            for n in range(15):
                call = works[0].bind("up").options(key=f"up {n % 10}")
                await result((await client.enqueue_many([call] * 3))[-1])
        return meter.rows

    limits = {"rate_limit_per_key": "100/s", "max_concurrent_per_key": 1, "retry": ONCE}
    works = [stage.task(f"task {n}", **limits) for n in range(tasks)]
    async with actors.open_client(url) as client:
        for work in works:
            await shut_out_keys(client, stage, work, keys)
        async with stage.worker(client, grace=30):
            await until(lambda: len(stage.ended) == 600)
    remembering = await rows_to_start_others()
    monkeypatch.setattr(Outlook, "commit", lambda *_: None)  # So that it doubts all that it knows.
    assert 3 * remembering < await rows_to_start_others()
    assert stage.started.count("down") == 600


async def test_a_worker_whose_jobs_are_all_held_is_idle(client, stage):
    await hold_every_way(client, stage, 3)
    async with stage.worker(client):
        await until(lambda: len(stage.started) == 5)
        await claim_rounds(client)
        before, began = client.commits, trio.current_time()
        await trio.sleep(1)
        assert client.commits - before < 15 * (trio.current_time() - began)


@long_on("postgres")
async def test_idle_keys_leave_nothing_behind(url, client, stage):
    work = stage.task(
        rate_limit_per_key="100/s",
        max_concurrent_per_key=1,
        breaker=actors.Breaker(window=0.01, per_key=True),
        retry=ONCE,
    )
    stage.fail("bad", error=actors.RetryAfter(0.01, pause="key"))
    await client.enqueue_many(
        work.bind(["ok", "bad"][n % 2]).options(key=str(n)) for n in range(400)
    )
    async with stage.worker(client, lease=1):
        await idle(client)
        assert await client.purge(task=work) == 400
        await until(lambda: max(stored_rows(url).values()) < 100)


async def test_a_chain_of_dependents_is_not_late_among_held_keys(autojump_clock, virtual, stage):
    work = stage.task(rate_limit_per_key="20/s")
    await shut_out_keys(virtual, stage, work, 1000)
    async with stage.worker(virtual):
        await trio.sleep(0.01)
        calls = [work.bind("up").options(key="0")]
        for n in range(1, 6):
            calls.append(work.bind("up").options(key=str(n), depends_on=calls[-1:]))
        await result((await virtual.enqueue_many(calls))[-1], 0.1)


async def test_a_replacement_cannot_move_a_job_past_max_pending(url, stage):
    call = stage.task().bind("x").options(unique_key="K", on_duplicate="replace")
    async with actors.open_client(url, max_pending={"full": 1}) as client:
        await client.enqueue_many([call, call.options(queue="full", unique_key="other")])
        with pytest.raises(actors.QueueFull):
            await client.enqueue(call.options(queue="full"))


@actors.task
async def nothing(n: int = 0) -> None:
    pass


async def test_many_held_keys_do_not_throttle_an_open_one(autojump_clock):
    async with open_test_client() as client:
        for n in range(300):
            await client.pause(key=f"held {n}")
        await client.enqueue_many(nothing.bind().options(key=f"held {n}") for n in range(300))
        jobs = await client.enqueue_many(nothing.bind().options(key="open") for _ in range(1000))
        async with actors.open_worker(client, [nothing]):
            await jobs[-1].result()
        assert trio.current_time() == 0
