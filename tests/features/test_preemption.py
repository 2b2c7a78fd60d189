"""A preemptible job gives its slot to a job of higher priority that lacks nothing else."""

import asyncio
import logging
import threading
import time
from pathlib import Path

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import actors
from actors import QueuePolicy
from actors.model.errors import StoreAway
from actors.model.pressure import PressureSource
from actors.store import workers
from actors.store.preemption.hand_over import finish_and_hand_over
from actors.store.preemption.victims import choose_victims, look_for_urgent
from actors.worker import preemption
from actors.worker.lease import Lease
from tests.support.stage import ONCE, states
from tests.support.waiting import idle, reaches, result, until

LONG = 60  # On virtual time: far past every wait that preemption has.


async def fill(client, stage, task, **priorities):
    """Start jobs one after another, which run until they are released."""
    jobs = []
    for label, priority in priorities.items():
        stage.hold(label)
        jobs.append(await client.enqueue(task.bind(label).options(priority=priority)))
        await stage.starts(label)
    return jobs


async def urgent(client, stage, task, *labels, priority=9, **options):
    stage.hold(*labels)
    calls = [task.bind(label).options(priority=priority, **options) for label in labels]
    return await client.enqueue_many(calls)


def slow_to_stop(stage, **seconds):
    """A preemptible task whose jobs take so long to unwind."""

    @actors.task(name="slow", preemptible=True)
    async def slow(label: str) -> None:
        try:
            await stage._act(label)
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds.get(label, 0))
            raise

    stage.tasks.append(slow)
    return slow


@pytest.fixture
def calls(monkeypatch):
    """The operations that workers have asked of the store."""
    seen, call = [], Lease.call

    def noting(self, operation, *args, **options):
        seen.append(operation)
        return call(self, operation, *args, **options)

    monkeypatch.setattr(Lease, "call", noting)
    return seen


# Who is stopped


async def test_the_victim_is_handed_back_at_no_cost_and_keeps_its_place(client, stage, caplog):
    caplog.set_level(logging.INFO, "actors")
    work = stage.task(preemptible=True, retry=ONCE)
    async with stage.worker(client, concurrency=1):
        [victim] = await fill(client, stage, work, low=0)
        await client.enqueue(work.bind("later"))
        [heir] = await urgent(client, stage, work, "high")
        await stage.starts("high")
        assert await states(victim) == ["pending"]
        stage.release()
        await idle(client)
    assert stage.started == ["low", "high", "low", "later"]
    info = await victim.info()
    assert (info.state, info.attempts, info.crashes, info.errors) == ("completed", 1, 0, [])
    assert f"job {victim.id} (work) is preempted for job {heir.id}" in caplog.messages


async def test_the_lowest_and_newest_go_first_and_no_more_than_needed(client, stage):
    work = stage.task(preemptible=True)
    async with stage.worker(client, concurrency=4):
        await fill(client, stage, work, old=0, new=0, lowest=-1, mid=5)
        await urgent(client, stage, work, "a", "b")
        await stage.starts("a", "b")
        assert stage.running == ["a", "b", "mid", "old"]
        await urgent(client, stage, work, "c", "d", priority=5)
        await stage.starts("c")
        assert sorted(stage.ended) == ["lowest", "new", "old"]


@pytest.mark.parametrize("why", ["equal", "other queue", "not preemptible", "unknown task"])
async def test_only_a_higher_job_of_its_own_queue_stops_a_job(autojump_clock, virtual, stage, why):
    work = stage.task(preemptible=why != "not preemptible")
    other = stage.task("other", preemptible=True)
    if why == "unknown task":
        stage.tasks.remove(other)
    async with stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, work, low=3)
        options = {"equal": {"priority": 3}, "other queue": {"queue": "elsewhere"}}.get(why, {})
        await urgent(virtual, stage, other, "high", **options)
        await trio.sleep(LONG)
        assert (stage.started, stage.ended) == (["low"], [])


async def test_an_abort_step_is_never_stopped(autojump_clock, virtual, stage):
    parent = stage.task("parent", steps=["abort"], preemptible=True)
    child = stage.task("child", retry=ONCE)
    stage.spawn("top", child.bind("bad"))
    stage.fail("bad")
    stage.hold("top:abort")
    async with stage.worker(virtual, concurrency=1):
        await virtual.enqueue(parent.bind("top"))
        await stage.starts("top:abort")
        await urgent(virtual, stage, child, "high")
        await trio.sleep(LONG)
        assert stage.running == ["top:abort"]
        assert "top:abort" not in stage.ended


async def test_a_slot_that_is_on_loan_is_not_taken(autojump_clock, virtual, stage):
    work = stage.task(preemptible=True)

    @actors.task(preemptible=True)
    async def waits() -> None:
        await (await virtual.enqueue(work.bind("borrower"))).result()

    stage.tasks.append(waits)
    stage.hold("borrower")
    async with stage.worker(virtual, concurrency=1):
        lender = await virtual.enqueue(waits.bind())
        await stage.starts("borrower")
        await urgent(virtual, stage, work, "high")
        await trio.sleep(LONG)
        assert (await states(lender), stage.ended) == (["running"], [])


async def test_a_worker_that_is_draining_stops_nothing(autojump_clock, virtual, stage):
    work = stage.task(preemptible=True)
    async with stage.worker(virtual, concurrency=1, grace=2 * LONG):
        await fill(virtual, stage, work, low=0)
        [worker] = (await virtual.snapshot()).workers
        await virtual.drain_worker(worker.id)
        await wait_all_tasks_blocked()
        await urgent(virtual, stage, work, "high")
        await trio.sleep(LONG)
        assert stage.ended == []


# Lacking only a slot


@pytest.mark.parametrize(
    "policy",
    [
        {"max_concurrent": 1},
        {"max_concurrent_per_key": 1},
        {"max_in_flight": 1},
        {"rate_limit": "1/h"},
        {"ordered": "strict"},
        {"limits": [actors.Limit("shared", max_concurrent=1)]},
    ],
    ids=lambda policy: next(iter(policy)),
)
async def test_jobs_that_are_being_preempted_for_count_against_limits(
    autojump_clock, virtual, stage, policy
):
    slow, limited = slow_to_stop(stage, a=2, b=2, c=2), stage.task(**policy)
    async with stage.worker(virtual, concurrency=3):
        await fill(virtual, stage, slow, a=0, b=0, c=0)
        await urgent(virtual, stage, limited, "first", "second", key="k")
        await trio.sleep(1)
        await urgent(virtual, stage, limited, "third", key="k")
        await trio.sleep(LONG)
        assert (stage.running, stage.ended) == (["a", "b", "first"], ["c"])


async def test_a_held_job_hides_none_behind_it(client, stage):
    work, keyed = stage.task(preemptible=True), stage.task("keyed", max_concurrent_per_key=1)
    async with stage.worker(client, concurrency=3):
        await urgent(client, stage, keyed, "busy", key="ash")
        await fill(client, stage, work, a=0, b=0)
        await urgent(client, stage, keyed, "held", key="ash")
        await urgent(client, stage, keyed, "open", key="oak", priority=5)
        await stage.starts("open")
        assert (stage.running, stage.ended) == (["a", "busy", "open"], ["b"])


async def test_a_cost_that_does_not_fit_stops_nothing(autojump_clock, virtual, stage):
    disk = actors.Limit("disk", max_concurrent=10)
    work, big = stage.task(preemptible=True), stage.task("big", limits=[disk])
    async with stage.worker(virtual, concurrency=2):
        await fill(virtual, stage, work, a=0, b=0)
        await urgent(virtual, stage, big, "first", "second", cost={disk: 6})
        await trio.sleep(LONG)
        assert (stage.running, stage.ended) == (["a", "first"], ["b"])


async def test_a_job_preempts_once_its_pause_or_rate_lets_it(autojump_clock, virtual, stage):
    work, rated = stage.task(preemptible=True), stage.task("rated", rate_limit="1/h")
    async with stage.worker(virtual, concurrency=2):
        await fill(virtual, stage, work, a=0, b=0)
        await virtual.pause(task="rated")
        await urgent(virtual, stage, rated, "first", "second")
        await trio.sleep(LONG)
        assert stage.ended == []
        await virtual.resume(task="rated")
        await trio.sleep(3500)
        assert stage.running == ["a", "first"]
        await trio.sleep(200)
        assert stage.running == ["first", "second"]


async def test_a_job_that_pressure_holds_stops_nothing(autojump_clock, virtual, stage):
    work, reading = stage.task(preemptible=True), [0.0]
    async with stage.worker(
        virtual, concurrency=1, pressure=[PressureSource("load", lambda: reading[0])]
    ):
        await fill(virtual, stage, work, low=-5)
        reading[0] = 1.0
        await trio.sleep(1)
        await urgent(virtual, stage, work, "high", priority=-1)
        await trio.sleep(5)
        assert stage.ended == []
        reading[0] = 0.0
        await stage.starts("high")


# The slot


async def test_the_slot_goes_to_the_heir_whatever_queue_has_the_turn(client, stage):
    work = stage.task(preemptible=True)
    async with stage.worker(client, concurrency=2):
        await fill(client, stage, work, a=0, b=0)
        await urgent(client, stage, work, "starved", queue="other")
        await urgent(client, stage, work, "high")
        await stage.starts("high")
        assert (stage.started, stage.ended) == (["a", "b", "high"], ["b"])


@pytest.mark.parametrize("operation", [choose_victims, finish_and_hand_over])
@pytest.mark.parametrize("is_committed", [False, True])
async def test_a_failed_call_costs_no_second_victim(
    autojump_clock, virtual, stage, monkeypatch, operation, is_committed
):
    work, call, to_fail = stage.task(preemptible=True), Lease.call, [operation]

    async def failing_once(self, called, *args, **options):
        if called not in to_fail:
            return await call(self, called, *args, **options)
        to_fail.clear()
        if is_committed:
            await call(self, called, *args, **options)
        error = StoreAway("the connection was lost")
        error.in_doubt = is_committed
        raise error

    monkeypatch.setattr(Lease, "call", failing_once)
    async with stage.worker(virtual, concurrency=2):
        await fill(virtual, stage, work, a=0, b=0)
        await urgent(virtual, stage, work, "starved", queue="other")
        await urgent(virtual, stage, work, "high")
        await trio.sleep(3)
        assert (to_fail, stage.running, stage.ended) == ([], ["a", "high"], ["b"])


async def test_a_rate_counts_the_heir_only_when_it_starts(autojump_clock, virtual, stage):
    slow, rated = slow_to_stop(stage, low=3), stage.task(rate_limit="1/10s")
    async with stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, slow, low=0)
        first, _ = await virtual.enqueue_many(rated.bind(x).options(priority=1) for x in "xy")
        await trio.sleep(2)
        assert await states(first) == ["pending"]
        await stage.starts("x", "y")
        assert stage.times_of("y")[0] - stage.times_of("x")[0] >= 10


async def test_a_slot_that_comes_free_sooner_is_used_and_the_victims_goes_to_the_next(
    autojump_clock, virtual, stage
):
    slow = slow_to_stop(stage, c=4)
    async with stage.worker(virtual, concurrency=3):
        await fill(virtual, stage, slow, a=0, b=0, c=0)
        await urgent(virtual, stage, slow, "first")
        await trio.sleep(1)
        stage.release("a")
        await trio.sleep(1)
        assert stage.running == ["b", "first"]
        await urgent(virtual, stage, slow, "second")
        await trio.sleep(LONG)
        assert (stage.running, stage.ended) == (["b", "first", "second"], ["c", "a"])


async def test_a_victim_that_does_not_stop_is_followed_by_another(autojump_clock, virtual, stage):
    slow = slow_to_stop(stage, c=LONG)
    async with stage.worker(virtual, concurrency=3):
        await fill(virtual, stage, slow, a=0, b=0, c=0)
        await urgent(virtual, stage, slow, "high")
        await trio.sleep(2 * LONG)
        assert (stage.running, stage.ended) == (["a", "b", "high"], ["c", "b"])
        assert stage.times_of("high") == [pytest.approx(preemption.SECONDS_TO_STOP, abs=0.5)]


async def test_the_slot_of_a_cancelled_heir_goes_back_to_the_victim(autojump_clock, virtual, stage):
    slow = slow_to_stop(stage, low=2)
    async with stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, slow, low=0)
        [heir] = await urgent(virtual, stage, slow, "high")
        await trio.sleep(1)
        await heir.cancel()
        await trio.sleep(2)
        assert stage.started == ["low", "low"]
        stage.release()


# What a victim keeps


async def test_a_victim_keeps_its_ordered_key(client, stage):
    ordered, work = stage.task("ordered", preemptible=True, ordered="strict"), stage.task()
    stage.hold("one")
    async with stage.worker(client, concurrency=1):
        await client.enqueue(ordered.bind("one").options(key="k"))
        await stage.starts("one")
        await client.enqueue(ordered.bind("two").options(key="k", priority=5))
        await result(await client.enqueue(work.bind("high").options(priority=9)))
        await stage.starts("one", "one")
        stage.release()
        await idle(client)
    assert stage.started == ["one", "high", "one", "two"]


async def test_a_workflow_keeps_its_steps(autojump_clock, virtual, stage):
    async def act(label: str) -> None:
        await stage._act(label)

    @actors.task(preemptible=True)
    async def flow() -> None:
        for name in ("stored", "cut short"):
            await actors.current_job().step(name, act, name)

    work = stage.task()
    stage.tasks.append(flow)
    stage.hold("cut short")
    async with stage.worker(virtual, concurrency=1):
        job = await virtual.enqueue(flow.bind())
        await stage.starts("cut short")
        await result(await virtual.enqueue(work.bind("high").options(priority=1)))
        stage.release()
        await result(job)
    assert stage.started == ["stored", "cut short", "high", "cut short"]


async def test_ageing_stops_no_job_and_shields_a_victim(autojump_clock, virtual, stage):
    work, policies = stage.task(preemptible=True), {"default": QueuePolicy(ageing=10)}
    async with stage.worker(virtual, concurrency=1, queue_policies=policies):
        await fill(virtual, stage, work, low=0)
        await urgent(virtual, stage, work, "aged", priority=0)
        await trio.sleep(LONG)
        assert stage.ended == []
        await urgent(virtual, stage, work, "first", priority=3)
        await stage.starts("first")
        stage.release("first")
        await stage.starts("low", "low")  # It has reached 6.
        await urgent(virtual, stage, work, "second", priority=6)
        await trio.sleep(LONG)
        assert stage.started == ["low", "first", "low"]
        await urgent(virtual, stage, work, "third", priority=7)
        await stage.starts("third")


# Batches


def batch_task(stage, **options):
    @actors.batch_task(name="batch", size=2, **options)
    async def batch(labels: list[str]) -> None:
        await stage._act("".join(labels))

    stage.tasks.append(batch)
    return batch


async def test_a_batch_is_one_victim_and_is_handed_back_whole(client, stage):
    batch, work = batch_task(stage, max_wait=3600, preemptible=True), stage.task()
    stage.hold("ab")
    async with stage.worker(client, concurrency=1):
        jobs = await client.enqueue_many(map(batch.bind, "ab"))
        await stage.starts("ab")
        await urgent(client, stage, work, "high")
        await stage.starts("high")
        assert await states(*jobs) == ["pending", "pending"]
        stage.release()
        await idle(client)
    assert stage.started == ["ab", "high", "ab"]


async def test_a_batch_takes_one_victim_once_it_is_full_or_due(autojump_clock, virtual, stage):
    batch, work = batch_task(stage, max_wait=LONG, priority=9), stage.task(preemptible=True)
    stage.hold("ab", "cd", "e")
    async with stage.worker(virtual, concurrency=4):
        await fill(virtual, stage, work, w=0, x=0, y=0, z=0)
        await virtual.enqueue(work.bind("starved").options(queue="other"))
        await virtual.enqueue_many(map(batch.bind, "abcde"))
        await trio.sleep(LONG / 2)
        assert stage.running == ["ab", "cd", "w", "x"]
        await trio.sleep(LONG)
        assert (stage.running, len(stage.ended)) == (["ab", "cd", "e", "w"], 3)


# Where handlers run


@actors.task(preemptible=True, runs_in="asyncio", retry=ONCE)
async def in_asyncio(path: str) -> None:
    if not Path(path).exists():
        Path(path).touch()
        await asyncio.sleep(60)


@actors.task(preemptible=True, retry=ONCE)
def in_thread(path: str) -> None:
    if not Path(path).exists():
        Path(path).touch()
        for _ in range(6000):
            trio.from_thread.check_cancelled()
            time.sleep(0.01)


@actors.task(preemptible=True, runs_in="process", retry=ONCE)
def in_process(path: str) -> None:
    if not Path(path).exists():
        Path(path).touch()
        time.sleep(60)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (in_asyncio, {"concurrency": 1}),
        (in_thread, {"concurrency": 1}),
        (in_process, {"processes": 1}),
    ],
    ids=["asyncio", "thread", "process"],
)
async def test_a_handler_is_stopped_wherever_it_runs(sqlite_url, tmp_path, stage, task, options):
    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [task, stage.task()], **options),
    ):
        victim = await client.enqueue(task.bind(str(tmp_path / "began")))
        await until((tmp_path / "began").exists)
        heir = await client.enqueue(task.bind(str(tmp_path)).options(priority=1))
        info = await reaches(victim, "completed")
        assert (info.attempts, info.crashes) == (1, 0)
        assert (await heir.info()).finished_at <= info.started_at


async def test_a_thread_that_returns_anyway_has_completed(client, stage, caplog):
    caplog.set_level(logging.INFO, "actors")
    runs, go = [], threading.Event()

    @actors.task(preemptible=True)
    def deaf() -> bool:
        runs.append(1)
        return go.wait(30)

    work = stage.task()
    async with actors.open_worker(client, [deaf, work], concurrency=1):
        victim = await client.enqueue(deaf.bind())
        await until(lambda: runs)
        heir = await client.enqueue(work.bind("high").options(priority=1))
        await until(lambda: "is preempted" in caplog.text)
        go.set()
        assert (await result(heir), await result(victim), runs) == ("high", True, [1])


# Several workers


async def test_workers_that_race_stop_one_job_for_each_urgent_one(url, stage):
    labels = [f"low{n}" for n in range(8)]
    slow = slow_to_stop(stage, **dict.fromkeys(labels, 0.12))
    async with (
        actors.open_client(url) as one,
        actors.open_client(url) as two,
        stage.worker(one, concurrency=4),
        stage.worker(two, concurrency=4),
    ):
        await fill(one, stage, slow, **dict.fromkeys(labels, 0))
        for count, batch in [(1, "a"), (2, "b"), (5, "cde"), (6, "f")]:
            await urgent(one, stage, slow, *batch)
            await stage.starts(*batch)
            assert len(stage.ended) == count


async def test_a_cap_counts_the_heirs_on_other_workers(autojump_clock, virtual, stage):
    slow, capped = slow_to_stop(stage, a=2, b=2), stage.task(max_concurrent=1)
    async with stage.worker(virtual, concurrency=1), stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, slow, a=0, b=0)
        await urgent(virtual, stage, capped, "first", "second")
        await trio.sleep(LONG)
        assert len(stage.ended) == 1
        assert stage.started == ["a", "b", "first"]


@pytest.mark.parametrize("priorities", [{"a": 0, "b": 3}, {"b": 3, "a": 0}])
async def test_the_lowest_job_of_any_worker_is_the_one_that_waits(
    autojump_clock, virtual, stage, priorities
):
    work = stage.task(preemptible=True)
    async with stage.worker(virtual, concurrency=1), stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, work, **priorities)
        for n in range(5):
            await urgent(virtual, stage, work, f"high{n}")
            await trio.sleep(1)
            assert stage.running == ["b", f"high{n}"]
            stage.release(f"high{n}")
            await trio.sleep(LONG)


async def test_nothing_is_stopped_while_another_worker_has_a_slot(autojump_clock, virtual, stage):
    work = stage.task(preemptible=True)
    async with stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, work, low=0)
        # It never claims, as if it were slow to, and is live for 10 s.
        profile = {"tasks": ["work"], "queues": None, "concurrency": 1, "name": "slow"}
        await virtual._store.write(workers.register, 10, profile, {})
        await urgent(virtual, stage, work, "high")
        await trio.sleep(9)
        assert stage.ended == []
        await stage.starts("high")


async def test_another_worker_preempts_once_a_reservation_lapses(autojump_clock, virtual, stage):
    slow = slow_to_stop(stage, stuck=LONG)
    async with stage.worker(virtual, concurrency=1), stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, slow, stuck=0, other=1)
        await urgent(virtual, stage, slow, "high")
        await trio.sleep(preemption.SECONDS_TO_STOP - 1)
        assert stage.ended == ["stuck"]
        await trio.sleep(3)
        assert stage.running == ["high"]


# What it costs


async def test_a_worker_with_no_preemptible_task_never_looks(autojump_clock, virtual, stage, calls):
    work = stage.task()
    async with stage.worker(virtual, concurrency=1):
        await fill(virtual, stage, work, low=0)
        await urgent(virtual, stage, work, "high")
        await trio.sleep(LONG)
    assert calls
    assert not {look_for_urgent, choose_victims} & set(calls)


async def test_full_workers_rest_while_an_urgent_job_is_held(autojump_clock, virtual, stage, calls):
    work, capped = stage.task(preemptible=True), stage.task("capped", max_concurrent=1)
    async with stage.worker(virtual, concurrency=2), stage.worker(virtual, concurrency=2):
        await fill(virtual, stage, work, a=0, b=0, c=0, d=0)
        await urgent(virtual, stage, capped, "first", "held")
        await trio.sleep(LONG)
        assert choose_victims in calls
        calls.clear()
        await trio.sleep(LONG)
        assert not {look_for_urgent, choose_victims} & set(calls)
