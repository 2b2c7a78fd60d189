"""Whatever names a database to psql names it to us, and no message shows the password."""

import traceback
from urllib.parse import quote, urlsplit

import psycopg
import pytest
import trio

import actors
from tests.support.connections import sql
from tests.support.postgres import HOST, USER, Cluster
from tests.support.waiting import result


@actors.task
async def ping() -> str:
    return "pong"


@pytest.fixture
def parts(cluster, postgres_url):
    return {
        "host": HOST,
        "port": cluster.port,
        "user": USER,
        "password": cluster.password,
        "name": urlsplit(postgres_url).path[1:],
        "directory": quote(str(cluster.socket_directory), safe=""),
    }


async def reaches_the_database(text, url):
    async with actors.open_client(text) as client:
        job = await client.enqueue(ping.bind())
    assert sql(url, "SELECT max(id) FROM actors_jobs") == [(job.id,)]
    return client.location


async def test_every_spelling_connects(postgres_url, parts):
    login, server = "{user}:{password}@", "{host}:{port}/{name}"
    keywords = "host={host} port={port} user={user} password={password} dbname={name}"
    for spelling in [
        f"postgres://{login}{server}",
        f"postgresql+psycopg://{login}{server}",
        f"postgresql+asyncpg://{login}{server}?ssl=disable",
        f"postgresql://{login}{server}?channel_binding=prefer&gssencmode=disable&keepalives_idle=9",
        f"postgresql://{login}db.invalid:{{port}}/{{name}}?hostaddr={{host}}",
        f"postgresql://{login}{{directory}}:{{port}}/{{name}}",
        f"postgresql://{login}{{host}}:1,{server}?target_session_attrs=read-write",
        "postgresql:///{name}?host={directory}&port={port}&user={user}&password={password}",
        keywords,
        f"options='-c work_mem=8MB' connect_timeout = 5 {keywords}",
    ]:
        location = await reaches_the_database(spelling.format_map(parts), postgres_url)
        assert parts["password"] not in location
        assert location.endswith(":{port}/{name}".format_map(parts))


async def test_the_environment_fills_in_what_is_left_out(postgres_url, parts, monkeypatch):
    for name in ("host", "port", "user", "password"):
        monkeypatch.setenv(f"PG{name.upper()}", str(parts[name]))
    monkeypatch.setenv("PGDATABASE", parts["name"])
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "5")
    monkeypatch.setenv("PGCLIENTENCODING", "latin1")
    await reaches_the_database("postgresql://", postgres_url)
    sql(postgres_url, "CREATE SCHEMA elsewhere")
    monkeypatch.setenv("PGOPTIONS", "-c search_path=elsewhere")
    async with actors.open_client("postgresql://"):
        assert sql(postgres_url, "SELECT count(*) FROM elsewhere.actors_jobs") == [(0,)]


async def test_a_password_needs_no_more_escaping_than_for_psql(postgres_url, parts):
    role = "odd_{name}".format_map(parts)
    sql(postgres_url, f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '12?a#b[c]:d'")
    url = f"postgresql://{role}:12?a#b[c]:d@" + "{host}:{port}/{name}".format_map(parts)
    assert await reaches_the_database(url, postgres_url) == url.replace(":12?a#b[c]:d", "")


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hush/hush@{host}:1/db",
        "postgresql://me:1/hush@{host}:1/db",
        "postgresql://me:1/a?hush=b@{host}:1/db",
        "postgresql://me:a@hush@{host}:1/db",
        "postgresql://me:a@hush/b@{host}:1/db",
        "postgresql://me:%hush@{host}:1/db",
        "postgresql://me:%ffhush@{host}:1/db",
        "postgresql://me:hush@{host}:1/db?sslmode=sure",
        "postgresql://me:hush@{host}:1/db?sslmod=require",
        "postgresql://me:hush@[::1/db",
        "postgresql://me:hush/db",
        "postgresql://{host}:1/db?password=a&hush=b",
        "host={host} port=1 password=a hush",
        "host={host} port=1 password='hush",
    ],
)
async def test_no_error_shows_a_piece_of_the_password(text):
    with pytest.raises(actors.ActorsError) as caught:
        async with actors.open_client(text.format(host=HOST)):
            pass
    assert "hush" not in "".join(traceback.format_exception(caught.value))


async def test_work_moves_to_the_host_that_takes_writes(cluster, postgres_url):
    """Two clusters stand for a primary and its standby, and both have the same tables."""
    name = urlsplit(postgres_url).path[1:]
    with Cluster({"fsync": "off"}, authentication="trust") as first:
        with psycopg.connect(first.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        url = postgres_url.replace("@", f"@{HOST}:{first.port},")
        async with (
            actors.open_client(postgres_url) as second,
            actors.open_client(f"{url}?target_session_attrs=read-write") as client,
            actors.open_worker(client, [ping], lease=1),
        ):
            assert await result(await client.enqueue(ping.bind())) == "pong"
            assert await second.find() == []
            sql(first.url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
            await trio.to_thread.run_sync(first.restart)
            assert await result(await client.enqueue(ping.bind())) == "pong"
            assert len(await second.find()) == 1
