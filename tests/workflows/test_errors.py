"""Which errors of steps are stored, what later runs get of them, and when they end the job."""

import asyncio
import concurrent.futures
import contextlib
import errno
import http
import json
import operator
import subprocess
import threading
from collections import Counter
from decimal import Decimal

import httpx
import pydantic
import pytest
import trio

import actors
from actors.testing import run_job
from tests.support.waiting import reaches, result
from tests.workflows.support import DAY, ONCE, started

on_asyncio = actors.task(runs_in="asyncio")


class Work:
    """Steps that note their runs. Those named in `failing` fail that many times."""

    def __init__(self, **failing):
        self.runs, self.failing = [], Counter(failing)

    async def __call__(self, name: str) -> str:
        self.runs.append(name)
        if self.failing[name]:
            self.failing[name] -= 1
            raise ConnectionError(name)
        return name

    def step(self, name, job=None):
        return (job or actors.current_job()).step(name, self, name)

    def aio(self, name):
        return self.step(name, actors.aio.current_job())


async def test_an_error_that_was_acted_on_is_given_again(client):
    work = Work(primary=1)

    @actors.task
    async def flow():
        try:
            draft = await work.step("primary")
        except ConnectionError:
            draft = await work.step("fallback")
        await actors.current_job().sleep("s", 0.01)
        return draft

    async with started(client, flow) as job:
        assert await result(job) == "fallback"
    assert work.runs == ["primary", "fallback"]
    failed, fallback, _ = await job.steps()
    assert (failed.state, str(failed.error)) == ("failed", "ConnectionError: primary")
    assert "raise ConnectionError(name)" in failed.error.traceback
    assert (fallback.state, fallback.result, fallback.error) == ("done", "fallback", None)
    assert await job.steps(after=failed.number, limit=1) == [fallback]


@pytest.mark.parametrize(
    "own_error", [None, ValueError("mine"), actors.Snooze(1), actors.RetryAfter(1)], ids=repr
)
async def test_an_error_that_was_acted_on_ends_the_job_at_once(autojump_clock, virtual, own_error):
    work = Work(collect=1)

    @actors.task
    async def flow():
        try:
            await work.step("collect")
        except ConnectionError:
            await work.step("stop")
            if own_error:
                raise own_error from None
            raise

    async with started(virtual, flow) as job:
        [error] = (await reaches(job, "dead")).errors
        with pytest.raises(actors.ConfigError, match="from_step='collect'"):
            await job.replay()
        assert await virtual.replay_all(state="dead") == 0
        assert await job.replay(from_step="collect")
        await result(job)
    assert ("job.sleep" in error.message) == isinstance(
        own_error, actors.Snooze | actors.RetryAfter
    )
    assert work.runs == ["collect", "stop", "collect"]


async def test_a_new_failure_in_an_except_is_retried(autojump_clock):
    work = Work(ship=1, refund=2)

    @actors.task
    async def flow():
        try:
            await work.step("ship")
        except ConnectionError:
            await work.step("refund")
            raise

    with pytest.raises(actors.JobFailed, match="ship"):
        await run_job(flow.bind())
    assert work.runs == ["ship", "refund", "refund", "refund"]


async def test_each_try_under_one_name_is_an_entry(autojump_clock):
    work = Work(ask=3)

    @actors.task
    async def flow():
        for tries in range(2):
            try:
                await work.step("ask")
                await actors.current_job().sleep("s", 1)
                return tries
            except ConnectionError:
                if tries:
                    raise

    assert await run_job(flow.bind()) == 1
    assert work.runs == ["ask"] * 4


async def under_a_semaphore(work):
    async def limited(name):
        async with semaphore:
            return await work.aio(name)

    semaphore = asyncio.Semaphore(1)
    for each in await asyncio.gather(*map(limited, ["flaky", "b", "c"]), return_exceptions=True):
        if isinstance(each, Exception):
            raise each


async def awaited_much_later(work):
    task = asyncio.create_task(work.aio("flaky"))
    await work.aio("b")
    await actors.aio.current_job().sleep("s", DAY)
    await work.aio("c")
    await task


async def collected_by_each_branch(work):
    async def careful(name):
        async with semaphore:
            try:
                await work.aio(name)
            except ConnectionError as error:
                errors.append(error)

    semaphore, errors = asyncio.Semaphore(1), []
    await asyncio.gather(*map(careful, ["flaky", "b", "c"]))
    if errors:
        raise RuntimeError("some failed")


@pytest.mark.parametrize("body", [under_a_semaphore, awaited_much_later, collected_by_each_branch])
async def test_a_sibling_that_carries_on_does_not_act(autojump_clock, body):
    work = Work(flaky=1)

    @on_asyncio
    async def flow():
        await body(work)

    await run_job(flow.bind())
    assert Counter(work.runs) == {"flaky": 2, "b": 1, "c": 1}


async def by_an_ancestor(work):
    [error] = await asyncio.gather(work.aio("flaky"), return_exceptions=True)
    await work.aio("undo")
    raise error


async def by_a_later_task(work):
    [error] = await asyncio.gather(work.aio("flaky"), return_exceptions=True)
    await asyncio.create_task(work.aio("undo"))
    raise error


async def by_a_cancelled_branch(work):
    async def tidy():
        try:
            await asyncio.sleep(DAY)
        finally:
            await work.aio("undo")

    async with asyncio.TaskGroup() as group:
        group.create_task(tidy())
        group.create_task(work.aio("flaky"))


@pytest.mark.parametrize("body", [by_an_ancestor, by_a_later_task, by_a_cancelled_branch])
async def test_other_branches_can_act(autojump_clock, body):
    work = Work(flaky=1)

    @on_asyncio
    async def flow():
        await body(work)

    with pytest.raises(actors.JobFailed, match="flaky"):
        await run_job(flow.bind())
    assert work.runs == ["flaky", "undo"]


async def test_a_timeout_scope_that_nobody_handles_is_retried(autojump_clock):
    delays = iter([DAY, 0])

    @actors.task
    async def flow():
        with trio.fail_after(5):
            await actors.current_job().step("slow", trio.sleep, next(delays))

    await run_job(flow.bind())


async def test_progress_forgives_earlier_failures(client):
    work, attempts = Work(**{f"turn-{n}": 2 for n in range(4)}, last=3), []

    @actors.task(retry=actors.Retry(attempts=3, base=0))
    async def flow():
        attempts.append(actors.current_job().attempt)
        for name in [*(f"turn-{n}" for n in range(4)), "last"]:
            await work.step(name)

    async with started(client, flow) as job:
        await reaches(job, "dead")
    assert attempts == list(range(1, 12))


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"card {card} declined", code)
        self.code, self.amount, self.status = code, Decimal("9.50"), http.HTTPStatus.GONE
        self.lock = threading.Lock()


class Wordy(Exception):
    def __init__(self, source):
        self.source = source

    def __str__(self):
        return f"trouble in {self.source.name}"


class Model(pydantic.BaseModel):
    number: int


def caught(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error


def made_in_a_function():
    class Local(Exception):
        pass

    return Local("here")


def facts(error):
    names = ["code", "amount", "status", "errno", "filename", "returncode", "pos"]
    response = getattr(error, "response", None)
    return [
        [kind.__name__ for kind in type(error).__mro__ if "_stands_in" not in vars(kind)],
        str(error),
        repr(error.args) if not isinstance(error, ExceptionGroup) else error.message,
        {name: getattr(error, name, None) for name in names},
        response.status_code if response is not None else None,
        list(map(facts, getattr(error, "exceptions", ()))),
    ]


@pytest.mark.parametrize(
    "error",
    [
        Declined("4242", code=51),
        Wordy(threading.main_thread()),
        KeyError("missing"),
        FileNotFoundError(errno.ENOENT, "No such file", "a.txt"),
        subprocess.CalledProcessError(3, ["ls"]),
        caught(json.loads, "{"),
        caught(b"\xff".decode),
        caught(Model.model_validate, {"number": "x"}),
        caught(httpx.Response(503, request=httpx.Request("GET", "http://a")).raise_for_status),
        ExceptionGroup("several", [ValueError(1), Declined("1", code=2)]),
        made_in_a_function(),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_later_runs_get_an_error_like_the_first(autojump_clock, error):
    seen = []

    async def fail():
        raise error

    @actors.task(retry=ONCE)
    async def flow():
        try:
            await actors.current_job().step("fail", fail)
        except type(error) as raised:
            seen.append(raised)
        await actors.current_job().sleep("s", 1)

    await run_job(flow.bind())
    first, later = seen
    assert first is error
    assert later is not error
    assert facts(later) == facts(error)


async def test_reading_what_was_not_kept_ends_the_job(autojump_clock):
    async def fail():
        raise Declined("4242", code=51)

    @actors.task
    async def flow():
        try:
            await actors.current_job().step("charge", fail)
        except Declined as error:
            try:
                error.lock.locked()
            except Exception:
                return "caught"
        await actors.current_job().sleep("s", 1)

    with pytest.raises(actors.JobFailed, match=r"'charge'.*Declined\.lock.*inside the step"):
        await run_job(flow.bind())


def _fails_once(tried, name):
    tried.append(name)
    if tried.count(name) == 1:
        raise ConnectionError(name)
    return name


@pytest.mark.parametrize("look", ["not yet", "result", "exception"])
async def test_a_threads_error_is_acted_on_only_once_it_is_read(sqlite_url, look):
    @actors.task(retry=actors.Retry(base=0))
    def flow():
        job = actors.blocking.current_job()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            future = pool.submit(job.step, "fetch", _fails_once, tried, "fetch")
        with contextlib.suppress(ConnectionError, AttributeError):
            getattr(future, look)()
        job.step("save", str)
        return future.result()

    tried = []
    async with actors.open_client(sqlite_url) as client, started(client, flow) as job:
        await reaches(job, "completed" if look == "not yet" else "dead")


@pytest.mark.parametrize("way", ["nested pools", "to_thread"])
async def test_an_error_that_a_thread_has_acted_on_is_kept(sqlite_url, way):
    def in_pool(function, *args):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(function, *args).result()

    def pay(job, call):
        with contextlib.suppress(ConnectionError):
            return call(job.step, "charge", _fails_once, tried, "charge")
        job.step("invoice", str)
        return job.step("mail", _fails_once, tried, "mail")

    def nested():
        return in_pool(pay, actors.blocking.current_job(), in_pool)

    async def on_trio():
        await actors.current_job().step("first", str)
        return await trio.to_thread.run_sync(pay, actors.blocking.current_job(), operator.call)

    tried, retry = [], actors.Retry(base=0)
    flow = actors.task(nested if way == "nested pools" else on_trio, retry=retry)
    async with actors.open_client(sqlite_url) as client, started(client, flow) as job:
        assert await result(job) == "mail"


@pytest.mark.parametrize("fails_in_step", [False, True])
@pytest.mark.parametrize("told", ["parent", "sibling"])
async def test_an_error_that_another_branch_was_told_of_is_kept(
    autojump_clock, told, fails_in_step
):
    work = Work(charge=1, mail=1)

    async def charge():
        with contextlib.suppress(ConnectionError):
            return await work.aio("charge")

    async def go_on_from(charging):
        if not await charging:
            await work.aio("invoice")
        await (work.aio if fails_in_step else work)("mail")

    @on_asyncio
    async def flow():
        charging = asyncio.create_task(charge())
        if told == "sibling":
            await asyncio.gather(charging, go_on_from(charging))
        else:
            await actors.aio.current_job().step("meanwhile", asyncio.sleep, 1)
            await go_on_from(charging)

    await run_job(flow.bind())
    assert work.runs == ["charge", "invoice", "mail", "mail"]


async def test_the_cancels_of_a_forgotten_error_are_forgotten_with_it(autojump_clock):
    """The handler begins an entry while the error is still on its way up."""
    work = Work(charge=1)

    async def unwind_slowly():
        try:
            await actors.current_job().step("pack", trio.sleep, 1)
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(5)

    async def charge_and_pack():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(unwind_slowly)
            nursery.start_soon(work.step, "charge")

    @actors.task(retry=actors.Retry(attempts=2))
    async def flow():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(charge_and_pack)
            await trio.sleep(2)
            await work.step("mail")

    await run_job(flow.bind())
    assert work.runs == ["charge", "mail", "charge"]
