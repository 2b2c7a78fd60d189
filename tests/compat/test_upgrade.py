"""Bringing the tables of earlier versions up to date, in the ways that deployments meet it."""

import json
import os
import signal
import uuid
from urllib.parse import urlsplit

import psycopg
import pytest
import trio

import actors
from actors.store.schema import job_indexes, migrate
from tests.compat.test_formats import load
from tests.compat.test_tables import describe
from tests.support.connections import connect, sql
from tests.support.processes import Processes, Record, exit_code
from tests.support.waiting import result, until

JOBS = "SELECT id, state, task, arguments, result, errors, run_at FROM actors_jobs ORDER BY id"
VERSIONS = "SELECT version FROM actors_meta"
KILL_POINTS = range(1, len(migrate.MIGRATIONS[3]) + 1)  # Statements done by then.


@actors.task(queue="new")
async def ping() -> str:
    return "pong"


async def works(url, **options):
    async with (
        actors.open_client(url, **options) as client,
        actors.open_worker(client, [ping], queues=["new"]),
    ):
        return await result(await client.enqueue(ping.bind())) == "pong"


@pytest.fixture
def new_role(postgres_url):
    """Makes a role with these grants, and gives its URL. The database has version 1."""
    load(postgres_url, 1)
    parts = urlsplit(postgres_url)

    def make(name, *grants):
        role = f"{name} of {parts.path[1:]}"  # Roles belong to the whole cluster.
        sql(postgres_url, f"""CREATE ROLE "{role}" LOGIN PASSWORD 'open'""")
        for grant in grants:
            sql(postgres_url, f'GRANT {grant} TO "{role}"')
        login = f"{role.replace(' ', '%20')}:open"
        return parts._replace(netloc=f"{login}@{parts.hostname}:{parts.port}").geturl()

    return make


WRITER = (
    "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public",
    "USAGE, UPDATE ON ALL SEQUENCES IN SCHEMA public",
)


async def open_together(url, record):
    record.note("ready")
    await record.wait("ready", 6)
    async with actors.open_client(url):
        pass


async def test_many_processes_upgrade_at_once(url, tmp_path):
    load(url, 1)
    before, record = sql(url, JOBS), Record(tmp_path / "record")
    with Processes() as processes:
        openers = [processes.run(open_together, url, record) for _ in range(6)]
        assert [await exit_code(opener) for opener in openers] == [0] * 6
    assert (sql(url, VERSIONS), sql(url, JOBS)) == ([(3,)], before)


async def die_while_upgrading(url, after):
    def statements(all_of_them=migrate.MIGRATIONS[3]):
        yield from all_of_them[:after]
        os.kill(os.getpid(), signal.SIGKILL)

    migrate.MIGRATIONS[3] = statements()
    async with actors.open_client(url):
        pass


async def kill_an_upgrade(url, statements):
    with Processes() as processes:
        upgrader = processes.run(die_while_upgrading, url, statements)
        assert await exit_code(upgrader) == -signal.SIGKILL


@pytest.mark.parametrize("version", [1, 2])
async def test_an_upgrade_that_was_killed_is_done_again(url, version):
    load(url, version)
    before = describe(url), sql(url, JOBS)
    for statements in (KILL_POINTS[0], KILL_POINTS[-1]):
        await kill_an_upgrade(url, statements)
        assert (describe(url), sql(url, JOBS)) == before
    assert await works(url)
    assert sql(url, VERSIONS) == [(3,)]


@pytest.mark.parametrize("schema", [None, "public"])
async def test_roles_keep_their_rights_and_gain_none(postgres_url, new_role, schema):
    writer = new_role("writer", *WRITER)
    reader = new_role("reader", "SELECT ON ALL TABLES IN SCHEMA public")
    async with actors.open_client(postgres_url, schema=schema):
        pass
    assert await works(writer, schema=schema)
    async with actors.open_client(reader, schema=schema) as client:
        assert await client.find()
    may_write = "SELECT has_table_privilege('actors_receipts', 'INSERT, UPDATE, DELETE')"
    assert sql(reader, may_write) == [(False,)]
    assert sql(reader, "SELECT count(*) > 0 FROM actors_status") == [(True,)]


async def test_a_role_that_may_not_create_tables_is_told_what_to_do(postgres_url, new_role):
    sql(postgres_url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(actors.StoreError, match="run `actors migrate` as their owner"):
        await works(new_role("writer", *WRITER))


async def test_new_tables_go_beside_the_old_whatever_the_search_path(postgres_url):
    load(postgres_url, 1)
    sql(postgres_url, 'ALTER SCHEMA public RENAME TO "Our jobs"; CREATE SCHEMA first')
    path = "-c%20search_path%3Dfirst,%22Our%5C%20jobs%22"
    assert await works(f"{postgres_url}?options={path}")
    homes = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'actors%'"
    assert sql(postgres_url, homes) == [("Our jobs",)]


async def test_a_large_table_gets_its_indexes_beside_a_writer(postgres_url, monkeypatch, caplog):
    load(postgres_url, 1)
    monkeypatch.setattr(job_indexes, "_MOST_BYTES_AT_ONCE", 0)
    invalid = "SELECT 1 FROM pg_index WHERE NOT indisvalid"
    # A build waits for older snapshots, so this one holds it in the middle.
    with psycopg.connect(postgres_url) as old:
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(works, postgres_url)
            await until(lambda: sql(postgres_url, invalid))
            assert await works(postgres_url)
            for name in "actors_ordered", "actors_running_unusual":  # Claims cannot do without.
                valid = f"SELECT indisvalid FROM pg_index WHERE indexrelid = '{name}'::regclass"
                assert sql(postgres_url, valid) == [(True,)]
            builder = "SELECT pg_terminate_backend(pid) FROM pg_stat_progress_create_index"
            sql(postgres_url, f"{builder} WHERE datname = current_database()")
    assert "some indexes are not built yet" in caplog.text

    assert await works(postgres_url)
    assert not sql(postgres_url, invalid)
    built = {name for (name,) in sql(postgres_url, "SELECT indexname FROM pg_indexes")}
    assert {"actors_by_task", *job_indexes.STATEMENTS} <= built


async def test_an_upgrade_gives_way_to_an_open_transaction(postgres_url):
    load(postgres_url, 1)
    resting = """SELECT 1 FROM pg_stat_activity
        WHERE wait_event = 'PgSleep' AND datname = current_database()"""
    with psycopg.connect(postgres_url) as worker:
        worker.execute("SELECT 1 FROM actors_jobs FOR UPDATE")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(works, postgres_url)
            await until(lambda: sql(postgres_url, resting))
            assert sql(postgres_url, JOBS)
            worker.execute("UPDATE actors_jobs SET progress = NULL")
            worker.commit()
    assert sql(postgres_url, VERSIONS) == [(3,)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_producer_without_a_client_is_told_to_upgrade(url, version):
    load(url, version)
    with connect(url) as connection, pytest.raises(actors.StoreError, match="`actors migrate`"):
        actors.enqueue_on(connection, [ping.bind()])


@pytest.mark.parametrize("version", [0, 1, 2])
async def test_published_tables_are_made_and_upgraded(postgres_url, version):
    if version:
        load(postgres_url, version)
    sql(postgres_url, "CREATE PUBLICATION everything FOR ALL TABLES")
    assert await works(postgres_url)


async def test_a_database_that_was_moved_is_upgraded_and_stays_closed(url):
    load(url, 2)
    sql(url, "INSERT INTO actors_copies (side, id, other) VALUES ('source', 'a', 'elsewhere')")
    async with actors.open_client(url) as client:
        assert await client.find(tag="acme")
        with pytest.raises(actors.StoreError, match="moved to elsewhere"):
            await client.enqueue(ping.bind())


async def test_hidden_headers_become_columns_and_no_idempotency_key_changes(url):
    @actors.task(name="keyed", queue="new")
    async def keyed() -> list:
        job = actors.current_job()
        return [job.headers, job.tags, job.idempotency_key("charge")]

    load(url, 2)
    headers = json.dumps({"a": "b", "actors-tags": '["x"]', "actors-restarts": "2"})
    sql(
        url,
        f"""INSERT INTO actors_jobs (id, run_at, rank, state, queue, task, key, created_at,
            optional, fail_fast, arguments, headers)
        VALUES (900, 1, 0, 'pending', 'new', 'keyed', '', 1, 0, 1, '{{}}', '{headers}')""",
    )
    sql(url, "INSERT INTO actors_counts VALUES ('new', 'keyed', 0, 0, 0, 1, 0, 0, 0, 0, 0)")
    key = str(uuid.uuid5(uuid.NAMESPACE_URL, "actors 900 1.000000 2 0 charge"))
    async with actors.open_client(url) as client, actors.open_worker(client, [keyed]):
        assert await result(client.job(900)) == [{"a": "b"}, ["x"], key]
