"""The clients under real web servers, with a restart of the database under each."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import httpx
import pytest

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
