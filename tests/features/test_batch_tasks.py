"""Batch tasks: a job for each row, one call for many, and an outcome for each."""

import json
import os
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import pytest
import trio

import actors
import actors.testing
from actors.model.errors import Rejected
from actors.store import finish
from tests.support.stage import AT_ONCE, ONCE, error_types, hold_for, states
from tests.support.waiting import idle, reaches, result, until


@dataclass
class Reading:
    value: int


def halve(readings):
    job = actors.current_job()
    assert len(job.batch) == len(readings)
    job.logger.info("halving %d", len(readings))
    job.progress(1, 2)
    return [
        actors.GiveUp("odd") if each.value % 2 else (each.value // 2, own.id)
        for each, own in zip(readings, job.batch, strict=True)
    ]


Halves = list[tuple[int, int] | Exception]


@actors.batch_task(size=4, max_wait=60)
async def in_trio(readings: list[Reading]) -> Halves:
    return halve(readings)


@actors.batch_task(size=4, max_wait=60, runs_in="asyncio")
async def in_asyncio(readings: list[Reading]) -> Halves:
    return halve(readings)


@actors.batch_task(size=4, max_wait=60)
def in_thread(readings: Sequence[Reading]) -> Halves | None:
    return halve(readings)


@actors.batch_task(size=4, max_wait=60, runs_in="process", timeout=30)
def in_process(readings: list[Reading]) -> Halves:
    return halve(readings)


@actors.batch_task(size=3, max_wait=0, runs_in="process")
def poisoned(rows: list[str]) -> list[str]:
    if "poison" in rows:
        os._exit(1)
    return rows


class Service:
    """A batch task that notes its calls, and answers each as the test says."""

    def __init__(self, answer=list, name="send", **options):
        self.calls, self.times = [], []
        self.gate = None

        async def send(rows: list[int]) -> list[int | Exception] | None:
            self.calls.append(list(rows))
            self.times.append(trio.current_time())
            if self.gate is not None:
                await self.gate.wait()
            return answer(rows)

        self.task = actors.batch_task(name=name, **{"size": 3, "max_wait": 0, **options})(send)

    async def enqueue(self, client, rows, **options):
        return await client.enqueue_many(self.task.bind(x).options(**options) for x in rows)

    def worker(self, client, *others, **options):
        return actors.open_worker(client, [self.task, *others], **{"grace": 0, **options})

    async def drain(self, client, **options):
        async with self.worker(client, **options):
            await idle(client, 10_000)


def down(rows):
    raise ConnectionError("down")


async def test_each_job_has_its_own_outcome_wherever_the_call_runs(client):
    tasks = [in_trio, in_asyncio, in_thread, in_process]
    async with actors.open_worker(client, tasks, processes=1):
        for task in tasks:
            jobs = await client.enqueue_many(task.bind(Reading(n)) for n in (2, 3, 4, 6))
            await idle(client)
            assert await states(*jobs) == ["completed", "dead", "completed", "completed"]
            assert await jobs[2].result() == (2, jobs[2].id)
            assert (await jobs[3].info()).progress.done == 1
            assert [[line.text for line in await job.logs()] for job in jobs[:2]] == [
                ["halving 4"],
                [f"ran in a batch of 4, whose log is with job {jobs[0].id}"],
            ]


async def test_batches_are_of_one_key_and_a_short_one_waits(virtual, autojump_clock):
    service = Service(max_wait=10)
    await service.enqueue(virtual, range(4), key="a")
    await service.enqueue(virtual, [10, 11], key="b")
    await service.drain(virtual)
    assert (service.calls[0], sorted(service.calls[1:])) == ([0, 1, 2], [[3], [10, 11]])
    assert service.times == pytest.approx([0, 10, 10], abs=0.1)


async def test_a_call_takes_one_slot_and_one_start(virtual, autojump_clock):
    service = Service(rate_limit="1/m", max_concurrent=1)
    await service.enqueue(virtual, range(6))
    await service.drain(virtual, concurrency=1)
    assert service.calls == [[0, 1, 2], [3, 4, 5]]
    assert service.times == pytest.approx([0, 60], abs=1)


async def test_items_are_judged_by_their_own_attempts(virtual, autojump_clock):
    once = {2: actors.Snooze(5), 3: actors.RetryAfter(20)}
    service = Service(
        lambda rows: [ValueError("bad") if x == 1 else once.pop(x, x) for x in rows],
        size=4,
        retry=actors.Retry(attempts=2, base=0),
    )
    jobs = await service.enqueue(virtual, range(4))
    await service.drain(virtual)
    assert await states(*jobs) == ["completed", "dead", "completed", "completed"]
    assert [await error_types(x) for x in jobs] == [[], ["ValueError"] * 2, [], ["RetryAfter"]]
    assert service.calls == [[0, 1, 2, 3], [1], [2], [3]]
    assert service.times == pytest.approx([0, 0, 5, 20], abs=0.1)


async def test_a_raised_error_spends_each_jobs_own_attempt(virtual, autojump_clock):
    service = Service(down, max_wait=5, retry=actors.Retry(attempts=2, base=0))
    await service.enqueue(virtual, [0])
    async with service.worker(virtual):
        await trio.sleep(6)
        await service.enqueue(virtual, [1, 2])
        await idle(virtual)
    assert service.calls == [[0], [0, 1, 2], [1, 2]]


async def test_none_completes_all(virtual, autojump_clock):
    service = Service(lambda rows: rows.clear())
    jobs = await service.enqueue(virtual, range(3))
    await service.drain(virtual)
    assert [await job.result() for job in jobs] == [None] * 3


@pytest.mark.parametrize(("value", "told"), [([1], "1 results for 3"), ({}, "a dict for 3")])
async def test_a_misfit_ends_all(virtual, autojump_clock, value, told):
    service = Service(lambda rows: value)
    jobs = await service.enqueue(virtual, range(3))
    await service.drain(virtual)
    for job in jobs:
        with pytest.raises(actors.JobFailed, match=told):
            await job.result()
    assert len(service.calls) == 1


async def test_a_bad_row_or_result_is_dead_alone(virtual, autojump_clock):
    @actors.task(name="old")
    async def old(number: int | str) -> None: ...

    service = Service(lambda rows: [x or "zero" for x in rows], aliases=["old"])
    jobs = await virtual.enqueue_many(map(old.bind, ["one", 0, 2, "alone"]))
    await service.drain(virtual)
    assert service.calls == [[0, 2]]
    assert await states(*jobs) == ["dead", "dead", "completed", "dead"]
    assert [await error_types(job) for job in jobs[:2]] == [["PayloadError"]] * 2


async def test_middleware_and_the_longest_timeout_go_round_the_call(virtual, autojump_clock):
    service, seen = Service(retry=ONCE, timeout=5), []
    service.gate = trio.Event()

    async def note(job, call_next):
        seen.append([each.tags for each in job.batch])
        await call_next()

    jobs = await service.enqueue(virtual, [0], timeout=1, tags=["a"])
    jobs += await service.enqueue(virtual, [1])
    await service.drain(virtual, middleware=[note])
    assert seen == [[["a"], []]]
    for job in jobs:
        with pytest.raises(actors.JobFailed, match="timed out after 5 s"):
            await job.result()


async def test_a_failed_call_counts_once_against_a_breaker(virtual, autojump_clock):
    def answer(rows):  # The probe's first job fails, but the service is back.
        return down(rows) if len(service.calls) < 3 else [rows[0] or ValueError(), *rows[1:]]

    breaker = actors.Breaker(failures=2, cooldown=30)
    service = Service(answer, retry=actors.Retry(attempts=3, base=0), breaker=breaker)
    jobs = await service.enqueue(virtual, range(3))
    await service.drain(virtual)
    assert service.times == pytest.approx([0, 0, 30], abs=0.1)
    assert await states(*jobs) == ["dead", "completed", "completed"]
    service.gate = trio.Event()
    await service.enqueue(virtual, range(1, 7))
    async with service.worker(virtual):
        await until(lambda: len(service.calls) == 5)  # Two at once, so it has closed.


async def test_a_failed_call_spends_one_retry_of_a_budget(virtual, autojump_clock):
    service = Service(down, retry=AT_ONCE, retry_budget="2/h")
    jobs = await service.enqueue(virtual, range(3))
    await service.drain(virtual)
    assert service.calls == [[0, 1, 2]] * 3
    assert [(await error_types(job))[-1] for job in jobs] == ["RetryBudgetSpent"] * 3


async def test_report_cost_corrects_the_whole_call(virtual, autojump_clock):
    tokens = actors.Limit("tokens", rate="100/m")
    service = Service(lambda _: actors.current_job().report_cost(tokens, 1), limits=[tokens])
    await service.enqueue(virtual, range(6), cost={tokens: 30})
    await service.drain(virtual)
    assert service.calls == [[0, 1, 2], [3, 4, 5]]
    assert service.times[1] < 5


async def test_a_call_stops_only_when_all_its_jobs_are_cancelled(client):
    service = Service(lambda rows: [ValueError(), *rows[1:]])
    service.gate = trio.Event()
    jobs = await service.enqueue(client, range(6))
    async with service.worker(client):
        await until(lambda: len(service.calls) == 2)
        assert len((await client.snapshot()).running) == 6
        for job in (*jobs[:2], *jobs[3:]):
            await job.cancel()
        await reaches(jobs[5], "cancelled")
        assert await states(*jobs) == ["running"] * 3 + ["cancelled"] * 3
        service.gate.set()
        await idle(client)
    assert await states(*jobs[:3]) == ["cancelled", "completed", "completed"]


async def test_a_shutdown_hands_every_job_back(client):
    service = Service()
    service.gate = trio.Event()
    jobs = await service.enqueue(client, range(3))
    async with service.worker(client):
        await until(lambda: service.calls)
    assert await states(*jobs) == ["pending"] * 3
    assert [await error_types(job) for job in jobs] == [[]] * 3


async def test_no_job_of_an_abandoned_thread_is_handed_back(sqlite_url, monkeypatch):
    monkeypatch.setattr("actors.worker.dispatcher._SECONDS_BEFORE_ABANDONING", 0.01)
    began, gate = threading.Event(), threading.Event()

    @actors.batch_task(size=3)
    def stuck(rows: list[int]) -> None:
        began.set()
        gate.wait(30)

    async with actors.open_client(sqlite_url) as client:
        jobs = await client.enqueue_many(map(stuck.bind, range(3)))
        async with actors.open_worker(client, [stuck], grace=0):
            await until(began.is_set)
        gate.set()
        assert await states(*jobs) == ["running"] * 3


async def test_a_lost_lease_stops_the_call_and_its_jobs_run_again(sqlite_url):
    service = Service()
    service.gate = trio.Event()
    async with actors.open_client(sqlite_url) as client, service.worker(client, lease=1):
        jobs = await service.enqueue(client, range(3))
        await until(lambda: service.calls)
        service.gate = None
        with closing(sqlite3.connect(sqlite_url, isolation_level=None)) as connection:
            connection.execute("UPDATE actors_workers SET lease = 0")
        assert [await result(job) for job in jobs] == [0, 1, 2]
    assert service.calls == [[0, 1, 2]] * 2


async def test_a_poison_row_is_dead_alone(sqlite_url):
    async with actors.open_client(sqlite_url) as client:
        jobs = await client.enqueue_many(map(poisoned.bind, ["a", "poison", "b"]))
        async with actors.open_worker(client, [poisoned], processes=1):
            await idle(client, 60)
        assert await states(*jobs) == ["completed", "dead", "completed"]
        assert [(await job.info()).crashes for job in jobs] == [2, 5, 2]


async def test_a_rejected_result_is_dead_alone(virtual, autojump_clock, monkeypatch):
    def refuse_1(transitions, outcomes, complete=finish._complete):
        if any(each.result == "1" for each in outcomes):
            raise Rejected("no room")
        return complete(transitions, outcomes)

    monkeypatch.setattr(finish, "_complete", refuse_1)
    service = Service()
    jobs = await service.enqueue(virtual, range(6))
    await service.drain(virtual, concurrency=1)
    assert await states(*jobs) == ["completed", "dead", *["completed"] * 4]


async def test_large_rows_make_smaller_batches(client, monkeypatch):
    for module in ("store.claim.batches", "store.claim.take", "store.finish"):
        monkeypatch.setattr(f"actors.{module}.BATCH_BYTES", 10_000)
    calls = []

    @actors.batch_task(size=20, max_wait=0)
    async def double(rows: list[str]) -> list[str]:
        calls.append(rows)
        return [2 * row for row in rows]

    rows = [str(n % 10) * (3000 if n % 2 else 1) for n in range(20)]
    jobs = await client.enqueue_many(map(double.bind, rows))
    async with actors.open_worker(client, [double]):
        assert [await result(job) for job in jobs] == [2 * row for row in rows]
    assert max(len("".join(call)) for call in calls) <= 10_000 and len(calls) < 10


async def test_rows_that_are_left_out_cost_nothing(virtual, autojump_clock, monkeypatch):
    monkeypatch.setattr("actors.store.claim.batches.BATCH_BYTES", 25)
    tokens = actors.Limit("tokens", rate="60/m")
    service = Service(size=6, limits=[tokens])
    await service.enqueue(virtual, range(6), cost={tokens: 10})
    await service.drain(virtual)
    assert service.calls == [[0, 1], [2, 3], [4, 5]]
    assert service.times[-1] < 45


async def test_a_worker_takes_no_more_than_its_own_code_can(virtual, autojump_clock):
    seen = []

    @actors.task(name="send")
    async def old(row: int) -> None:
        seen.append(row)

    service = Service()
    async with actors.open_worker(virtual, [old]), service.worker(virtual, queues=["other"]):
        await service.enqueue(virtual, range(5))
        await idle(virtual)
    assert sorted(seen) == list(range(5))


async def test_they_are_children_and_are_awaited_like_any_job(client):
    service = Service(max_wait=0.05)
    calls = [service.task.bind(n) for n in range(4)]

    async def total(_: None, children: actors.Children[int]) -> int:
        return sum(await children.results())

    @actors.task(finalize=total)
    async def spawning() -> None:
        actors.current_job().spawn_children(calls)

    @actors.task
    async def calling() -> int:
        return sum(await actors.current_job().call_many("all", calls))

    @actors.task
    async def awaiting() -> int:
        jobs = await actors.current_job().client.enqueue_many(calls)
        return sum([await job.result() for job in reversed(jobs)])

    async with service.worker(client, spawning, calling, awaiting, concurrency=1):
        for parent in (spawning, calling, awaiting):
            assert await result(await client.enqueue(parent.bind())) == 6
    assert service.calls == [[0, 1, 2], [3]] * 3


async def test_run_job_skips_the_wait_and_shows_the_items_error():
    @actors.task
    async def awaiting() -> int:
        job = await actors.current_job().client.enqueue(in_trio.bind(Reading(4)))
        return (await job.result())[0]

    with trio.fail_after(30):
        assert await actors.testing.run_job(awaiting.bind(), tasks=[in_trio]) == 2
        with pytest.raises(actors.JobFailed) as failure:
            await actors.testing.run_job(in_thread.bind(Reading(1)))
    assert isinstance(failure.value.__cause__, actors.GiveUp)


async def test_what_an_operator_sees(sqlite_url):
    service = Service(size=300, max_wait=60)
    service.gate = trio.Event()

    async def succeeded():
        return (await client.snapshot()).workers[0].succeeded == 600

    async with actors.open_client(sqlite_url) as client, client.events(buffer=5000) as events:
        jobs = await service.enqueue(client, range(601))
        async with service.worker(client, lease=1):
            await until(lambda: len(service.calls) == 2)
            await hold_for(client, "batch")
            assert {jobs[0].id, jobs[300].id} < {x.id for x in (await client.snapshot()).running}
            service.gate.set()
            await until(succeeded)
        kinds = [(await anext(events)).kind for _ in range(1801)]
    assert kinds.count("started") == kinds.count("completed") == 600


@pytest.mark.parametrize(
    "use",
    [
        lambda job: job.step("a", print),
        lambda job: job.sleep("a", 1),
        lambda job: job.receive("a"),
        lambda job: job.call("a", in_trio.bind(Reading(1))),
        lambda job: job.complete_on(None),
        lambda job: job.spawn_child(in_trio.bind(Reading(1))),
        lambda job: job.idempotency_key("a"),
    ],
)
async def test_members_that_need_one_job_are_refused(use):
    @actors.batch_task(retry=ONCE)
    def send(rows: list[int]) -> None:
        use(actors.blocking.current_job())

    with pytest.raises(actors.JobFailed, match="runs many jobs in one call"):
        await actors.testing.run_job(send.bind(1))


def fine(rows: list[int]) -> None: ...
def two(rows: list[int], more: int) -> None: ...
def not_a_list(row: int) -> None: ...
def one_result(rows: list[int]) -> int: ...


@pytest.mark.parametrize(
    ("function", "options", "told"),
    [
        (two, {}, "has one parameter"),
        (not_a_list, {}, r"`row: list\[Row\]`"),
        (one_result, {}, r"list\[Result \| Exception\]"),
        (fine, {"size": 0}, "size"),
        (fine, {"max_wait": -1}, "max_wait"),
        (fine, {"max_wiat": 1}, "max_wait"),
        (fine, {"ordered": "strict"}, "cannot have ordered"),
        (fine, {"finalize": two}, "cannot have finalize"),
        (fine, {"abort": fine}, "cannot have abort"),
    ],
)
def test_a_bad_declaration_is_refused(function, options, told):
    with pytest.raises(actors.ConfigError, match=told):
        actors.batch_task(**options)(function)


def test_bind_takes_one_row():
    call = in_trio.bind_json({"row": {"value": 1}})
    assert json.loads(call._arguments) == json.loads(in_trio.bind(Reading(1))._arguments)
    with pytest.raises(actors.PayloadError, match=r"argument 'row'.*bind takes one row"):
        poisoned.bind(["a", "b"])
