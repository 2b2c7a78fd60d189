"""The trio, asyncio and blocking clients have the same options, methods, records and errors.

Each scenario is written once, as async code. It runs in a thread, in one of the styles, while
the test's own trio run has the worker and another client.
"""

import asyncio
import contextvars
import inspect
import threading
from datetime import timedelta

import pytest
import trio
import uvloop

import actors
import actors.client.aio
import actors.client.blocking
from tests.support.stage import ONCE
from tests.support.waiting import reaches, result

request_id = contextvars.ContextVar("request_id", default="none")


class Awaitable:
    """A blocking client, job or subscription, behind the spelling of an async one."""

    def __init__(self, blocking):
        self._blocking = blocking

    def __getattr__(self, name):
        member = getattr(self._blocking, name)
        if not callable(member) or name == "receive_nowait":
            return member
        if name in ("job", "watch", "events"):
            return lambda *args, **kwargs: Awaitable(member(*args, **kwargs))

        async def call(*args, **kwargs):
            value = member(*args, **kwargs)
            if name == "enqueue_many":
                return list(map(Awaitable, value))
            return Awaitable(value) if name == "enqueue" else value

        return call

    async def __aenter__(self):
        return Awaitable(self._blocking.__enter__())

    async def __aexit__(self, *exc_info):
        return self._blocking.__exit__(*exc_info)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for item in self._blocking:
            return item
        raise StopAsyncIteration


def run_without_loop(coroutine):
    with pytest.raises(StopIteration) as stop:
        coroutine.send(None)
    return stop.value.value


def open_blocking(*args, **kwargs):
    return Awaitable(actors.blocking.open_client(*args, **kwargs))


STYLES = {
    "trio": (actors.open_client, lambda coroutine: trio.run(lambda: coroutine)),
    "asyncio": (actors.aio.open_client, asyncio.run),
    "uvloop": (actors.aio.open_client, uvloop.run),
    "blocking": (open_blocking, run_without_loop),
}


def run_scenario(style, scenario, url, **options):
    open_client, run = STYLES[style]

    async def main():
        async with open_client(url, **options) as client:
            return await scenario(client)

    return run(main())


@pytest.fixture(params=STYLES)
def play(request):
    async def play(scenario, url, **options):
        return await trio.to_thread.run_sync(
            lambda: run_scenario(request.param, scenario, url, **options)
        )

    return play


def members(kind):
    return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}


def parameters(function):
    return [(each.kind, str(each)) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("module", [actors.aio, actors.blocking])
def test_the_interfaces_are_the_same(module):
    for name in ("open_client", "enqueue_on"):
        assert parameters(getattr(module, name)) == parameters(getattr(actors, name))
    for name in ("Client", "Job", "Events"):
        ours, theirs = members(getattr(actors, name)), members(getattr(module, name))
        assert theirs.keys() - {"close"} == ours.keys()
        for member in (each for each in ours if callable(ours[each])):
            assert parameters(theirs[member]) == parameters(ours[member]), member
            is_async = module is actors.aio and inspect.iscoroutinefunction(ours[member])
            assert inspect.iscoroutinefunction(theirs[member]) == is_async, member


async def test_every_method(play, url, client, stage):
    work = stage.task(retry=ONCE)
    stage.fail("bad", times=1)

    async def scenario(other):
        assert other.location == client.location
        await other.pause(task=work)
        good = await other.enqueue(work.bind("good").options(unique_key="a"))
        again, bad, dropped = await other.enqueue_many(
            [work.bind("good").options(unique_key="a"), work.bind("bad"), work.bind("dropped")]
        )
        assert (again.id, again.duplicate, good.duplicate) == (good.id, True, False)
        assert await other.enqueue_many([]) == []
        assert other.commits == 3
        assert await dropped.cancel()
        assert (await other.snapshot()).counts[actors.State.PENDING] == 2
        assert await other.resume(task=work)
        assert await good.result() == await other.job(good.id, work).result(30) == "good"
        with pytest.raises(actors.JobFailed, match="bad broke"):
            await bad.result()
        with pytest.raises(actors.JobCancelled):
            await dropped.result()
        assert await bad.replay()
        await other.wait_idle()
        assert await other.find(state="completed") == [await bad.info(), await good.info()]
        assert await other.replay_all(state="dead") == await other.cancel_all() == 0
        assert await dropped.purge()
        assert await other.purge(task=work) == 2
        with pytest.raises(actors.JobNotFound):
            await good.info()

    async with stage.worker(client):
        await play(scenario, url)


async def test_errors(play, sqlite_url, stage):
    work = stage.task()

    async def scenario(client):
        job = await client.enqueue(work.bind("a"))
        with pytest.raises(actors.QueueFull):
            await client.enqueue(work.bind("b"))
        with pytest.raises(actors.ConfigError, match="bind"):
            await client.enqueue(work)
        with pytest.raises(actors.ConfigError, match="did you mean 'state'"):
            await client.find(stat="dead")
        with pytest.raises(actors.ConfigError, match="timeout='soon'"):
            await job.result("soon")
        with pytest.raises(actors.JobNotFound):
            await anext(client.job(99).watch())
        return client, job

    async def after_closing(_):
        for call in (job.info, job.result, lambda: closed.enqueue(work.bind("c"))):
            with pytest.raises(actors.StoreError, match="closed"):
                await call()

    closed, job = await play(scenario, sqlite_url, max_pending={"default": 1})
    await play(after_closing, sqlite_url)
    with pytest.raises(actors.StoreError, match="no such file"):
        await play(scenario, sqlite_url + ".absent", create=False)
    with pytest.raises(actors.ConfigError, match="not set"):
        await play(scenario, "$DATABASE_URL")


async def test_a_timeout_leaves_the_job_alone(play, url, client, stage):
    work = stage.task()
    async with stage.worker(client):
        await result(done := await client.enqueue(work.bind("done")))

    async def scenario(other):
        job = await other.enqueue(work.bind("waits"))
        with pytest.raises(TimeoutError, match=f"job {job.id}"):
            await job.result(timeout=timedelta(milliseconds=10))
        assert (await job.info()).state == "pending"
        assert await other.job(done.id).result(timeout=0) == "done"

    await play(scenario, url)


async def test_watching_a_job_that_another_client_runs(play, url, client):
    seen, step = [], trio.Semaphore(0)

    @actors.task
    async def count() -> str:
        for done in (1, 2):
            await step.acquire()
            actors.current_job().progress(done, 2)
        await step.acquire()
        return "counted"

    job, token = await client.enqueue(count.bind()), trio.lowlevel.current_trio_token()

    async def scenario(other):
        async for info in other.job(job.id).watch():
            seen.append((info.state, info.progress and info.progress.done, info.result))
            token.run_sync_soon(step.release)
        return [info.state async for info in other.job(job.id).watch()]

    async with actors.open_worker(client, [count]):
        await reaches(job, "running")
        assert await play(scenario, url) == ["completed"]
    running = [("running", done, None) for done in (None, 1, 2)]
    assert seen == [*running, ("completed", 2, "counted")]


async def test_events(play, sqlite_url, stage):
    work = stage.task()

    async def scenario(client):
        async with client.events(buffer=2, kinds=["enqueued"]) as events:
            jobs = [await client.enqueue(work.bind(label)) for label in "abc"]
            await jobs[0].cancel()
            assert (events.receive_nowait().job_id, events.missed) == (jobs[1].id, 1)
        await client.enqueue(work.bind("late"))
        assert [event.job_id async for event in events] == [jobs[2].id]
        with pytest.raises(trio.WouldBlock):
            events.receive_nowait()

    await play(scenario, sqlite_url)


async def test_callbacks_run_in_the_caller_s_thread_and_context(play, sqlite_url, stage):
    work, calls = stage.task(), []

    def headers():
        return {"request": request_id.get(), "thread": str(threading.get_ident())}

    def on_progress(count):
        calls.append(headers())
        raise LookupError(count)

    async def scenario(client):
        request_id.set("7")
        job = await client.enqueue(work.bind("a"))
        with pytest.raises(LookupError, match="1"):
            await client.cancel_all(on_progress=on_progress)
        assert calls == [headers()] * 2
        assert (await job.info()).state == "cancelled"

    await play(scenario, sqlite_url, headers=lambda: calls.append(headers()) or {})


@pytest.mark.parametrize("waits_by", ["result", "watch"])
@pytest.mark.parametrize("style", ["asyncio", "blocking", "wrapped asyncio", "wrapped blocking"])
async def test_a_handler_that_waits_lends_its_slot(style, waits_by, sqlite_url, stage):
    inner = stage.task()

    async def scenario(client):
        job = await client.enqueue(inner.bind("inner"))
        if waits_by == "watch":
            return [info.result async for info in job.watch()][-1]
        return await job.result()

    @actors.task(retry=ONCE)
    def outer() -> str:
        if style == "wrapped asyncio":
            return asyncio.run(scenario(actors.client.aio.wrap(client)))
        if style == "wrapped blocking":
            return run_without_loop(scenario(Awaitable(actors.client.blocking.wrap(client))))
        return run_scenario(style, scenario, sqlite_url)

    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [outer, inner], concurrency=1, grace=0),
    ):
        assert await result(await client.enqueue(outer.bind())) == "inner"


@pytest.mark.parametrize(
    ("opened", "runs_on", "spelling"),
    [
        ("trio", "asyncio", "async with actors.aio.open_client"),
        ("trio", "blocking", "client = actors.blocking.open_client"),
        ("asyncio", "trio", "async with actors.open_client"),
        ("blocking", "trio", "async with actors.open_client"),
        ("blocking", "asyncio", "async with actors.aio.open_client"),
        ("blocking", "uvloop", "async with actors.aio.open_client"),
    ],
)
def test_a_wrong_style_is_shown_the_right_one(opened, runs_on, spelling, sqlite_url):
    async def main():
        with pytest.raises(actors.ConfigError, match=spelling):
            async with STYLES[opened][0](sqlite_url) as client:
                await client.find()

    STYLES[runs_on][1](main())


async def test_an_open_trio_client_is_refused_under_asyncio(sqlite_url):
    async with actors.open_client(sqlite_url) as client:
        with pytest.raises(actors.ConfigError, match=r"actors\.aio\.open_client"):
            await trio.to_thread.run_sync(asyncio.run, client.find())
