"""`actors schedules` and `actors logs`."""

import json
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

import actors
from actors.cli import main
from tests.support.command import Shell

MODULE = """
import logging, os
import trio
import actors

@actors.task
async def talk(until: str) -> None:
    logger = actors.current_job().logger
    logger.info("first \\x1b[2J\\nsecond line")
    logging.getLogger("library").warning("from a library")
    while not os.path.exists(until):
        await trio.sleep(0.01)
    logger.warning("last")
"""


@pytest.fixture
def shell(tmp_path, sqlite_url):
    with closing(Shell(tmp_path, sqlite_url)) as opened:
        yield opened


@pytest.fixture
def run(sqlite_url, monkeypatch):
    """Runs a command in this process, which is quicker."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, code=0):
        done = CliRunner().invoke(main, arguments, env={"ACTORS_DB": sqlite_url})
        assert done.exit_code == code, done.output
        return done.output

    run("migrate")
    return run


@actors.task(name="back_up")
async def back_up(what: str = "all") -> None: ...


def test_a_schedule_is_set_listed_steered_and_deleted(run):
    task, name = f"{__name__}:back_up", "night\x1bly"
    assert "no schedules" in run("schedules")
    assert "next tick is at" in run("schedules", "set", "often", "90m", task, "--queue", "slow")
    run("schedules", "set", name, "0 2 * * *", task, '{"what": "logs"}', "--tz", "Europe/Oslo")
    assert "Paused" in run("schedules", "pause", name)
    _, nightly, often = run("schedules").splitlines()
    assert (
        " ".join(nightly.split()) == r"night\x1bly 0 2 * * * Europe/Oslo back_up stored - - paused"
    )
    assert often.split()[:3] == ["often", "every", "90m"]
    assert run("schedules", "run", name) == "1\n"
    run("schedules", "set", "often", "90m", task, "--queue", "slow", "--tag", "ops")
    assert run("schedules", "run", "often") == "2\n"
    assert [job["id"] for job in json.loads(run("jobs", "--tag", "ops", "--json"))] == [2]
    assert json.loads(run("show", "1", "--json"))["arguments"] == {"what": "logs"}
    assert "next tick is at" in run("schedules", "resume", name)
    run("schedules", "delete", name)
    [left] = json.loads(run("schedules", "--json"))
    assert (left["name"], left["when"], left["queue"]) == ("often", 5400, "slow")

    assert "did you mean 'often'" in run("schedules", "pause", "oftne", code=2)
    assert "Did you mean 'pause'" in run("schedules", "puase", "often", code=2)
    assert "or give cron" in run("schedules", "set", "s", "daily", task, code=2)
    assert "write cron as" in run("schedules", "set", "s", "61 * * * *", task, code=2)
    assert "what" in run("schedules", "set", "s", "1h", task, '{"what": 1}', code=2)


def test_logs_follows_a_job_to_its_end(shell, run):
    (shell.directory / "app.py").write_text(MODULE)
    shell.run("enqueue", "app:talk", '{"until": "go"}')
    assert "has logged nothing" in run("logs", "1")
    follower, worker = shell.start("logs", "1", "--follow"), shell.start("worker", "app")
    follower.expect("second line")
    (shell.directory / "go").touch()
    assert follower.wait(60) == worker.stop() == 0
    first, second, last = follower.log.splitlines()
    assert first.endswith(r" INFO    [attempt 1] first \x1b[2J")
    assert (second, last[-24:]) == ("    second line", "WARNING [attempt 1] last")
    assert run("logs", "1") == follower.log
    assert json.loads(run("logs", "1", "--json").splitlines()[1])["text"] == "last"
    for text in "first", "from a library", "last":
        assert worker.log.count(f"] job 1 (app.talk): {text}") == 1, worker.log
    run("logs", "2", "--follow", code=4)
