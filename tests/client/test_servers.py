"""The clients under real web servers, with a restart of the database under each."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import actors
from tests.support import postgres
from tests.support.connections import is_postgres, sql
from tests.support.examples import EXAMPLES
from tests.support.long import long_on

FLASK_APP = """
import os, flask, actors

app = flask.Flask(__name__)
client = actors.blocking.open_client(os.environ["DATABASE_URL"])

@actors.task(name="note")
def note() -> None: ...

client.enqueue(note.bind())  # So that the workers are forked from a client that has connected.

@app.post("/")
def enqueue():
    return {"state": client.enqueue(note.bind()).info().state, "pid": os.getpid()}
"""


@pytest.fixture(scope="module")
def own_cluster(postgres_installed):
    with postgres.Cluster({"fsync": "off"}) as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, sqlite_url):
    """Its URL, and a function that restarts its server, if it has one."""
    if request.param == "sqlite":
        return sqlite_url, lambda: None
    cluster = request.getfixturevalue("own_cluster")
    return cluster.create_database(), cluster.restart


@contextlib.contextmanager
def running(*arguments, cwd, url, **options):
    command = [sys.executable, "-m", *arguments]
    environment = os.environ | {"DATABASE_URL": url}
    with subprocess.Popen(command, cwd=cwd, env=environment, **options) as process:
        try:
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(command, **options):
    """An HTTP client for a server that is handed its socket, so that requests wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        with (
            running(*command.format(fd=fd).split(), pass_fds=[fd], **options),
            httpx.Client(base_url=address, timeout=30, trust_env=False) as http,
        ):
            yield http


@long_on("sqlite", "database")
def test_flask_under_gunicorn_with_preload(database, tmp_path):
    url, restart = database
    (tmp_path / "app.py").write_text(FLASK_APP)
    command = "gunicorn --preload --workers 3 --bind fd://{fd} app:app"
    stored = 1
    with serving(command, cwd=tmp_path, url=url) as http:
        for between in (restart, lambda: None):
            pids = set()
            while len(pids) < 2:
                reply = http.post("/").raise_for_status().json()
                assert reply["state"] == "pending"
                pids.add(reply["pid"])
                stored += 1
            between()
    assert sql(url, "SELECT count(*) FROM actors_jobs") == [(stored,)]


def test_flask_under_uwsgi_which_forks_without_pythons_hooks(url, tmp_path):
    (tmp_path / "app.py").write_text(FLASK_APP)
    (tmp_path / "serve.py").write_text("import pyuwsgi, sys; pyuwsgi.run(*sys.argv[1:])")
    options = "--master --processes 2 --threads 3 --die-on-term --http-socket fd://{fd}"
    with (
        serving(f"serve {options} --module app:app", cwd=tmp_path, url=url) as http,
        ThreadPoolExecutor(6) as browsers,
    ):
        pids, stored = set(), 1
        while len(pids) < 2:
            for reply in browsers.map(http.post, ["/"] * 6):
                pids.add(reply.raise_for_status().json()["pid"])
                stored += 1
    assert sql(url, "SELECT count(*) FROM actors_jobs") == [(stored,)]


UNDER_GEVENT = """
from gevent import monkey
monkey.patch_all()
import sys, actors
from tests.support.connections import connect

@actors.task(name="note")
def note() -> None: ...

with connect(sys.argv[1]) as connection:
    actors.enqueue_on(connection, [note.bind()])
    connection.commit()
actors.blocking.open_client(sys.argv[1]).find()
"""


def test_under_gevent_a_client_says_what_to_use_and_that_works(url):
    with actors.blocking.open_client(url) as client:
        assert client.find() == []
        command = [sys.executable, "-c", UNDER_GEVENT, url]
        said = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
        assert "ConfigError: a client cannot run where gevent" in said
        assert [job.task for job in client.find()] == ["note"]


@long_on("postgres", "database")
def test_the_fastapi_example_under_uvicorn_on_uvloop(database):
    url, restart = database
    for_sqlalchemy = (
        url.replace("://", "+psycopg://") if is_postgres(url) else f"sqlite+aiosqlite:///{url}"
    )
    options = {"cwd": EXAMPLES, "url": for_sqlalchemy}
    with serving("uvicorn --loop uvloop --fd {fd} fastapi_app:app", **options) as http:
        assert "EventSource" in http.get("/").text
        assert http.post("/orders?items=21").status_code == 409
        assert http.get("/jobs/99").status_code == 404
        order = http.post("/orders?items=4").json()
        with http.stream("GET", f"/jobs/{order['job']}") as stream:
            events = (json.loads(x.removeprefix("data: ")) for x in stream.iter_lines() if x)
            assert next(events)["state"] == "pending"
            restart()
            with running("actors", "worker", "fastapi_app.py", "--db", url, **options):
                *middle, last = events
        assert any(event["progress"] for event in middle)
        assert last["result"] == f"order {order['order']} is packed"
        assert http.post("/orders?items=1").status_code == 202
    for table in ("orders", "actors_jobs"):
        assert sql(url, f"SELECT count(*) FROM {table}") == [(2,)]
