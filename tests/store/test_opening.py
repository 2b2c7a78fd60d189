"""Opening a database: where it may be, what may be wrong with it, and closing it again."""

import os
import socket
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import trio

import actors
from tests.support.connections import is_postgres, sql
from tests.support.postgres import HOST, with_port
from tests.support.processes import Processes, exit_code
from tests.support.waiting import result, until


@actors.task
async def ping() -> str:
    return "pong"


async def refusal(url, error=actors.StoreError, **options):
    with trio.fail_after(20), pytest.raises(error) as caught:
        async with actors.open_client(url, **options):
            pytest.fail("it opened")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def tables(url, schema="public"):
    if is_postgres(url):
        query = f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'"
    else:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return {name for (name,) in sql(url, query)}


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


async def test_every_spelling_of_a_path_opens_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "my jobs #1 é.db"
    for url in (path, str(path), path.name, f"sqlite:///{path.name}", f"sqlite:///{path}"):
        async with actors.open_client(url) as client:
            await client.enqueue(ping.bind())
    async with actors.open_client(path) as client:
        assert len(await client.find()) == 5
    assert list(tmp_path.iterdir()) == [path]


async def test_our_tables_sit_beside_the_user_s_and_outlive_the_client(url):
    sql(url, "CREATE TABLE jobs (id integer)")
    async with actors.open_client(url) as client:
        job = await client.enqueue(ping.bind())
    async with actors.open_client(url, create=False) as client, actors.open_worker(client, [ping]):
        assert await result(client.job(job.id)) == "pong"
    assert {name for name in tables(url) if not name.startswith("actors_")} == {"jobs"}


async def test_a_file_that_is_not_a_database_is_left_untouched(tmp_path):
    (tmp_path / "notes.txt").write_text("Do not overwrite.\n" * 100)
    before = contents(tmp_path)
    message = await refusal(tmp_path / "notes.txt")
    assert "notes.txt" in message and "not a database" in message
    assert contents(tmp_path) == before


async def test_a_path_that_cannot_hold_a_database_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent/jobs.db"):
        assert str(path) in await refusal(path)
    assert contents(tmp_path) == {}


async def open_without_write_permission(directory):
    path = directory / "jobs.db"
    async with actors.open_client(path):
        pass
    before = contents(directory)
    path.chmod(0o444)
    directory.chmod(0o555)
    if os.geteuid() == 0:  # Permissions do not bind root.
        os.setuid(65534)
    for unwritable in (path, directory / "new.db"):
        assert str(unwritable) in await refusal(unwritable)
    assert contents(directory) == before


async def test_an_unwritable_path_is_named_and_left_untouched():
    with tempfile.TemporaryDirectory() as directory, Processes() as processes:
        assert await exit_code(processes.run(open_without_write_permission, Path(directory))) == 0


async def test_a_newer_schema_is_refused_and_left_untouched(url, tmp_path):
    async with actors.open_client(url):
        pass
    sql(url, "UPDATE actors_meta SET version = 999")
    before = contents(tmp_path)
    assert "newer" in await refusal(url)
    assert contents(tmp_path) == before
    assert sql(url, "SELECT version FROM actors_meta") == [(999,)]


async def test_create_false_creates_nothing(url, tmp_path):
    await refusal(url, create=False)
    assert contents(tmp_path) == {}
    sql(url, "CREATE TABLE mine (id integer)")
    before = contents(tmp_path)
    await refusal(url, create=False)
    assert (tables(url), contents(tmp_path)) == ({"mine"}, before)


@pytest.mark.parametrize(
    "options",
    [
        {"max_pending": {"mail": -1}},
        {"max_pending": 5},
        {"converter": str},
        {"headers": {"a": "b"}},
    ],
    ids=str,
)
async def test_a_bad_option_is_refused_before_the_file_is_made(tmp_path, options):
    message = await refusal(tmp_path / "jobs.db", actors.ConfigError, **options)
    assert next(iter(options)) in message
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("url", ["", None, "a\0b", "mysql://me:secret@db.invalid/jobs"], ids=repr)
async def test_a_url_that_is_not_ours_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "secret" not in await refusal(url, actors.ActorsError)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ('"postgresql://me:secret@db.invalid/jobs"', "remove the quotes"),
        ("'jobs.db'", "remove the quotes"),
        ("me:secret@db.invalid:5432/jobs", "lacks its scheme"),
        ("//me:secret/2@db.invalid", "lacks its scheme"),
        (" postgresql://me:secret@db.invalid/jobs", "not a database URL"),
        ("Server=db.invalid;Port=5432", "name=value"),
        ("Server=db.invalid;Pwd=secret", "name=value"),
        ("ACTORS_DB=jobs.db", "name=value"),
        ("db.invalid:5432/jobs", "lacks its scheme"),
        ("db.invalid:5432", "lacks its scheme"),
        ("app@db.invalid", "lacks its scheme"),
        ("//db.invalid/jobs", "lacks its scheme"),
        ("localhost", "lacks its scheme"),
        ("127.0.0.1", "lacks its scheme"),
        ("postgresql//db.invalid", "not a database URL"),
        ("postgresql:/db.invalid", "not a database URL"),
        ("Postgres:db.invalid", "not a database URL"),
        ("postgress:db.invalid", "not a database URL"),
        ("postgresql%3A%2F%2Fme%3Asecret%40db.invalid", "not a database URL"),
        ("jdbc:postgresql://db.invalid/jobs", "not a database URL"),
        ("psql -h db.invalid", "not a database URL"),
        ("sqlite3:jobs.db", "not a database URL"),
        (":memory", "not a database URL"),
        ("sqlite://jobs.db", "sqlite:///path"),
        ("\u201cjobs.db\u201d", "remove the quotes"),
        ("jobs.db\r", "line break"),
        (" jobs.db", "stray space"),
        ("$DATABASE_URL", "variable"),
        ("sqlite:///${NAME}.db", "variable"),
        ("%DATABASE_URL%", "variable"),
        ("{{ database }}", "variable"),
        ("DATABASE_URL", "variable"),
        ("None", "variable"),
        (Path("postgresql://me:secret@db.invalid/jobs"), "not a database URL"),
    ],
)
async def test_a_mangled_url_is_not_taken_for_a_path(url, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = await refusal(url, actors.ConfigError)
    assert cause in message and "secret" not in message
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["env=prod.db", "me@home.db", "12:30.db", "None", "100%?.db"])
async def test_a_file_with_an_odd_name_opens_when_it_is_plainly_a_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in (tmp_path / name, f"./{name}", f"sqlite:///{name}"):
        async with actors.open_client(url) as client:
            await client.enqueue(ping.bind())
    assert list(contents(tmp_path)) == [name]
    assert sql(str(tmp_path / name), "SELECT count(*) FROM actors_jobs") == [(3,)]


async def test_schemas_keep_their_jobs_apart(postgres_url):
    async with (
        actors.open_client(postgres_url, schema="Shop_1") as shop,
        actors.open_client(postgres_url, schema='a "b"; 100% :c {d}') as other,
        actors.open_worker(shop, [ping]),
    ):
        call = ping.bind().options(unique_key="k")
        await other.enqueue(call)
        assert await result(await shop.enqueue(call)) == "pong"
        assert [info.state for info in await other.find()] == ["pending"]
    assert tables(postgres_url) == set() != tables(postgres_url, "Shop_1")
    for schema in ("", "s" * 64, 3):
        assert "schema" in await refusal(postgres_url, actors.ConfigError, schema=schema)


async def test_a_wrong_port_password_or_database_gives_one_line(cluster, postgres_url):
    password = cluster.password
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        port = deaf.getsockname()[1]
        for url, cause in [
            (with_port(postgres_url, port), str(port)),
            (postgres_url.replace(password, f"{password}x"), "password"),
            (f"{postgres_url}_absent", "_absent"),
            (f"{postgres_url.replace(f':{password}', '')}_absent?password={password}", "_absent"),
        ]:
            message = await refusal(url)
            assert cause in message and password not in message
    bad_port = postgres_url.replace(f":{cluster.port}", ":port")
    assert password not in await refusal(bad_port, actors.ActorsError)
    async with actors.open_client(postgres_url) as client:
        assert password not in f"{client.location} {client!r}"


async def test_connect_timeout_is_ours_and_other_options_are_the_server_s(
    postgres_url, monkeypatch
):
    async with actors.open_client(f"{postgres_url}?connect_timeout=30&application_name=a%20b"):
        assert sql(postgres_url, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'a b'")
    await refusal(f"{postgres_url}?connect_timeout=soon", actors.ConfigError)
    monkeypatch.setattr("actors.store.drivers.postgres.connector._CONNECT_SECONDS", 3600)
    with socket.create_server((HOST, 0)) as mute:
        url = with_port(postgres_url, mute.getsockname()[1])
        assert "did not answer" in await refusal(f"{url}?connect_timeout=1")


async def open_without_psycopg(url):
    sys.modules["psycopg"] = None
    for name in (
        "driver",
        "pool",
        "connector",
        "pipeline",
    ):  # The parent process has imported them.
        sys.modules.pop(f"actors.store.drivers.postgres.{name}", None)
    assert "[postgres]" in await refusal(url, actors.ActorsError)


async def test_without_the_driver_the_error_gives_the_install_command(postgres_url):
    with Processes() as processes:
        assert await exit_code(processes.run(open_without_psycopg, postgres_url)) == 0


async def test_a_client_cancelled_at_any_moment_leaves_nothing_open(url):
    def lasting_threads():
        return {thread for thread in threading.enumerate() if not thread.daemon}

    before = lasting_threads()
    for turn in range(15):
        with trio.move_on_after(turn**2 * 0.0003):
            async with actors.open_client(url) as client:
                await (await client.enqueue(ping.bind())).result()
    await until(lambda: lasting_threads() <= before)
    if is_postgres(url):
        others = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
        await until(lambda: sql(url, others) == [])
    async with actors.open_client(url) as client:
        assert await client.enqueue(ping.bind())


@pytest.mark.parametrize("url", ["sqlite:///a.db?mode=ro", "sqlite:a.db", "file:a.db", "~none/a"])
async def test_a_url_of_another_library_makes_no_file(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(actors.ActorsError):
        async with actors.open_client(url):
            pass
    assert not list(tmp_path.iterdir())
