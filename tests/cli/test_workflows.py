"""`signal`, `replay` and `show`, on workflows."""

import json

import pytest
import trio
from click.testing import CliRunner

import actors
from actors.cli import main
from tests.support.waiting import reaches

ODD = "[/x] \x1b[2J"
ONCE = actors.Retry(attempts=1)
runs = []


async def note(what: str) -> None:
    runs.append(what)


@actors.task(name="approve")
async def approve(steps: int = 1) -> object:
    job = actors.current_job()
    for number in range(steps):
        await job.step(f"{ODD} {number}", note, "step")
    return await job.receive("approval", timeout=3600)


@actors.task(name="break_off", retry=ONCE)
async def break_off() -> None:
    await actors.current_job().step("charge", note, "charge")
    raise ValueError


@actors.task(name="leaf", retry=ONCE)
async def leaf(name: str) -> None:
    await note(name)
    if name == "bad":
        raise ValueError


@actors.task(name="tree", fail_fast=False)
async def tree() -> None:
    actors.current_job().spawn_children([leaf.bind("good"), leaf.bind("bad")])


@pytest.fixture
def run(url):
    runs.clear()

    async def invoke(*arguments, code=0):
        command = list(map(str, arguments))
        done = await trio.to_thread.run_sync(
            lambda: CliRunner(env={"ACTORS_DB": url}).invoke(main, command, catch_exceptions=False)
        )
        assert done.exit_code == code, done.output
        return done.output

    return invoke


async def work_until(client, job, state):
    async with actors.open_worker(client, [approve, break_off, leaf, tree]):
        await reaches(job, state)


async def test_a_signal_resumes_a_workflow_and_show_tells_where_it_stands(client, run):
    job = await client.enqueue(approve.bind(60))
    await work_until(client, job, "waiting")
    await run("signal", job.id, ODD)
    await run("signal", job.id, ODD, "--", -1)

    text = " ".join((await run("show", job.id)).split())
    assert r"[/x] \x1b[2J 59 step done" in text
    assert r"\x1b[2J 10 step" not in text
    assert "approval receive open until" in text
    assert "For all 61 steps" in text
    assert r"Unread signals NAME COUNT OLDEST [/x] \x1b[2J 2 " in text

    assert "Sent" in await run("signal", job.id, "approval", '{"by": "ada"}', "--unique-key", "k")
    assert "already" in await run("signal", job.id, "approval", "false", "--unique-key", "k")
    await work_until(client, job, "completed")
    shown = json.loads(await run("show", job.id, "--json"))
    assert shown["result"] == {"by": "ada"}
    assert [step["kind"] for step in shown["steps"]] == ["step"] * 60 + ["receive"]
    assert [(each["name"], each["count"]) for each in shown["unread_signals"]] == [(ODD, 2)]
    assert "has ended" in await run("signal", job.id, "approval", code=1)


async def test_a_bad_signal_is_not_stored(client, run):
    job = await client.enqueue(approve.bind())
    assert "some text" in await run("signal", job.id, "approval", "yes", code=2)
    await run("signal", job.id, "approval", "NaN", code=2)
    await run("signal", job.id, "", code=2)
    await run("signal", job.id + 1, "approval", code=4)
    assert (await job.info()).unread_signals == []


async def test_replay_keeps_steps_unless_from_the_start(client, run):
    job = await client.enqueue(break_off.bind())
    await work_until(client, job, "dead")
    assert "only one" in await run("replay", job.id, "--from-start", "--only-failed", code=2)
    assert "job ids" in await run("replay", "--all", "--from-start", code=2)
    for flags, charges in [((), 1), (("--from-start",), 2)]:
        await run("replay", job.id, *flags)
        await work_until(client, job, "dead")
        assert runs == ["charge"] * charges


async def test_replay_of_only_the_failed_children(client, run):
    job = await client.enqueue(tree.bind())
    await work_until(client, job, "dead")
    await run("replay", job.id, "--only-failed")
    await work_until(client, job, "dead")
    assert sorted(runs) == ["bad", "bad", "good"]
