"""When a run with several branches gives up its slot, and when it keeps it."""

import asyncio
import concurrent.futures as futures
import gc
import threading
import time

import pytest
import trio

import actors
from actors.testing import run_job
from actors.worker.workflows.run import Run
from tests.support.waiting import reaches, result, until
from tests.workflows.flows import square
from tests.workflows.support import DAY, ONCE, started, suspended_at
from tests.workflows.test_races import both_loops


async def trio_event(job):
    done = trio.Event()

    async def wait():
        await job.receive("go")
        done.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        await done.wait()


async def trio_channel(job):
    send, receive = trio.open_memory_channel(0)

    async def wait():
        await send.send(await job.receive("go"))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        await receive.receive()


async def trio_semaphore(job):
    async def nap(semaphore, n):
        async with semaphore:
            await job.sleep(f"nap-{n}", 100)

    async with trio.open_nursery() as nursery:
        semaphore = trio.Semaphore(1)
        for n in range(3):
            nursery.start_soon(nap, semaphore, n)


async def asyncio_queue(job):
    queue = asyncio.Queue()

    async def wait():
        queue.put_nowait(await job.receive("go"))

    task = asyncio.create_task(wait())
    await queue.get()
    await task


async def asyncio_future(job):
    future = asyncio.get_running_loop().create_future()

    async def wait():
        future.set_result(await job.receive("go"))

    task = asyncio.create_task(wait())
    await future
    await task


async def asyncio_as_completed(job):
    for each in asyncio.as_completed([job.receive("go"), job.sleep("s", 100)]):
        await each


async def asyncio_semaphore(job):
    async def nap(n):
        async with semaphore:
            await job.sleep(f"nap-{n}", 100)

    semaphore = asyncio.Semaphore(1)
    await asyncio.gather(asyncio.gather(nap(1), nap(2)), nap(3))


async def asyncio_after_a_timeout(job):
    await asyncio.wait_for(job.step("quick", str), DAY)
    await job.receive("go")


def as_task(body):
    is_trio = body.__name__.startswith("trio")

    @actors.task(retry=ONCE, **({} if is_trio else {"runs_in": "asyncio"}))
    async def flow():
        return await body(actors.current_job() if is_trio else actors.aio.current_job())

    return flow


@pytest.mark.parametrize(
    "body",
    [
        *(trio_event, trio_channel, trio_semaphore, asyncio_queue, asyncio_future),
        *(asyncio_as_completed, asyncio_semaphore, asyncio_after_a_timeout),
    ],
)
async def test_branches_that_wait_for_each_other_hold_no_slot(
    autojump_clock, virtual, body, caplog
):
    async with started(virtual, as_task(body)) as job:
        await trio.sleep(1)
        assert (await job.info()).state == "waiting"
        await job.signal("go")
        await result(job, DAY)
    assert not caplog.records


async def test_a_branch_that_waits_for_something_shared_is_not_unwound(autojump_clock, virtual):
    class Gate:
        def __init__(self):
            self.opened = trio.Event()

    @actors.task(retry=ONCE)
    async def flow():
        job = actors.current_job()
        gate = job.state(Gate)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(job.receive, "go")
            await gate.opened.wait()
            await job.step("ask", job.client.job(job.id).signal, "go")

    gate = Gate()
    async with started(virtual, flow, state=[gate]) as job:
        await trio.sleep(100)
        assert "waits in memory for the signal 'go'" in await job.why()
        gate.opened.set()
        await result(job)


async def trio_scope(job):
    with trio.move_on_after(60):
        return await job.receive("go")
    await job.sleep("s", 1)
    return "late"


async def asyncio_scope(job):
    try:
        return await asyncio.wait_for(job.receive("go"), 60)
    except TimeoutError:
        await job.sleep("s", 1)
        return "late"


@pytest.mark.parametrize("body", [trio_scope, asyncio_scope])
@pytest.mark.parametrize(("signal_at", "expected"), [(30, "in time"), (90, "late")])
async def test_a_timeout_scope_round_a_wait_fires(
    autojump_clock, virtual, body, signal_at, expected
):
    async with started(virtual, as_task(body)) as job:
        await trio.sleep(signal_at)
        await job.signal("go", "in time")
        assert await result(job, DAY) == expected
    assert bool((await job.info()).unread_signals) == (expected == "late")


@both_loops
async def test_a_slow_branch_keeps_its_stored_win(autojump_clock, virtual, task, current_job, race):
    winners, sleep = [], asyncio.sleep if "asyncio" in race.__name__ else trio.sleep

    @task
    async def flow():
        job = current_job()

        async def slow():
            await sleep(10)
            await job.step("slow", str)

        winners.extend(await race(slow=slow, timer=lambda: job.sleep("timer", 11)))
        await job.sleep("later", 100)

    async with started(virtual, flow) as job:
        await trio.sleep(115)
        assert "to reach, or to cancel, the " in await job.why()
        await result(job)
    assert winners == ["slow", "slow"]


async def test_a_run_in_memory_lends_its_slot_to_its_call(client):
    @actors.task
    async def flow():
        with trio.fail_after(20):
            return await actors.current_job().call_many("c", map(square.bind, [2, 3]))

    async with started(client, flow, square, concurrency=1) as job:
        assert await result(job) == [4, 9]


async def test_many_calls_under_a_semaphore_take_few_runs(sqlite_url):
    runs = []

    @actors.task(runs_in="asyncio")
    async def flow():
        async def call(n):
            async with semaphore:
                return await actors.aio.current_job().call(f"c{n}", square.bind(n))

        runs.append(semaphore := asyncio.Semaphore(5))
        return sum(await asyncio.gather(*map(call, range(150))))

    async with actors.open_client(sqlite_url) as client, started(client, flow, square) as job:
        assert await result(job) == sum(n * n for n in range(150))
    assert len(runs) <= 2


async def test_a_costly_run_does_not_stay_for_a_call_that_takes_days(autojump_clock, virtual):
    @actors.task(timeout=4, retry=ONCE)
    async def flow():
        for n in range(120):
            await actors.current_job().step(f"s{n}", trio.lowlevel.checkpoint)
        return await actors.current_job().call("c", square.bind(3).options(delay=DAY))

    async with started(virtual, flow, square) as job:
        await reaches(job, "waiting")
        assert await result(job, 2 * DAY) == 9


@both_loops
async def test_a_workflow_that_waits_in_two_branches_keeps_no_memory(
    autojump_clock, virtual, task, current_job, race
):
    @task
    async def flow():
        job = current_job()
        await race(go=lambda: job.receive("go"), timer=lambda: job.sleep("t", DAY))

    def count_runs():
        gc.collect()
        return sum(type(each) is Run for each in gc.get_objects())

    before = count_runs()
    await virtual.enqueue_many(flow.bind() for _ in range(200))
    async with actors.open_worker(virtual, [flow], concurrency=10) as worker:
        await trio.sleep(1)
        assert ((await virtual.snapshot()).counts["waiting"], worker.running) == (200, 0)
        assert count_runs() - before <= 10


async def test_an_attempt_waits_for_the_steps_that_it_cancels(autojump_clock):
    log = []

    async def slow():
        log.append("began")
        try:
            await asyncio.sleep(10)
        finally:
            await asyncio.sleep(100)
            log.append("ended")

    async def flaky():
        await asyncio.sleep(1)
        if actors.aio.current_job().attempt == 1:
            raise OSError

    @actors.task(runs_in="asyncio")
    async def flow():
        job = actors.aio.current_job()
        await asyncio.gather(job.step("slow", slow), job.step("flaky", flaky))

    await run_job(flow.bind())
    assert log == ["began", "ended"] * 2


# Threads and processes


def _note(path: str, text: str, seconds: float = 0) -> str:
    time.sleep(seconds)
    with open(path, "a") as file:
        file.write(f"{text}\n")
    return text


def _decline(path: str) -> str:
    raise PermissionError(_note(path, "declined"))


def _with_threads(path):
    job = actors.blocking.current_job()
    with futures.ThreadPoolExecutor(4) as pool:
        steps = [
            pool.submit(job.step, x, _note, path, x, 0.3 - n / 10) for n, x in enumerate("abc")
        ]
        order = "".join(each.result() for each in futures.as_completed(steps))
        try:
            pool.submit(job.step, "charge", _decline, path).result()
        except PermissionError:
            job.step("invoice", _note, path, "invoice")
        _note(path, f"order {order}")
        waits = [pool.submit(job.receive, "go"), pool.submit(job.sleep, "s", 0.01)]
        return [each.result() for each in waits]


@actors.task(retry=ONCE)
def threads(path: str):
    return _with_threads(path)


@actors.task(retry=ONCE, runs_in="process")
def threads_in_process(path: str):
    return _with_threads(path)


@pytest.mark.parametrize("flow", [threads, threads_in_process], ids=["thread", "process"])
async def test_threads_see_one_order_and_suspend(client, tmp_path, flow):
    notes = tmp_path / "notes"
    async with actors.open_worker(client, [flow], processes=1):
        job = await client.enqueue(flow.bind(str(notes)))
        await suspended_at(job, "go")
        await job.signal("go", 1)
        assert await result(job) == [1, None]
    lines = notes.read_text().splitlines()
    orders = [line for line in lines if line.startswith("order")]
    assert len(orders) > 1 == len(set(orders))
    assert sorted(set(lines) - set(orders)) == ["a", "b", "c", "declined", "invoice"]
    assert len(lines) == len(orders) + 5


async def test_a_thread_at_work_is_not_unwound(sqlite_url):
    may_ask = threading.Event()

    @actors.task(retry=ONCE)
    def flow():
        job = actors.blocking.current_job()

        def ask():
            may_ask.wait()
            job.step("ask", job.client.job(job.id).signal, "go", "yes")

        asker = threading.Thread(target=ask)
        asker.start()
        try:
            return job.receive("go")
        finally:
            asker.join()

    async def is_in_memory():
        return "waits in memory" in await job.why()

    async with actors.open_client(sqlite_url) as client, started(client, flow) as job:
        await until(is_in_memory)
        may_ask.set()
        assert await result(job) == "yes"


async def test_threads_under_a_lock_are_given_their_steps_out_of_turn(sqlite_url):
    ran, orders = [], iter(["ab", "ba"])

    @actors.task(retry=ONCE)
    def flow():
        job, lock, has_lock = actors.blocking.current_job(), threading.Lock(), threading.Event()

        def locked(name):
            with lock:
                has_lock.set()
                job.step(name, ran.append, name)

        with futures.ThreadPoolExecutor(2) as pool:
            for name in next(orders):
                pool.submit(locked, name)
                has_lock.wait()
        job.receive("go")

    async with actors.open_client(sqlite_url) as client, started(client, flow) as job:
        await suspended_at(job, "go")
        await job.signal("go")
        await result(job)
    assert ran == ["a", "b"]
