"""Handlers that await other jobs: they lend their slots, but not their places under caps."""

import pytest
import trio

import actors
from tests.support.stage import ONCE, states
from tests.support.waiting import idle, result, until


async def ask(call):
    return await (await actors.current_job().client.enqueue(call)).result()


@actors.task
async def double(n: int) -> int:
    return 2 * n


@actors.task(retry=ONCE)
async def ask_in_trio(n: int) -> int:
    return await ask(double.bind(n))


@actors.task(retry=ONCE)
def ask_in_thread(n: int) -> int:
    return trio.from_thread.run(ask, double.bind(n))


@actors.task(retry=ONCE)
async def chain(depth: int) -> int:
    return depth and 1 + await ask(chain.bind(depth - 1))


@actors.task(retry=ONCE)
async def wait_for(ids: list[int], patience: float = 1e6) -> None:
    """Awaits the jobs one after another."""
    for job_id in ids:
        with trio.move_on_after(patience):
            await actors.current_job().client.job(job_id).result()


def waiter(*jobs, **arguments):
    return wait_for.bind([job.id for job in jobs], **arguments).options(priority=9)


@pytest.mark.parametrize("task", [ask_in_trio, ask_in_thread], ids=["async", "def"])
@pytest.mark.parametrize("timeout", [None, 60])
async def test_all_finish_though_waiters_fill_every_slot(client, task, timeout):
    jobs = await client.enqueue_many(task.bind(n).options(timeout=timeout) for n in range(12))
    async with actors.open_worker(client, [task, double], concurrency=3):
        assert [await result(job) for job in jobs] == list(range(0, 24, 2))


async def test_a_chain_runs_in_one_slot(client):
    async with actors.open_worker(client, [chain], concurrency=1) as worker:
        assert await result(await client.enqueue(chain.bind(8))) == 8
        assert worker.running == 0


async def test_the_slot_passes_to_children_and_dependencies(client, stage):
    work, parent = stage.task(), stage.task("parent", steps=["finalize"])
    stage.tasks.append(wait_for)
    stage.spawn("top", parent.bind("middle"), *[work.bind(f"leaf {n}") for n in range(25)])
    stage.spawn("middle", work.bind("deep"))
    needed = await client.enqueue(work.bind("needed"))
    top = await client.enqueue(parent.bind("top").options(depends_on=[needed]))
    job = await client.enqueue(waiter(top))
    async with stage.worker(client, concurrency=1):
        await result(job)
    assert (len(stage.started), stage.peak) == (31, 1)


async def test_several_waits_at_once_share_the_one_slot(autojump_clock, virtual, stage):
    work = stage.task()

    @actors.task
    async def fan_out() -> None:
        async with trio.open_nursery() as nursery:
            for n in range(60):
                nursery.start_soon(ask, work.bind(str(n)))

    stage.tasks.append(fan_out)
    async with stage.worker(virtual, concurrency=1):
        await result(await virtual.enqueue(fan_out.bind()))
    assert (len(stage.started), stage.peak) == (60, 1)


async def test_a_wait_through_a_second_client_lends_too(client, url):
    @actors.task(retry=ONCE)
    async def ask_other() -> int:
        return await (await other.enqueue(double.bind(4))).result()

    async with (
        actors.open_client(url) as other,
        actors.open_worker(client, [ask_other, double], concurrency=1),
    ):
        assert await result(await client.enqueue(ask_other.bind())) == 8


@pytest.mark.parametrize(("queues", "depth"), [("ab", 1), ("a", 3)], ids=["crossed", "chain"])
async def test_two_full_workers_serve_each_others_waits(client, url, queues, depth):
    @actors.task(retry=ONCE)
    async def bounce(left: int) -> int:
        other = "b" if actors.current_job().queue == "a" else "a"
        return left and 1 + await ask(bounce.bind(left - 1).options(queue=other))

    jobs = await client.enqueue_many(bounce.bind(depth).options(queue=x) for x in queues)
    async with (
        actors.open_client(url) as second,
        actors.open_worker(client, [bounce], concurrency=1, queues=["a"], lease=0.5, grace=0),
        actors.open_worker(second, [bounce], concurrency=1, queues=["b"], lease=0.5, grace=0),
    ):
        assert [await result(job) for job in jobs] == [depth] * len(jobs)


async def test_the_slot_goes_to_no_other_job(autojump_clock, virtual, stage):
    work = stage.task()
    stage.tasks.append(wait_for)
    awaited = await virtual.enqueue(work.bind("awaited").options(delay=100))
    await virtual.enqueue_many([waiter(awaited), work.bind("other").options(priority=5)])
    async with stage.worker(virtual, concurrency=1):
        await idle(virtual, 200)
    assert stage.started == ["awaited", "other"]


async def test_an_awaited_job_keeps_to_its_rate(autojump_clock, virtual, stage):
    work = stage.task(rate_limit="1/m")
    stage.tasks.append(wait_for)
    jobs = await virtual.enqueue_many(map(work.bind, "abc"))
    job = await virtual.enqueue(waiter(*jobs))
    async with stage.worker(virtual, concurrency=1):
        await result(job, 200)
    assert stage.times == pytest.approx([0, 60, 120], abs=1)


async def test_after_a_cancelled_wait_the_borrower_takes_up_a_slot(autojump_clock, virtual, stage):
    work = stage.task()
    stage.tasks.append(wait_for)
    stage.hold("slow")
    slow, other = await virtual.enqueue_many(map(work.bind, ["slow", "other"]))
    job = await virtual.enqueue(waiter(slow, patience=1))
    async with stage.worker(virtual, concurrency=1) as worker:
        await trio.sleep(10)
        assert await states(job, slow, other) == ["completed", "running", "pending"]
        assert worker.running == 1
        stage.release()
        await result(other)


async def test_wait_after_cancelled_wait_lends_the_slot_only_once(autojump_clock, virtual, stage):
    work = stage.task()
    stage.tasks.append(wait_for)
    stage.hold(*"abcde")
    jobs = await virtual.enqueue_many(map(work.bind, "abcde"))
    await virtual.enqueue(waiter(*jobs, patience=1))
    async with stage.worker(virtual, concurrency=1):
        await trio.sleep(2.5)
        assert stage.started == ["a"]
        stage.release("a")
        await trio.sleep(0.25)
        assert stage.started == ["a", "c"]


async def test_a_waiter_can_finish_during_grace(autojump_clock, virtual, stage):
    work = stage.task()
    stage.tasks.append(wait_for)
    awaited, other = await virtual.enqueue_many(work.bind(x).options(delay=5) for x in "ab")
    job = await virtual.enqueue(waiter(awaited))
    async with stage.worker(virtual, grace=30):
        await trio.sleep(1)
    assert await states(job, awaited, other) == ["completed", "completed", "pending"]
    assert trio.current_time() < 6


async def test_a_waiter_is_handed_back_when_grace_ends(autojump_clock, virtual, stage):
    stage.tasks.append(wait_for)
    job = await virtual.enqueue(
        waiter(await virtual.enqueue(stage.task().bind("x").options(delay=99)))
    )
    async with stage.worker(virtual, grace=30):
        await trio.sleep(1)
    info = await job.info()
    assert (info.state, info.attempts) == ("pending", 0)


def capped(cap, most):
    """A task that awaits a job of its own, and the worker's options."""

    async def nest(depth: int) -> int:
        await trio.sleep(0.01)
        return depth and 1 + await ask(task.bind(depth - 1).options(key="k"))

    task = actors.task(nest, name="nest", retry=ONCE, **({} if cap == "queue" else {cap: most}))
    policy = actors.QueuePolicy(max_concurrent=most)
    return task, {"queue_policies": {"default": policy}} if cap == "queue" else {}


CAPS = ["max_concurrent", "max_concurrent_per_key", "max_in_flight", "queue"]


@pytest.mark.parametrize("cap", CAPS)
async def test_awaiting_a_job_whose_cap_only_waiters_hold_raises(client, cap):
    task, options = capped(cap, 2)
    async with actors.open_worker(client, [task], **options):
        assert await result(await client.enqueue(task.bind(1).options(key="k"))) == 1
        with pytest.raises(actors.JobFailed, match=f"would never end.*{cap}.*=2"):
            await result(await client.enqueue(task.bind(2).options(key="k")))


@pytest.mark.parametrize("cap", CAPS)
async def test_a_wait_for_a_cap_that_a_working_job_holds_goes_on(autojump_clock, polling, cap):
    async def share(role: str) -> None:
        if role == "works":
            await trio.sleep(20)
        elif role == "waits":
            await ask(task.bind("awaited").options(key="k"))

    task = actors.task(share, name="share", retry=ONCE, **({} if cap == "queue" else {cap: 2}))
    jobs = await polling.enqueue_many(task.bind(x).options(key="k") for x in ["works", "waits"])
    async with actors.open_worker(polling, [task], **capped(cap, 2)[1]):
        await result(jobs[1])
    assert trio.current_time() >= 20


@pytest.mark.parametrize(("cap", "most"), [("max_concurrent", 2), ("max_in_flight", 1)])
async def test_a_cap_held_by_waiters_on_two_workers_raises(autojump_clock, polling, cap, most):
    task, _ = capped(cap, most)
    jobs = await polling.enqueue_many([task.bind(1), task.bind(1)])
    async with (
        actors.open_worker(polling, [task], concurrency=1),
        actors.open_worker(polling, [task], concurrency=1),
    ):
        await idle(polling)
    errors = [error.message for job in jobs for error in (await job.info()).errors]
    assert errors
    assert all("would never end" in message for message in errors)


@pytest.mark.parametrize("size", [1, 3])
async def test_jobs_that_await_each_other_raise(autojump_clock, virtual, size):
    jobs = await virtual.enqueue_many(wait_for.bind([(n + 1) % size + 1]) for n in range(size))
    async with actors.open_worker(virtual, [wait_for], concurrency=1):
        await idle(virtual)
    errors = [(await job.info()).errors[0].message for job in jobs]
    assert any("is itself waiting" in message for message in errors)


async def test_cancelling_a_waiter_frees_its_slot(autojump_clock, virtual, stage):
    work = stage.task()
    stage.tasks.append(wait_for)
    job = await virtual.enqueue(waiter(await virtual.enqueue(work.bind("x").options(delay=999))))
    async with stage.worker(virtual, concurrency=1) as worker:
        await until(lambda: worker.running)
        await job.cancel()
        assert await result(await virtual.enqueue(work.bind("next"))) == "next"
