"""A job enqueued on the caller's connection exists exactly when the caller commits."""

import contextlib
import sqlite3
import subprocess
import sys

import aiosqlite
import asyncpg
import psycopg
import pytest
import trio

import actors
from actors import trio_asyncio
from actors.store import workers
from tests.support.claims import claim
from tests.support.connections import connect, is_postgres, sql
from tests.support.stage import states
from tests.support.waiting import reaches, result


@actors.task
async def ship(order: int) -> int:
    return order


class Caller:
    """The user's side: a connection of either kind, behind the same three calls."""

    def __init__(self, client, connection, wait=None):
        self.client, self.connection, self.wait = client, connection, wait

    async def execute(self, statement):
        if self.wait:
            await self.wait(self.connection.execute, statement)
        elif statement in ("COMMIT", "ROLLBACK"):
            getattr(self.connection, statement.lower())()
        elif statement != "BEGIN":  # The synchronous drivers begin by themselves.
            self.connection.execute(statement)

    async def enqueue(self, *calls):
        if not self.wait:
            return actors.enqueue_on(self.connection, iter(calls))
        if len(calls) == 1:
            return [(await self.client.enqueue(*calls, connection=self.connection)).id]
        return [job.id for job in await self.client.enqueue_many(calls, connection=self.connection)]


@trio_asyncio.aio_as_trio
async def in_asyncio(function, *args):
    return await function(*args)


@contextlib.asynccontextmanager
async def open_async(client, url):
    async with trio_asyncio.open_loop():
        connection = await in_asyncio(
            asyncpg.connect if is_postgres(url) else aiosqlite.connect, url
        )
        try:
            yield Caller(client, connection, in_asyncio)
        finally:
            with trio.CancelScope(shield=True):
                await in_asyncio(connection.close)


@contextlib.asynccontextmanager
async def open_sync(client, url):
    with connect(url) as connection:
        yield Caller(client, connection)


both_kinds = pytest.mark.parametrize("open_caller", [open_async, open_sync])


@both_kinds
async def test_an_order_and_its_job_commit_or_roll_back_together(client, url, open_caller):
    sql(url, "CREATE TABLE orders (id integer)")
    async with open_caller(client, url) as caller:
        for order, ending in [(1, "ROLLBACK"), (2, "COMMIT")]:
            await caller.execute("BEGIN")
            [job_id] = await caller.enqueue(ship.bind(order))
            await caller.execute(f"INSERT INTO orders VALUES ({order})")
            assert await client.find() == []
            await caller.execute(ending)
    assert sql(url, "SELECT id FROM orders") == [(2,)]
    assert [(info.id, info.arguments) for info in await client.find()] == [(job_id, {"order": 2})]
    assert (await client.snapshot()).counts["pending"] == 1


@both_kinds
async def test_a_running_worker_takes_keys_delays_and_dependencies(client, url, open_caller):
    held = await client.enqueue(ship.bind(0).options(unique_key="held", delay=3600))
    first = ship.bind(1).options(unique_key="100%s $1", delay=0.05)
    async with actors.open_worker(client, [ship]), open_caller(client, url) as caller:
        await caller.execute("BEGIN")
        ids = await caller.enqueue(
            ship.bind(9).options(unique_key="held"),
            first,
            ship.bind(9).options(unique_key="100%s $1"),
            ship.bind(2).options(depends_on=[first]),
        )
        await caller.execute("COMMIT")
        assert (ids[0], ids[1]) == (held.id, ids[2])
        assert [await result(client.job(job_id)) for job_id in ids[1:]] == [1, 1, 2]


@both_kinds
async def test_a_refused_batch_leaves_the_transaction_usable(client, url, open_caller):
    sql(url, "CREATE TABLE orders (id integer)")
    async with open_caller(client, url) as caller:
        await caller.execute("BEGIN")
        await caller.execute("INSERT INTO orders VALUES (1)")
        with pytest.raises(actors.ConfigError):
            await caller.enqueue(ship.bind(1), ship.bind(2).options(depends_on=[10**9]))
        kept = await caller.enqueue(ship.bind(3))
        await caller.execute("COMMIT")
    assert [info.id for info in await client.find()] == kept
    assert sql(url, "SELECT id FROM orders") == [(1,)]


@both_kinds
async def test_a_dependency_may_end_before_the_caller_commits(postgres_url, open_caller):
    async with (
        actors.open_client(postgres_url) as client,
        open_caller(client, postgres_url) as caller,
    ):
        needed = await client.enqueue(ship.bind(1))
        await caller.execute("BEGIN")
        [job_id] = await caller.enqueue(ship.bind(2).options(depends_on=[needed]))
        async with actors.open_worker(client, [ship], lease=1):
            await result(needed)
            await caller.execute("COMMIT")
            assert await result(client.job(job_id)) == 2


async def test_the_row_factory_of_the_connection_does_not_matter(client, url):
    def sqlite_dicts(cursor, row):
        return {column[0]: value for column, value in zip(cursor.description, row, strict=True)}

    factory = psycopg.rows.dict_row if is_postgres(url) else sqlite_dicts
    with connect(url) as connection:
        connection.row_factory = factory
        ids = actors.enqueue_on(connection, [ship.bind(1).options(unique_key="k"), ship.bind(2)])
        assert connection.execute("SELECT 1 AS one").fetchone() == {"one": 1}
        connection.commit()
    assert {info.id for info in await client.find()} == set(ids)


async def test_an_autocommit_connection_commits_at_once(client, url):
    with connect(url) as connection:
        if is_postgres(url):
            connection.autocommit = True
        else:
            connection.isolation_level = None
        assert actors.enqueue_on(connection, []) == []
        ids = actors.enqueue_on(connection, [ship.bind(1)])
        assert [info.id for info in await client.find()] == ids


async def test_enqueue_on_follows_the_schema(postgres_url):
    async with actors.open_client(postgres_url, schema="jobs") as client:
        with connect(postgres_url) as connection:
            ids = actors.enqueue_on(connection, [ship.bind(1)], schema="jobs")
            assert connection.execute("SELECT current_schema()").fetchone() == ("public",)
            connection.commit()
        async with open_async(client, postgres_url) as caller:
            await caller.execute("BEGIN")
            ids += await caller.enqueue(ship.bind(2))
            await caller.execute("COMMIT")
        assert [info.id for info in await client.find()] == ids[::-1]


def test_missing_tables_get_advice(url):
    with connect(url) as connection, pytest.raises(actors.StoreError, match="migrate"):
        actors.enqueue_on(connection, [ship.bind(1)])


async def test_a_connection_of_the_wrong_kind_is_refused(client):
    with pytest.raises(actors.ConfigError, match="sqlite3"):
        actors.enqueue_on(object(), [ship.bind(1)])
    with (
        contextlib.closing(sqlite3.connect(":memory:")) as connection,
        pytest.raises(actors.ConfigError, match=r"aiosqlite|asyncpg"),
    ):
        await client.enqueue(ship.bind(1), connection=connection)


SYNCHRONOUS_PROGRAM = """
import asyncio, sqlite3, sys
before = dict(vars(asyncio)), dict(vars(asyncio.events))
import actors
if sys.argv[1].startswith("postgresql:"):
    from psycopg import connect
else:
    from sqlite3 import connect
with connect(sys.argv[1]) as connection:
    actors.enqueue_on(connection, [actors.task(lambda: None, name="ship").bind()])
assert "trio_asyncio" not in sys.modules
assert before == (vars(asyncio), vars(asyncio.events))
asyncio.run(asyncio.sleep(0))
"""


async def test_enqueue_on_leaves_asyncio_unpatched(client, url):
    subprocess.run([sys.executable, "-c", SYNCHRONOUS_PROGRAM, url], check=True)
    assert [info.task for info in await client.find()] == ["ship"]


def replacing(call):
    return call.options(unique_key="K", on_duplicate="replace")


@pytest.mark.parametrize("through", [None, "dependent"])
async def test_a_job_that_a_caller_has_locked_holds_up_no_timer(postgres_url, through):
    async with actors.open_client(postgres_url) as client:
        late = ship.bind(0).options(delay=3600, expires_in=3600)
        holder = replacing(ship.bind(1).options(depends_on=[late]) if through else late)
        *_, held = await client.enqueue_many([late, holder] if through else [holder])
        with connect(postgres_url) as other:  # An edge that maintenance is yet to check.
            actors.enqueue_on(other, [ship.bind(2).options(depends_on=[held])])
            other.commit()
        with connect(postgres_url) as caller:
            # As `replace` does, but on a job that can then expire.
            sql(postgres_url, "UPDATE actors_jobs SET expires_at = 1 WHERE expires_at > 1")
            caller.execute("SELECT 1 FROM actors_jobs WHERE id = %s FOR UPDATE", [held.id])
            async with actors.open_worker(client, [ship]):
                assert await result(await client.enqueue(ship.bind(3).options(delay=0.05))) == 3
                caller.rollback()
                await client.wait_idle()
        assert (await client.snapshot()).counts["cancelled"] == (3 if through else 2)


async def test_a_job_that_a_caller_has_locked_holds_up_no_rescue(postgres_url, stage):
    work = stage.task()
    async with actors.open_client(postgres_url) as client:
        held, free = await client.enqueue_many([replacing(work.bind("held")), work.bind("free")])
        gone = await client._store.write(workers.register, 60, {"name": "gone"}, {})
        await client._store.write(claim, workers.first_token(gone), 2, ["work"])
        sql(postgres_url, "UPDATE actors_workers SET lease = 0.001")
        with connect(postgres_url) as caller:
            actors.enqueue_on(caller, [replacing(work.bind("new"))])
            async with stage.worker(client, lease=2):
                assert await result(free) == "free"
                assert await states(held) == ["running"]
                assert not (
                    await client._store.write(workers.renew, workers.Identity(gone), {})
                ).has_lease
                caller.rollback()
                assert (await reaches(held, "completed")).crashes >= 1
        assert not (await client.snapshot()).workers


async def test_how_a_connection_reads_text_and_marks_values_does_not_matter(client, url):
    call = ship.bind(1).options(unique_key="K")
    job = await client.enqueue(call)
    with connect(url) as connection:
        if is_postgres(url):
            connection.cursor_factory = psycopg.RawCursor
        else:
            connection.text_factory = bytes
        assert actors.enqueue_on(connection, [call]) == [job.id]
        assert is_postgres(url) or connection.text_factory is bytes


def test_a_connection_in_pipeline_mode_is_refused(postgres_url):
    refused = pytest.raises(actors.ConfigError, match="pipeline")
    with connect(postgres_url) as connection, connection.pipeline(), refused:
        actors.enqueue_on(connection, [ship.bind(1)])


@pytest.mark.parametrize("limit", [{"max_concurrent": 1}, {"rate_limit": "100/s"}], ids="".join)
async def test_a_job_that_a_caller_has_locked_holds_up_no_other_key(postgres_url, stage, limit):
    work = stage.task(**limit)
    async with actors.open_client(postgres_url) as client:
        await client.enqueue(replacing(work.bind("old").options(key="a")))
        jobs = await client.enqueue_many(work.bind(key).options(key=key) for key in "bcb")
        with connect(postgres_url) as caller:
            actors.enqueue_on(caller, [replacing(work.bind("new").options(key="a"))])
            async with stage.worker(client):
                assert [await result(job) for job in jobs] == list("bcb")


@both_kinds
@pytest.mark.parametrize("on_duplicate", ["keep", "replace"])
async def test_keys_match_in_a_database_with_no_encoding(postgres_url, open_caller, on_duplicate):
    url = f"{postgres_url}_ascii"
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        name = url.rpartition("/")[2]
        admin.execute(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' TEMPLATE template0")
    call = ship.bind(1).options(unique_key="clé", key="é", on_duplicate=on_duplicate)
    async with actors.open_client(url) as client, open_caller(client, url) as caller:
        job = await client.enqueue(call)
        await caller.execute("BEGIN")
        same, dependent = await caller.enqueue(call, ship.bind(2).options(depends_on=[job]))
        await caller.execute("COMMIT")
        assert same == job.id
        assert await states(job, client.job(dependent)) == ["pending", "blocked"]
