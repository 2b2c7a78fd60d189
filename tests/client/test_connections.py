"""Each library's connections and sessions take a job into their transaction."""

import asyncio
import contextlib
import subprocess
import sys

import aiosqlite
import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import psycopg2.pool
import pytest
import sqlalchemy
import trio
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

import actors
from actors import trio_asyncio
from actors.aio import enqueue_on as enqueue_on_async
from tests.support import postgres
from tests.support.connections import connect, is_postgres, sql


@actors.task
async def ship(order: int) -> int:
    return order


def migrated(url, **options):
    async def migrate():
        async with actors.open_client(url, **options):
            pass

    trio.run(migrate)
    return url


def database_for(request, driver):
    return migrated(request.getfixturevalue("sqlite_url" if "sqlite" in driver else "postgres_url"))


def engine_url(url, driver):
    if is_postgres(url):
        return url.replace("postgresql:", f"postgresql+{driver}:")
    return f"sqlite+{driver}:///{url}"


def stored(url):
    return [job_id for (job_id,) in sql(url, "SELECT id FROM actors_jobs ORDER BY id")]


def varied_calls():
    """They need every kind of parameter: lists, nulls, floats and text that looks like SQL."""
    first = ship.bind(1).options(unique_key="100%s $1 :é", on_duplicate="replace", delay=0.5)
    return [first, ship.bind(2).options(depends_on=[first], key="it's", priority=-3)]


BLOCKING_DRIVERS = ["pysqlite", "psycopg", "psycopg2"]
ASYNC_DRIVERS = ["aiosqlite", "psycopg", "asyncpg"]


def check_blocking(url, held):
    """On an object on which nothing has run yet, and then again after each ending."""
    actors.enqueue_on(held, varied_calls())
    held.rollback()
    assert stored(url) == []
    ids = actors.enqueue_on(held, varied_calls())
    with pytest.raises(actors.ConfigError):
        actors.enqueue_on(held, [ship.bind(3), ship.bind(4).options(depends_on=[10**9])])
    assert actors.enqueue_on(held, varied_calls()[:1]) == ids[:1]
    assert stored(url) == []
    held.commit()
    assert stored(url) == ids


async def check_async(url, held, enqueue_on=enqueue_on_async):
    await enqueue_on(held, varied_calls())
    await held.rollback()
    assert stored(url) == []
    ids = await enqueue_on(held, varied_calls())
    with pytest.raises(actors.ConfigError):
        await enqueue_on(held, [ship.bind(3), ship.bind(4).options(depends_on=[10**9])])
    assert await enqueue_on(held, varied_calls()[:1]) == ids[:1]
    assert stored(url) == []
    await held.commit()
    assert stored(url) == ids


def test_psycopg2(postgres_url):
    connection = psycopg2.connect(postgres_url, cursor_factory=psycopg2.extras.RealDictCursor)
    with contextlib.closing(connection):
        check_blocking(migrated(postgres_url), connection)


def test_psycopg2_in_autocommit_still_joins_a_with_block(postgres_url):
    schema = "100% jobs"
    migrated(postgres_url, schema=schema)
    with contextlib.closing(psycopg2.connect(postgres_url)) as connection:
        connection.autocommit = True
        with pytest.raises(ZeroDivisionError), connection:
            actors.enqueue_on(connection, [ship.bind(1)], schema=schema)
            raise ZeroDivisionError
        [kept] = actors.enqueue_on(connection, [ship.bind(2)], schema=schema)
    assert sql(postgres_url, f'SELECT id FROM "{schema}".actors_jobs') == [(kept,)]


@pytest.mark.parametrize("driver", BLOCKING_DRIVERS)
@pytest.mark.parametrize(
    "open_it",
    [orm.Session, sqlalchemy.Engine.connect, lambda it: orm.scoped_session(orm.sessionmaker(it))],
    ids=["session", "connection", "scoped"],
)
def test_sqlalchemy(request, driver, open_it):
    url = database_for(request, driver)
    engine = sqlalchemy.create_engine(engine_url(url, driver), poolclass=sqlalchemy.NullPool)
    with contextlib.closing(open_it(engine)) as held:
        check_blocking(url, held)


def test_sqlalchemy_with_a_listener_that_begins_sqlites_transactions(sqlite_url):
    engine = sqlalchemy.create_engine(
        f"sqlite:///{migrated(sqlite_url)}", connect_args={"isolation_level": None}
    )
    sqlalchemy.event.listen(engine, "begin", lambda it: it.exec_driver_sql("BEGIN IMMEDIATE"))
    with engine.connect() as connection:
        check_blocking(sqlite_url, connection)
    engine.dispose()


def async_engine(url, driver, **options):
    options.setdefault("poolclass", sqlalchemy.NullPool)
    return sqlalchemy_asyncio.create_async_engine(engine_url(url, driver), **options)


@pytest.mark.parametrize("driver", ASYNC_DRIVERS)
@pytest.mark.parametrize("kind", ["session", "connection", "scoped"])
def test_async_sqlalchemy(request, driver, kind):
    url = database_for(request, driver)

    async def main():
        engine = async_engine(url, driver)
        sessions = sqlalchemy_asyncio.async_sessionmaker(engine)
        if kind == "scoped":
            held = sqlalchemy_asyncio.async_scoped_session(sessions, asyncio.current_task)
        else:
            held = sessions() if kind == "session" else await engine.connect()
        try:
            await check_async(url, held)
        finally:
            await held.close()

    asyncio.run(main())


@pytest.mark.parametrize("driver", ASYNC_DRIVERS)
def test_sqlalchemy_in_autocommit_commits_at_once(request, driver):
    url = database_for(request, driver)

    async def main():
        async with async_engine(url, driver, isolation_level="AUTOCOMMIT").connect() as connection:
            assert await enqueue_on_async(connection, varied_calls()) == stored(url)

    asyncio.run(main())


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 gained autocommit in 3.12")
@pytest.mark.parametrize("autocommit", [True, False])
def test_sqlites_own_autocommit_is_followed_through_sqlalchemy(sqlite_url, autocommit):
    async def main():
        engine = async_engine(sqlite_url, "aiosqlite", connect_args={"autocommit": autocommit})
        async with engine.connect() as connection:
            return await enqueue_on_async(connection, [ship.bind(1)])

    migrated(sqlite_url)
    ids = asyncio.run(main())
    assert stored(sqlite_url) == (ids if autocommit else [])


def test_aiosqlite_and_async_psycopg(url):
    async def main():
        connection = await (psycopg.AsyncConnection if is_postgres(url) else aiosqlite).connect(url)
        try:
            await check_async(url, connection)
        finally:
            await connection.close()

    migrated(url)
    asyncio.run(main())


def test_a_connection_of_an_asyncpg_pool(postgres_url):
    async def main():
        async with asyncpg.create_pool(postgres_url, min_size=1) as pool:
            with pytest.raises(actors.ConfigError, match=r"pool\.acquire\(\)"):
                await enqueue_on_async(pool, [ship.bind(1)])
            async with pool.acquire() as connection:
                with pytest.raises(ZeroDivisionError):
                    async with connection.transaction():
                        await enqueue_on_async(connection, varied_calls())
                        raise ZeroDivisionError
                async with connection.transaction():
                    return await enqueue_on_async(connection, varied_calls())

    migrated(postgres_url)
    assert asyncio.run(main()) == stored(postgres_url)


async def test_a_trio_client_takes_an_async_session(client, url):
    async def enqueue_on(session, calls):
        enqueue = trio_asyncio.trio_as_aio(client.enqueue_many)
        return [job.id for job in await enqueue(calls, connection=session)]

    @trio_asyncio.aio_as_trio
    async def check():
        engine = async_engine(url, "asyncpg" if is_postgres(url) else "aiosqlite")
        async with sqlalchemy_asyncio.AsyncSession(engine) as session:
            await check_async(url, session, enqueue_on)

    async with trio_asyncio.open_loop():
        await check()


@pytest.mark.parametrize("driver", ["aiosqlite", "asyncpg"])
def test_wherever_a_cancel_lands_the_job_is_stored_only_if_the_call_returns(request, driver):
    url = database_for(request, driver)

    async def keep_enqueueing(connection, returned):
        while True:  # Only the cancellation ends this, so it cannot be lost.
            returned += await enqueue_on_async(connection, [ship.bind(1)])

    async def main():
        connection = await (asyncpg if driver == "asyncpg" else aiosqlite).connect(url)
        returned = []
        try:
            await connection.execute("BEGIN")
            for turns in range(40):
                task = asyncio.create_task(keep_enqueueing(connection, returned))
                for _ in range(turns * turns // 8):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled()
            await connection.execute("COMMIT")
        finally:
            await connection.close()
        return returned

    assert asyncio.run(main()) == stored(url)


def test_a_timeout_ends_a_wait_for_a_lock_and_spares_the_transaction(postgres_url):
    call = ship.bind(1).options(unique_key="K")

    async def main():
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            kept = await enqueue_on_async(connection, [ship.bind(2)])
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.1):
                    await enqueue_on_async(connection, [call])
        return kept

    with connect(migrated(postgres_url)) as rival:
        actors.enqueue_on(rival, [call])
        assert asyncio.run(main()) == stored(postgres_url)


def test_the_wrong_object_is_told_the_right_spelling(postgres_url):
    engine = sqlalchemy.create_engine(engine_url(postgres_url, "psycopg"))
    other_engine = async_engine(postgres_url, "asyncpg")
    for wrong, advice in [
        (engine, "with engine.begin"),
        (other_engine, "async with engine.begin"),
        (orm.sessionmaker(engine), "with Session.begin"),
        (orm.Session(), "bind_arguments"),
        (psycopg2.pool.SimpleConnectionPool(0, 1, postgres_url), "getconn"),
        (sqlalchemy_asyncio.AsyncSession(other_engine), "await actors.aio.enqueue_on"),
        ("postgresql://user:secret@host/db", "django.db.connection, not str$"),
    ]:
        with pytest.raises(actors.ConfigError, match=advice):
            actors.enqueue_on(wrong, [ship.bind(1)])
    with pytest.raises(actors.ConfigError, match=r"actors\.enqueue_on.* with no await"):
        asyncio.run(enqueue_on_async(orm.Session(engine), [ship.bind(1)]))


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_failed_transaction_is_told_to_roll_back(postgres_url, driver):
    engine = sqlalchemy.create_engine(
        engine_url(migrated(postgres_url), driver), poolclass=sqlalchemy.NullPool
    )
    with engine.connect() as connection:
        with pytest.raises(sqlalchemy.exc.DataError):
            connection.exec_driver_sql("SELECT 1 / 0")
        for held in (connection, connection.connection.driver_connection):
            with pytest.raises(actors.StoreError, match="already failed; roll it back"):
                actors.enqueue_on(held, [ship.bind(1)])


async def refuses(client, connect_async, url, place):
    async with trio_asyncio.open_loop():

        @trio_asyncio.aio_as_trio
        async def call(function, *args):
            return await function(*args)

        connection = await call(connect_async, url)
        try:
            with pytest.raises(actors.ConfigError, match=f"leads to .*{place}.* this client is on"):
                await client.enqueue(ship.bind(1), connection=connection)
        finally:
            await call(connection.close)


async def test_a_client_refuses_a_connection_to_another_database(client, cluster, tmp_path):
    other_file, other_database = str(tmp_path / "other.db"), cluster.create_database()
    for library, url in [(aiosqlite, other_file), (asyncpg, other_database)]:
        async with actors.open_client(url):
            await refuses(client, library.connect, url, url.rpartition("/")[2])
        assert stored(url) == []


@pytest.fixture(scope="module")
def own_cluster(postgres_installed):
    with postgres.Cluster({"fsync": "off"}) as running:
        yield running


def test_blocking_and_asyncio_clients_take_sessions_across_a_restart(own_cluster):
    """They know their server by when it started, and so must ask again."""

    def enqueue(client, url):
        engine = sqlalchemy.create_engine(
            engine_url(url, "psycopg2"), poolclass=sqlalchemy.NullPool
        )
        with orm.Session(engine) as session, session.begin():
            return client.enqueue(ship.bind(1), connection=session).id

    async def enqueue_async(client, url):
        async with sqlalchemy_asyncio.AsyncSession(async_engine(url, "asyncpg")) as session:
            job = await client.enqueue(ship.bind(1), connection=session)
            await session.commit()
            return job.id

    async def main(url, other):
        with actors.blocking.open_client(url) as blocking:
            async with actors.aio.open_client(url) as client:
                ids = []
                for step in (own_cluster.restart, lambda: None):
                    ids.append(await asyncio.to_thread(enqueue, blocking, url))
                    ids.append(await enqueue_async(client, url))
                    step()
                with pytest.raises(actors.ConfigError, match="this client is on"):
                    await asyncio.to_thread(enqueue, blocking, other)
                with pytest.raises(actors.ConfigError, match="this client is on"):
                    await enqueue_async(client, other)
        assert (stored(url), stored(other)) == (ids, [])

    asyncio.run(main(own_cluster.create_database(), migrated(own_cluster.create_database())))


def test_sqlalchemy_recovers_from_a_restart(own_cluster):
    async def enqueue_async(engine):
        async with engine.begin() as connection:
            return await enqueue_on_async(connection, [ship.bind(1)])

    def enqueue(engine):
        if isinstance(engine, sqlalchemy_asyncio.AsyncEngine):
            return runner.run(enqueue_async(engine))
        with orm.Session(engine) as session, session.begin():
            return actors.enqueue_on(session, [ship.bind(1)])

    with asyncio.Runner() as runner:
        url = migrated(own_cluster.create_database())
        blocking = [sqlalchemy.create_engine(engine_url(url, it)) for it in BLOCKING_DRIVERS[1:]]
        others = [async_engine(url, it, poolclass=None) for it in ASYNC_DRIVERS[1:]]
        ids = [job_id for engine in blocking + others for job_id in enqueue(engine)]
        own_cluster.restart()
        for engine in blocking + others:
            with pytest.raises(actors.StoreError, match="the caller's connection"):
                enqueue(engine)
            ids += enqueue(engine)  # The pool has dropped the dead connection.
        assert stored(url) == ids
        for engine in blocking:
            engine.dispose()
        for engine in others:
            runner.run(engine.dispose())


NO_LIBRARIES = """
import sqlite3, sys, actors
call = actors.task(lambda: None, name="ship").bind()
actors.enqueue_on(sqlite3.connect(sys.argv[1]), [call])
try:
    actors.enqueue_on(object(), [call])
except actors.ConfigError:
    print(*{"sqlalchemy", "django", "psycopg", "psycopg2", "asyncpg"} & set(sys.modules), end="")
"""


def test_no_library_is_imported_to_recognise_a_connection(sqlite_url):
    command = [sys.executable, "-c", NO_LIBRARIES, migrated(sqlite_url)]
    assert subprocess.check_output(command) == b""
