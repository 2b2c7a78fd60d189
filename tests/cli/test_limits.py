"""`actors limits`, costs, and what `show` and `stats` say of jobs that wait."""

import json
import sys

import pytest
import trio
from click.testing import CliRunner

import actors
from actors.cli import main
from tests.support.waiting import until

disk = actors.Limit("disk [/x]\x1b[2J", max_concurrent=100)
DISK = r"disk [/x]\x1b[2J"
COPY = f"{__name__}:copy"


@actors.task(name="copy", limits=[disk])
async def copy() -> None:
    await trio.sleep_forever()


@actors.task(name="sync", rate_limit="5/s", max_concurrent_per_key=2)
async def sync() -> None: ...


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
async def run(client, url, monkeypatch):
    """Runs a command beside a live worker."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def run(*arguments, code=0):
        done = await trio.to_thread.run_sync(
            lambda: CliRunner().invoke(main, list(map(str, arguments)), env={"ACTORS_DB": url})
        )
        assert done.exit_code == code, done.output
        assert "\x1b" not in done.output
        return " ".join(done.output.split())

    async with actors.open_worker(client, [copy, sync], grace=0):
        yield run


async def running(client, count):
    async def is_so():
        return (await client.snapshot()).counts["running"] == count

    await until(is_so)


async def test_a_held_job_is_explained_and_an_override_frees_it(client, run):
    for _ in range(2):
        await run("enqueue", COPY, "--cost", f"{disk.name}=60")
    await running(client, 1)
    assert f"limit {DISK} - cap 100 - 60 - 1 cap" in await run("limits")
    stats = await run("stats")
    assert f"cap {DISK} - - - - 60 of its cap of 100 in use" in stats
    assert f"limit {DISK} - cap 100" in stats
    assert "why It is held by limit 'disk" in await run("show", 2)
    assert "the next job costs 60" in json.loads(await run("show", 2, "--json"))["why"]

    said = await run("limits", "set", "--limit", disk.name, "--max-concurrent", 120)
    assert said == f"Now in force for limit '{DISK}': cap 120."
    await running(client, 2)
    assert "cap 100 cap 120 120" in await run("limits")
    listed = json.loads(await run("limits", "--json"))
    assert listed[0]["override"] == {"rate": None, "max_concurrent": 120}
    assert json.loads(await run("stats", "--json"))["limits"] == listed

    said = await run("limits", "reset", "--limit", disk.name)
    assert said == f"Ended the override. Now in force for limit '{DISK}': cap 100."
    assert "There was no such override" in await run("limits", "reset", "--limit", disk.name)


async def test_overrides_of_a_task_and_of_one_key(run):
    task, key = ("--task", "sync"), ("--key", "acme")
    said = await run("limits", "set", *task, "--rate", "1/s", "--burst", 3)
    assert said.endswith(": rate 1/s (burst 3); cap 2 for each key.")
    assert (await run("limits", "set", *task, "--rate", "none")).endswith(": cap 2 for each key.")
    said = await run("limits", "set", *task, *key, "--max-concurrent", "none")
    assert "key 'acme': no rate or cap of its own. The cap is lifted" in said
    assert "task sync acme cap 2 cap none" in await run("limits")
    assert "Still overridden: task 'sync', key 'acme'" in await run("limits", "reset", *task)
    assert (await run("limits", "reset", *task, *key)).endswith("'acme': cap 2 for each key.")


async def test_bad_input_changes_nothing(client, run):
    for command, complaint in {
        "limits set --task snyc --rate 1/s": "did you mean 'sync'",
        "limits set --task sync --rate fast": '"100/m"',
        "limits set --task sync": "Give --rate",
        "limits set --task sync --burst 2 --max-concurrent 1": "needs a --rate",
        "limits set --key acme --rate 1/s": "exactly one of",
        "limits reset --task sync --queue default": "exactly one of",
        "limits sett": "Did you mean 'set'",
        f"enqueue {COPY} --cost 5": "NAME=N",
        f"enqueue {COPY} --cost a=1 --cost a=2": "twice",
        f"enqueue {COPY} --cost disc=5": "not among its limits",
    }.items():
        assert complaint in await run(*command.split(), code=2)
    assert "could never start" in await run("enqueue", COPY, "--cost", f"{disk.name}=101", code=2)
    assert not any(each.override for each in await client.limits())
    assert not await client.find()


async def test_a_schedule_gives_its_jobs_a_cost(client, run):
    await run("schedules", "set", "nightly", "1d", COPY, "--cost", f"{disk.name}=70")
    await run("schedules", "run", "nightly")
    await running(client, 1)
    assert (await client.limits())[0].in_use == 70
