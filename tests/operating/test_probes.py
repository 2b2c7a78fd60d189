"""`actors worker --listen` and `actors health`."""

import os
import re
import socket
import time

import httpx
import pytest
from click.testing import CliRunner

import actors
from actors import cli
from actors.cli.probes import status
from tests.support.command import until
from tests.support.connections import sql
from tests.support.proxy import Proxy

READY = "is ready"


def listening(shell, *arguments):
    """A worker that is ready, and a function that asks it for a path."""
    worker = shell.start("worker", *arguments, "--listen", "127.0.0.1:0")
    worker.expect(READY)
    address = re.search(r"listening on (\S+)", worker.log)[1]
    http = httpx.HTTPTransport(verify=False)  # Loading certificates would take most of the time.

    def ask(path, method="GET"):
        with httpx.Client(transport=http, trust_env=False, timeout=30) as client:
            return client.request(method, f"http://{address}{path}")

    until(lambda: ask("/readyz").status_code == 200)
    return worker, ask


def health(url, *flags):
    return CliRunner().invoke(cli.main, ["health", "--db", url, *flags]).exit_code


def test_a_blocked_worker_is_live_and_is_ready_until_it_drains(shell):
    shell.run("enqueue", "shop:fail", '{"message": "hush-hush"}')
    worker, ask = listening(shell, "shop", "--lease", 5)
    until(lambda: re.search(r'state="dead",task="shop.fail"} 1', ask("/metrics").text))
    metrics = ask("/metrics").text
    assert "actors_up 1.0" in metrics
    assert "hush" not in metrics and "jobs.db" not in metrics
    assert (ask("/").status_code, ask("/readyz", "POST").status_code) == (404, 405)

    shell.run("enqueue", "shop:block_the_loop")
    worker.expect("handler began")
    assert (ask("/healthz", "HEAD").status_code, ask("/readyz").status_code) == (200, 200)
    assert (health(shell.url), health(shell.url, "--live")) == (0, 0)

    worker.terminate()
    until(lambda: ask("/readyz").status_code == 503 and health(shell.url) == 1)
    assert (ask("/healthz").status_code, health(shell.url, "--live")) == (200, 0)

    worker.children()[0].kill()
    worker.wait(60)
    assert health(shell.url, "--live") == 1


def test_without_the_database_workers_are_live_but_not_ready(shell, cluster, postgres_url):
    with Proxy(cluster.port) as proxy:
        shell.url = proxy.url_for(postgres_url)
        worker, ask = listening(shell, "shop:serve", "--processes", 2, "--schema", "jobs")
        worker.expect(READY, times=2)
        assert "actors_workers 2.0" in ask("/metrics").text

        proxy.refuse()
        proxy.cut()
        until(lambda: ask("/readyz").status_code == 503)
        assert ask("/healthz").status_code == 200
        assert ask("/metrics").text.splitlines()[2:] == ["actors_up 0.0"]
        worker.expect("no metrics could be read")
        assert (health(shell.url), health(shell.url, "--live")) == (3, 0)

        proxy.refuse(False)
        until(lambda: ask("/readyz").status_code == 200)
        assert worker.stop() == 0


def test_health_does_not_wait_for_a_silent_server(postgres_installed):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://app:secret@127.0.0.1:{silent.getsockname()[1]}/app"
        done = CliRunner().invoke(cli.main, ["health", "--db", url, "--timeout", "50ms"])
    assert done.exit_code == 3
    assert "within 0.05 s" in done.output and "secret" not in done.output


def test_health_counts_no_worker_of_another_machine(sqlite_url):
    assert health(sqlite_url, "--live") == 3, "the file is not there yet"
    with actors.blocking.open_client(sqlite_url) as client:
        client.snapshot()
    profile = '{"name": "elsewhere:1", "concurrency": 1, "tasks": [], "queues": null}'
    sql(sqlite_url, f"INSERT INTO actors_workers VALUES (1, 0, 0, 1e12, '{profile}', NULL, '')")
    assert (health(sqlite_url), health(sqlite_url, "--live")) == (1, 1)


def test_one_stuck_worker_fails_liveness_and_one_ready_worker_passes_readiness():
    now = time.monotonic()
    well = status.Status(45, 15, is_ready=True, was_drained=False, turned_at=now, sent_at=now)
    frozen = well._replace(turned_at=now - 60, sent_at=now - 60)
    stuck = well._replace(turned_at=now - status.LONGEST_STALL - 1, is_ready=False)
    assert status.is_live([]) and not status.is_ready([])
    assert status.is_live([frozen]) and not status.is_ready([frozen])
    assert not status.is_live([well, stuck]) and status.is_ready([well, stuck])


@pytest.mark.parametrize("address", ["9100", ":9100", "localhost", "localhost:65536", "::1:80"])
def test_an_address_needs_a_host_and_a_port(address):
    done = CliRunner().invoke(cli.main, ["worker", "shop", "--db", "x.db", "--listen", address])
    assert done.exit_code == 2 and "is not HOST:PORT" in done.output


def test_a_port_that_is_taken_and_a_missing_extra_are_explained(shell, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--listen", f"127.0.0.1:{taken.getsockname()[1]}"
        assert "cannot listen on 127.0.0.1" in shell.run("worker", "shop", *flags, code=2).stderr
        (shell.directory / "uvicorn.py").write_text("raise ModuleNotFoundError(name='uvicorn')")
        monkeypatch.setenv("PYTHONPATH", str(shell.directory), prepend=os.pathsep)
        assert 'pip install ".[listen]"' in shell.run("worker", "shop", *flags, code=2).stderr


def test_a_mistyped_database_is_not_taken_for_an_outage(postgres_url, tmp_path):
    (tmp_path / "empty.db").touch()
    assert health(str(tmp_path / "empty.db"), "--live") == 3
    assert health(postgres_url, "--live", "--schema", "jbos") == 3
    assert health(f"{postgres_url}_mistyped", "--live") == 3
