"""Streams of workflows: what steps emit, and what is emitted between them."""

import contextvars
import threading
import time

import pytest
import trio

import actors
from tests.support.processes import Record
from tests.support.stage import AT_ONCE, ONCE
from tests.support.streams import read_all, standing, summary
from tests.support.waiting import reaches, result, until

TWICE = actors.Step("answer", retry=actors.Retry(attempts=2, base=0))


def speak(record: Record) -> None:
    """Its first try fails."""
    job = actors.current_job()
    job.emit(job.step_name)
    record.note(f"tried {job.id}")
    if len(record.notes(f"tried {job.id}")) == 1:
        raise ConnectionError


async def converse(job, record):
    job.emit(time.time_ns())
    await job.step(TWICE, speak, record)
    job.emit("between")
    await job.sleep("rest", 0.05)
    job.emit("rested")
    if job.attempt == 1:
        raise ConnectionError
    job.emit("end")


@actors.task(retry=AT_ONCE)
async def in_trio(record: Record) -> None:
    await converse(actors.current_job(), record)


@actors.task(retry=AT_ONCE, runs_in="asyncio")
async def in_asyncio(record: Record) -> None:
    await converse(actors.aio.current_job(), record)


@actors.task(retry=AT_ONCE)
def in_thread(record: Record) -> None:
    job = actors.blocking.current_job()
    job.emit(time.time_ns())
    job.step(TWICE, speak, record)
    job.emit("between")
    job.sleep("rest", 0.05)
    job.emit("rested")
    if job.attempt == 1:
        raise ConnectionError
    job.emit("end")


@actors.task(retry=AT_ONCE, runs_in="process")
def in_process(record: Record) -> None:
    in_thread.function(record)


async def test_later_runs_emit_nothing_again_and_a_failed_try_is_marked(client, record):
    tasks = [in_trio, in_asyncio, in_thread, in_process]
    async with actors.open_worker(client, tasks, processes=1):
        for task in tasks:
            _, *items = await read_all(await client.enqueue(task.bind(record)))
            assert summary(items) == ["answer", ("answer", 2), "answer", "between", "rested", "end"]
            assert [item.step for item in items] == ["answer"] * 3 + [None] * 3


@actors.task
def two_steps(record: Record) -> None:
    def say(word: str) -> None:
        job.emit(word)
        record.note(word)
        if word == "second" and len(record.notes(word)) == 1:
            time.sleep(60)

    job = actors.blocking.current_job()
    job.emit("start")
    job.step("first", say, "first")
    job.step("second", say, "second")


async def test_a_kill_takes_back_only_the_step_that_was_running(url, client, record, processes):
    job = await client.enqueue(two_steps.bind(record))
    worker = processes.worker(url, [two_steps])
    await until(lambda: job.emitted(after=2))
    await record.wait("second")
    worker.kill()
    async with actors.open_worker(client, [two_steps], lease=1):
        assert summary(await read_all(job)) == ["start", "first", "second", ("second", 3), "second"]


async def test_a_steps_items_are_stored_with_its_result(client, monkeypatch):
    async def never(*_):
        await trio.sleep_forever()

    async def say() -> None:
        actors.current_job().emit("said")

    @actors.task
    async def flow() -> list:
        job = actors.current_job()
        await job.step("say", say)
        return summary(await client.job(job.id).emitted())

    monkeypatch.setattr("actors.worker.maintenance.reports.store_reports", never)
    async with actors.open_worker(client, [flow]):
        assert await result(await client.enqueue(flow.bind())) == ["said"]


async def run(client, task, *arguments):
    async with actors.open_worker(client, [task]):
        return await read_all(await client.enqueue(task.bind(*arguments)), patience=1000)


async def words(*values, seconds=0.0, error=None) -> None:
    for value in values:
        actors.current_job().emit(value)
        await trio.sleep(seconds)
    if error:
        raise error


async def test_the_loser_of_a_race_is_marked_and_the_winner_is_not(virtual, autojump_clock):
    @actors.task
    async def race() -> None:
        async def enter(name, seconds):
            await job.step(name, words, name, name, seconds=seconds)
            nursery.cancel_scope.cancel()

        job = actors.current_job()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(enter, "fast", 1)
            nursery.start_soon(enter, "slow", 1.5)
        await job.sleep("rest", 5)

    items = await run(virtual, race)
    assert (len(items), standing(items)) == (5, ["fast", "fast"])


async def test_a_step_that_ends_as_its_sibling_fails_is_shown_once(virtual, autojump_clock):
    @actors.task(retry=AT_ONCE)
    async def flow() -> None:
        job = actors.current_job()
        error = ConnectionError() if job.attempt == 1 else None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: job.step("bad", words, "bad", seconds=1, error=error))
            nursery.start_soon(lambda: job.step("good", words, "good", seconds=1))

    for _ in range(12):  # The two end together, in either order.
        assert sorted(standing(await run(virtual, flow))) == ["bad", "good"]


@pytest.mark.parametrize(("then", "after"), [(["a", "c"], [(None, 2), "c"]), (["a"], [(None, 2)])])
async def test_what_a_failed_run_emitted_after_its_last_step_gives_way(
    virtual, autojump_clock, then, after
):
    @actors.task(retry=AT_ONCE)
    async def flow() -> None:
        job = actors.current_job()
        await job.step("silent", words)
        await (words("a", "b", error=OSError()) if job.attempt == 1 else words(*then))

    assert summary(await run(virtual, flow)) == ["a", "b", *after]


async def test_a_restart_goes_on_with_the_same_stream(virtual, autojump_clock):
    @actors.task
    async def turns(turn: int) -> None:
        job = actors.current_job()
        job.emit("turn")
        await job.step("answer", words, turn)
        await job.sleep("rest", 1)
        if turn < 2:
            raise actors.Restart(turns.bind(turn + 1))

    assert summary(await run(virtual, turns, 0)) == ["turn", 0, "turn", 1, "turn", 2]


@pytest.mark.parametrize(
    ("how", "stands"),
    [
        ({}, ["start", "a0", "between", "b0", "after b0"]),
        ({"from_step": "b"}, ["start", "a0", "between", "b1", "after b1"]),
        ({"from_step": "a"}, ["start", "a1", "between", "b1", "after b1"]),
        ({"from_start": True}, ["start", "a1", "between", "b1", "after b1"]),
    ],
)
async def test_a_replay_takes_back_what_it_drops(client, how, stands):
    async def say(name) -> str:
        await words(word := f"{name}{len(deaths)}")
        return word

    @actors.task
    async def flow(is_restarted: bool) -> None:
        job = actors.current_job()
        if not is_restarted:
            await job.step("b", words, "earlier")
            raise actors.Restart(flow.bind(True))
        job.emit("start")
        await job.step("a", say, "a")
        job.emit("between")
        job.emit(f"after {await job.step('b', say, 'b')}")
        await job.step("last", words)
        if not deaths:
            raise actors.GiveUp("once")

    deaths = []
    async with actors.open_worker(client, [flow]):
        deaths.append(await reaches(job := await client.enqueue(flow.bind(False)), "dead"))
        before = await read_all(job)
        assert await job.replay(**how)
        items = await read_all(job)
    assert items[: len(before)] == before
    assert standing(items) == ["earlier", *stands]


async def test_a_thread_that_a_try_has_left_behind_emits_nothing(sqlite_url):
    def hang() -> None:
        job = actors.current_job()
        if tries:
            may_go_on.set()
            assert has_gone_on.wait(30)
            return job.emit("second")
        tries.append(job.emit("first"))
        threading.Thread(target=contextvars.copy_context().run, args=[straggle]).start()
        raise OSError

    def straggle():
        may_go_on.wait(30)
        actors.current_job().emit("late")
        has_gone_on.set()

    @actors.task(retry=ONCE)
    async def flow() -> None:
        await actors.current_job().step(TWICE, hang)

    tries, may_go_on, has_gone_on = [], threading.Event(), threading.Event()
    async with actors.open_client(sqlite_url) as client:
        assert summary(await run(client, flow)) == ["first", ("answer", 1), "second"]
