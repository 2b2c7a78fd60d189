"""Cut connections, restarts, poolers, open transactions, stale statistics and wrong clocks."""

import threading
import time
from collections import Counter

import pytest
import trio

import actors
from actors.store import workers
from actors.store.sql.operation import reads_clock_itself
from tests.conftest import missing
from tests.support.claims import claim
from tests.support.connections import connect, sql
from tests.support.postgres import Bouncer, Cluster, find_pgbouncer
from tests.support.processes import Processes, Record
from tests.support.waiting import idle, reaches, result, until

before_and_after = pytest.mark.parametrize("when", ["before", "after"])


@actors.task
async def echo(text: str) -> str:
    return text


@actors.task
async def held(record: Record, until_note: str) -> None:
    record.note("started")
    await record.wait(until_note)


@pytest.fixture
def url(postgres_url):
    return postgres_url


@pytest.fixture
def record(tmp_path):
    return Record(tmp_path / "record")


def keyed(key):
    return echo.bind(key).options(unique_key=key)


async def counts(client):
    return +Counter((await client.snapshot()).counts)


def someone_waits_for_a_lock(url):
    mine = "datname = current_database()"
    return sql(url, f"SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND {mine}")


@before_and_after
async def test_an_enqueue_cut_at_its_commit_is_stored_once(proxied, proxy, when):
    proxy.cut_at_commit(b"marked", when)
    job = await proxied.enqueue(echo.bind("marked"))
    assert proxy.tripped.is_set()
    assert [info.id for info in await proxied.find()] == [job.id]


@before_and_after
async def test_every_sharer_of_a_cut_commit_gets_its_own_job(proxied, proxy, when):
    jobs = {}

    async def enqueue(text):
        jobs[text] = await proxied.enqueue(echo.bind(text))

    proxy.cut_at_commit(b"marked", when)
    async with trio.open_nursery() as nursery:
        for n in range(20):
            nursery.start_soon(enqueue, f"marked {n}")
    stored = {info.arguments["text"]: info.id for info in await proxied.find()}
    assert stored == {text: job.id for text, job in jobs.items()}
    assert await counts(proxied) == {"pending": 20}


@before_and_after
@pytest.mark.parametrize("step", ["claim", "complete", "fail"])
async def test_a_worker_cut_at_a_commit_applies_nothing_twice(client, proxied, proxy, step, when):
    runs = []

    @actors.task(retry=actors.Retry(attempts=2, base=0))
    async def work() -> str:
        runs.append(actors.current_job().attempt)
        if step == "fail" and len(runs) == 1:
            raise OSError("marked")
        return "marked"

    job = await client.enqueue(work.bind())
    proxy.cut_at_commit(b"SET state = 'running'" if step == "claim" else b"marked", when)
    async with actors.open_worker(proxied, [work], lease=3600):  # No rescue will help.
        assert await result(proxied.job(job.id)) == "marked"
    info = await job.info()
    assert proxy.tripped.is_set()
    assert runs == ([1, 2] if step == "fail" else [1])
    assert (info.attempts, len(info.errors), info.crashes) == (len(runs), len(runs) - 1, 0)
    assert await counts(client) == {"completed": 1}


async def test_each_job_runs_once_while_connections_keep_being_cut(client, proxied, proxy):
    runs = []

    @actors.task
    async def work(n: int) -> None:
        runs.append(n)
        if n % 20 == 0:
            await trio.sleep(n % 7 * 0.001)
            proxy.cut()

    await client.enqueue_many(map(work.bind, range(300)))
    async with actors.open_worker(proxied, [work], concurrency=10):
        await idle(proxied)
    assert sorted(runs) == list(range(300))
    assert await counts(client) == {"completed": 300}


async def test_work_resumes_after_a_restart_while_idle_and_while_busy(postgres_installed, record):
    async def outage(mode):
        await trio.to_thread.run_sync(own.stop, mode)
        record.note(mode)
        await trio.sleep(1.3)
        await trio.to_thread.run_sync(own.start)

    with Cluster({"fsync": "off"}) as own, Processes() as processes:
        async with (
            actors.open_client(own.url) as client,
            actors.open_worker(client, [held, echo], lease=1, concurrency=2),
            trio.open_nursery() as nursery,
        ):
            async with trio.open_nursery() as restarting:
                restarting.start_soon(outage, "fast")
                await record.wait("fast")
                assert await result(await client.enqueue(echo.bind("waited"))) == "waited"

            processes.worker(own.url, [held], concurrency=2)
            calls = [held.bind(record, "immediate"), held.bind(record, "recovered")]
            jobs = await client.enqueue_many(calls * 2)
            await record.wait("started", 4)
            nursery.start_soon(jobs[1].result)
            await outage("immediate")
            await result(jobs[0])
            await trio.sleep(1.5)  # Time for a rescue that must not come.
            record.note("recovered")
            await idle(client)
            assert [(await job.info()).crashes for job in jobs] == [0] * 4
    assert len(record.notes("started")) == 4


async def test_a_silent_listener_is_covered_by_polling_and_replaced(client, url, proxied, proxy):
    def listeners():
        looks, mine = "query ~ '^SELECT CAST.txid_current_snapshot'", "datname = current_database()"
        return set(sql(url, f"SELECT pid FROM pg_stat_activity WHERE {looks} AND {mine}"))

    async with actors.open_worker(proxied, [echo], lease=3):
        silenced = await until(listeners)
        proxy.silence(b"LISTEN")
        job = await client.enqueue(echo.bind("polled"))
        assert await result(job) == "polled"
        await until(lambda: listeners() - silenced)


async def test_a_worker_leaves_a_server_that_has_gone_silent(client, proxied, proxy, record):
    job = await client.enqueue(held.bind(record, "silent"))
    started = trio.current_time()
    async with actors.open_worker(proxied, [held], lease=0.5, grace=0):
        await record.wait("started")
        proxy.refuse()
        proxy.silence(b"")
        record.note("silent")
    # It tries for about a lease. The bound only has to tell that from a reply's own timeout.
    assert trio.current_time() - started < 20
    assert (await job.info()).state == "running"


async def test_a_read_from_a_silent_server_can_be_cancelled(client, proxied, proxy):
    job = proxied.job((await client.enqueue(echo.bind("a"))).id)
    proxy.silence(b"ISOLATION LEVEL")
    started = trio.current_time()
    with trio.move_on_after(0.1) as scope:
        await job.info()
    assert scope.cancelled_caught
    assert trio.current_time() - started < 20, "it waited for the reply's own timeout"
    assert (await job.info()).state == "pending"


async def test_everything_works_behind_pgbouncer(cluster, url, record):
    if find_pgbouncer() is None:
        missing("PgBouncer")

    async def total(_: None, parts: actors.Children[str]) -> str:
        return "".join(await parts.results())

    @actors.task(finalize=total, max_concurrent=1, rate_limit="100/s")
    async def parent() -> None:
        actors.current_job().spawn_children(map(echo.bind, "abc"))

    tasks = [echo, held, parent]
    with Bouncer(cluster) as bouncer:
        pooled = bouncer.url_for(url)
        async with (
            actors.open_client(pooled, schema="jobs") as client,
            actors.open_client(pooled, schema="jobs") as other,
            actors.open_worker(other, tasks, concurrency=10),
            actors.open_worker(other, tasks, concurrency=10),
        ):
            jobs = await client.enqueue_many(keyed(str(n % 100)) for n in range(200))
            assert await result(await client.enqueue(parent.bind().options(delay=0.01))) == "abc"
            assert [await result(job) for job in jobs[:100]] == list(map(str, range(100)))
            with connect(pooled) as connection:
                for _ in range(8):  # psycopg prepares a statement that it sees often.
                    actors.enqueue_on(connection, [echo.bind("a")], schema="jobs")
                    connection.commit()
            running = await client.enqueue(held.bind(record, "never"))
            await record.wait("started")
            await running.cancel()
            await idle(client)
            assert await counts(client) == {"completed": 112, "cancelled": 1}
        assert sql(pooled, "SHOW enable_seqscan") == [("on",)], "a setting leaked to the pool"


async def test_a_pooler_keeps_a_transaction_on_one_server_after_an_unanswered_one(cluster, url):
    if find_pgbouncer() is None:
        missing("PgBouncer")

    tries = []

    def ends_late(tx):
        tx.defer("SELECT CAST(pg_sleep(0.1) AS text)", {})
        tx.send_ahead(1000)
        raise LookupError
        yield

    @reads_clock_itself  # Like a claim, so that its first trip is the one in parts.
    def arrives_in_parts(tx, pooled):
        tries.append(ids := [])
        tx.defer("SELECT txid_current()", {}, ids.extend)
        tx.send_ahead(1000)
        time.sleep(0.3)
        for _ in range(3):  # Another client is given each free server in turn.
            assert sql(pooled, "SELECT 'its own'") == [("its own",)]
        ids += yield "SELECT txid_current()", {}

    with Bouncer(cluster) as bouncer, trio.fail_after(10):
        async with actors.open_client(pooled := bouncer.url_for(url)) as client:
            with pytest.raises(LookupError):
                await client._store.write(ends_late)
            await client._store.write(arrives_in_parts, pooled)
    [(first, second)] = tries
    assert first == second


@pytest.mark.parametrize("ending", ["rollback", "commit"])
@pytest.mark.parametrize("second", ["client", "enqueue_on"])
async def test_an_enqueue_waits_for_the_transaction_that_holds_its_key(client, url, second, ending):
    ids = []

    def on_own_connection():
        with connect(url) as connection:
            ids.extend(actors.enqueue_on(connection, [keyed("K")]))
            connection.commit()

    async def enqueue_second():
        if second == "client":
            ids.append((await client.enqueue(keyed("K"))).id)
        else:
            await trio.to_thread.run_sync(on_own_connection)

    async with trio.open_nursery() as nursery:
        with connect(url) as first:
            first_ids = actors.enqueue_on(first, [keyed("K")])
            nursery.start_soon(enqueue_second)
            await until(lambda: someone_waits_for_a_lock(url))
            getattr(first, ending)()
    assert [info.id for info in await client.find()] == ids
    assert (ids == first_ids) == (ending == "commit")
    assert await counts(client) == {"pending": 1}


async def test_batches_with_keys_in_opposite_orders_do_not_deadlock(client, url):
    barrier = threading.Barrier(2, timeout=30)

    def on_own_connection(calls):
        with connect(url) as connection:
            barrier.wait()
            actors.enqueue_on(connection, calls)
            connection.commit()

    async with actors.open_client(url) as other:
        for turn in range(4):
            calls = [keyed(f"{turn}-{n}") for n in range(1000)]
            async with trio.open_nursery() as nursery:
                for sender, ordered in ((client, calls), (other, calls[::-1])):
                    if turn % 2:
                        nursery.start_soon(sender.enqueue_many, ordered)
                    else:
                        nursery.start_soon(trio.to_thread.run_sync, on_own_connection, ordered)
    assert await counts(client) == {"pending": 4000}


async def test_a_transaction_left_open_stalls_nobody(client, url, record):
    running = held.bind(record, "open").options(unique_key="running")
    waiters = []

    async def wait_for_the_key():
        waiters.append(await client.enqueue(keyed("K")))

    async with actors.open_worker(client, [echo, held], lease=1) as worker:
        worker_id, job = worker.id, await client.enqueue(running)
        await record.wait("started")
        async with trio.open_nursery() as nursery:
            with connect(url) as connection:
                ids = actors.enqueue_on(connection, [keyed("K"), running, echo.bind("keyless")])
                for _ in range(10):
                    nursery.start_soon(wait_for_the_key)
                record.note("open")
                await result(job)
                end = trio.current_time() + 2
                with trio.fail_after(20):
                    while trio.current_time() < end:
                        for other in await client.enqueue_many([keyed("J"), echo.bind("a")]):
                            await other.result()
                assert waiters == []
                connection.commit()
        assert await result(client.job(ids[2])) == "keyless"
        assert (len(waiters), worker.id) == (10, worker_id)


async def test_a_claim_uses_an_index_under_stale_statistics(client, url):
    statistics = """SELECT seq_tup_read, idx_tup_fetch, n_tup_upd
        FROM pg_stat_xact_user_tables WHERE relname = 'actors_jobs'"""

    def measured_claim(tx, serial):
        [before] = yield statistics, {}
        claimed = yield from claim(tx, workers.first_token(worker_id) + serial, 1, [echo.name])
        [after] = yield statistics, {}
        assert len(claimed.claims) == 1
        return [new - old for old, new in zip(before, after, strict=True)]

    sql(url, "ALTER TABLE actors_jobs SET (autovacuum_enabled = off)")
    worker_id = await client._store.write(workers.register, 3600, {}, {})
    await client.enqueue(echo.bind("a"))
    sql(url, "ANALYZE")
    await client._store.write(measured_claim, 0)  # Its plans are now cached, too.
    await client.enqueue_many([echo.bind("a")] * 20_000)
    scanned, fetched, changed = await client._store.write(measured_claim, 1)
    assert (scanned, changed) == (0, 1) and fetched < 20


async def serve_with_a_wrong_clock(url, record, offset):
    true_time = time.time
    time.time = lambda: true_time() + offset
    async with actors.open_client(url) as client, actors.open_worker(client, [held], lease=2):
        await client.enqueue(held.bind(record, "never").options(delay=300))
        await client.enqueue(held.bind(record, "release").options(delay=0.05))
        await record.wait("started", 3)
        busy = time.process_time()
        await trio.sleep(3)  # Time for a rescue that must not come.
        record.note("busy", time.process_time() - busy)
        await trio.sleep_forever()


async def test_workers_whose_clocks_are_ten_minutes_off(client, url, record):
    async with actors.open_worker(client, [held], lease=2, concurrency=1):
        job = await client.enqueue(held.bind(record, "release"))
        await reaches(job, "running")
        with Processes() as processes:
            for offset in (600, -600):
                processes.run(serve_with_a_wrong_clock, url, record, offset)
            assert max(note.value for note in await record.wait("busy", 2)) < 0.9, "it spun"
            record.note("release")
            await until(lambda: completed(client, 3))
    assert await counts(client) == {"completed": 3, "scheduled": 2}
    assert len(record.notes("started")) == 3


async def completed(client, count):
    return (await counts(client))["completed"] == count
