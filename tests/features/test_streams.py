"""Streams of plain jobs: every item once and in order, and a mark where output is taken back."""

import asyncio
import dataclasses
import os
import sqlite3
import time
from contextlib import closing

import pytest
import trio

import actors
from tests.support.connections import sql
from tests.support.processes import Record
from tests.support.stage import AT_ONCE, ONCE
from tests.support.streams import read_all, standing, summary
from tests.support.waiting import reaches, result, until


def speak(words: list[str], failures: int = 0) -> None:
    job = actors.current_job()
    for word in words:
        job.emit(word)
    if job.attempt <= failures:
        raise ConnectionError


@actors.task(retry=AT_ONCE)
async def in_trio(words: list[str], failures: int = 0) -> None:
    speak(words, failures)


@actors.task(retry=AT_ONCE, runs_in="asyncio")
async def in_asyncio(words: list[str], failures: int = 0) -> None:
    speak(words, failures)


@actors.task(retry=AT_ONCE)
def in_thread(words: list[str], failures: int = 0) -> None:
    speak(words, failures)


@actors.task(retry=AT_ONCE, runs_in="process")
def in_process(words: list[str], failures: int = 0) -> None:
    speak(words, failures)


@actors.task(retry=AT_ONCE)
def pausing(record: Record, again: list[str]) -> None:
    job = actors.current_job()
    if record.notes("began"):
        return speak(again)
    record.note("began")
    job.emit("half")
    while not record.notes("go on"):
        time.sleep(0.01)
    if record.values("go on") == ["die"]:
        os._exit(1)
    job.emit("rest")


async def test_a_retry_takes_its_output_back_in_every_place(client):
    tasks = [in_trio, in_asyncio, in_thread, in_process]
    async with actors.open_worker(client, tasks, processes=1):
        for task in tasks:
            job = await client.enqueue(task.bind(["a", "é\0"], failures=1))
            items = await read_all(job)
            assert summary(items) == ["a", "é\0", (None, 1), "a", "é\0"], task
            assert await read_all(job, after=3) == items[3:] == await job.emitted(3)
            assert await job.emitted(1, limit=2) == items[1:3]
            assert await read_all(job, after=99) == []


async def test_items_reach_another_client_while_the_job_runs(url, client, record):
    async with actors.open_client(url) as other, actors.open_worker(client, [pausing]):
        job = await other.enqueue(pausing.bind(record, []))
        stream = job.stream()
        with trio.fail_after(30):
            assert await anext(stream) == actors.StreamItem(1, "half", None, None)
            record.note("go on")
            assert [item.value async for item in stream] == ["rest"]


@pytest.mark.parametrize("again", [[], ["whole"]])
async def test_a_killed_workers_output_is_taken_back(url, client, record, processes, again):
    job = await client.enqueue(pausing.bind(record, again))
    worker = processes.worker(url, [pausing])
    await until(job.emitted)
    worker.kill()
    async with actors.open_worker(client, [pausing], lease=1):
        assert summary(await read_all(job)) == ["half", (None, 1), *again]


async def test_a_dead_childs_output_is_taken_back(sqlite_url, record):
    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [dying_child], processes=1),
    ):
        job = await client.enqueue(dying_child.bind(record))
        await until(job.emitted)
        record.note("go on", "die")
        assert summary(await read_all(job)) == ["half", (None, 1), "whole"]


@actors.task(runs_in="process")
def dying_child(record: Record) -> None:
    pausing.function(record, ["whole"])


async def test_a_mark_keeps_its_number_through_a_cancel_and_a_replay(url, client):
    @actors.task
    async def hang_once() -> None:
        actors.current_job().emit(len(runs))
        runs.append(None)
        if len(runs) == 1:
            await trio.sleep_forever()

    runs = []
    async with actors.open_worker(client, [hang_once]):
        job = await client.enqueue(hang_once.bind())
        await until(job.emitted)
        await job.cancel()
        assert summary(await read_all(job)) == [0, (None, 1)]
        await job.replay()
        assert summary(await read_all(job)) == [0, (None, 1), 1]
    assert await job.purge()
    for table in ("actors_streams", "actors_stream_items"):
        assert sql(url, f"SELECT count(*) FROM {table}") == [(0,)]
    with pytest.raises(actors.JobNotFound):
        await read_all(job)


async def test_each_phase_stands_or_falls_by_itself(virtual, autojump_clock):
    async def finalize(value: None, children: actors.Children) -> None:
        speak(["sum"], failures=1)

    @actors.task(finalize=finalize, retry=AT_ONCE)
    async def parent() -> None:
        speak(["spawned"])

    async with actors.open_worker(virtual, [parent]):
        items = await read_all(await virtual.enqueue(parent.bind()))
    assert summary(items) == ["spawned", "sum", (None, 2), "sum"]


async def test_middleware_that_calls_again_takes_the_first_call_back(virtual, autojump_clock):
    async def twice(job, call_next):
        await call_next()
        await call_next()

    async with actors.open_worker(virtual, [in_trio], middleware=[twice]):
        items = await read_all(await virtual.enqueue(in_trio.bind(["a"])))
    assert summary(items) == ["a", (None, 1), "a"]


async def test_complete_on_stores_the_items_with_the_result(sqlite_url):
    @actors.task
    def finish() -> None:
        job = actors.blocking.current_job()
        with closing(sqlite3.connect(sqlite_url, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            job.emit("saved")
            job.complete_on(connection)
            connection.execute("COMMIT")

    async with actors.open_client(sqlite_url) as client, actors.open_worker(client, [finish]):
        assert summary(await read_all(await client.enqueue(finish.bind()))) == ["saved"]


@dataclasses.dataclass
class Token:
    text: str


async def test_values_are_checked_as_they_are_emitted_and_typed_as_they_are_read(
    virtual, autojump_clock
):
    @actors.task(retry=ONCE)
    async def typed() -> None:
        job = actors.current_job()
        with pytest.raises(actors.PayloadError, match="emitted value"):
            job.emit(object())
        job.emit(Token("a"))

    async with actors.open_worker(virtual, [typed]):
        await result(job := await virtual.enqueue(typed.bind()))
    assert [item.value async for item in job.stream(type=Token)] == [Token("a")]
    assert standing(await read_all(job)) == [{"text": "a"}]
    with pytest.raises(actors.ConfigError, match="after"):
        job.stream(after="17")


@pytest.mark.parametrize("in_one_go", [True, False])
async def test_past_its_size_a_stream_loses_its_oldest_and_says_so(client, in_one_go):
    @actors.task
    async def flood() -> None:
        job = actors.current_job()
        for number in range(1, 41):
            job.emit(f"{number} ".ljust(2**20))
            if not in_one_go:
                await until(lambda: client.job(job.id).emitted(number - 1))  # noqa: B023

    async with actors.open_worker(client, [flood]):
        await result(job := await client.enqueue(flood.bind()))
    stream = job.stream()
    with pytest.raises(actors.StreamTruncated, match=r"items 1 to \d ") as raised:
        await anext(stream)
    left = [(item.number, int(item.value)) async for item in stream]
    assert left == [(n, n) for n in range(raised.value.first, 41)]
    assert 32 <= len(left) <= 33


async def test_a_thousand_readers_share_their_reads_and_make_none_while_idle(
    virtual, autojump_clock, monkeypatch
):
    @actors.task
    async def slow() -> None:
        for number in range(5):
            await trio.sleep(100)
            actors.current_job().emit(number)

    async def read():
        heard.append(standing(await read_all(job, patience=1000)))

    def counting(tx, positions):
        reads.append(len(positions))
        return read_pages(tx, positions)

    heard, reads, read_pages = [], [], actors.client.followers.read_pages
    monkeypatch.setattr("actors.client.followers.read_pages", counting)
    job = await virtual.enqueue(slow.bind())
    async with actors.open_worker(virtual, [slow]), trio.open_nursery() as nursery:
        for _ in range(1000):
            nursery.start_soon(read)
    assert heard == [[0, 1, 2, 3, 4]] * 1000
    assert sum(reads) < 30


async def test_readers_that_keep_coming_do_not_put_off_the_poll_for_one_that_waits(
    sqlite_url, monkeypatch
):
    @actors.task
    async def late() -> None:
        await may_emit.wait()
        actors.current_job().emit("late")
        await trio.sleep_forever()

    async def read_ended_streams():
        while True:
            await anext(ended.stream())
            may_emit.set()

    may_emit = trio.Event()
    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [in_trio, late], grace=0),
        actors.open_client(sqlite_url) as other,
        trio.open_nursery() as nursery,
    ):
        # As behind a pooler.
        monkeypatch.setattr(other._store.wakeups, "notify", lambda topics=(): None)
        await result(first := await client.enqueue(in_trio.bind(["a"])))
        ended, waiting = other.job(first.id), other.job((await client.enqueue(late.bind())).id)
        nursery.start_soon(read_ended_streams)
        with trio.fail_after(10):
            assert (await anext(waiting.stream())).value == "late"
        nursery.cancel_scope.cancel()


async def test_a_handler_that_reads_a_stream_lends_its_slot(virtual, autojump_clock):
    @actors.task
    async def relay() -> list:
        inner = await actors.current_job().client.enqueue(in_trio.bind(["a", "b"]))
        return standing(await read_all(inner))

    async with actors.open_worker(virtual, [relay, in_trio], concurrency=1):
        assert await result(await virtual.enqueue(relay.bind())) == ["a", "b"]


def test_the_other_styles_read_streams(sqlite_url):
    async def read():
        async with actors.aio.open_client(sqlite_url) as other:
            return [item async for item in other.job(job.id).stream()]

    words = [str(number) for number in range(2500)]
    with (
        actors.blocking.open_client(sqlite_url) as client,
        actors.blocking.open_worker(client, [in_thread]),
    ):
        job = client.enqueue(in_thread.bind(words))
        items = list(job.stream())
    assert standing(items) == words
    assert asyncio.run(read()) == items


async def test_a_batch_cannot_emit(virtual, autojump_clock):
    @actors.batch_task(retry=ONCE)
    async def many(rows: list[int]) -> None:
        actors.current_job().emit(1)

    async with actors.open_worker(virtual, [many]):
        info = await reaches(await virtual.enqueue(many.bind(1)), "dead")
    assert "cannot emit" in info.errors[0].message
