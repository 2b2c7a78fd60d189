"""A worker's options, what its handlers see, and how it stops."""

import asyncio
import contextvars
import math
import threading
from collections import Counter

import pytest
import trio

import actors
from actors import trio_asyncio
from actors.testing import open_test_client
from tests.support.waiting import idle, reaches, result, until

tenant = contextvars.ContextVar("tenant", default="nobody")


class Gate:
    def __init__(self):
        self.entered = []
        self.open = trio.Event()


@actors.task(retry=actors.Retry(attempts=1))
async def wait_at_gate() -> str:
    job = actors.current_job()
    gate = job.state(Gate)
    gate.entered.append(job.id)
    await gate.open.wait()
    return "through"


@actors.task(rate_limit="1000/s")
async def nothing() -> None: ...


@pytest.mark.parametrize("in_thread", [False, True], ids=["async", "thread"])
async def test_a_handler_knows_its_job(client, in_thread):
    gate = Gate()

    def look() -> list:
        job = actors.current_job()
        job.progress(1, 2, "half")
        assert job.client is client and job.state(Gate) is gate
        assert (threading.current_thread() is not threading.main_thread()) == in_thread
        return [job.id, job.task, job.queue, job.key, job.attempt, dict(job.headers)]

    async def look_async() -> list:
        return look()

    task = actors.task(look if in_thread else look_async, name="t", retry=actors.Retry(attempts=1))
    async with actors.open_worker(client, [task], state=[gate]):
        job = await client.enqueue(task.bind().options(queue="q", key="k", headers={"a": "b"}))
        assert await result(job) == [job.id, "t", "q", "k", 1, {"a": "b"}]
    assert (await job.info()).progress == actors.Progress(1, 2, "half")


async def test_state_is_the_one_instance_of_a_type(client):
    @actors.task(retry=actors.Retry(attempts=1))
    async def fetch(name: str) -> str:
        kinds = {"base": dict, "absent": Gate, "several": object}
        return repr(actors.current_job().state(kinds[name]))

    async with actors.open_worker(client, [fetch], state=[Counter(), []]):
        base, absent, several = await client.enqueue_many(
            map(fetch.bind, ["base", "absent", "several"])
        )
        assert await result(base) == "Counter()"
        for job, name in ((absent, "Gate"), (several, "object")):
            with pytest.raises(actors.JobFailed, match=name):
                await result(job)


async def test_each_attempt_starts_from_the_contextvars_of_the_worker(client):
    seen = []

    def in_thread() -> None:
        seen.append(tenant.get())
        tenant.set("leaked")
        if actors.current_job().attempt == 1:
            raise OSError

    async def in_trio() -> None:
        await trio.lowlevel.checkpoint()
        in_thread()

    tasks = [actors.task(each, retry=actors.Retry(base=0)) for each in (in_thread, in_trio)]
    tenant.set("worker")
    async with actors.open_worker(client, tasks, concurrency=1):
        tenant.set("enqueuer")
        await client.enqueue_many(task.bind() for task in tasks * 3)
        await idle(client)
    assert seen == ["worker"] * 12
    assert tenant.get() == "enqueuer"


async def test_a_handler_can_enqueue_and_await_another_job(client):
    @actors.task
    async def countdown(n: int) -> int:
        if n == 0:
            return 0
        job = await actors.current_job().client.enqueue(countdown.bind(n - 1))
        return 1 + await job.result()

    async with actors.open_worker(client, [countdown]):
        assert await result(await client.enqueue(countdown.bind(5))) == 5


async def test_a_handler_can_use_the_asyncio_loop_of_its_program(client):
    @actors.task(retry=actors.Retry(attempts=1))
    async def bridged() -> str:
        return await trio_asyncio.aio_as_trio(asyncio.sleep)(0.001, "slept")

    async with trio_asyncio.open_loop(), actors.open_worker(client, [bridged]):
        assert await result(await client.enqueue(bridged.bind())) == "slept"


async def test_a_job_that_waits_holds_up_none_that_were_claimed_with_it(client):
    gate = Gate()

    @actors.task
    async def open_gate() -> None:
        gate.open.set()

    calls = [nothing.bind(), wait_at_gate.bind(), nothing.bind(), open_gate.bind()]
    jobs = await client.enqueue_many(calls)
    async with actors.open_worker(client, [nothing, wait_at_gate, open_gate], state=[gate]):
        assert await result(jobs[1]) == "through"


@pytest.mark.parametrize(("concurrency", "capacity"), [(3, 100), (30, 1)])
async def test_concurrency_alone_bounds_what_is_claimed(client, concurrency, capacity):
    gate = Gate()
    options = {"concurrency": concurrency, "channel_capacity": capacity, "state": [gate]}
    await client.enqueue_many([wait_at_gate.bind()] * 70)
    async with actors.open_worker(client, [wait_at_gate], **options) as worker:
        await until(lambda: len(gate.entered) >= concurrency)
        await client.enqueue(wait_at_gate.bind())
        assert len(await client.find(state="running")) == worker.running == concurrency
        async with actors.open_worker(client, [wait_at_gate], state=[gate]):
            await until(lambda: len(gate.entered) == 71)
            gate.open.set()
            await idle(client)
    assert len(set(gate.entered)) == len(gate.entered) == 71


async def test_a_hundred_threads_run_at_once(client):
    barrier = threading.Barrier(100, timeout=30)

    @actors.task(retry=actors.Retry(attempts=1))
    def meet() -> int:
        return barrier.wait()

    async with actors.open_worker(client, [meet], concurrency=100):
        jobs = await client.enqueue_many([meet.bind()] * 100)
        assert {await result(job) for job in jobs} == set(range(100))


async def test_competing_workers_run_each_job_once(client, url):
    runs = []

    @actors.task
    async def note(n: int) -> None:
        runs.append(n)

    async with (
        actors.open_client(url) as other,
        actors.open_worker(client, [note], concurrency=7),
        actors.open_worker(client, [note], concurrency=50, finalize_batch=3),
        actors.open_worker(other, [note], concurrency=20),
    ):
        for start in range(0, 1000, 100):
            await client.enqueue_many(map(note.bind, range(start, start + 100)))
        await idle(client)
    assert sorted(runs) == list(range(1000))
    assert +Counter((await client.snapshot()).counts) == {"completed": 1000}


async def test_a_worker_serves_only_its_queues(client):
    other = await client.enqueue(nothing.bind().options(priority=1))
    async with actors.open_worker(client, [nothing], queues=["mail"]):
        await result(await client.enqueue(nothing.bind().options(queue="mail")))
    assert (await other.info()).state == "pending"


async def test_leaving_stops_claims_and_waits_for_running_jobs(client):
    gate = Gate()
    first, second = await client.enqueue_many([wait_at_gate.bind()] * 2)

    async def open_soon():
        await trio.sleep(0.2)
        gate.open.set()

    async with (
        trio.open_nursery() as nursery,
        actors.open_worker(client, [wait_at_gate], state=[gate], concurrency=1, grace=3600),
    ):
        await until(lambda: gate.entered)
        nursery.start_soon(open_soon)
    assert [(await job.info()).state for job in (first, second)] == ["completed", "pending"]
    assert not any(worker.alive for worker in (await client.snapshot()).workers)


@pytest.mark.parametrize("how", ["grace runs out", "cancel", "cancel during grace", "serve"])
async def test_stopping_hands_jobs_back_with_no_attempt_spent(client, how):
    gate = Gate()
    job = await client.enqueue(wait_at_gate.bind())
    options = {"state": [gate], "grace": 0.05 if how == "grace runs out" else 3600}
    async with trio.open_nursery() as nursery:
        if how == "serve":
            worker = await nursery.start(
                lambda task_status: actors.serve_worker(
                    client, [wait_at_gate], **options, task_status=task_status
                )
            )
            await until(lambda: worker.running)
            nursery.cancel_scope.cancel()
        else:
            async with actors.open_worker(client, [wait_at_gate], **options):
                await until(lambda: gate.entered)
                if how != "grace runs out":
                    nursery.cancel_scope.relative_deadline = 0 if how == "cancel" else 0.1
    info = await job.info()
    assert (info.state, info.attempts, info.crashes, info.errors) == ("pending", 0, 0, [])
    gate.open.set()
    async with actors.open_worker(client, [wait_at_gate], state=[gate]):
        assert await result(job) == "through"


async def test_a_cancelled_worker_writes_the_results_in_hand(client):
    returned = set()

    @actors.task
    async def quick() -> None:
        returned.add(actors.current_job().id)
        if len(returned) == 150:
            scope.cancel()

    await client.enqueue_many([quick.bind()] * 500)
    with trio.move_on_after(30) as scope:
        await actors.serve_worker(client, [quick], finalize_batch=10, channel_capacity=5)
    assert {info.id for info in await client.find(state="completed", limit=500)} == returned
    assert len(await client.find(state="pending", limit=500)) == 500 - len(returned) < 500


async def test_a_worker_cancelled_at_any_moment_leaves_nothing_running(client):
    await client.enqueue_many([wait_at_gate.bind()] * 5)
    for turn in range(25):
        with trio.move_on_after(turn * 0.001):
            await actors.serve_worker(client, [wait_at_gate], state=[Gate()])
        assert await client.find(state="running") == []
    assert {(info.attempts, info.crashes) for info in await client.find()} == {(0, 0)}


async def test_an_error_in_the_block_comes_out_as_itself(url):
    gate = Gate()
    for error in (KeyError("mine"), ExceptionGroup("mine", [KeyError()]), SystemExit(3)):
        with pytest.raises(type(error)) as caught:
            async with (
                actors.open_client(url) as client,
                actors.open_worker(client, [wait_at_gate], state=[gate], grace=0.05),
                client.events(),
            ):
                await reaches(await client.enqueue(wait_at_gate.bind()), "running")
                raise error
        assert repr(caught.value) == repr(error)  # trio's cancel scopes copy a group.
    async with actors.open_client(url) as client:
        assert [info.state for info in await client.find()] == ["pending"] * 3


@pytest.mark.parametrize("in_thread", [False, True], ids=["async", "thread"])
@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt, SystemExit, lambda: BaseExceptionGroup("", [KeyboardInterrupt()])]
)
async def test_a_handler_s_own_interrupt_is_only_its_failure(client, in_thread, timeout, error):
    def plain() -> None:
        raise error()

    async def in_trio() -> None:
        plain()

    task = actors.task(plain if in_thread else in_trio, name="bad", timeout=timeout)
    async with actors.open_worker(client, [task, nothing]):
        info = await reaches(await client.enqueue(task.bind()), "dead")
        assert await result(await client.enqueue(nothing.bind())) is None
    assert info.errors[-1].type in ("KeyboardInterrupt", "SystemExit")


BAD_OPTIONS = [
    ("concurrency", 0),
    ("concurrency", 1.5),
    ("channel_capacity", -1),
    ("finalize_batch", 0),
    ("lease", 0),
    ("lease", math.inf),
    ("grace", -1),
    ("queues", "mail"),
    ("queues", [""]),
    ("queue_policies", ["mail"]),
    ("state", Gate()),
    ("middleware", [3]),
    ("schedules", ["0 2 * * *"]),
    ("pressure", [0.5]),
    ("retention", 100),
    ("concurency", 5),
]


async def test_bad_configuration_is_refused_before_anything_is_written(client):
    good = {
        "queue_policies": {"default": actors.QueuePolicy(max_concurrent=1)},
        "schedules": [actors.Schedule("nightly", "0 2 * * *", nothing.bind())],
    }
    twin = actors.task(lambda: None, name=nothing.name)
    bad_queue = {**good["queue_policies"], "mail": actors.QueuePolicy(rate_limit="fast")}
    before = client.commits
    for tasks, options, named in [
        *(([nothing], {option: value}, option) for option, value in BAD_OPTIONS),
        ([nothing], {"queue_policies": bad_queue}, "mail.*rate_limit.*fast"),
        ([nothing, twin], {}, nothing.name),
        ([nothing.function], {}, "task"),
        (nothing, {}, "task"),
    ]:
        with pytest.raises(actors.ConfigError, match=named):
            async with actors.open_worker(client, tasks, **good | options):
                pytest.fail(f"{tasks} with {options} was accepted")
    assert client.commits == before
    assert (await client.snapshot()).workers == ()


@actors.task
async def forever() -> None:
    await trio.sleep_forever()


async def test_a_cancel_during_grace_does_not_hide_the_block_s_error(autojump_clock):
    async with open_test_client() as client:
        with pytest.raises(ValueError, match="mine"), trio.move_on_after(10):
            async with actors.open_worker(client, [forever]):
                await client.enqueue(forever.bind())
                await trio.sleep(1)
                raise ValueError("mine")


async def test_a_worker_needs_a_client():
    with pytest.raises(actors.ConfigError, match="takes a client, not a str"):
        async with actors.open_worker("jobs.db", [nothing]):
            pass
