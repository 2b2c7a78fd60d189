"""The dispatcher and the finalizer, each by itself, with its own bound the tightest one."""

from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import actors
from actors.model.errors import Contended, Rejected, StoreAway
from actors.model.work import Claim, Ending, Origin, Outcome
from actors.worker import finalizer, wiring
from actors.worker.dispatcher import Dispatcher
from actors.worker.handlers.in_thread import Threads
from actors.worker.lease import Lease
from actors.worker.stats import Stats
from tests.support.connections import is_postgres, sql
from tests.support.waiting import idle


def claim(job_id):
    origin = Origin("default", "task", "", 1, 0.0)
    return Claim(origin, job_id, "{}", 0.0, 0, 0, 0, None, None, None, 0, None, None, None)


class HeldAttempts:
    """Each attempt runs until the test lets one go."""

    def __init__(self):
        self.threads = Threads()
        self.surroundings = None
        self.started = []
        self.release = trio.Semaphore(0)

    async def run(self, job):
        self.started.append(job._claim.id)
        await self.release.acquire()
        return Outcome(job._claim, Ending.COMPLETED)

    def hurry(self, claim):
        pass


def start_dispatcher(nursery, batches, concurrency):
    attempts = HeldAttempts()
    dispatcher = Dispatcher(attempts, concurrency, on_keyboard_interrupt=pytest.fail)
    send_claimed, claimed = trio.open_memory_channel(1000)
    send_outcomes, outcomes = trio.open_memory_channel(1000)
    with send_claimed:
        for batch in batches:
            send_claimed.send_nowait(batch)
    nursery.start_soon(dispatcher.run, claimed, send_outcomes)
    return dispatcher, attempts, outcomes


@pytest.mark.parametrize("size", [1, 20])
async def test_the_dispatcher_keeps_its_bound_when_handed_too_many(nursery, size):
    batches = [list(map(claim, range(start, start + size))) for start in range(0, 20, size)]
    _, attempts, outcomes = start_dispatcher(nursery, batches, concurrency=3)
    for finished in range(20):
        await wait_all_tasks_blocked()
        assert attempts.started == list(range(min(finished + 3, 20)))
        attempts.release.release()
    assert sorted([each.claim.id async for each in outcomes]) == list(range(20))


async def test_the_dispatcher_stops_only_the_attempts_that_are_named(nursery):
    claims = list(map(claim, range(5)))
    dispatcher, attempts, outcomes = start_dispatcher(nursery, [claims], concurrency=2)
    await wait_all_tasks_blocked()
    dispatcher.stop([claims[0], claims[2]])
    await wait_all_tasks_blocked()
    assert attempts.started == [0, 1, 3]
    assert [outcomes.receive_nowait().claim.id for _ in range(2)] == [0, 2]
    dispatcher.interrupt()
    rest = {each.claim.id: each.ending async for each in outcomes}
    assert rest == dict.fromkeys([1, 3, 4], Ending.RELEASED)
    assert attempts.started == [0, 1, 3]


async def finalize(count, limit, error_for=lambda ids: None):
    """The batches that a store took, from `count` senders who all wait on a tiny channel."""
    written = []

    async def try_once(operation, batch, **_):
        await trio.lowlevel.checkpoint()
        ids = [each.claim.id for each in batch]
        if error := error_for(ids):
            raise error
        written.append(ids)
        return len(ids)

    async def send(channel, job_id):
        with channel:
            await channel.send(Outcome(claim(job_id), Ending.COMPLETED))

    store = SimpleNamespace(try_once=try_once, shares_commits=True, closed=False)
    actor = finalizer.Finalizer(store, Lease(store, 1), Stats(), limit)
    send_outcomes, outcomes = trio.open_memory_channel(2)
    send_freed, freed = trio.open_memory_channel(count)
    async with trio.open_nursery() as nursery:
        with send_outcomes:
            for job_id in range(count):
                nursery.start_soon(send, send_outcomes.clone(), job_id)
                await wait_all_tasks_blocked()
        nursery.start_soon(actor.run, outcomes, send_freed)
    assert [[each.id for each in claims] async for claims in freed] == written
    return written


async def test_the_finalizer_takes_its_cap_and_no_more_while_senders_refill(autojump_clock):
    batches = await finalize(23, limit=10)
    assert batches == [list(range(10)), list(range(10, 20)), [20, 21, 22]]
    assert trio.current_time() == 0, "it waited for a batch to fill"


async def test_the_finalizer_keeps_a_batch_while_the_store_is_away(autojump_clock):
    batches = await finalize(3, 10, lambda ids: trio.current_time() < 600 and StoreAway())
    assert batches == [[0, 1, 2]]


async def test_one_locked_job_holds_up_no_other(autojump_clock):
    batches = await finalize(5, 3, lambda ids: 1 in ids and trio.current_time() < 9 and Contended())
    assert batches == [[0], [2], [3, 4], [1]]


async def test_a_rejected_batch_is_written_job_by_job_in_order(autojump_clock):
    assert await finalize(3, 10, lambda ids: len(ids) > 1 and Rejected()) == [[0], [1], [2]]


async def test_a_result_that_the_database_rejects_kills_only_its_job(client, url):
    @actors.task
    async def echo(n: int) -> int:
        runs.append(n)
        return n

    if is_postgres(url):
        sql(url, "ALTER TABLE actors_jobs ADD CONSTRAINT unlucky CHECK (result <> '13')")
    else:
        trigger = "TRIGGER t BEFORE UPDATE ON actors_jobs WHEN new.result = '13'"
        sql(url, f"CREATE {trigger} BEGIN SELECT raise(ABORT, 'unlucky'); END")
    runs = []
    jobs = await client.enqueue_many(map(echo.bind, range(20)))
    async with client.events() as events, actors.open_worker(client, [echo]):
        await idle(client)
        ends = {}
        with trio.fail_after(30):
            async for event in events:
                if event.kind in ("completed", "dead"):
                    assert ends.setdefault(event.job_id, event) is event
                    if len(ends) == 20:
                        break
    assert sorted(runs) == list(range(20))
    assert [job_id for job_id, event in ends.items() if event.kind == "dead"] == [jobs[13].id]
    assert "unlucky" in (await jobs[13].info()).errors[-1].message
    counts = (await client.snapshot()).counts
    assert (counts["completed"], counts["dead"]) == (19, 1)


@pytest.mark.parametrize("name", ["RateLimiter", "Scheduler", "Dispatcher", "Finalizer"])
async def test_an_actor_that_dies_takes_the_worker_down(sqlite_url, monkeypatch, name):
    async def die(*_):
        await trio.sleep(0.02)
        raise ZeroDivisionError

    monkeypatch.setattr(getattr(wiring, name), "run", die)
    task = actors.task(lambda: None, name="task")
    async with actors.open_client(sqlite_url) as client:
        await client.enqueue(task.bind())
        with trio.fail_after(30), pytest.raises((ZeroDivisionError, ExceptionGroup)) as caught:
            await actors.serve_worker(client, [task])
    # Its neighbours may add that their channels broke.
    assert ExceptionGroup("", [caught.value]).subgroup(ZeroDivisionError)
