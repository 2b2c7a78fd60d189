"""A `def` that is past its timeout. The tests move the clock, and the threads are real."""

import asyncio
import contextlib
import threading
import time

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import actors
from actors.client.client import Client, run_client
from actors.client.options import Options
from actors.store.clock import Clock
from actors.store.drivers.memory import MemoryDriver
from actors.store.store import open_store
from actors.testing import open_test_client
from actors.worker.drain import Drain
from actors.worker.handlers import thread_control
from tests.support.stage import ONCE, canary, states

TIMEOUT = 10


async def really(condition):
    """Wait in real time, while trio's stands still."""
    deadline = time.monotonic() + 10
    while not await condition():
        assert time.monotonic() < deadline, "the condition never held"
        await trio.to_thread.run_sync(time.sleep, 0.002)


class Rig:
    """A worker with one slot, whose handler calls `act`."""

    def __init__(self, client, clock):
        self.client, self.clock = client, clock
        self.threads, self.over, self.went_on = [], False, False
        self.gate = threading.Lock()
        self.gate.acquire()
        self.task = actors.task(self.handle, name="task", timeout=TIMEOUT, retry=ONCE)

    def handle(self) -> str:
        self.threads.append(threading.current_thread())
        self.act()
        return "returned"

    def spin(self):
        self.busy = True
        while not self.over:
            time.sleep(0.001)

    def block(self):
        self.busy = True
        self.gate.acquire(timeout=10)
        for _ in range(10):
            self.went_on = True

    def worker(self, **options):
        return actors.open_worker(self.client, [self.task], concurrency=1, grace=0, **options)

    async def start(self, act, **options):
        async def is_busy():
            return self.busy

        self.act, self.busy = act, False
        job = await self.client.enqueue(self.task.bind().options(**options))
        await really(is_busy)
        return job

    async def advance(self, *steps):
        for seconds in steps:
            self.clock.jump(seconds)
            await wait_all_tasks_blocked(0.01)

    async def end_of(self, job):
        async def has_ended():
            self.clock.jump(0.002)
            return (await job.info()).state.finished

        await really(has_ended)
        return await job.info()

    async def assert_times_out(self, job):
        info = await self.end_of(job)
        assert (info.state, [error.type for error in info.errors]) == ("dead", ["TimeoutError"])
        return info.errors[0]


@pytest.fixture
async def rig(mock_clock):
    async with open_test_client() as client:
        made = Rig(client, mock_clock)
        try:
            yield made
        finally:
            made.over = True


async def through(job, call_next):
    async with trio.open_nursery():
        await call_next()


@pytest.mark.parametrize("middleware", [[], [through]], ids=["bare", "middleware"])
async def test_it_is_interrupted_a_second_after_its_timeout(mock_clock, rig, middleware):
    async with rig.worker(middleware=middleware):
        job = await rig.start(rig.spin)
        await rig.advance(TIMEOUT, 0.9)
        assert (await job.info()).state == "running"
        await rig.advance(0.1)
        assert "in spin" in (await rig.assert_times_out(job)).traceback


async def test_it_is_interrupted_on_a_real_database_and_clock(client):
    @actors.task(timeout=0.01, retry=ONCE)
    def spin() -> None:
        for _ in range(30_000):
            time.sleep(0.001)

    async with actors.open_worker(client, [spin]):
        with pytest.raises(actors.JobFailed, match="timed out"):
            await (await client.enqueue(spin.bind())).result()


async def test_an_interrupted_thread_takes_no_further_job(mock_clock, rig):
    async with rig.worker():
        job = await rig.start(rig.spin)
        await rig.advance(TIMEOUT, 1)
        await rig.assert_times_out(job)
        rig.over = True
        assert (await rig.end_of(await rig.start(rig.spin))).result == "returned"
        rig.threads[0].join(10)
        assert not rig.threads[0].is_alive()
        assert rig.threads[1] is not rig.threads[0]


@pytest.mark.parametrize("caught", [Exception, BaseException])
async def test_catching_the_exception_does_not_complete_the_job(mock_clock, rig, caught):
    def swallow():
        try:
            rig.spin()
        except caught:
            swallowed.append(True)

    swallowed = []
    async with rig.worker():
        job = await rig.start(swallow)
        await rig.advance(TIMEOUT, 1)
        await rig.assert_times_out(job)
    assert bool(swallowed) == (caught is BaseException)


async def test_one_that_carries_on_is_interrupted_again(mock_clock, rig):
    def carry_on():
        try:
            rig.spin()
        except BaseException:
            swallowed.set()
            rig.spin()

    swallowed = threading.Event()
    async with rig.worker():
        job = await rig.start(carry_on)
        await rig.advance(TIMEOUT, 1)
        assert await trio.to_thread.run_sync(swallowed.wait, 10)
        await rig.advance(5)
        await rig.assert_times_out(job)


@pytest.mark.parametrize("what", ["sleep", "nursery", "result"])
async def test_a_call_into_trio_is_cancelled(mock_clock, rig, what):
    async def wait():
        rig.busy = True
        try:
            if what == "result":
                await (await rig.client.enqueue(rig.task.bind().options(delay=999))).result()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                if what == "sleep":
                    await trio.sleep_forever()
        finally:
            unwound.append(True)

    unwound = []
    async with rig.worker():
        job = await rig.start(lambda: trio.from_thread.run(wait))
        await rig.advance(0, TIMEOUT, 1)
        await rig.assert_times_out(job)
    assert unwound


async def test_a_shield_in_a_call_into_trio_is_respected(mock_clock, rig):
    """The client shields its commits, which other callers share."""

    async def commit():
        with trio.CancelScope(shield=True), trio.CancelScope():
            rig.busy = True
            await answered.wait()
            committed.append(True)
        await trio.sleep_forever()

    answered, committed = trio.Event(), []
    async with rig.worker():
        job = await rig.start(lambda: trio.from_thread.run(commit))
        await rig.advance(TIMEOUT, 1, 0.1)
        answered.set()
        await rig.assert_times_out(job)
    assert committed
    assert trio.current_time() < TIMEOUT + 5


async def test_our_own_code_is_never_interrupted(mock_clock, rig):
    class Message:
        def __str__(self):  # `progress` calls it.
            rig.busy = True
            leave.wait(10)
            left.append(True)
            return "text"

    def report():
        actors.current_job().progress(1, message=Message())
        rig.spin()

    leave, left = threading.Event(), []
    async with rig.worker():
        job = await rig.start(report)
        await rig.advance(TIMEOUT, 1, 0.1)
        leave.set()
        await rig.assert_times_out(job)
        assert left
        assert (await job.info()).progress.message == "text"


@pytest.mark.parametrize("middleware", [[], [through]], ids=["bare", "middleware"])
async def test_one_that_is_stuck_in_c_fails_on_time_and_is_interrupted_later(
    mock_clock, rig, middleware, caplog
):
    async with rig.worker(middleware=middleware):
        job = await rig.start(rig.block)
        await rig.advance(TIMEOUT, 1, 0.5)
        assert "in block" in (await rig.assert_times_out(job)).traceback
        rig.over = True
        assert (await rig.end_of(await rig.start(rig.spin))).result == "returned"
        rig.gate.release()
        await trio.to_thread.run_sync(rig.threads[0].join, 10)
    assert not (rig.threads[0].is_alive() or rig.went_on)
    assert caplog.text.count("its thread is left behind") == 1


@pytest.mark.parametrize(
    "policy",
    [
        {"max_concurrent": 1},
        {"max_concurrent_per_key": 1},
        {"max_in_flight": 1},
        {"limits": [actors.Limit("seats", max_concurrent=1)]},
        {"ordered": "strict"},
    ],
    ids=lambda policy: next(iter(policy)),
)
async def test_one_that_is_stuck_keeps_its_place_but_not_its_slot(mock_clock, rig, policy):
    retry = actors.Retry(attempts=2, base=0)
    rig.task = actors.task(rig.handle, name="task", timeout=TIMEOUT, retry=retry, **policy)
    async with actors.open_worker(rig.client, [rig.task, canary], concurrency=2, grace=0) as worker:
        job = await rig.start(rig.block, key="k")
        rig.act = lambda: None
        behind = await rig.client.enqueue(rig.task.bind().options(key="k"))
        await rig.advance(TIMEOUT, 1, 0.5, 5)
        assert (await rig.end_of(await rig.client.enqueue(canary.bind()))).state == "completed"
        assert (await states(job, behind), worker.running) == (["running", "pending"], 0)
        assert "keeps its place" in await job.why()
        rig.gate.release()
        assert [error.type for error in (await rig.end_of(job)).errors] == ["TimeoutError"]
        assert (await rig.end_of(behind)).state == "completed"


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("how", ["bare", "in a nursery", "in a step"])
async def test_an_async_handler_is_stuck_in_trio_s_thread(mock_clock, polling_rig, how, cap):
    async def handle() -> None:
        if how == "in a nursery":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.to_thread.run_sync, rig.block)
        elif how == "in a step":
            await actors.current_job().step("block", trio.to_thread.run_sync, rig.block)
        else:
            await trio.to_thread.run_sync(rig.block)
        await trio.lowlevel.checkpoint()

    rig = polling_rig
    rig.task = actors.task(handle, timeout=TIMEOUT, retry=ONCE, max_concurrent=cap)
    async with rig.worker(lease=1000) as worker:
        job = await rig.start(None)
        await rig.advance(TIMEOUT, 1.1, 0.5)
        assert ((await job.info()).state, worker.running) == ("running" if cap else "dead", 0)
        rig.gate.release()
        await rig.assert_times_out(job)


@pytest.fixture
async def polling_rig(mock_clock):
    with contextlib.closing(MemoryDriver(1.8e9, Clock())) as driver:
        async with open_store(driver) as store, run_client(Client(store, Options())) as client:
            yield Rig(client, mock_clock)


@pytest.fixture
def reasons(monkeypatch):
    """Why the worker has asked to be replaced."""
    monkeypatch.setattr(Drain, "replace", lambda self, reason: given.append(reason))
    return (given := [])


async def test_too_many_stuck_threads_have_the_worker_replaced(mock_clock, rig, reasons):
    async with rig.worker():
        for _ in range(10):
            assert not reasons
            job = await rig.start(rig.block)
            await rig.advance(TIMEOUT, 1, 0.5)
            await rig.assert_times_out(job)
    assert reasons == ["10 threads are stuck past their timeouts"]


async def test_one_that_holds_a_place_for_long_has_the_worker_replaced(mock_clock, rig, reasons):
    rig.task = actors.task(rig.handle, name="task", timeout=TIMEOUT, max_concurrent=1)
    async with rig.worker():
        job = await rig.start(rig.block)
        await rig.advance(TIMEOUT, 1, 0.5, 59)
        assert not reasons
        await rig.advance(1)
        assert reasons == [f"job {job.id}'s stuck thread holds up other jobs"]
        rig.gate.release()
        await really(lambda: has_errors(job))


async def has_errors(job):
    return (await job.info()).errors


@pytest.mark.parametrize("timeout", [None, 3600])
async def test_a_cancel_does_not_interrupt(mock_clock, rig, timeout):
    async with rig.worker():
        job = await rig.start(rig.spin, timeout=timeout)
        await job.cancel()
        await rig.advance(0, 1, 1, 60)
        assert (await job.info()).state == "running"
        rig.over = True
        assert (await rig.end_of(job)).result == "returned"


async def test_trio_takes_a_pool_thread_for_one_of_its_own():
    """Pins `PARENT_TASK_DATA` and `Cancelled._create`. The tests above pin the private `Task`."""

    class Job:
        is_ending = False

    def run(token):
        cancels = thread_control.pass_for_trio_thread(token)
        cancels.job = Job()
        trio.from_thread.check_cancelled()
        trio.from_thread.run(trio.sleep, 0)
        seen.append(trio.from_thread.run_sync(trio.lowlevel.current_trio_token))
        cancels.job.is_ending = True
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            seen.append("cancelled")

    seen, token = [], trio.lowlevel.current_trio_token()
    thread = threading.Thread(target=run, args=[token])
    thread.start()
    await trio.to_thread.run_sync(thread.join, 10)
    assert seen == [token, "cancelled"]


@pytest.mark.parametrize("place", ["thread", "asyncio"])
async def test_each_attempt_has_its_own_timeout(mock_clock, rig, place):
    def in_thread() -> None:
        started.append(True)
        while not rig.over:
            actors.blocking.current_job().check_cancelled()
            time.sleep(0.001)

    async def on_asyncio() -> None:
        started.append(True)
        await asyncio.Event().wait()

    async def has_started():
        mock_clock.jump(0.0001)
        return len(started) == len(jobs)

    options = {"runs_in": place} if place == "asyncio" else {}
    task = actors.task(on_asyncio if options else in_thread, name="task", retry=ONCE, **options)
    started, jobs = [], {}
    async with actors.open_worker(rig.client, [task], grace=0):
        for timeout in (300, 100, 200):
            jobs[timeout] = await rig.client.enqueue(task.bind().options(timeout=timeout))
            await really(has_started)
        for timeout in sorted(jobs):
            await rig.advance(100)
            assert f"after {timeout} s" in (await rig.assert_times_out(jobs.pop(timeout))).message
            assert all([(await job.info()).state == "running" for job in jobs.values()])
