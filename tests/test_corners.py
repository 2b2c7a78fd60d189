"""Corners where two features, or a feature and a library's habits, meet."""

import contextlib
import decimal
import functools
import logging
import sqlite3
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import cattrs
import cattrs.strategies
import psycopg
import pytest
import trio

import actors
from actors.model.outages import OutageTracker
from actors.testing import open_test_client, run_job
from tests.support.effort import metered_client
from tests.support.waiting import idle, reaches, until


@actors.task
async def nothing(n: int = 0) -> None:
    pass


@actors.task
async def forever() -> None:
    await trio.sleep_forever()


@actors.task
async def family(size: int) -> None:
    actors.current_job().spawn_children(nothing.bind(n) for n in range(size))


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


async def test_many_held_keys_do_not_throttle_an_open_one(autojump_clock):
    async with open_test_client() as client:
        for n in range(300):
            await client.pause(key=f"held {n}")
        await client.enqueue_many(nothing.bind().options(key=f"held {n}") for n in range(300))
        jobs = await client.enqueue_many(nothing.bind().options(key="open") for _ in range(1000))
        async with actors.open_worker(client, [nothing]):
            await jobs[-1].result()
        assert trio.current_time() == 0


async def test_a_cancel_that_races_the_claim_is_delivered(autojump_clock):
    async with open_test_client() as client, actors.open_worker(client, [forever]):
        for _ in range(50):
            job = await client.enqueue(forever.bind())
            await job.cancel()
            with trio.fail_after(1), pytest.raises(actors.JobCancelled):
                await job.result()


async def test_a_broken_log_filter_undoes_no_commit(client, caplog):
    def broken(record):
        raise KeyError("job")

    caplog.set_level(logging.DEBUG, "actors")
    logging.getLogger("actors").addFilter(broken)
    try:
        async with trio.open_nursery() as nursery:
            for n in range(3):
                nursery.start_soon(client.enqueue, nothing.bind(n))
    finally:
        logging.getLogger("actors").removeFilter(broken)
    assert len(await client.find()) == 3


async def in_a_nursery(job, call_next):
    async with trio.open_nursery():
        await call_next()


async def test_a_live_thread_is_not_handed_back_through_a_middleware_s_nursery(client):
    started, release = threading.Event(), threading.Event()

    @actors.task
    def stubborn() -> None:
        started.set()
        release.wait(30)

    async with actors.open_worker(client, [stubborn], grace=0, middleware=[in_a_nursery]):
        job = await client.enqueue(stubborn.bind())
        await until(started.is_set)
    state = (await job.info()).state
    release.set()
    assert state == "running"


async def test_an_unfit_payload_is_dead_at_once_through_a_middleware_s_nursery(client):
    @actors.task(name=nothing.name)
    async def changed(n: str) -> None:
        pass

    job = await client.enqueue(nothing.bind(1))
    async with actors.open_worker(client, [changed], middleware=[in_a_nursery]):
        await reaches(job, "dead")
    assert [error.type for error in (await job.info()).errors] == ["PayloadError"]


async def test_a_cancel_during_grace_does_not_hide_the_block_s_error(autojump_clock):
    async with open_test_client() as client:
        with pytest.raises(ValueError, match="mine"), trio.move_on_after(10):
            async with actors.open_worker(client, [forever]):
                await client.enqueue(forever.bind())
                await trio.sleep(1)
                raise ValueError("mine")


async def test_the_clock_does_not_jump_past_a_working_thread(autojump_clock):
    @actors.task(timeout=60)
    def slow() -> str:
        time.sleep(0.02)
        trio.from_thread.check_cancelled()
        return "done"

    assert await run_job(slow.bind()) == "done"
    assert trio.current_time() < 60


async def test_finalize_may_be_a_partial():
    async def join(separator: str, value: str, children: actors.Children[None]) -> str:
        return separator.join(value)

    @actors.task(finalize=functools.partial(join, "-"))
    async def letters() -> str:
        return "ab"

    assert await run_job(letters.bind()) == "a-b"


async def test_objects_and_durations_are_exact_under_any_decimal_context():
    @actors.task
    async def echo(data: dict[str, object], wait: timedelta) -> tuple[object, timedelta]:
        return data, wait

    with decimal.localcontext(prec=3):
        value = {"a": [1]}, timedelta(seconds=86399, microseconds=1)
        assert await run_job(echo.bind(*value)) == value


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


async def test_a_converter_s_tagged_union_is_used():
    @actors.task
    async def echo(pet: Cat | Dog) -> Cat | Dog:
        return pet

    converter = cattrs.Converter()
    cattrs.strategies.configure_tagged_union(Cat | Dog, converter)
    async with open_test_client(converter=converter) as client, actors.open_worker(client, [echo]):
        assert await (await client.enqueue(echo.bind(Dog("rex")))).result() == Dog("rex")


async def test_a_cap_holds_however_the_schema_is_spelt(postgres_url):
    running = [0]
    peaks = []

    @actors.task(max_concurrent=2)
    async def capped() -> None:
        running[0] += 1
        peaks.append(running[0])
        await trio.sleep(0.002)
        running[0] -= 1

    async with (
        actors.open_client(postgres_url) as one,
        actors.open_client(postgres_url, schema="public") as other,
    ):
        await one.enqueue_many(capped.bind() for _ in range(200))
        async with actors.open_worker(one, [capped]), actors.open_worker(other, [capped]):
            await idle(one)
    assert max(peaks) == 2


async def test_cancelling_a_big_family_stays_linear_after_analyze(url):
    size = 2000
    async with actors.open_client(url) as client:
        job = await client.enqueue(family.bind(size))
        async with actors.open_worker(client, [family]):
            await reaches(job, "waiting")
    connect = psycopg.connect if url.startswith("postgresql") else sqlite3.connect
    with contextlib.closing(connect(url)) as connection:
        connection.execute("ANALYZE")
        connection.commit()
    async with metered_client(url) as (client, meter):
        assert await client.job(job.id).cancel()
        assert await client.purge() == size + 1
    assert meter.rows < 200 * size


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


async def test_a_wrapper_may_take_only_positional_arguments():
    async def add(a: int, b: int = 2) -> int:
        return a + b

    @functools.wraps(add)
    async def wrapper(*args):
        return await add(*args)

    assert await run_job(actors.task(wrapper, retry=actors.Retry(attempts=1)).bind(1)) == 3


async def test_a_worker_needs_a_client():
    with pytest.raises(actors.ConfigError, match="takes a client, not a str"):
        async with actors.open_worker("jobs.db", [nothing]):
            pass


class RateLimited(actors.RetryAfter):
    def __init__(self, seconds):
        super().__init__(seconds)
        self.seconds = seconds


@dataclass(frozen=True)
class Frozen(Exception):
    pass


def nested(depth):
    return functools.reduce(lambda error, _: ExceptionGroup("", [error]), range(depth), OSError())


@pytest.mark.parametrize(
    ("act", "stored"),
    [
        (lambda: RateLimited(1), "RateLimited"),
        (Frozen, "Frozen"),
        (lambda: actors.RetryAfter(10**5000), "ValueError"),
        (lambda: nested(1500), "RecursionError"),
        (lambda: actors.current_job().progress(0, decimal.Decimal(0)), "ConfigError"),
    ],
)
async def test_an_odd_error_fails_only_its_job(client, act, stored):
    @actors.task(retry=actors.Retry(attempts=1))
    def odd() -> None:
        raise act()

    async with actors.open_worker(client, [odd]):
        info = await reaches(await client.enqueue(odd.bind()), "dead")
    assert [error.type for error in info.errors] == [stored]


async def test_a_replayed_job_shows_nothing_of_its_last_run(client):
    @actors.task
    async def halfway() -> None:
        actors.current_job().progress(1, 2)
        raise actors.GiveUp("no")

    job = await client.enqueue(halfway.bind())
    async with actors.open_worker(client, [halfway]):
        assert (await reaches(job, "dead")).progress
    await job.replay()
    info = await job.info()
    assert (info.progress, info.started_at) == (None, None)


def test_a_gap_is_judged_by_the_lease_of_the_silent_worker():
    pulse = OutageTracker(beat=1)
    for now in [*range(100), *range(116, 120)]:
        pulse.beat(now)
    assert [pulse.unbroken_for(lease, 120) for lease in (15, 60)] == [4, 120]
    assert [pulse.unbroken_for(lease, 130) for lease in (15, 60)] == [0, 130]
    assert pulse.unbroken_for(0.5, 121) == 5


@pytest.mark.parametrize("url", ["sqlite:///a.db?mode=ro", "sqlite:a.db", "file:a.db", "~none/a"])
async def test_a_url_of_another_library_makes_no_file(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(actors.ActorsError):
        async with actors.open_client(url):
            pass
    assert not list(tmp_path.iterdir())
