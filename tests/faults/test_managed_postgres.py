"""PostgreSQL as a cloud provides it: few connections, proxies, publications, changing passwords."""

import asyncio
import contextlib
import logging
import secrets
import select
import socket
import threading
from urllib.parse import urlsplit

import psycopg
import pytest
import trio

import actors
from actors.store.clock import Clock
from actors.store.drivers.postgres import committed, sessions
from actors.store.drivers.postgres.pipeline import Pipeline
from tests.conftest import missing
from tests.support.connections import connect, sql
from tests.support.postgres import HOST, Bouncer, Cluster, find_pgbouncer, with_port
from tests.support.waiting import idle, result, until

OTHERS = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


@actors.task(name="echo")
async def echo(text: str) -> str:
    return text


@pytest.fixture
def no_polls(monkeypatch):
    """Then only a wakeup starts a job."""
    monkeypatch.setattr(Clock, "poll_interval", lambda self, seconds: 3600)


# Connections


async def test_an_idle_worker_holds_two_connections(postgres_url, monkeypatch):
    monkeypatch.setattr("actors.store.drivers.postgres.pool._BUSY_SECONDS", 0.2)
    monkeypatch.setattr("actors.store.drivers.postgres.pool._LONGEST_WAIT", 30)
    async with actors.open_client(postgres_url) as client, actors.open_worker(client, [echo]):
        await client.enqueue_many(echo.bind("a") for _ in range(300))
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(client.snapshot)
        await idle(client)
        pool = client._store.driver.pool
        await until(lambda: trio.current_time() > pool._busy_until + 0.1)
        await until(lambda: sql(postgres_url, OTHERS) == [(2,)])
        monkeypatch.setattr(pool.connector, "connect", None)
        for _ in range(20):  # Each wakes every one of the worker's loops at once.
            client._store.wakeups.notify()
            await client.find()
        monkeypatch.undo()


async def test_two_connections_are_enough_to_work_with(postgres_url):
    with role_in(postgres_url, "CONNECTION LIMIT 2") as (url, _):
        async with (
            actors.open_client(url, password=lambda: "first") as client,
            actors.open_worker(client, [echo], concurrency=10),
        ):
            await client.enqueue_many(echo.bind("a") for _ in range(100))
            await idle(client)


async def test_a_call_that_waits_for_a_lock_holds_up_no_other(postgres_url):
    def wait_for_lock(tx):
        yield "SELECT set_config('lock_timeout', '0', true)", {}
        yield "SELECT pg_advisory_xact_lock(7)", {}

    async with actors.open_client(postgres_url) as client:
        with connect(postgres_url) as other:
            other.execute("SELECT pg_advisory_xact_lock(7)")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client._store.read, wait_for_lock)
                await until(
                    lambda: other.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount
                )
                with trio.fail_after(10):
                    await client.enqueue(echo.bind("free"))
                other.rollback()


# Callers' transactions


async def test_a_callers_commit_wakes_a_worker_without_notify(postgres_url, no_polls):
    async with actors.open_client(postgres_url) as client, actors.open_worker(client, [echo]):
        with connect(postgres_url) as slow, connect(postgres_url) as quick:
            quick.execute(f"LISTEN {client._store.driver.pool.connector.channel}")
            quick.commit()
            heard = []
            quick.add_notify_handler(heard.append)
            await result(await client.enqueue(echo.bind("the worker is idle after this")))
            [first] = actors.enqueue_on(slow, [echo.bind("begun first")])
            [second] = actors.enqueue_on(quick, [echo.bind("committed first")])
            quick.commit()
            assert [each for each in heard if each.pid == quick.info.backend_pid] == []
            assert await result(client.job(second)) == "committed first"
            slow.commit()
            assert await result(client.job(first)) == "begun first"


async def test_a_job_joins_a_two_phase_commit(postgres_installed, no_polls):
    with Cluster({"fsync": "off", "max_prepared_transactions": 2}) as cluster:
        url = cluster.url
        async with actors.open_client(url) as client, actors.open_worker(client, [echo]):
            with connect(url) as connection:
                connection.tpc_begin("order-7")
                [job_id] = actors.enqueue_on(connection, [echo.bind("prepared")])
                connection.tpc_prepare()
                assert await result(await client.enqueue(echo.bind("beside"))) == "beside"
                connection.tpc_commit()
            assert await result(client.job(job_id)) == "prepared"


async def test_a_connection_enqueues_while_its_last_transaction_is_prepared(postgres_installed):
    settings = {"fsync": "off", "max_prepared_transactions": 2, "lock_timeout": 2000}
    with Cluster(settings) as cluster:
        async with actors.open_client(cluster.url) as client:
            with connect(cluster.url) as connection:
                for name in ("first", "second"):
                    actors.enqueue_on(connection, [echo.bind(name)])
                    connection.execute(f"PREPARE TRANSACTION '{name}'")
                connection.autocommit = True
                for name in ("second", "first"):
                    connection.execute(f"COMMIT PREPARED '{name}'")
            assert (await client.snapshot()).counts[actors.State.PENDING] == 2


async def test_old_wakeups_are_deleted(postgres_url):
    async with actors.open_client(postgres_url) as client:
        with connect(postgres_url) as connection:
            actors.enqueue_on(connection, [echo.bind("a")])
            actors.enqueue_on(connection, [echo.bind("b")])
            connection.commit()
        old = "SELECT -n, '' FROM generate_series(1001, 7000) n"
        sql(postgres_url, f"INSERT INTO actors_wakeups {old}")
        while await client._store.write(committed.delete_old):
            pass
    assert sql(postgres_url, "SELECT topics FROM actors_wakeups") == [("ready",)]


# Publications, and errors that are no outage


async def test_a_database_that_publishes_every_table(postgres_url):
    sql(postgres_url, "CREATE PUBLICATION everything FOR ALL TABLES")
    async with actors.open_client(postgres_url) as client, actors.open_worker(client, [echo]):
        assert await result(await client.enqueue(echo.bind("a").options(key="k"))) == "a"
    keyless = """SELECT relname FROM pg_class c WHERE relkind = 'r' AND relname LIKE 'actors%'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""
    assert sql(postgres_url, keyless) == []


async def test_an_error_that_is_no_outage_is_told_at_once(postgres_url, caplog):
    async with actors.open_client(postgres_url) as client:
        job = await client.enqueue(echo.bind("a"))
        sql(postgres_url, "CREATE PUBLICATION everything FOR ALL TABLES")
        sql(postgres_url, "ALTER TABLE actors_jobs REPLICA IDENTITY NOTHING")
        with trio.fail_after(10), pytest.raises(actors.StoreError, match="replica identity"):
            await job.cancel()
        async with actors.open_worker(client, [echo]):
            await until(lambda: "replica identity" in caplog.text)
            assert caplog.records[0].levelno == logging.ERROR
            sql(postgres_url, "ALTER TABLE actors_jobs REPLICA IDENTITY DEFAULT")
            assert await result(job) == "a"


async def test_a_libpq_without_pipelines_is_named(postgres_url, monkeypatch):
    monkeypatch.setattr(psycopg.pq, "version", lambda: 130016)
    with pytest.raises(actors.ConfigError, match=r"libpq 13.*psycopg\[binary\]"):
        async with actors.open_client(postgres_url):
            pass


# Proxies


@contextlib.contextmanager
def with_own_backend_key(url):
    """A proxy like Neon's: a session for each connection, but a process id of its own making."""

    def relay(client):
        server, has_rewritten = socket.create_connection((HOST, urlsplit(url).port)), False
        with client, server, contextlib.suppress(OSError):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(2**20):
                if source is server and not has_rewritten and b"K\0\0\0\x0c" in data:
                    at = data.index(b"K\0\0\0\x0c") + 5
                    data, has_rewritten = data[:at] + b"\x7f\0\0\1" + data[at + 4 :], True
                (server if source is client else client).sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"{with_port(url, listener.getsockname()[1])}?sslmode=disable"
        listener.shutdown(socket.SHUT_RDWR)


def read_setting(tx, name):
    return (yield "SELECT current_setting(:name)", {"name": name})


async def test_a_proxy_with_its_own_backend_key_is_no_pooler(postgres_url, no_polls):
    with with_own_backend_key(postgres_url) as url:
        async with actors.open_client(url) as client, actors.open_client(url) as other:
            assert await client._store.read(read_setting, "enable_seqscan") == [("off",)]
            async with actors.open_worker(other, [echo]):
                for text in "ab":
                    assert await result(await client.enqueue(echo.bind(text))) == text
        sql(postgres_url, "DROP INDEX actors_by_task")
        async with actors.open_client(url):
            assert sql(postgres_url, "SELECT to_regclass('actors_by_task')") != [(None,)]


def test_a_pooler_whose_process_ids_look_right_is_still_found(postgres_url, cluster, monkeypatch):
    if find_pgbouncer() is None:
        missing("PgBouncer")

    class Lucky(Pipeline):
        def send(self, statements):
            [(text, values)] = statements
            super().send([(text.replace("pg_backend_pid()", str(self.pid)), values)])

    monkeypatch.setattr(sessions, "_PROOF_SECONDS", 0.3)
    with Bouncer(cluster) as bouncer:
        one, other = (Lucky(psycopg.connect(bouncer.url_for(postgres_url))) for _ in "ab")
        one.pid, other.pid = 1, 2
        with contextlib.closing(one), contextlib.closing(other):
            assert not sessions.has_its_own(one, 1, other)


# Passwords


@contextlib.contextmanager
def role_in(url, options=""):
    """Gives a URL with no password, and a function that changes it and ends the role's sessions."""
    role, parts = f"role_{secrets.token_hex(4)}", urlsplit(url)
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'first' {options}")
    sql(url, f"GRANT ALL ON SCHEMA public TO {role}")

    def rotate(password):
        sql(url, f"ALTER ROLE {role} PASSWORD $${password}$$")
        sessions = f"pg_stat_activity WHERE usename = '{role}'"
        for (pid,) in sql(url, f"SELECT pid FROM {sessions}"):
            while sql(url, f"SELECT pg_terminate_backend(pid) FROM {sessions} AND pid = {pid}"):
                pass  # Until it has gone.

    yield f"postgresql://{role}@{HOST}:{parts.port}{parts.path}", rotate


async def test_a_worker_asks_for_the_password_of_each_new_connection(postgres_url):
    answers = ["first"]

    def password():
        if isinstance(answer := answers.pop() if answers[1:] else answers[0], Exception):
            raise answer
        return answer

    with role_in(postgres_url) as (url, rotate):
        async with (
            actors.open_client(url, password=password) as client,
            actors.open_worker(client, [echo]) as worker,
        ):
            answers[:] = ["it's 2nd", OSError("the vault is away")]
            rotate("it's 2nd")
            assert await result(await client.enqueue(echo.bind("a"))) == "a"
            await until(lambda: worker.ready)


def test_every_style_takes_a_password(postgres_url, sqlite_url):
    async def with_asyncio(url):
        async with actors.aio.open_client(url, password=lambda: "first") as client:
            return (await client.enqueue(echo.bind("a"))).id

    with role_in(postgres_url) as (url, _):
        for each in (url, sqlite_url):
            with actors.blocking.open_client(each, password=lambda: "first") as client:
                assert client.job(asyncio.run(with_asyncio(each))).info().task == "echo"
        with pytest.raises(actors.StoreError, match="must return a str, not bytes"):
            actors.blocking.open_client(url, password=lambda: b"first").find()
        with pytest.raises(actors.ConfigError, match="give a plain function") as refusal:
            actors.blocking.open_client(url, password="first")
        assert "first" not in str(refusal.value)


async def test_a_refused_password_fails_a_call_and_then_stops_the_worker(postgres_url, monkeypatch):
    monkeypatch.setattr("actors.store.drivers.postgres.connector._REFUSED_FOR_GOOD_SECONDS", 0.5)
    with role_in(postgres_url) as (url, rotate), trio.fail_after(20):
        url = url.replace("@", ":first@")
        async with actors.open_client(url) as client, actors.open_client(url) as other:
            with pytest.raises(actors.StoreError, match="authentication failed"):
                async with actors.open_worker(other, [echo]):
                    rotate("second")
                    with pytest.raises(actors.StoreError, match="authentication failed"):
                        await client.enqueue(echo.bind("a"))
                    await trio.sleep_forever()
