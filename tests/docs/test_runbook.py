"""The runbook's commands run in the order given, and do what it says."""

import re
import shlex
from pathlib import Path

import trio
from click.testing import CliRunner

import actors
from actors.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "runbook.md"
POSTGRES = "postgresql://app@db/app"


@actors.task(name="app.sync", max_concurrent_per_key=4)
async def sync() -> None: ...


@actors.task(name="app.charge", retry=actors.Retry(base=1e6, cap=1e6))
async def charge() -> None:
    raise ConnectionError("down")


@actors.task(name="app.send", retry=actors.Retry(attempts=1))
async def send() -> None:
    raise KeyError("template-7")


async def stage_the_incidents():
    async with actors.open_client("jobs.db") as client, client.events() as events:
        await client.enqueue_many([sync.bind().options(key="acme", tags=["customer:7"])] * 3)
        await client.enqueue_many([charge.bind(), send.bind(), send.bind()])
        await client.enqueue(charge.bind().options(delay=3600))
        async with actors.open_worker(client, [charge, send]):
            failures = 0
            while failures < 3:
                failures += (await anext(events)).kind in ("retrying", "dead")


def test_the_commands_do_what_the_page_says(tmp_path, postgres_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trio.run(stage_the_incidents)
    script = "".join(re.findall(r"^```sh\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL))
    environment, said = {"ACTORS_SCHEMA": None}, []
    for line in script.splitlines():
        words = [postgres_url if x == POSTGRES else x for x in shlex.split(line, comments=True)]
        if words[0] == "export":
            name, value = words[1].split("=")
            environment[name] = value.replace(POSTGRES, postgres_url)
            continue
        if "--error-group" in words:  # The page's id stands for the one that `actors errors` gave.
            words[-1] = re.search(r"\b[0-9a-f]{16}\b", " ".join(said))[0]
        done = CliRunner().invoke(main, words[1:], env=environment)
        assert done.exit_code == 0, f"{line}\n{done.output}"
        assert "Note:" not in done.stderr, line
        said.append(" ".join(done.stdout.split()))
    rest = " ".join(said)
    for expected in (
        "why It waits for a worker",
        "JOBS KEY 3 acme",
        "Cancelled 3 jobs. Replayed 3 jobs. Resumed key 'acme'. Ended the override.",
        "1 ConnectionError: down",
        "Ended the delay of 1 job.",
        "KeyError: 'template-7'",
        "Replayed 2 jobs.",
        "No worker is running. Moved 7 jobs.",
        "The source takes jobs and workers again.",
    ):
        _, found, rest = rest.partition(expected)
        assert found, expected
    assert "pause" not in said[-2], "the page leaves a pause behind"
