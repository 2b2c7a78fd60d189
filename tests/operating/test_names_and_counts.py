"""Mistyped names are pointed out, and many jobs can be counted or hastened at once."""

import json
import sys

import pytest
import trio
from click.testing import CliRunner

import actors
from actors.cli import main
from tests.support.waiting import until

ODD = "[/x]\x1b[2J"
SEND = f"{__name__}:send"


@actors.task(name="shop.mailing.tasks.send", queue="mail", retry=actors.Retry(base=1e6, cap=1e6))
async def send(error: str = "") -> None:
    if error:
        raise ConnectionError(error)


@actors.task
async def approve() -> None:
    await actors.current_job().receive_any(["yes", "no"])


@pytest.fixture
def run(url, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def run(*arguments, code=0):
        done = await trio.to_thread.run_sync(
            lambda: CliRunner().invoke(main, list(map(str, arguments)), env={"ACTORS_DB": url})
        )
        assert done.exit_code == code, done.output
        assert "\x1b" not in done.output
        return done

    return run


async def reach(client, state, count):
    async def is_so():
        return (await client.snapshot()).counts[state] == count

    await until(is_so)


async def test_a_pause_before_any_job_warns_and_holds(client, caplog):
    await client.pause(queue="mail")
    assert caplog.messages == [
        "the pause holds nothing yet, since no job or worker has the queue 'mail'"
    ]
    job = await client.enqueue(send.bind().options(key="acme"))
    assert "the pause of queue 'mail'" in await job.why()
    caplog.clear()
    await client.pause(queue="mail", task=send.name, key="acme")
    await client.pause(task=approve)
    assert caplog.messages == []


async def test_each_command_points_out_a_mistyped_name(client, run):
    await client.enqueue(send.bind().options(key="acme"))
    queue, task = "did you mean 'mail'?", f"did you mean {send.name!r}?"
    for command, remark in {
        "pause --queue mial": queue,
        "pause --task send": task,
        "pause --key acem": "no job has the key 'acem'",
        "resume --queue mali": queue,
        "run-now --task send": task,
        "jobs --count-by key --queue mial": queue,
        "limits set --queue mail --key acem --rate 1/s": "no job has the key 'acem'",
        f"schedules set s 1h {SEND} --queue mial": queue,
        f"enqueue {SEND} --queue mial": queue,
    }.items():
        assert (await run(*command.split())).stderr.count(remark) == 1, command
    assert task in (await run("limits", "set", "--task", "send", "--rate", "1/s", code=2)).stderr
    assert "Note" not in (await run("enqueue", SEND, "--queue", "mail-bulk")).stderr
    assert (await run("pause", "--queue", "mail", "--key", "acme")).stderr == ""


async def test_a_worker_points_out_a_mistyped_queue(client, caplog):
    async with actors.open_worker(client, [send], queues=["mial", "reports"]):
        assert caplog.messages == ["no task here has the queue 'mial'; did you mean 'mail'?"]


async def test_a_signal_that_the_job_does_not_wait_for_is_pointed_out(client, run):
    job = await client.enqueue(approve.bind())
    async with actors.open_worker(client, [approve]):
        await reach(client, "waiting", 1)
    assert "the job waits for 'no, yes'" in (await run("signal", job.id, "yse")).stderr
    assert (await run("signal", job.id, "yes")).stderr == ""


async def test_failures_are_counted_and_only_their_backoff_is_ended(client, run):
    await client.enqueue_many(send.bind(f"{ODD} port {n}").options(key=ODD) for n in range(3))
    reminder = await client.enqueue(send.bind().options(key="acme", delay=3600))
    async with actors.open_worker(client, [send]):
        await reach(client, "scheduled", 4)
    by_key = await run("jobs", "--count-by", "key", "--limit", 1)
    assert by_key.stdout.split() == ["JOBS", "KEY", "3", r"[/x]\x1b[2J"]
    assert by_key.stderr.startswith("4 jobs in all, in 2 groups")
    assert json.loads((await run("jobs", "--count-by", "error", "--json")).stdout) == [
        {"error": f"ConnectionError: {ODD} port 2", "jobs": 3},
        {"error": None, "jobs": 1},
    ]
    await run("run-now", code=2)
    assert "3 jobs" in (await run("run-now", "--error", "ConnectionError")).stdout
    assert [job.id for job in await client.find(state="scheduled")] == [reminder.id]
    assert await client.run_all_now(task=send) == 1
