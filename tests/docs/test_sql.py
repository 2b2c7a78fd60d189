"""The statements of docs/sql.md, typed into psql and sqlite3 while workers are killed."""

import random
import shutil
import subprocess
from contextlib import closing

import pytest

from tests.conftest import missing
from tests.docs.test_docs import FENCE, ROOT
from tests.support.command import Shell, until
from tests.support.connections import is_postgres

BLOCKS = [code for kind, code in FENCE.findall((ROOT / "docs/sql.md").read_text()) if kind == "sql"]
ENQUEUE, STATUS, POSTGRES_TRIGGER, SQLITE_TRIGGER, BACKLOG = BLOCKS


def typed(url, statements):
    psql = ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", url]
    command = psql if is_postgres(url) else ["sqlite3", "-bail", "-cmd", ".timeout 30000", url]
    if not shutil.which(command[0]):
        missing(command[0])
    done = subprocess.run(command, input=statements, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def add_orders(first, count, end):
    values = ", ".join(f"({n})" for n in range(first, first + count))
    return f"BEGIN; INSERT INTO orders VALUES {values}; {end};"


@pytest.mark.parametrize("kills", [2, pytest.param(25, marks=pytest.mark.long)])
def test_each_committed_row_is_one_job_through_kills(tmp_path, url, kills):
    chance, each = random.Random(kills), 5000
    with closing(Shell(tmp_path, url)) as shell:
        shell.run("migrate")
        typed(url, "CREATE TABLE orders (id integer);")
        typed(url, POSTGRES_TRIGGER if is_postgres(url) else SQLITE_TRIGGER)
        typed(url, ENQUEUE)
        assert (typed(url, STATUS), typed(url, BACKLOG)) == ("pending||", "1")
        # Paused, so that kills fall among the inbox's transactions, and make no job a suspect.
        shell.run("pause", "--task", "shop.add")
        for n in range(kills):
            worker = shell.start("worker", "shop")
            worker.expect("is ready")
            typed(url, add_orders(-each, 10, "ROLLBACK") + add_orders(n * each, each, "COMMIT"))
            left = chance.randrange(each // 2, each)
            until(lambda: int(typed(url, "SELECT count(*) FROM actors_inbox;")) < left)  # noqa: B023
            worker.kill()
        shell.run("resume", "--task", "shop.add")
        worker = shell.start("worker", "shop")
        until(lambda: typed(url, BACKLOG) == "0")
        assert worker.stop() == 0
    assert typed(url, STATUS) == "completed|5|"
    results = typed(url, "SELECT result FROM actors_status WHERE unique_key IS NULL ORDER BY id;")
    assert results.split() == [str(n + 1) for n in range(kills * each)]
