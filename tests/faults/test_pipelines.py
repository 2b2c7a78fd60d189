"""A connection is cut between each two messages of a transaction, or its pipeline comes late."""

import itertools
from collections import Counter

import pytest
import trio

import actors
from actors.model.steps import StepKind, StepRow, StepState
from actors.store.journal import steps
from actors.store.workflows.requests import Request, advance
from tests.support import invariants
from tests.support.connections import sql
from tests.support.long import long
from tests.support.postgres import Cluster
from tests.support.waiting import idle, until

both_directions = pytest.mark.parametrize("direction", ["requests", "replies"])
FEWEST_MESSAGES = 15  # Of any transaction. A sweep that ends sooner has missed its target.


@actors.task
async def echo(text: str) -> str:
    return text


@pytest.fixture(scope="module")
def cluster(postgres_installed):
    """Hundreds of connections are made, and checking a password would be most of the work."""
    with Cluster({"fsync": "off"}, authentication="trust") as running:
        yield running


@pytest.fixture
def url(postgres_url):
    return postgres_url


async def sweep(proxy, direction, act):
    """Run `act(arm)` with a cut at each message in turn, until it ends before the cut."""
    for number in itertools.count():
        await act(lambda: None)  # Once prepared, it takes the same messages each time.
        await act(lambda number=number: proxy.cut_at_message(direction, number))
        proxy.disarm()
        if not proxy.tripped.is_set():
            assert number >= FEWEST_MESSAGES
            return


async def stored(client):
    """The jobs by id, once their counts and states have been checked."""
    return (await client._store.read(invariants.check, {})).jobs


@both_directions
@pytest.mark.parametrize("options", [{}, long({"delay": 3600})], ids=["one trip", "two trips"])
async def test_an_enqueue_is_stored_once(proxied, proxy, direction, options):
    acknowledged = {}

    async def enqueue(arm):
        texts = [str(len(acknowledged) + n) for n in range(2)]
        arm()
        jobs = await proxied.enqueue_many(echo.bind(text).options(**options) for text in texts)
        acknowledged.update(zip([job.id for job in jobs], texts, strict=True))

    await sweep(proxy, direction, enqueue)
    found = await proxied.find(limit=10_000)
    assert {job.id: job.arguments["text"] for job in found} == acknowledged
    assert len(await stored(proxied)) == len(acknowledged)


async def test_calls_that_share_a_commit_each_get_their_answer(client, proxied, proxy):
    flow = await client.enqueue(echo.bind("flow"))
    step = StepRow(flow.id, 0, "a", 0, 0, StepKind.STEP, StepState.DONE, 0.0, value="1")

    def store_step(tx):
        steps.write(tx, [step])
        yield []

    await client._store.write(store_step)

    async def enqueue():
        job = await proxied.enqueue(echo.bind("a"))
        assert (await client.job(job.id).info()).arguments == {"text": "a"}

    async def load_steps():
        [found] = await proxied._store.write_joined(advance, [Request(flow.id, 0, loads=True)], 0)
        assert [each.name for each in found.rows] == ["a"]

    async def share(arm):
        arm()
        async with trio.open_nursery() as nursery:
            for call in (enqueue, load_steps, enqueue, load_steps):
                nursery.start_soon(call)

    await sweep(proxy, "replies", share)


@both_directions
async def test_a_cancel_happens_once_and_says_so(client, proxied, proxy, direction):
    jobs = await client.enqueue_many([echo.bind("a")] * 300)
    untouched = iter(jobs)

    async def cancel(arm):
        arm()
        assert await proxied.job(next(untouched).id).cancel() is True

    await sweep(proxy, direction, cancel)
    cancelled = await client.find(state="cancelled", limit=10_000)
    assert len(cancelled) + len(list(untouched)) == len(await stored(client))
    assert {len(job.errors) for job in cancelled} == {1}


@both_directions
@pytest.mark.parametrize(
    "limits", [{}, long({"max_concurrent": 1, "rate_limit": "100000/s"})], ids=["plain", "limited"]
)
async def test_a_worker_finishes_and_claims_once(url, client, proxied, proxy, direction, limits):
    send_start, starts = trio.open_memory_channel(0)
    may_return, runs = trio.Semaphore(0), Counter()

    @actors.task(**limits)
    async def step() -> None:
        runs[actors.current_job().id] += 1
        await send_start.send(None)
        await may_return.acquire()

    async def finish_and_claim(arm):
        arm()
        may_return.release()
        with trio.fail_after(20):
            await starts.receive()

    await client.enqueue_many([step.bind()] * 1000)
    # With such a lease, no rescue will make up for a job that is left running.
    async with actors.open_worker(proxied, [step], concurrency=1, lease=3600):
        await starts.receive()
        await sweep(proxy, direction, finish_and_claim)
        await client.cancel_all(state="pending")
        may_return.release()
        await idle(client)
    completed = [job.id for job in (await stored(client)).values() if job.state == "completed"]
    assert runs == dict.fromkeys(completed, 1)
    assert sql(url, "SELECT max(crashes) FROM actors_jobs") == [(0,)]


async def deliver_after_the_inquiry(url, proxy):
    await until(lambda: sql(url, "SELECT 1 FROM actors_receipts WHERE ids IS NULL"))
    proxy.deliver()
    await until(proxy.tripped.is_set)


@pytest.mark.parametrize("options", [{}, {"delay": 3600}, {"unique_key": "k"}], ids=str)
async def test_an_enqueue_that_arrives_after_it_was_repeated_fails(url, proxied, proxy, options):
    proxy.delay_commit(b"marked")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(deliver_after_the_inquiry, url, proxy)
        job = await proxied.enqueue(echo.bind("marked").options(**options))
    assert (list(await stored(proxied)), job.duplicate) == ([job.id], False)


async def test_a_cancel_that_arrives_late_fails_and_is_repeated(url, client, proxied, proxy):
    job = await client.enqueue(echo.bind("a"))
    proxy.delay_commit(b"on request")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(deliver_after_the_inquiry, url, proxy)
        assert await proxied.job(job.id).cancel() is True
    assert len((await job.info()).errors) == 1


@pytest.mark.parametrize("limits", [{}, {"max_concurrent": 1}], ids=["plain", "limited"])
async def test_a_claim_that_arrives_late_takes_nothing(url, client, proxied, proxy, limits):
    runs = []

    @actors.task(**limits)
    async def work(n: int) -> str:
        runs.append(n)
        return "marked"

    await client.enqueue_many(map(work.bind, range(5)))
    proxy.delay_commit(b"marked")
    async with actors.open_worker(proxied, [work], concurrency=1, lease=3600):
        await deliver_after_the_inquiry(url, proxy)
        await idle(client)
    assert sorted(runs) == list(range(5))
    assert {job.state for job in (await stored(client)).values()} == {"completed"}


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_a_restart_leaves_no_enqueue_in_doubt(cluster, url, client, mode):
    acknowledged, restarted = {}, trio.Event()

    async def produce(name, options):
        for n in itertools.count():
            job = await client.enqueue(echo.bind(f"{name} {n}").options(**options))
            acknowledged[job.id] = f"{name} {n}"
            if restarted.is_set():
                return

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce, "now", {})
        nursery.start_soon(produce, "later", {"delay": 3600})
        await until(lambda: len(acknowledged) > 20)
        await trio.to_thread.run_sync(cluster.stop, mode)
        await trio.to_thread.run_sync(cluster.start)
        restarted.set()
    found = await client.find(limit=100_000)
    assert {job.id: job.arguments["text"] for job in found} == acknowledged


async def test_a_write_that_a_read_only_server_refuses_is_not_in_doubt(url, monkeypatch):
    monkeypatch.setattr("actors.store.store.CALLERS_PATIENCE", 0.2)
    async with actors.open_client(url):
        pass
    async with actors.open_client(f"{url}?options=-c%20default_transaction_read_only%3Don") as ours:
        with pytest.raises(actors.StoreError, match="read-only") as caught:
            await ours.enqueue(echo.bind("a"))
    assert not caught.value.in_doubt


async def test_a_commit_that_stays_in_doubt_says_why(client, proxied, proxy, monkeypatch):
    monkeypatch.setattr("actors.store.store.CALLERS_PATIENCE", 0.5)
    await proxied.enqueue(echo.bind("a"))
    proxy.cut_at_commit(b"marked", "after")
    proxy.refuse()
    with pytest.raises(actors.StoreError, match="could not find out: connection failed") as caught:
        await proxied.enqueue(echo.bind("marked"))
    assert caught.value.in_doubt
    assert len(await stored(client)) == 2
