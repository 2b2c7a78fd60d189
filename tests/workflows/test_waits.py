"""Sleeps and signals."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import actors
import actors.testing
from actors.testing import open_test_client, run_job
from tests.support.connections import connect, sql
from tests.support.waiting import reaches, result, until
from tests.workflows.flows import Payment, square
from tests.workflows.support import DAY, ONCE, started, suspended_at


@actors.task
async def listen():
    return await actors.current_job().receive("go")


async def test_a_sleep_ends_when_the_first_run_said(autojump_clock):
    start = datetime(2030, 1, 1, tzinfo=UTC)
    durations = iter([timedelta(hours=1), DAY, DAY])

    @actors.task
    async def flow():
        job = actors.current_job()
        await job.sleep("past", -5)
        await job.sleep("duration", next(durations))
        await job.sleep("instant", start + timedelta(hours=2))

    async with open_test_client(start) as client, started(client, flow) as job:
        await result(job, DAY)
        ends = [(step.ended_at - start).total_seconds() for step in (await job.info()).steps]
    assert ends == pytest.approx([0, 3600, 7200], abs=0.1)


async def test_early_signals_are_kept_and_taken_oldest_first(client):
    @actors.task
    async def flow():
        job = actors.current_job()
        first = [list(await job.receive_any(["b", "a"])) for _ in range(2)]
        return [*first, await job.receive("a", int), await job.receive("a", int)]

    job = await client.enqueue(flow.bind())
    for name, value in [("b", 1), ("a", 2), ("a", 3)]:
        assert await job.signal(name, value, unique_key=f"k{value}")
    assert not await job.signal("a", 9, unique_key="k1")
    async with actors.open_worker(client, [flow]):
        await suspended_at(job, "a")
        assert not await job.signal("a", 9, unique_key="k2")
        assert await job.signal("a", 4, unique_key="k4")
        assert await result(job) == [["b", 1], ["a", 2], 3, 4]
    with pytest.raises(actors.JobNotFound):
        await client.job(999).signal("a")


async def test_a_timeout_does_not_turn_into_an_arrival(autojump_clock, virtual):
    @actors.task
    async def flow():
        job = actors.current_job()
        try:
            first = await job.receive("go", timeout=60)
        except TimeoutError:
            first = "timed out"
        await job.sleep("s", 60)
        return [first, await job.receive("go")]

    async with started(virtual, flow) as job:
        await suspended_at(job, "go")
    await trio.sleep(61)
    await job.signal("go", "late")
    async with actors.open_worker(virtual, [flow]):
        assert await result(job, 100) == ["timed out", "late"]


async def test_a_signal_that_does_not_fit_is_dropped_by_a_replay(autojump_clock, virtual):
    @actors.task
    async def flow() -> Payment:
        return await actors.current_job().receive("paid", Payment)

    async with started(virtual, flow) as job:
        await job.signal("paid", "junk")
        with pytest.raises(actors.JobFailed, match="receive 'paid'"):
            await result(job)
        await job.replay()
        await job.signal("paid", Payment(1, "r"))
        assert await result(job) == Payment(1, "r")


async def test_a_wait_holds_no_cap_and_does_no_polling(autojump_clock, virtual):
    runs = []

    @actors.task(max_concurrent=1, retry=ONCE)
    async def flow():
        runs.append(actors.current_job().attempt)
        await actors.current_job().receive("go")

    async with started(virtual, flow, concurrency=1):
        await suspended_at(await virtual.enqueue(flow.bind()), "go")
        await trio.sleep(600)
    assert runs == [1, 1]


async def test_a_signal_in_a_transaction_arrives_if_that_commits(client, url):
    def send(value, ending):
        with actors.blocking.open_client(url) as own, connect(url) as connection:
            assert own.job(job.id).signal("go", value, "key", connection=connection)
            getattr(connection, ending)()

    async with started(client, listen) as job:
        await suspended_at(job, "go")
        await trio.to_thread.run_sync(send, 1, "rollback")
        await trio.to_thread.run_sync(send, 2, "commit")
        assert await result(job) == 2


async def test_an_open_signal_holds_up_no_worker(postgres_url):
    go_on = trio.Event()
    blocked = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'"

    @actors.task
    async def flow():
        await go_on.wait()
        return await actors.current_job().receive("go")

    def send(connection):
        with actors.blocking.open_client(postgres_url) as own:
            own.job(job.id).signal("go", 1, "key", connection=connection)

    async def repeat():
        assert not await other.job(job.id).signal("go", 2, "key")

    async with (
        actors.open_client(postgres_url) as client,
        actors.open_client(postgres_url) as other,
        started(client, flow) as job,
        trio.open_nursery() as nursery,
    ):
        with connect(postgres_url) as connection:
            await reaches(job, "running")
            await trio.to_thread.run_sync(send, connection)
            nursery.start_soon(repeat)
            await until(lambda: sql(postgres_url, blocked))
            go_on.set()
            await suspended_at(job, "go")
            connection.commit()
        assert await result(job) == 1


async def test_a_job_with_steps_is_not_replaced(autojump_clock, virtual):
    @actors.task
    async def flow(version: int) -> int:
        await actors.current_job().receive("go")
        return version

    def call(version):
        return flow.bind(version).options(unique_key="k", on_duplicate="replace")

    async with actors.open_worker(virtual, [flow]):
        first = await virtual.enqueue(call(1))
        await suspended_at(first, "go")
        assert (await virtual.enqueue(flow.bind(9).options(unique_key="k"))).id == first.id
    await first.signal("go")
    second = await virtual.enqueue(call(2))
    assert (await second.info()).state == "blocked"
    await second.signal("go")
    async with actors.open_worker(virtual, [flow]):
        assert [await result(first), await result(second)] == [1, 2]


def _patient(job):
    job.sleep("month", 30 * DAY)
    try:
        job.receive("go", timeout=3 * DAY)
    except TimeoutError:
        return job.call("c", square.bind(3))


@actors.task
def patient_thread():
    return _patient(actors.blocking.current_job())


@actors.task(runs_in="process")
def patient_process():
    return _patient(actors.blocking.current_job())


@pytest.mark.parametrize("flow", [patient_thread, patient_process], ids=["thread", "process"])
def test_run_job_skips_waits(flow):
    assert actors.testing.blocking.run_job(flow.bind(), [square]) == 9


async def test_run_job_skips_waits_on_virtual_time(autojump_clock):
    assert await run_job(patient_thread.bind(), [square]) == 9


@actors.task
async def call_listener():
    await actors.current_job().sleep("s", DAY)
    await actors.current_job().call("c", listen.bind())


@pytest.mark.parametrize("flow", [listen, call_listener], ids=["itself", "its child"])
async def test_run_job_says_when_a_signal_cannot_come(flow):
    with pytest.raises(actors.ConfigError, match="waits for the signal 'go'"):
        await run_job(flow.bind(), [listen])


async def test_run_job_waits_for_a_signal_from_another_job():
    @actors.task
    async def approve(job_id: int):
        await actors.current_job().client.job(job_id).signal("go", "yes")

    @actors.task
    async def flow():
        job = actors.current_job()
        await job.client.enqueue(approve.bind(job.id).options(delay=DAY))
        return await job.receive("go")

    assert await run_job(flow.bind(), [approve]) == "yes"


async def test_a_job_that_has_started_does_not_expire_as_it_waits(autojump_clock):
    assert await run_job(patient_thread.bind().options(expires_in=60), [square]) == 9


async def test_the_wait_of_a_job_that_has_ended_is_not_shown_as_open(client):
    @actors.task
    async def flow():
        return await actors.current_job().receive("go")

    async with started(client, flow) as job:
        await suspended_at(job, "go")
        await job.cancel()
        info = await job.info()
        for [wait] in (info.steps, await job.steps()):
            assert (wait.state, wait.ended_at) == ("cancelled", info.finished_at)
        await job.replay()
        await suspended_at(job, "go")
