"""Retries, signals, timeouts and dead letters."""

import asyncio
import decimal
import functools
import itertools
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import pytest
import trio

import actors
from actors.testing import open_test_client
from tests.support.waiting import idle, reaches, result, until

AT_ONCE = actors.Retry(attempts=3, base=0)


def raising(error, **policy):
    async def function() -> None:
        raise error

    return actors.task(function, name="raising", **{"retry": AT_ONCE, **policy})


async def final_info(client, call):
    async with actors.open_worker(client, [call.task]):
        job = await client.enqueue(call)
        await idle(client)
    return await job.info()


async def test_a_job_is_retried_and_keeps_its_errors(client):
    @actors.task(retry=AT_ONCE)
    async def flaky() -> int:
        if (attempt := actors.current_job().attempt) < 3:
            raise OSError(f"try {attempt}")
        return attempt

    info = await final_info(client, flaky.bind())
    assert (info.state, info.result, info.attempts) == ("completed", 3, 3)
    assert [str(error) for error in info.errors] == ["OSError: try 1", "OSError: try 2"]
    assert "in flaky" in info.errors[0].traceback


async def test_a_dead_job_gets_all_its_attempts_again_on_replay(client):
    runs = []

    @actors.task(retry=AT_ONCE)
    async def mended_later() -> int:
        runs.append(actors.current_job().attempt)
        if len(runs) < 6:
            raise KeyError("broken")
        return len(runs)

    async with actors.open_worker(client, [mended_later]):
        job = await client.enqueue(mended_later.bind())
        with pytest.raises(actors.JobFailed, match=r"mended_later.*KeyError.*broken") as caught:
            await result(job)
        assert (caught.value.job_id, (await job.info()).attempts) == (job.id, 3)
        assert await job.replay()
        assert await result(job) == 6
    assert runs == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize(
    ("error", "retry", "attempts"),
    [
        (KeyError(), {"on": (LookupError,)}, 3),
        (OSError(), {"on": (LookupError,)}, 1),
        (KeyError(), {"on": (LookupError,), "never_on": (KeyError,)}, 1),
        (actors.GiveUp("no such user"), {}, 1),
        (ExceptionGroup("nursery", [actors.GiveUp("no such user")]), {}, 1),
        (ExceptionGroup("nursery", [KeyError()]), {"never_on": (KeyError,)}, 1),
        (ExceptionGroup("nursery", [KeyError(), OSError()]), {}, 3),
        (actors.RetryAfter("nonsense"), {}, 3),
    ],
    ids=repr,
)
async def test_which_errors_are_retried(error, retry, attempts):
    async with open_test_client() as client:
        task = raising(error, retry=actors.Retry(attempts=3, base=0, **retry))
        info = await final_info(client, task.bind())
    assert (info.state, info.attempts, len(info.errors)) == ("dead", attempts, attempts)


@pytest.mark.parametrize(
    "error",
    [SystemExit(3), GeneratorExit(), asyncio.CancelledError(), trio.TooSlowError(), MemoryError()],
    ids=repr,
)
async def test_whatever_a_handler_raises_is_its_outcome(error):
    def in_thread() -> None:
        raise error

    async with open_test_client() as client:
        for task in (raising(error), actors.task(in_thread, retry=AT_ONCE)):
            info = await final_info(client, task.bind())
            assert (info.state, info.errors[-1].type) == ("dead", type(error).__name__)


async def test_delays_follow_the_capped_curve_with_full_jitter(autojump_clock):
    starts = {}

    @actors.task(retry=actors.Retry(attempts=5, base=10, cap=timedelta(seconds=40)))
    async def failing() -> None:
        starts.setdefault(actors.current_job().id, []).append(trio.current_time())
        raise OSError

    async with open_test_client() as client, actors.open_worker(client, [failing]):
        await client.enqueue_many([failing.bind()] * 60)
        await idle(client, 1000)
    gaps = [[b - a for a, b in itertools.pairwise(times)] for times in starts.values()]
    for delays, ceiling in zip(zip(*gaps, strict=True), (10, 20, 40, 40), strict=True):
        assert min(delays) < 0.35 * ceiling and 0.65 * ceiling < max(delays) <= ceiling + 1


async def test_a_snooze_spends_no_attempt(client):
    runs = []

    @actors.task(retry=actors.Retry(attempts=1))
    async def patient() -> None:
        runs.append((actors.current_job().attempt, time.time()))
        if len(runs) < 3:
            raise actors.Snooze(timedelta(seconds=0.1))

    info = await final_info(client, patient.bind())
    assert (info.state, info.attempts, info.errors) == ("completed", 1, [])
    assert [attempt for attempt, _ in runs] == [1, 1, 1]
    assert runs[2][1] - runs[0][1] >= 0.19


async def test_a_timed_out_handler_unwinds_before_its_retry(client):
    steps = []

    @actors.task(timeout=3600, retry=actors.Retry(attempts=2, base=0))
    async def slow() -> None:
        steps.append("start")
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.1)
            steps.append("unwound")

    info = await final_info(client, slow.bind().options(timeout=0.05))
    assert steps == ["start", "unwound"] * 2
    assert (info.state, [error.type for error in info.errors]) == ("dead", ["TimeoutError"] * 2)


async def test_a_timeout_does_not_reach_the_next_job(client):
    @actors.task(retry=actors.Retry(attempts=1))
    async def nap(seconds: float) -> None:
        await trio.sleep(seconds)

    calls = [nap.bind(0.0).options(timeout=0.2), nap.bind(0.3)]
    jobs = await client.enqueue_many([*calls, nap.bind(9.0).options(timeout=0.01), nap.bind(0.0)])
    async with actors.open_worker(client, [nap], concurrency=1):
        await idle(client)
    assert [(await job.info()).state for job in jobs[1:]] == ["completed", "dead", "completed"]


async def test_a_thread_sees_its_timeout_only_if_it_checks(client):
    @actors.task(timeout=0.05, retry=actors.Retry(attempts=1))
    def crunch(checks: bool) -> str:
        for _ in range(3000 if checks else 20):
            time.sleep(0.01)
            if checks:
                trio.from_thread.check_cancelled()
        return "late"

    assert (await final_info(client, crunch.bind(True))).errors[0].type == "TimeoutError"
    assert (await final_info(client, crunch.bind(False))).result == "late"


async def test_a_thread_sees_a_cancel(client):
    started = threading.Event()

    @actors.task
    def crunch() -> None:
        started.set()
        for _ in range(3000):
            time.sleep(0.01)
            trio.from_thread.check_cancelled()

    async with actors.open_worker(client, [crunch]):
        job = await client.enqueue(crunch.bind())
        await until(started.is_set)
        await job.cancel()
        assert (await reaches(job, "cancelled")).attempts == 1


async def test_the_history_keeps_the_first_error_and_the_latest(client):
    task = raising(OSError(), retry=actors.Retry(attempts=30, base=0))
    info = await final_info(client, task.bind())
    assert info.attempts == 30
    assert [error.attempt for error in info.errors] == [1, *range(7, 31)]


async def test_hostile_errors_are_stored_escaped_and_cut(client):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    errors = {3: ValueError("\x00\ud800"), 6: Unprintable(), 9: ValueError("x" * 8_000_000)}

    @actors.task(retry=actors.Retry(attempts=1))
    async def work(n: int) -> None:
        if n in errors:
            raise errors[n]

    jobs = await client.enqueue_many(map(work.bind, range(12)))
    async with actors.open_worker(client, [work]):
        await idle(client)
    infos = [await job.info() for job in jobs]
    assert [info.state for info in infos] == [
        "dead" if n in errors else "completed" for n in range(12)
    ]
    [odd], [unprintable], [huge] = (infos[n].errors for n in errors)
    assert odd.message == r"\x00\ud800"
    assert unprintable.type == "Unprintable"
    assert "cut" in huge.message and len(huge.message + huge.traceback) < 20_000


async def test_a_job_whose_argument_changed_type_dies_alone_and_can_be_replayed(client):
    async def before(size: int | str) -> None: ...
    async def after(size: int) -> None: ...

    old, new = actors.task(before, name="resize"), actors.task(after, name="resize")
    jobs = await client.enqueue_many(map(old.bind, [1, "2", 3]))
    async with actors.open_worker(client, [new]):
        await idle(client)
    assert [(await job.info()).state for job in jobs] == ["completed", "dead", "completed"]
    [error] = (await jobs[1].info()).errors
    assert error.type == "PayloadError" and "'size'" in error.message
    async with actors.open_worker(client, [old]):
        assert await jobs[1].replay()
        assert await result(jobs[1]) is None


async def test_an_unknown_task_waits_visibly_while_other_work_goes_on(client):
    known, unknown = (actors.task(lambda: 1, name=name) for name in ("known", "unknown"))
    waiting = await client.enqueue(unknown.bind().options(priority=9))
    async with actors.open_worker(client, [known], concurrency=1):
        assert await result(await client.enqueue(known.bind())) == 1
        snapshot = await client.snapshot()
    assert snapshot.tasks["unknown"]["pending"] == 1
    assert "unknown" in [hold.task for hold in snapshot.holds]
    assert (await waiting.info()).attempts == 0
    async with actors.open_worker(client, [unknown]):
        assert await result(waiting) == 1


async def awaits_asyncio() -> None:
    await asyncio.sleep(0)


async def awaits_asyncio_later() -> None:
    await trio.lowlevel.checkpoint()
    await asyncio.sleep(0)


async def raises_a_cancel_of_its_own() -> None:
    with trio.move_on_after(0):
        try:
            await trio.sleep_forever()
        except trio.Cancelled as error:
            stray = error
    raise stray


async def leaves_a_scope_open() -> None:
    async def lines():
        with trio.move_on_after(0.01):
            yield "line"

    async for _ in lines():
        break


def exhausts_an_iterator() -> None:
    next(iter([]))


def reports_nonsense() -> None:
    actors.current_job().progress(float("nan"), object(), "\0\ud800")
    raise OSError


@pytest.mark.parametrize(
    "function",
    [
        awaits_asyncio,
        awaits_asyncio_later,
        raises_a_cancel_of_its_own,
        leaves_a_scope_open,
        exhausts_an_iterator,
        reports_nonsense,
    ],
)
async def test_a_handler_s_mistake_harms_no_other_job(function):
    @actors.task(retry=actors.Retry(attempts=1))
    async def good() -> None:
        await trio.sleep(0.03)

    bad = actors.task(function, retry=actors.Retry(attempts=1))
    async with open_test_client() as client:
        jobs = await client.enqueue_many([bad.bind(), good.bind(), good.bind()])
        async with actors.open_worker(client, [bad, good], concurrency=1):
            await idle(client)
        assert [(await job.info()).state for job in jobs[1:]] == ["completed"] * 2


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
