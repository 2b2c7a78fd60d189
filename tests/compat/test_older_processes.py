"""No process of an older release runs beside this one."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import actors
from tests.compat.release import COMMITS, released
from tests.compat.test_tables import describe
from tests.support.connections import sql

PROGRAM = Path(__file__).with_name("old_process.py")
JOBS = "SELECT id, state, verdict, run_at FROM actors_jobs ORDER BY id"


@contextmanager
def old_worker(version, url, folder):
    """Gives a function that moves the program on a stage, and returns what it then prints."""
    if version == "0.1.0" and sys.version_info >= (3, 14):
        pytest.skip("0.1.0 cannot run on 3.14")
    released(version, "actors").extractall(folder / "release")
    with subprocess.Popen(
        [sys.executable, "-P", PROGRAM, url],
        env=os.environ | {"PYTHONPATH": str(folder / "release")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def go_on():
            print(file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        try:
            assert process.stdout.readline() == "working\n"
            yield go_on
        finally:
            process.kill()


@pytest.mark.parametrize("version", COMMITS)
def test_the_upgrade_waits_for_old_workers_and_then_shuts_old_clients_out(url, tmp_path, version):
    with old_worker(version, url, tmp_path) as go_on:
        tables = describe(url)
        with (
            pytest.raises(actors.StoreError, match=r"older release are alive \(ids: 1\); stop"),
            actors.blocking.open_client(url) as client,
        ):
            client.snapshot()
        assert describe(url) == tables

        assert go_on() == "stopped"
        with actors.blocking.open_client(url) as client:
            assert client.snapshot().counts["pending"] == 1
        sql(url, "UPDATE actors_jobs SET state = 'running', token = 1 WHERE id = 1")
        jobs = sql(url, JOBS)
        assert json.loads(go_on()) == []
    assert sql(url, JOBS) == jobs
    for table in ("workers", "signals", "limits", "schedules"):
        assert sql(url, f"SELECT * FROM actors_{table}") == []
