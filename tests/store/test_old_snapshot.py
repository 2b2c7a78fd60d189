"""While a session holds a snapshot, PostgreSQL keeps an index entry for every job that has run."""

import re
import time

import psycopg

import actors
from actors.ops.holds import old_transaction
from actors.store.limits import running
from tests.support.connections import sql
from tests.support.effort import metered_client
from tests.support.waiting import idle, result

KINDS = {"plain": {}, "capped": {"max_concurrent_per_key": 100}}


async def nothing() -> None: ...


def hold_snapshot(url):
    connection = psycopg.connect(url, application_name="backup")
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    return connection


async def test_a_claim_does_not_pass_the_jobs_that_are_done(postgres_url, monkeypatch):
    tasks = [actors.task(nothing, name=name, **policy) for name, policy in KINDS.items()]
    calls = [task.bind().options(key=f"k{n}") for task in tasks for n in range(10)]
    sessions = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    others = f"{sessions} AND application_name <> 'backup' AND pid <> pg_backend_pid()"
    monkeypatch.setattr("tests.support.effort._OTHER_SESSIONS", others)
    monkeypatch.setattr("actors.store.claim.lock._STARTS_LATE_BY", 0)
    ready_and_running = """
        SELECT sum(idx_tup_read) FROM pg_stat_user_indexes
        WHERE indexrelname IN ('actors_ready', 'actors_running_unusual')"""
    monkeypatch.setattr("tests.support.effort._ROWS_READ", ready_and_running)

    async with actors.open_client(postgres_url):
        pass
    with hold_snapshot(postgres_url):
        async with (
            metered_client(postgres_url) as (client, meter),
            actors.open_worker(client, tasks),
        ):
            await client.enqueue_many(calls * 150)
            await idle(client)
            for call in calls * 3:
                await result(await client.enqueue(call))
    # From the front, each of the 60 lone jobs would pass over a thousand entries.
    assert meter.rows < 10 * 3000


async def test_caps_are_counted_by_a_seek_whatever_the_statistics_say(postgres_url):
    tasks = [actors.task(nothing, name=f"t{n}", max_concurrent_per_key=100) for n in range(8)]
    calls = [task.bind().options(key=f"k{n}") for task in tasks for n in range(10)]
    since = dict.fromkeys([task.name for task in tasks[:2]], time.time() + 3600)

    def plan_of_count(tx):
        text, parameters = running.unusual_of(since, is_postgres=True)
        return "\n".join(line for (line,) in (yield f"EXPLAIN {text}", parameters))

    async with actors.open_client(postgres_url) as client:
        with hold_snapshot(postgres_url):
            await client.enqueue_many(calls * 50)
            async with actors.open_worker(client, tasks):
                await idle(client)
            await client.enqueue_many(calls * 10)
            sql(postgres_url, "ANALYZE actors_jobs")  # It finds that no job is running.
            plan = await client._store.read(plan_of_count)
    assert re.search(r"Index Cond: .*task = .* AND .*started_at >=", plan), plan


async def test_no_statistics_can_have_caps_counted_from_all_jobs_that_have_run(postgres_url):
    def plan_of(tx, query):
        return "\n".join(line for (line,) in (yield f"EXPLAIN {query[0]}", query[1]))

    async with actors.open_client(postgres_url) as client:
        # Were `actors_running` able to serve, it would now be the only index that could.
        sql(postgres_url, "DROP INDEX actors_running_unusual")
        for query in running.ALL_UNUSUAL, running.unusual_of({"t": 0.0}, is_postgres=True):
            assert "actors_running" not in await client._store.read(plan_of, query)


async def test_a_snapshot_names_a_session_that_holds_back_vacuum(postgres_url, monkeypatch):
    async with actors.open_client(postgres_url) as client:
        with hold_snapshot(postgres_url) as backup:
            assert (await client.snapshot()).old_transaction is None
            monkeypatch.setattr("actors.store.explain.old_transaction.LONG_SECONDS", 0)
            await client.enqueue(actors.task(nothing, name="nothing").bind())
            warning = old_transaction(await client.snapshot())
            assert f"session {backup.info.backend_pid} (backup) has held back vacuum" in warning
