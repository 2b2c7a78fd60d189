"""Who goes next: priorities, FIFO and LIFO, weights and fair turns."""

import itertools
import random

import pytest
import trio

import actors
from actors import QueuePolicy
from actors.testing import open_test_client
from tests.support.claims import claim
from tests.support.effort import metered_client
from tests.support.long import long
from tests.support.waiting import idle, until


async def drain(client, stage, calls, **options):
    await client.enqueue_many(calls)
    async with stage.worker(client, **{"concurrency": 1, **options}):
        await idle(client)
    return stage.started


async def test_priority_holds_across_the_tasks_and_keys_of_a_queue(client, stage):
    tasks = [stage.task("a"), stage.task("b", max_concurrent=50), stage.task("c", priority=7)]
    pick = random.Random(1)
    priorities = [pick.randint(-3, 3) for _ in range(40)]
    calls = [
        pick.choice(tasks).bind(str(n)).options(priority=n, key=pick.choice([None, "x", "y"]))
        for n in priorities
    ]
    order = await drain(client, stage, [*calls, tasks[2].bind("7")])
    assert [int(label) for label in order] == [7, *sorted(priorities, reverse=True)]


async def test_a_batch_claim_takes_the_highest_priorities(client, stage):
    a, b = stage.task("a"), stage.task("b")
    stage.hold(*map(str, range(20)))
    await client.enqueue_many(
        (a, b)[n % 3 == 0].bind(str(n)).options(priority=n) for n in range(20)
    )
    async with stage.worker(client, concurrency=6):
        await until(lambda: len(stage.started) == 6)
    assert sorted(map(int, stage.started)) == list(range(14, 20))


async def test_an_urgent_job_overtakes_a_backlog_that_is_being_served(client, stage):
    slow, urgent = stage.task("slow"), stage.task("urgent", priority=1)
    stage.hold("x")
    await client.enqueue_many([slow.bind("x")] * 5)
    async with stage.worker(client, concurrency=1):
        await stage.starts("x")
        await client.enqueue(urgent.bind("urgent"))
        stage.release()
        await idle(client)
    assert stage.started[1] == "urgent"


@pytest.mark.parametrize(("order", "expected"), [("fifo", "!abcdef"), ("lifo", "!fedcba")])
async def test_order_within_a_priority(client, stage, order, expected):
    work = stage.task()
    calls = [work.bind(label).options(priority=int(label == "!")) for label in "abc!def"]
    started = await drain(
        client, stage, calls, queue_policies={"default": QueuePolicy(order=order)}
    )
    assert "".join(started) == expected


async def test_a_held_job_keeps_its_place(autojump_clock, virtual, stage):
    work = stage.task(rate_limit="1/m")
    await virtual.enqueue_many(work.bind(label) for label in "abcdef")
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert "".join(stage.started) == "abcdef"


async def test_a_held_high_priority_does_not_block_lower_ones(client, stage):
    high, low = stage.task("high", priority=9, rate_limit="1/d"), stage.task("low")
    await client.enqueue_many([high.bind("high")] * 50 + [low.bind("low")] * 3)
    async with stage.worker(client, concurrency=1):
        await stage.starts("low", "low", "low")
    assert stage.started == ["high", "low", "low", "low"]


@pytest.mark.parametrize("concurrency", [1, 8])
async def test_queues_share_a_worker_by_weight(autojump_clock, virtual, stage, concurrency):
    work = stage.task()
    calls = [work.bind(queue).options(queue=queue) for queue in "ab" for _ in range(200)]
    policies = {"a": QueuePolicy(weight=3)}
    started = await drain(virtual, stage, calls, queue_policies=policies, concurrency=concurrency)
    assert started[:200].count("a") == pytest.approx(150, abs=10)


async def test_a_queue_that_was_empty_has_saved_up_no_turns(autojump_clock, virtual, stage):
    work = stage.task()
    a, b = (work.bind(queue).options(queue=queue) for queue in "ab")
    async with stage.worker(virtual, concurrency=1):
        await virtual.enqueue_many([b] + [a] * 100)
        await virtual.wait_idle()
        await virtual.enqueue_many([a, b] * 50)
        await virtual.wait_idle()
    assert stage.started[101:121].count("a") == pytest.approx(10, abs=2)


@pytest.mark.parametrize("part", ["queue", "key"])
async def test_a_flood_does_not_starve_nine_others(client, stage, part):
    work = stage.task()
    names = ["m"] * 2000 + list("abcdvwxyz")
    await client.enqueue_many(work.bind(name).options(**{part: name}) for name in names)
    async with stage.worker(client, concurrency=4):
        await stage.starts(*"abcdvwxyz")
    assert set(stage.started[:24]) == set(names)


async def test_one_tasks_flood_does_not_starve_another_tasks_key(autojump_clock, virtual, stage):
    a, b = stage.task("a"), stage.task("b")
    calls = [a.bind("flood").options(key="big")] * 200 + [b.bind("one").options(key="small")]
    assert (await drain(virtual, stage, calls)).index("one") < 10


@pytest.mark.parametrize("concurrency", [1, 10])
async def test_keys_take_even_turns_and_keep_their_own_order(
    autojump_clock, virtual, stage, concurrency
):
    work = stage.task()
    calls = [work.bind(f"{key}{n:02}").options(key=key) for key in "abc" for n in range(60)]
    started = await drain(virtual, stage, calls, concurrency=concurrency)
    for key in "abc":
        assert sum(label[0] == key for label in started[:90]) == pytest.approx(30, abs=5)
        if concurrency == 1:
            own = [label for label in started if label[0] == key]
            assert own == sorted(own)


async def test_a_free_key_is_found_among_a_thousand_held_ones(client, stage):
    work = stage.task(rate_limit_per_key="1/d")
    await client.enqueue_many([work.bind("x").options(key=f"k{n}") for n in range(1000)] * 2)
    async with stage.worker(client):
        await until(lambda: len(stage.ended) == 1000)
        for key in "a", "k5000", "z":
            await client.enqueue(work.bind(key).options(key=key))
            await stage.starts(key)
    assert len(stage.started) == 1003


async def test_a_worker_serves_only_its_queues(autojump_clock, virtual, stage):
    work = stage.task()
    await virtual.enqueue_many(work.bind(queue).options(queue=queue) for queue in "ab")
    async with stage.worker(virtual, queues=["b"]):
        await stage.starts("b")
    assert [job.queue for job in await virtual.find(state=actors.State.PENDING)] == ["a"]
    assert stage.started == ["b"]


@pytest.mark.parametrize(
    "limit",
    [{"max_concurrent": 1}, {"max_in_flight": 1}, {"max_concurrent_per_key": 1}],
    ids="".join,
)
async def test_queues_share_a_limited_task_by_weight(client, stage, limit):
    work = stage.task(**limit)
    calls = [work.bind(queue).options(queue=queue, key="k") for queue in "ab" for _ in range(40)]
    policies = {"b": QueuePolicy(weight=4)}
    started = await drain(client, stage, calls, queue_policies=policies, concurrency=10)
    assert started[:40].count("b") == pytest.approx(32, abs=2)


async def test_a_queue_that_was_paused_has_saved_up_no_turns(autojump_clock, virtual, stage):
    work = stage.task(rate_limit="1/s")
    await virtual.enqueue_many([work.bind(queue).options(queue=queue) for queue in "ab"] * 100)
    await virtual.pause(queue="b")
    async with stage.worker(virtual):
        await until(lambda: len(stage.started) >= 50, 100)
        await virtual.resume(queue="b")
        await virtual.wait_idle()
    assert stage.started[52:72].count("a") == pytest.approx(10, abs=1)


async def test_a_flood_in_one_task_does_not_hide_the_keys_of_another(client, stage):
    fetch, mail = stage.task("fetch"), stage.task("mail")
    calls = [fetch.bind("ash").options(key="ash")] * 30
    calls += [mail.bind(key).options(key=key) for key in ("ash", "oak")]
    assert (await drain(client, stage, calls)).index("oak") < 3


@pytest.mark.parametrize("own_task", [False, True])
@pytest.mark.parametrize("key", [long(None), "acme", long("zeta"), "\U0001f333"])
async def test_keys_that_keep_rising_starve_no_other(client, stage, key, own_task):
    numbers = iter(range(40))

    def next_order():
        return [order.bind().options(key=f"order {n:03}") for n in itertools.islice(numbers, 1)]

    @actors.task(name="order")
    async def order(label: str = "order") -> None:
        stage.started.append(label)
        if len(stage.started) == 10:
            other = stage.tasks[1] if own_task else order
            await client.enqueue(other.bind("other").options(key=key))
        await client.enqueue_many(next_order())

    stage.task("other")
    stage.tasks.append(order)
    started = await drain(client, stage, [call for _ in range(5) for call in next_order()])
    assert started.index("other") < 10 + 4 * 5


async def test_one_key_at_several_priorities_leaves_the_cap_to_others(
    autojump_clock, virtual, stage
):
    work = stage.task(max_concurrent=3, max_concurrent_per_key=1)
    stage.hold("a", "b", "c")
    calls = [work.bind("a").options(key="a", priority=n) for n in (1, 2, 3)]
    await virtual.enqueue_many(calls + [work.bind(key).options(key=key) for key in "bc"])
    async with stage.worker(virtual):
        await stage.starts("a", "b", "c")


async def test_an_urgent_job_overtakes_a_bulk_drain_on_a_test_s_clock(
    autojump_clock, virtual, stage
):
    work = stage.task()
    await virtual.enqueue_many([work.bind("x")] * 3000)
    async with virtual.events() as events, stage.worker(virtual):
        await anext(events)
        await virtual.enqueue(work.bind("urgent").options(priority=9))
        await virtual.wait_idle()
    assert stage.started.index("urgent") < 1000


async def test_keys_that_keep_falling_do_not_starve_their_own_task(client, stage):
    numbers = iter(range(60, 0, -1))
    report = stage.task("report")

    @actors.task(name="mail")
    async def mail() -> None:
        stage.started.append("mail")
        await client.enqueue(report.bind("report").options(key=f"day {next(numbers):02}"))

    stage.tasks.append(mail)
    calls = [report.bind("tenant").options(key="tenant"), *[mail.bind()] * 40]
    started = await drain(client, stage, calls)
    assert "tenant" in started[:10]
    assert started[:40].count("report") >= 10


async def test_a_claim_gives_up_on_a_long_run_of_expired_keys(url, stage):
    work = stage.task()
    async with actors.open_client(url) as client:
        calls = [work.bind("x").options(key=str(n), expires_in=1e-6) for n in range(5000)]
        await client.enqueue_many(calls)
    async with metered_client(url) as (client, meter):
        result = await client._store.write(claim, 1, 4, [work.name])
    assert not result.claims
    assert meter.rows < 200_000


@actors.task
async def nothing(n: int = 0) -> None:
    pass


@pytest.mark.parametrize("limit", [{"max_concurrent": 1}, {"rate_limit": "50/s"}])
async def test_keys_take_turns_under_a_limit_beside_a_keyless_task(limit, autojump_clock):
    started = []

    @actors.task(**limit)
    async def limited() -> None:
        started.append(actors.current_job().key)
        await trio.sleep(0.1)

    async with open_test_client() as client:
        await client.enqueue_many(limited.bind().options(key=key) for key in "a" * 30 + "bcdef")
        await client.enqueue_many(nothing.bind(n) for n in range(500))
        async with actors.open_worker(client, [limited, nothing], concurrency=4):
            await client.wait_idle()
    assert set(started[:8]) == set("abcdef")
