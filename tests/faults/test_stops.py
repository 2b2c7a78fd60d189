"""A stop that we ask for costs a job nothing, however it ends."""

import threading

import pytest
import trio

import actors
from actors.model.work import Ending, Outcome
from actors.store import rescue, workers
from actors.store.finish import finish
from actors.worker import dispatcher
from actors.worker.handlers import in_thread
from tests.support.claims import claim
from tests.support.processes import Record
from tests.support.stage import ONCE, canary
from tests.support.waiting import reaches, until

LEASE = 0.5


@actors.task(retry=ONCE)
def block(record: Record) -> None:
    record.note("started")
    threading.Event().wait()


@pytest.fixture
def gate(monkeypatch):
    """For threads to wait at, which a stopping worker soon gives up on."""
    monkeypatch.setattr(dispatcher, "_SECONDS_BEFORE_ABANDONING", 0.01)
    yield (event := threading.Event())
    event.set()


async def test_a_thread_that_outlasts_the_grace_is_no_crash(client, gate):
    @actors.task(retry=ONCE)
    def stubborn() -> None:
        gate.wait()

    job = await client.enqueue(stubborn.bind())
    async with actors.open_worker(client, [stubborn], grace=0, lease=LEASE):
        before = await reaches(job, "running")
    assert (await job.info()).state == "running"
    async with actors.open_worker(client, [canary], lease=LEASE):
        after = await reaches(job, "pending")
    assert (after.crashes, after.errors, after.run_at) == (0, [], before.run_at)


@pytest.mark.parametrize("is_draining", [True, False])
async def test_a_kill_is_a_crash_unless_in_a_drain(client, url, record, processes, is_draining):
    job = await client.enqueue(block.bind(record))
    doomed = processes.worker(url, [block], lease=LEASE)
    await record.wait("started")
    if is_draining:
        await client.drain_worker((await job.info()).worker_id)
    doomed.kill()
    async with actors.open_worker(client, [canary], lease=LEASE):
        assert (await reaches(job, "pending")).crashes == (not is_draining)


async def serve_until_running(url, record, how):
    async with (
        actors.open_client(url) as client,
        actors.open_worker(client, [block], lease=LEASE) as worker,
    ):
        await record.wait("started")
        if how == "past its bounds":
            worker.stop_claiming()
            await trio.sleep_forever()


@pytest.mark.parametrize(("how", "crashes"), [("shutting down", 0), ("past its bounds", 1)])
async def test_a_worker_that_waits_for_its_jobs_without_end_can_still_crash(
    client, url, record, processes, how, crashes
):
    """Or under `--max-memory`, a job that runs out of memory would be tried for ever."""

    async def is_draining():
        return any(each.draining for each in (await client.snapshot()).workers)

    job = await client.enqueue(block.bind(record))
    doomed = processes.run(serve_until_running, url, record, how)
    await until(is_draining)
    doomed.kill()
    async with actors.open_worker(client, [canary], lease=LEASE):
        assert (await reaches(job, "pending")).crashes == crashes


async def test_a_stuck_thread_s_timeout_is_stored_once_its_worker_is_gone(
    client, gate, monkeypatch
):
    @actors.task(retry=ONCE, timeout=0.01, max_concurrent=1)
    def stuck() -> None:
        gate.wait()

    async def is_stuck():
        return "keeps its place" in await job.why()

    monkeypatch.setattr(in_thread, "_SECONDS_PAST_TIMEOUT", 0.01)
    monkeypatch.setattr(in_thread, "_SECONDS_TO_UNWIND", 0.01)
    job = await client.enqueue(stuck.bind())
    async with actors.open_worker(client, [stuck], grace=0, lease=LEASE):
        await until(is_stuck)
    assert (await job.info()).state == "running"
    async with actors.open_worker(client, [canary], lease=LEASE):
        info = await reaches(job, "dead")
    assert ([error.type for error in info.errors], info.crashes) == (["TimeoutError"], 0)


@pytest.mark.parametrize("how", ["its claim's reply was lost", "unstarted", "started"])
async def test_a_job_that_is_handed_back_keeps_its_age_and_if_unrun_its_expiry(client, how):
    store, job = client._store, await client.enqueue(canary.bind().options(expires_in=3600))
    before = await job.info()
    token = workers.first_token(await store.write(workers.register, 60, {}, {}))
    [claimed] = (await store.write(claim, token, 1, [canary.name])).claims
    if "lost" in how:
        await store.write(rescue.undo_claim, token)
    else:
        ending = Ending.RELEASED if how == "started" else Ending.UNSTARTED
        await store.write(finish, [Outcome(claimed, ending)])
    after = await job.info()
    assert (after.state, after.run_at) == ("pending", before.run_at)
    assert after.expires_at == (None if how == "started" else before.expires_at)
