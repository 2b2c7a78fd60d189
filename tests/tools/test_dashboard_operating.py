"""An operator's keys, and what the screen then says. The terminal itself is tested elsewhere."""

import re
from datetime import timedelta

import pytest
import trio

import actors
from actors.dashboard import terminal
from actors.dashboard.ink import length
from actors.dashboard.session import Dashboard
from actors.dashboard.views import holds
from tests.tools.test_dashboard import HOSTILE, SHOWN, bury

ODD = "[/x]\x1b[2J"
ODD_SHOWN = re.escape(r"[/x]\x1b[2J")
disk = actors.Limit(ODD, max_concurrent=100)


@actors.task(name="copy", queue="files", limits=[disk])
async def copy() -> None:
    await trio.sleep_forever()


@actors.task(name="quick")
async def quick() -> None: ...


@actors.task(name="approve")
async def approve() -> None:
    job = actors.current_job()
    for number in range(40):
        job.logger.info("line %d.", number)
    job.logger.warning(HOSTILE)
    await job.receive(ODD)
    job.logger.info("approved")


class Operator:
    def __init__(self, dashboard):
        self.dashboard = dashboard

    @property
    def text(self):
        lines = self.dashboard.frame()
        assert [length(line) for line in lines] == [80] * 24
        text = "\n".join("".join(piece.text for piece in line) for line in lines)
        assert "\x1b" not in text
        return text

    async def see(self, *patterns):
        with trio.move_on_after(20):
            while not all(re.search(pattern, self.text) for pattern in patterns):
                await trio.sleep(0.25)
            return
        pytest.fail(f"the screen stayed at:\n{self.text}")

    async def type(self, keys, *patterns):
        names = {"\r": "enter", "\x1b": "esc", "\x7f": "backspace", "\x15": "ctrl-u"}
        for key in keys:
            assert self.dashboard.press(names.get(key, key))
        await self.see(*patterns)


@pytest.fixture
def client(virtual):
    return virtual


@pytest.fixture
async def operator(client, nursery, monkeypatch):
    monkeypatch.setattr(terminal, "size", lambda: (80, 24))
    dashboard = Dashboard(client, nursery)
    nursery.start_soon(dashboard.poll)
    return Operator(dashboard)


def test_every_reason_to_hold_has_a_label():
    for reason in actors.HoldReason:
        assert length(holds.badge(actors.Hold(None, "t", None, reason, None, ""))) <= 12


async def test_overriding_a_named_limit_and_resetting_it(autojump_clock, client, operator):
    await client.enqueue_many([*[copy.bind().options(cost={disk: 60})] * 2, quick.bind()])
    async with actors.open_worker(client, [copy, quick], grace=0):
        await operator.see(f"limit {ODD_SHOWN} +■ cap", "files copy ■", "default quick  ")
        await operator.type("2c", "Select a job, a queue or a task to cancel")
        await operator.type("\r", "Pending jobs of task copy", "2 copy +pending")
        await operator.type("\r", "why +It is held by limit")
        await operator.type("L", f"{ODD_SHOWN} +cap 100 .* 60/100 +1 +■ cap", "tasks +copy")
        await operator.type("ocap=0\r", "To start no jobs, pause")
        await operator.type("\x15rat=1\r", "use rate=")
        await operator.type("\x15rate=quick\r", "is not valid")
        await operator.type("\x1550\r", "Set cap 50 on limit")
        await operator.type("n", "o override")
        assert (await client.limits())[0].override is None
        await operator.type("o50\ry", r"\*cap 50 .*■ too costly")
        await operator.type("o1200\x7f\ry", "Now in force .*: cap 120", "120/120")
        await operator.type("u", "End the override")
        await operator.type("y", "override +-", "120/100")


async def test_overriding_one_key_of_a_queue(autojump_clock, client, operator):
    await client.enqueue(quick.bind())
    await operator.see("default quick")
    await operator.type('orate=5/m key="acme inc"\ry', "key 'acme inc': rate 5/m")
    [limit] = await client.limits()
    assert (limit.queue, limit.key, limit.rate) == ("default", "acme inc", "5/m")


async def test_a_waiting_workflow_shows_why_and_its_log_follows(autojump_clock, client, operator):
    job = await client.enqueue(approve.bind().options(tags=[ODD]))
    async with actors.open_worker(client, [approve]):
        await operator.see(f"6 Waiting.*\n approve .* signal {ODD_SHOWN}")
        await operator.type("6\r", "why +It waits for the signal", f"tags +{ODD_SHOWN}")
        await operator.see(f"WARNING {re.escape(SHOWN)}", "receive open")
        await operator.type("3kk", r"line 38\. +\n.*q quit")
        await job.signal(ODD)
        await operator.see("state +completed", "of 42")
        assert "approved" not in operator.text
        await operator.type("j" * 50, "INFO +approved")


async def test_running_a_delayed_job_now_and_cancelling_it(autojump_clock, client, operator):
    job = await client.enqueue(quick.bind().options(delay=3600))
    await operator.type(f"/{job.id}\r", "By id", "x run now")
    await operator.type("\r", "It is delayed until")
    await operator.type("x", "End the delay of job 1")
    await operator.type("y", "state +pending", "waits for a worker")
    await operator.type("xy", "is in no delay")
    await operator.type("cy", "ended by +Cancelled")
    assert "Failed attempts" not in operator.text
    await operator.type("ry", "state +pending", "earlier +Cancelled")


async def test_dead_jobs_show_their_number_and_size(autojump_clock, client, operator):
    await bury(client, *["x" * 100_000] * 3)
    await operator.see(r"5 Dead .* 3 jobs, about 3\d\d kB")


async def test_replaying_an_error_takes_all_that_were_counted_and_no_more(
    autojump_clock, client, operator
):
    await bury(client, *[f"user{n}@example.com" for n in range(300)])
    await operator.type("5", "fail +300 ")
    await operator.type("r", "Replay 300 dead jobs of task fail")
    [late] = await bury(client, "died after the question")
    await operator.type("y", "Replayed 300 of 300 jobs")
    assert [job.id for job in await client.find(state="dead")] == [late.id]


async def test_searching(autojump_clock, client, operator):
    await bury(client, "quota is spent", "other")
    await client.enqueue_many(
        [quick.bind().options(key="quota"), quick.bind().options(tags=["quota", "a=b"])]
    )
    await operator.type("/quota\r", "key quota.*\n.3 ", "tag quota.*\n.4 ", "error quota.*\n.1 ")
    await operator.type("/a=b\r", "tag a=b.*\n.4 ")
    await operator.type('/state=dead error="is spent"\r', "Dead jobs of error is spent.*\n.1 ")
    assert "other" not in operator.text
    await operator.type("/99\r", "No job has the id, key or tag 99")
    await operator.type("/state=daed\r", "The states are")
    await operator.type("\x1b/" + "键" * 200 + "\r", "is not valid", "No job has the id")


async def test_schedules_are_read_only_while_they_show(
    autojump_clock, client, operator, monkeypatch
):
    reads, read = [], client.schedules
    monkeypatch.setattr(client, "schedules", lambda: reads.append(1) or read())
    await client.set_schedule(actors.Schedule(ODD, timedelta(days=1), quick.bind()))
    await operator.see("Queues")
    assert not reads
    await operator.type("S", f"{ODD_SHOWN} +every 1d +quick +never +in ")
    await operator.type("p", "Pause the schedule")
    await operator.type("y", "■ paused")
    await operator.type("xy", "Enqueued job 1")
    await operator.type("u", "Resumed", "never +in ")
    await operator.type("\x1b", "default quick")
    reads.clear()
    await trio.sleep(5)
    assert not reads
