"""Rates, caps, budgets and Retry-After, as one process sees them."""

from datetime import timedelta
from email.utils import format_datetime

import pytest
import trio

import actors
from actors import QueuePolicy, Rate, Retry, RetryAfter
from actors.testing import open_test_client
from tests.support.stage import AT_ONCE, ONCE, START, claim_rounds, error_types, hold_for, states
from tests.support.waiting import idle, reaches, result, until


def shortest_span(times, count):
    """The least time in which `count` starts happened."""
    return min(last - first for first, last in zip(times, times[count - 1 :], strict=False))


@pytest.mark.parametrize(
    ("rate", "count", "period"), [("10/s", 10, 1), ("0.5/s", 1, 2), ("20 / Hour", 20, 3600)]
)
async def test_a_rate_is_kept_and_nearly_reached_at_no_attempt(
    autojump_clock, virtual, stage, rate, count, period
):
    work = stage.task(rate_limit=rate, retry=ONCE)
    jobs = await virtual.enqueue_many(work.bind(str(n)) for n in range(100))
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert shortest_span(stage.times, count + 1) >= period
    assert stage.times[-1] <= 100 / (0.9 * count) * period
    assert {(i.state, i.attempts) for i in [await job.info() for job in jobs]} == {("completed", 1)}


async def test_a_burst_is_a_head_start_and_idleness_saves_up_no_more(
    autojump_clock, virtual, stage
):
    work = stage.task(rate_limit=Rate("10/m", burst=5))
    async with stage.worker(virtual):
        for _ in range(2):
            began = trio.current_time()
            await virtual.enqueue_many(work.bind("x") for _ in range(30))
            await virtual.wait_idle()
            assert 5 <= sum(began <= at < began + 1 for at in stage.times) <= 6
            await trio.sleep(600)
    assert shortest_span(stage.times, 16) >= 60


async def test_retries_and_snoozes_count_as_starts(autojump_clock, virtual, stage):
    work = stage.task(rate_limit="1/m", retry=AT_ONCE)
    stage.fail("a", times=2)
    stage.fail("b", error=actors.Snooze(0), times=2)
    await virtual.enqueue_many([work.bind("a"), work.bind("b")])
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert len(stage.times) == 6
    assert shortest_span(stage.times, 2) >= 60


async def test_queue_task_and_key_rates_all_apply_at_once(autojump_clock, virtual, stage):
    a = stage.task("a", rate_limit="4/m", rate_limit_per_key="3/m")
    b = stage.task("b")
    calls = [a.bind(key).options(key=key) for key in "x" * 20 + "y" * 8]
    await virtual.enqueue_many(calls + [b.bind("b")] * 20)
    async with stage.worker(virtual, queue_policies={"default": QueuePolicy(rate_limit="8/m")}):
        await virtual.wait_idle()
    assert shortest_span(stage.times, 9) >= 60
    assert shortest_span(sorted(stage.times_of("x") + stage.times_of("y")), 5) >= 60
    assert shortest_span(stage.times_of("x"), 4) >= 60


async def test_a_rate_outlives_its_worker_and_spans_queues(client, stage):
    work = stage.task(rate_limit_per_key="1/h")
    async with stage.worker(client):
        await result(await client.enqueue(work.bind("first").options(key="k")))
    await client.enqueue(work.bind("held").options(key="k", queue="other"))
    async with stage.worker(client):
        await result(await client.enqueue(work.bind("free").options(key="other")))
        await claim_rounds(client)
        hold = await hold_for(client, "rate")
    assert stage.started == ["first", "free"]
    assert (hold.task, hold.key) == ("work", "k")
    assert timedelta(minutes=59) < hold.until - (await client.snapshot()).at < timedelta(minutes=66)


@pytest.mark.parametrize("option", ["max_concurrent", "max_in_flight", "max_concurrent_per_key"])
async def test_a_cap_is_filled_but_not_passed_and_holds_no_other_task(client, stage, option):
    work = stage.task(**{option: 3})
    stage.hold("x")
    await client.enqueue_many(
        work.bind("x").options(key="k", queue=f"q{n % 2}", priority=n % 3) for n in range(30)
    )
    async with stage.worker(client, concurrency=4):
        await stage.starts("x", "x", "x")
        await claim_rounds(client)
        assert (await client.snapshot()).tasks["work"]["running"] == 3
        stage.release()
        await idle(client)
    assert (stage.peak, len(stage.started)) == (3, 30)


async def test_a_cap_of_zero_is_no_cap(autojump_clock, virtual, stage):
    work = stage.task(max_concurrent=0, max_in_flight=0, max_concurrent_per_key=0)
    stage.hold("x")
    await virtual.enqueue_many([work.bind("x")] * 20)
    async with stage.worker(virtual, queue_policies={"default": QueuePolicy(max_concurrent=0)}):
        await stage.starts(*"x" * 20)
    assert stage.peak == 20


async def test_a_job_in_backoff_does_not_hold_its_keys_cap(client, stage):
    work = stage.task(max_concurrent_per_key=1)
    stage.fail("a", error=RetryAfter(3600))
    a, b = await client.enqueue_many(work.bind(label).options(key="k") for label in "ab")
    async with stage.worker(client):
        await result(b)
    assert await states(a, b) == ["scheduled", "completed"]


async def test_cancelling_the_holder_frees_the_cap(client, stage):
    work = stage.task(max_concurrent=1)
    stage.hold("a")
    a, b = await client.enqueue_many([work.bind("a"), work.bind("b")])
    async with stage.worker(client):
        await stage.starts("a")
        await a.cancel()
        await result(b)
    assert stage.peak == 1


async def test_a_queue_policy_is_stored_until_it_is_cleared(client, stage):
    work = stage.task()
    stage.hold("x")
    async with stage.worker(client, queue_policies={"default": QueuePolicy(max_concurrent=1)}):
        pass
    await client.enqueue_many([work.bind("x")] * 3)
    async with stage.worker(client):
        await stage.starts("x")
        await claim_rounds(client)
        assert stage.running == ["x"]
        async with stage.worker(client, queue_policies={"default": QueuePolicy()}):
            await stage.starts(*"xxx")


async def test_a_spent_budget_dead_letters_and_says_so(client, stage):
    work = stage.task(retry_budget="5/h", retry=AT_ONCE)
    stage.fail("x")
    jobs = await client.enqueue_many([work.bind("x")] * 8)
    async with stage.worker(client):
        await idle(client)
    assert len(stage.started) == 8 + 5
    for job in jobs:
        assert (await error_types(job))[-2:] == ["RuntimeError", "RetryBudgetSpent"]
        with pytest.raises(actors.JobFailed, match=r"(?i)budget"):
            await job.result()


async def test_only_a_real_retry_takes_a_token_and_keys_have_their_own(client, stage):
    work = stage.task(retry_budget_per_key="1/h", retry=Retry(2, base=0, never_on=(KeyError,)))
    stage.fail("give up", error=actors.GiveUp("no"))
    stage.fail("never", error=KeyError())
    stage.fail("snooze", error=actors.Snooze(0), times=2)
    stage.fail("first", "second", "other", times=1)
    async with stage.worker(client):
        jobs = []
        for label in "give up", "never", "snooze", "first", "second", "other":
            jobs.append(await client.enqueue(work.bind(label).options(key=str(label == "other"))))
            await idle(client)
    assert await states(*jobs) == ["dead", "dead", "completed", "completed", "dead", "completed"]


async def test_a_retry_that_the_keys_budget_refuses_costs_the_task_nothing(
    autojump_clock, virtual, stage
):
    work = stage.task(retry_budget="2/h", retry_budget_per_key="1/h", retry=AT_ONCE)
    stage.fail("noisy")
    stage.fail("quiet", times=1)
    async with stage.worker(virtual):
        await virtual.enqueue_many([work.bind("noisy").options(key="a")] * 5)
        await virtual.wait_idle()
        assert await result(await virtual.enqueue(work.bind("quiet").options(key="b"))) == "quiet"


async def test_a_budget_refills_and_a_last_attempt_takes_nothing(autojump_clock, virtual, stage):
    work = stage.task(retry_budget="2/h", retry=Retry(2, base=0))
    stage.fail("x")
    runs = []
    async with stage.worker(virtual):
        for wait in 0, 0, 0, 1801, 0:
            await trio.sleep(wait)
            job = await virtual.enqueue(work.bind("x"))
            runs.append((await reaches(job, "dead")).attempts)
    assert runs == [2, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("value", "floor"),
    [
        ("120", 120),
        ("1.5", 1.5),
        ("-5", 0),
        ("nan", 0),
        ("", 0),
        (None, 0),
        (format_datetime(START - timedelta(days=1), usegmt=True), 0),
        (format_datetime(START + timedelta(seconds=300), usegmt=True), 300),
        (timedelta(minutes=2), 120),
        ("86400", 600),
        (1e300, 600),
    ],
)
async def test_retry_after_is_a_capped_floor(autojump_clock, virtual, stage, value, floor):
    work = stage.task(retry=Retry(base=0.1, retry_after_cap=600))
    stage.fail("x", error=RetryAfter(value, pause="task"), times=1)
    job = await virtual.enqueue(work.bind("x"))
    async with stage.worker(virtual):
        await job.result()
    assert floor <= stage.times[1] < floor + 1.2
    assert ((await job.info()).attempts, await error_types(job)) == (2, ["RetryAfter"])


async def test_retry_after_does_not_shorten_the_curve(autojump_clock, virtual, stage):
    work = stage.task(retry=Retry(base=200))
    stage.fail("x", error=RetryAfter(10), times=40)
    await virtual.enqueue_many([work.bind("x")] * 40)
    async with stage.worker(virtual):
        await until(lambda: len(stage.ended) == 40)
        await trio.sleep(1)
    delays = [(job.run_at - START).total_seconds() for job in await virtual.find()]
    assert min(delays) >= 10
    assert 100 < max(delays) < 201


@pytest.mark.parametrize(
    ("pause", "free"), [(None, {"same", "other"}), ("key", {"other"}), ("task", set())]
)
async def test_retry_after_can_hold_the_task_or_the_key(client, stage, pause, free):
    work = stage.task(retry=ONCE)
    stage.fail("x", error=RetryAfter("3600", pause=pause))
    async with stage.worker(client):
        await reaches(await client.enqueue(work.bind("x").options(key="same")), "dead")
    await client.enqueue_many(work.bind(key).options(key=key) for key in ("same", "other"))
    async with stage.worker(client):
        await stage.starts(*free)
        await claim_rounds(client)
    assert set(stage.started) == {"x", *free}


async def test_a_shorter_retry_after_does_not_cut_a_longer_hold(autojump_clock, virtual, stage):
    work = stage.task(retry=ONCE)
    stage.hold("short")
    stage.fail("long", error=RetryAfter(600, pause="task"))
    stage.fail("short", error=RetryAfter(5, pause="task"))
    _, long = await virtual.enqueue_many([work.bind("short"), work.bind("long")])
    async with stage.worker(virtual):
        await reaches(long, "dead")
        stage.release()
        job = await virtual.enqueue(work.bind("next"))
        assert (await hold_for(virtual, "retry_after")).task == "work"
        await job.result()
    assert 600 <= stage.times[-1] < 602


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("rate_limit", "ten/s"),
        ("rate_limit_per_key", "0/s"),
        ("retry_budget", "5"),
        ("retry_budget_per_key", 5),
        ("max_concurrent", -1),
        ("max_in_flight", -1),
        ("max_concurrent_per_key", 1.5),
    ],
)
def test_a_bad_limit_names_the_task(stage, option, value):
    with pytest.raises(actors.ConfigError, match=f"task 'mail'.*{option}={value!r}"):
        stage.task("mail", **{option: value})


@pytest.mark.parametrize(
    ("option", "value"),
    [("rate_limit", "ten/s"), ("max_concurrent", -1), ("order", "random"), ("weight", 0)],
)
async def test_a_bad_limit_names_the_queue_and_leaves_no_worker(
    autojump_clock, virtual, stage, option, value
):
    with pytest.raises(actors.ConfigError, match=f"queue 'mail'.*{option}={value!r}"):
        async with stage.worker(virtual, queue_policies={"mail": QueuePolicy(**{option: value})}):
            pass
    assert not (await virtual.snapshot()).workers


async def test_a_call_without_a_key_is_refused_under_limits_per_key(autojump_clock, virtual, stage):
    work = stage.task(breaker=actors.Breaker(per_key=True))
    with pytest.raises(actors.ConfigError, match="key"):
        await virtual.enqueue_many([work.bind("a").options(key="k"), work.bind("b")])
    assert not await virtual.find()


async def test_a_cap_holds_for_workers_that_share_a_client(client, stage):
    work = stage.task(max_concurrent=3)
    stage.hold("x")
    async with stage.worker(client), stage.worker(client), stage.worker(client):
        await claim_rounds(client)
        await client.enqueue_many([work.bind("x")] * 20)
        await stage.starts(*"xxx")
        await claim_rounds(client)
    assert stage.peak == 3


async def test_the_longest_retry_after_of_a_group_and_any_pause_hold(autojump_clock):
    starts = []

    @actors.task(retry=actors.Retry(base=0))
    async def fetch(throttled: bool) -> None:
        starts.append(trio.current_time())
        if throttled and len(starts) == 1:
            until = actors.current_job().scheduled_for + timedelta(seconds=600)
            raise ExceptionGroup("", [actors.RetryAfter(until), actors.RetryAfter(5, "task")])

    async with open_test_client() as client, actors.open_worker(client, [fetch]):
        await client.enqueue_many([fetch.bind(True), fetch.bind(False).options(delay=1)])
        await client.wait_idle()
    assert starts == pytest.approx([0, 600, 600], abs=0.1)
