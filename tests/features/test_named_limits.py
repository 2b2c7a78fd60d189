"""Named limits: costs, sharing among tasks, and turns."""

import random
from bisect import bisect_left
from collections import Counter

import pytest
import trio

import actors
from actors import Limit
from tests.support.long import long
from tests.support.stage import ONCE, claim_rounds, hold_for
from tests.support.waiting import idle, result, until


def fullest_window(starts, period):
    times = [at for at, _ in starts]
    ends = [bisect_left(times, at + period) for at in times]
    return max(sum(cost for _, cost in starts[n:end]) for n, end in enumerate(ends))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Limit("a"), "give it a rate"),
        (lambda: Limit("", rate="1/s"), "name"),
        (lambda: Limit("a", rate="fast"), "limit 'a': rate='fast'"),
        (lambda: Limit("a", max_concurrent=0), "max_concurrent=0"),
        (lambda: actors.task(name="t", limits=["a"])(len), "actors.Limit"),
        (lambda: actors.task(name="t", limits=Limit("a", "1/s"))(len), "give a list"),
        (lambda: actors.task(name="t", limits=[Limit("a", "1/s"), Limit("a", "2/s")])(len), "two"),
    ],
)
def test_a_bad_limit_is_refused(make, message):
    with pytest.raises(actors.ConfigError, match=message):
        make()


async def test_a_bad_cost_is_refused_and_nothing_is_stored(autojump_clock, virtual, stage):
    tokens, disk = Limit("tokens", rate=actors.Rate("100/m", burst=10)), Limit("disk", None, 50)
    call = stage.task(limits=[tokens, disk]).bind("x")
    for cost in [{tokens: 111}, {disk: 51}, {"token": 1}, {tokens: -1}, {tokens: 1.5}, 5]:
        with pytest.raises(actors.ConfigError):
            await virtual.enqueue_many([call, call.options(cost=cost)])
    assert await virtual.find() == []
    job = await virtual.enqueue(call.options(cost={tokens: 110, "disk": 50}))
    async with stage.worker(virtual):
        await result(job)


async def test_tasks_may_not_disagree_on_a_limit(client, stage):
    stage.task("a", limits=[Limit("disk", max_concurrent=1)])
    stage.task("b", limits=[Limit("disk", max_concurrent=2)])
    with pytest.raises(actors.ConfigError, match="two different limits are named 'disk'"):
        async with stage.worker(client):
            pass


@pytest.mark.parametrize("largest", [long(10), 100, 1000])
async def test_no_window_holds_more_than_the_rate(autojump_clock, virtual, stage, largest):
    tokens, seeded = Limit("tokens", rate="1000/m"), random.Random(largest)
    tasks = [stage.task(name, limits=[tokens]) for name in "ab"]
    costs = [seeded.randint(1, largest) for _ in range(40 + 4000 // largest)]
    await virtual.enqueue_many(
        seeded.choice(tasks).bind(str(n)).options(cost={tokens: n}, key=seeded.choice("xyz"))
        for n in costs
    )
    async with stage.worker(virtual), stage.worker(virtual):
        await virtual.wait_idle()
    starts = list(zip(stage.times, map(int, stage.started), strict=True))
    assert fullest_window(starts, 60) <= 1000
    if largest <= 100:
        assert sum(costs) / stage.times[-1] >= 0.92 * 1000 / 60


async def test_a_cap_counts_costs_across_tasks_and_workers(client, stage):
    disk = Limit("disk", max_concurrent=10**12)
    a, b = (stage.task(name, limits=[disk]) for name in "ab")
    stage.hold("6", "4", "1")
    await client.enqueue(a.bind("6").options(cost={disk: 6 * 10**11}))
    await client.enqueue(b.bind("4").options(cost={disk: 4 * 10**11}))
    async with stage.worker(client), stage.worker(client):
        await stage.starts("6", "4")
        await client.enqueue(b.bind("1"))
        await claim_rounds(client)
        assert stage.running == ["4", "6"]
        assert (await hold_for(client, "cap")).limit == "disk"
        stage.release("4")
        await stage.starts("1")


async def test_one_lock_over_two_tasks_for_each_key(client, stage):
    account = Limit("account", max_concurrent=1, per_key=True)
    debit, close = (stage.task(name, limits=[account], queue=name) for name in ("debit", "close"))
    with pytest.raises(actors.ConfigError, match="key="):
        await client.enqueue(debit.bind("x"))
    stage.hold("ash 1")
    await client.enqueue(debit.bind("ash 1").options(key="ash"))
    async with stage.worker(client), stage.worker(client):
        await stage.starts("ash 1")
        second = await client.enqueue(close.bind("ash 2").options(key="ash"))
        await result(await client.enqueue(close.bind("oak").options(key="oak")))
        assert stage.started == ["ash 1", "oak"]
        stage.release()
        await result(second)


async def test_a_job_takes_all_its_limits_or_none(autojump_clock, virtual, stage):
    rate, lock = Limit("rate", rate="1/m"), Limit("lock", max_concurrent=1)
    both, locker = stage.task("both", limits=[rate, lock]), stage.task("locker", limits=[lock])
    rated = stage.task("rated", limits=[rate])
    stage.hold("locker")
    await virtual.enqueue(locker.bind("locker"))
    async with stage.worker(virtual):
        await stage.starts("locker")
        await virtual.enqueue(both.bind("both"))
        await trio.sleep(1)
        await result(await virtual.enqueue(rated.bind("rated")), 0.1)
    assert stage.started == ["locker", "rated"]


def sleeper(name, log, **policy):
    async def run(label: str, seconds: float) -> None:
        log.append((label, trio.current_time()))
        await trio.sleep(seconds)

    return actors.task(name=name, **policy)(run)


@pytest.mark.parametrize("limit", [Limit("l", max_concurrent=100), Limit("l", rate="100/s")])
@pytest.mark.parametrize("where", ["task", "queue", "key", "worker"])
async def test_small_jobs_never_starve_a_large_one(autojump_clock, virtual, limit, where):
    log, seeded = [], random.Random(1)
    small = sleeper("small", log, limits=[limit])
    large = small if where in ("queue", "key") else sleeper("large", log, limits=[limit])
    calls = [small.bind("small", seeded.random()).options(cost={limit: 10}) for _ in range(600)]
    await virtual.enqueue_many(x.options(key=str(n % 7)) for n, x in enumerate(calls))
    call = large.bind("large", 0).options(cost={limit: 100}, key="large")
    async with (
        actors.open_worker(virtual, [small] if where == "worker" else {small, large}, grace=0),
        actors.open_worker(virtual, [large], queues=None if where == "worker" else ["none"]),
    ):
        await trio.sleep(2)
        job = await virtual.enqueue(call.options(queue="other") if where == "queue" else call)
        await result(job, 5)


async def test_a_job_that_needs_two_busy_locks_gets_both(autojump_clock, virtual):
    log, locks = [], [Limit(name, max_concurrent=1) for name in "ab"]
    a, b = (sleeper(lock.name, log, limits=[lock]) for lock in locks)
    both = sleeper("both", log, limits=locks)
    await virtual.enqueue_many([a.bind("a", 0.2137), b.bind("b", 0.3071)] * 200)
    async with actors.open_worker(virtual, [a, b, both], grace=0):
        await trio.sleep(1)
        await result(await virtual.enqueue(both.bind("both", 0)), 10)


async def test_a_job_that_no_longer_fits_or_is_not_served_reserves_nothing(client, stage):
    disk = Limit("disk", max_concurrent=100)
    work = stage.task(limits=[disk])
    unserved = sleeper("unserved", [], limits=[disk])
    await client.enqueue(unserved.bind("", 0).options(cost={disk: 50}))
    large = await client.enqueue_many([work.bind("large").options(cost={disk: 100})] * 300)
    await client.set_limit(limit=disk, max_concurrent=50)
    async with stage.worker(client):
        for _ in range(3):
            await result(await client.enqueue(work.bind("small").options(cost={disk: 50})))
        assert "large" not in stage.started
        assert "at most 50" in (await hold_for(client, "too_costly")).detail
        await client.reset_limit(limit=disk)
        await result(large[0])


async def test_a_place_in_line_lapses_with_its_worker(autojump_clock, virtual, stage):
    disk = Limit("disk", max_concurrent=100)
    small, large = stage.task(limits=[disk]), sleeper("large", [], limits=[disk])
    stage.hold("first")
    await virtual.enqueue(small.bind("first"))
    async with stage.worker(virtual):
        await stage.starts("first")
        await virtual.enqueue(large.bind("", 0).options(cost={disk: 100}))
        async with actors.open_worker(virtual, [large]):
            await trio.sleep(0.1)
        await result(await virtual.enqueue(small.bind("second")), 1.5)


@pytest.mark.parametrize(("true_cost", "seconds"), [(10, 0), (1000, 60)])
async def test_a_reported_cost_corrects_a_rate(autojump_clock, virtual, true_cost, seconds):
    tokens, starts = Limit("tokens", rate="1000/m"), []

    @actors.task(limits=[tokens], max_concurrent=1)
    async def ask() -> None:
        starts.append(trio.current_time())
        actors.current_job().report_cost(tokens, true_cost)

    await virtual.enqueue_many([ask.bind().options(cost={tokens: 400})] * 2)
    async with actors.open_worker(virtual, [ask]):
        await virtual.wait_idle()
    assert seconds <= starts[1] < seconds + 1


async def test_a_reported_cost_corrects_a_cap_for_this_attempt_only(client, stage):
    disk, shrink, attempts = Limit("disk", max_concurrent=100), trio.Event(), []
    other = stage.task(limits=[disk])

    @actors.task(limits=[disk], retry=actors.Retry(base=0))
    async def download() -> None:
        attempts.append(job := actors.current_job())
        if job.attempt == 1:
            await shrink.wait()
            job.report_cost(disk, 10)
            await stage.starts("other")
            job.report_cost("typo", 1)

    stage.hold("other")
    job = await client.enqueue(download.bind().options(cost={disk: 100}))
    await client.enqueue(other.bind("other").options(cost={disk: 90}))
    async with actors.open_worker(client, [download, *stage.tasks]):
        await until(lambda: attempts)
        await claim_rounds(client)
        assert stage.started == []
        shrink.set()
        await until(lambda: stage.started)
        await until(lambda: error_of(job))
        await claim_rounds(client)
        assert len(attempts) == 1
        stage.release()
        await result(job)
    assert "'typo' is not among its limits" in await error_of(job)


async def error_of(job):
    return "".join(error.message for error in (await job.info()).errors)


@pytest.mark.parametrize("per_key", [False, True])
async def test_retry_after_holds_all_who_share_a_limit(autojump_clock, virtual, stage, per_key):
    api = Limit("api", max_concurrent=10, per_key=per_key)
    a, b = stage.task("a", limits=[api], retry=ONCE), stage.task("b", limits=[api])
    stage.fail("refused", error=actors.RetryAfter(30, pause=api))
    await virtual.enqueue(a.bind("refused").options(key="k"))
    async with stage.worker(virtual):
        await virtual.wait_idle()
        await virtual.enqueue_many(b.bind(key).options(key=key) for key in ("k", "other"))
        assert (await hold_for(virtual, "retry_after")).limit == "api"
        await virtual.wait_idle()
    assert stage.times_of("k") == [pytest.approx(30, abs=0.1)]
    assert stage.times_of("other") == [pytest.approx(0 if per_key else 30, abs=0.1)]


@pytest.mark.parametrize("how", ["fifo", "lifo", "batches"])
async def test_keys_that_save_up_do_not_bury_an_open_one(autojump_clock, virtual, how):
    tokens = Limit("tokens", rate=actors.Rate("100/h", burst=100), per_key=True)
    started = []

    async def one(label: str) -> None:
        started.append(label)

    async def many(labels: list[str]) -> None:
        started.extend(labels)

    work = actors.task(name="work", limits=[tokens])(one)
    if how == "batches":
        work = actors.batch_task(name="work", size=1, max_wait=1, limits=[tokens])(many)
    await virtual.enqueue_many(
        work.bind("x").options(key=f"{n:03}", cost={tokens: cost})
        for cost in ((150, 60) if how == "lifo" else (60, 150))
        for n in range(250)
    )
    policies = {"default": actors.QueuePolicy(order="lifo")} if how == "lifo" else {}
    async with actors.open_worker(virtual, [work], concurrency=8, queue_policies=policies):
        await trio.sleep(1)
        await result(await virtual.enqueue(work.bind("open").options(key="200 open")), 0.1)
    assert Counter(started) == {"x": 250, "open": 1}


async def test_the_newest_job_of_a_key_is_judged_in_a_lifo_queue(client, stage):
    disk = Limit("disk", max_concurrent=100, per_key=True)
    work = stage.task(limits=[disk])
    stage.hold("first")
    async with stage.worker(client, queue_policies={"default": actors.QueuePolicy(order="lifo")}):
        await client.enqueue(work.bind("first").options(key="a", cost={disk: 50}))
        await stage.starts("first")
        jobs = [("large", "a", 100), ("small", "a", 10), ("other", "b", 10)]
        await client.enqueue_many(work.bind(x).options(key=k, cost={disk: n}) for x, k, n in jobs)
        await stage.starts("small", "other")
        assert "costs 100" in (await hold_for(client, "cap")).detail


async def test_awaiting_a_job_that_needs_the_waiters_own_lock_raises(client):
    lock = Limit("lock", max_concurrent=1)

    @actors.task(limits=[lock])
    async def inner() -> None: ...

    @actors.task(limits=[lock], retry=ONCE)
    async def outer() -> None:
        await (await actors.current_job().client.enqueue(inner.bind())).result()

    async with actors.open_worker(client, [inner, outer]):
        with pytest.raises(actors.JobFailed, match="limit 'lock'"):
            await result(await client.enqueue(outer.bind()))
        await idle(client)


@pytest.mark.parametrize("per_key", [False, True])
async def test_a_cap_counts_jobs_under_an_alias_that_this_worker_does_not_know(
    client, stage, per_key
):
    lock = Limit("lock", max_concurrent=1, per_key=per_key)
    old, other = stage.task("old"), stage.task("other", limits=[lock])
    renamed = stage.task("new", aliases=["old"], limits=[lock])
    stage.hold("first")
    await client.enqueue(old.bind("first").options(key="k"))
    async with actors.open_worker(client, [renamed]):
        await stage.starts("first")
        second = await client.enqueue(other.bind("second").options(key="k"))
        async with actors.open_worker(client, [other, stage.tasks[0]]):
            await claim_rounds(client)
            assert stage.started == ["first"]
            stage.release()
            await result(second)
