"""The dashboard as a person meets it: another process, in a pseudo-terminal."""

import os
import pty
import re
import signal
import sys
import termios
from contextlib import asynccontextmanager

import pyte
import pytest
import trio

import actors
from actors.dashboard import layout, run_dashboard, views
from actors.dashboard.feed import Feed
from actors.dashboard.ink import length
from actors.ops.figures import number, span
from actors.ops.targets import DeadGroup
from tests.support.proxy import Proxy
from tests.support.waiting import until

HOSTILE = "no file [/x] [link=a]b[/link] \x1b]0;owned\x07\x1b[2J\x9b1m"
SHOWN = r"no file [/x] [link=a]b[/link] \x1b]0;owned\x07\x1b[2J\x9b1m"
TAKEN, GIVEN_BACK = b"\x1b[?1049h", b"\x1b[?1049l"

# An application that embeds the dashboard. SIGUSR1 breaks it from within.
PROGRAM = """
import fcntl, signal, sys, termios, trio, actors
from actors.dashboard import layout, run_dashboard

async def main():
    async with actors.open_client(sys.argv[1]) as client:
        await run_dashboard(client)

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR1, lambda *_: setattr(layout, "frame", None))
trio.run(main)
"""


@actors.task(name="fail", queue="mail", retry=actors.Retry(attempts=1))
async def fail(text: str) -> None:
    raise ValueError(text)


@actors.task(name="part")
async def part() -> None:
    actors.current_job().progress(1, 4, HOSTILE)
    await trio.sleep_forever()


@actors.task(name="whole")
async def whole() -> None:
    actors.current_job().spawn_children([part.bind(), part.bind()])


@actors.task(name="metered", rate_limit="1/h")
async def metered() -> None:
    pass


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


class Terminal:
    def __init__(self, columns, lines):
        self.outer, self.inner = pty.openpty()
        self.screen = pyte.Screen(columns, lines)
        self.stream = pyte.ByteStream(self.screen)
        self.output = b""
        self.modes = termios.tcgetattr(self.inner)
        self.resize(columns, lines)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        termios.tcsetwinsize(self.outer, (lines, columns))

    @property
    def text(self):
        return "\n".join(self.screen.display)

    async def until(self, condition):
        with trio.move_on_after(60):
            while not condition():
                await trio.lowlevel.wait_readable(self.outer)
                data = os.read(self.outer, 1 << 16)
                self.output += data
                self.stream.feed(data)
            return
        pytest.fail(f"the screen stayed at:\n{self.text}")

    async def see(self, *patterns):
        await self.until(lambda: all(re.search(pattern, self.text) for pattern in patterns))

    async def type(self, keys, *patterns):
        os.write(self.outer, keys.encode())
        await self.see(*patterns)

    async def ends_restored(self):
        await self.until(lambda: self.output.count(GIVEN_BACK) == self.output.count(TAKEN))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.until, lambda: False)
            status = await self.process.wait()
            nursery.cancel_scope.cancel()
        assert termios.tcgetattr(self.inner) == self.modes
        # The last of its output may still be unread.
        await self.until(lambda: self.output.rfind(b"\x1b[?25h") > self.output.rfind(b"\x1b[?25l"))
        return status


@asynccontextmanager
async def open_terminal(url, size=(80, 24), program=PROGRAM, **variables):
    terminal = Terminal(*size)
    # COLUMNS is wrong on purpose: the terminal's own size counts.
    plain = {"TERM": "xterm-256color", "NO_COLOR": "", "COLUMNS": "33", "PYTHONIOENCODING": "utf8"}
    terminal.process = await trio.lowlevel.open_process(
        [sys.executable, "-c", program, url],
        **dict.fromkeys(["stdin", "stdout", "stderr"], terminal.inner),
        env=os.environ | plain | variables,
        start_new_session=True,
    )
    try:
        await terminal.see("Workers", "q quit")
        yield terminal
    finally:
        terminal.process.kill()
        with trio.CancelScope(shield=True):
            await terminal.process.wait()
        os.close(terminal.outer)
        os.close(terminal.inner)


async def bury(client, *texts):
    async with actors.open_worker(client, [fail]):
        jobs = await client.enqueue_many(fail.bind(text) for text in texts)
        await client.wait_idle()
    return jobs


async def test_one_screen_shows_the_cluster_at_both_sizes(client, url):
    await bury(client, "order 1 is lost", "order 22 is lost", HOSTILE)
    await client.enqueue_many([whole.bind(), metered.bind(), metered.bind(), fail.bind("later")])
    async with (
        actors.open_worker(client, [whole, part, metered], concurrency=8, grace=0),
        open_terminal(url) as terminal,
    ):
        everything = [
            r"wait p50 +\d.* p99 +\d.* oldest \d",
            r"metered +■ rate .* in \d+m",
            r"fail +■ no worker",
            r"● .* 2/8 .*s( +\d+/\w+ x\d+){4}",
            r"whole .*\n.*├ part .*━━━─+ +25%.*\n.*└ part",
            r"fail +3 .*ValueError: no file \[/x\]",
        ]
        await terminal.see(*everything, r"done +▁")
        terminal.resize(200, 50)
        await terminal.see(*everything[1:], "Throughput", r"╮\n.*\n.*\n╰─{198}╯", r"q quit $")
        await terminal.type("5z", re.escape(SHOWN))
        assert terminal.screen.title == ""
        assert re.search(rb"\x1b\[(\d+;)*31m", terminal.output)
        terminal.resize(32, 3)
        await terminal.type("z", "^ actors")
        await terminal.type("q")
        assert await terminal.ends_restored() == 0


async def test_opening_a_job_and_replaying_it(client, url):
    first, second = await bury(client, HOSTILE, HOSTILE)
    async with open_terminal(url) as terminal:
        await terminal.see("ValueError")
        await terminal.type("5\r", "Dead jobs of error_group", f"{first.id} fail")
        page = f"Job {first.id}", r'"text": "no file \[/x\]', "run 1", r"raise ValueError\(text\)"
        await terminal.type("\x1b[B\r", *page)
        assert terminal.screen.title == ""
        await terminal.type("r", rf"Replay job {first.id} \(fail\)\?")
        await terminal.type("y", "Replayed job", "state +pending")
        await terminal.type("\x7f\x7f", r"fail +1 .*ValueError")
        assert (await second.info()).state == "dead"
        await terminal.type("r", "Replay 1 dead job of task fail")
        await terminal.type("y", "Replayed 1 of 1 job", "No dead jobs")
        await terminal.type("?", "Keys")
        await terminal.type("\x1b", "Queues")
    assert (await client.snapshot()).counts["pending"] == 2


async def test_cancel_asks_first_and_reaches_a_running_tree(client, url):
    job = await client.enqueue(whole.bind())
    async with (
        actors.open_worker(client, [whole, part], grace=0),
        open_terminal(url) as terminal,
    ):
        await terminal.see("└ part .*25%")
        await terminal.type("\t\t\tc", rf"Cancel job {job.id} \(whole\)")
        await terminal.type("n\r", "Children", r"\d part +running")
        assert (await job.info()).state == "waiting"
        await terminal.type("cy", "Cancelled job")
        with pytest.raises(actors.JobCancelled):
            await job.result()


async def test_pause_resume_and_bulk_cancel_without_colour(client, url):
    await client.enqueue_many([fail.bind("a"), fail.bind("b"), metered.bind()])

    async def pauses():
        holds = (await client.snapshot()).holds
        return [(hold.queue, hold.task) for hold in holds if hold.reason == "pause"]

    async with open_terminal(url, (120, 40), NO_COLOR="1") as terminal:
        await terminal.type("jjp", "▌mail", "Paused queue mail", "■ paused")
        assert await pauses() == [("mail", None)]
        await terminal.type("ju", "The pause is on all of queue mail")
        await terminal.type("y", "Resumed queue mail")
        assert await pauses() == []
        await terminal.until(lambda: "paused" not in terminal.text)
        await terminal.type("u", "There was no pause on queue mail, task fail")
        await terminal.type("c", "Cancel ALL unfinished jobs of queue mail, task fail")
        await terminal.type("y", "Cancelled 2 jobs")
        await terminal.type("\r", r"cancelled .*\n.* cancelled")
        await terminal.type("s", "Scheduled jobs", "No such jobs")
        await terminal.type("\x7ft", "Tasks", r"metered.*\n.*└ default")
    assert (await client.snapshot()).counts["pending"] == 1
    codes = b";".join(re.findall(rb"\x1b\[([\d;]*)m", terminal.output))
    assert set(codes.split(b";")) <= {b"0", b"1", b"2", b"7"}


async def test_typing_a_search_and_draining_a_worker(client, url):
    job = await client.enqueue(part.bind().options(tags=["qé"]))
    async with (
        actors.open_worker(client, [part], grace=60) as worker,
        open_terminal(url) as terminal,
    ):
        await terminal.type("/junk\x15qéx\x7f\r", "All jobs of tag qé", f"{job.id} part")
        await terminal.type("\x7f3d", "Drain worker 1")
        await terminal.type("n", "d drain")
        assert not worker.draining
        await terminal.type("dy", "1 worker, 1 draining", "○ draining 1")
        await terminal.type("\r", "status +draining")
        await job.cancel()


@pytest.mark.parametrize("ending", ["ctrl-c", "sigterm", "error"])
async def test_the_terminal_is_always_restored(client, url, ending):
    async with open_terminal(url, PYTHONIOENCODING="ascii") as terminal:
        assert termios.tcgetattr(terminal.inner) != terminal.modes
        if ending == "ctrl-c":
            # Ctrl-Z first: it gives the terminal back, and takes it again on continuing.
            await terminal.type("\x1a")
            await terminal.until(lambda: terminal.output.count(TAKEN) == 2)
            assert terminal.output.count(GIVEN_BACK) == 1
            await terminal.type("\x03")
        else:
            terminal.process.send_signal(signal.SIGTERM if ending == "sigterm" else signal.SIGUSR1)
        status = await terminal.ends_restored()
    assert status == {"ctrl-c": -signal.SIGINT, "sigterm": -signal.SIGTERM, "error": 1}[ending]


async def test_it_outlives_an_outage_and_quits_during_one(cluster, postgres_url):
    with Proxy(cluster.port) as proxy:
        async with (
            actors.open_client(postgres_url) as client,
            open_terminal(proxy.url_for(postgres_url)) as terminal,
        ):
            proxy.refuse()
            proxy.cut()
            await terminal.see("No answer from the database")
            await terminal.type("?", "Keys")
            await client.enqueue(metered.bind())
            proxy.refuse(False)
            await terminal.type("?", "^ actors", "metered")
            proxy.refuse()
            proxy.cut()
            await terminal.type("p", "Working")
            await terminal.type("q")
            assert await terminal.ends_restored() == 0


async def test_piped_output_is_one_whole_plain_snapshot(client, capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    await bury(client, HOSTILE)
    await client.enqueue_many(metered.bind().options(queue=f"q{n}\x1b[2J") for n in range(40))
    await run_dashboard(client)
    text = capsys.readouterr().out
    assert text.count("└ metered") == 40
    assert SHOWN in text and r"q39\x1b[2J" in text
    assert "\x1b" not in text


async def test_the_charts_start_from_the_history(autojump_clock, virtual):
    await bury(virtual, *"abcdef")
    await trio.sleep(120)
    feed = Feed(virtual)
    await feed.read()
    assert list(feed.failed)[-121:] == [6 / 60] * 60 + [0] * 61


async def test_throughput_adds_up_to_the_attempts_made(client):
    async def reported():
        return [worker.failed for worker in (await client.snapshot()).workers] == [20]

    feed = Feed(client)
    await feed.read()
    async with actors.open_worker(client, [fail], lease=15):
        await feed.read()
        await client.enqueue_many(fail.bind("x") for _ in range(20))
        await until(reported)
        await trio.sleep_until(feed.read_at + 1)  # A read that comes sooner is not charted.
        await feed.read()
    assert 0 < max(feed.failed) <= 20 / 0.5
    assert not any(feed.succeeded)


async def test_every_frame_fills_its_terminal_exactly(client):
    await bury(client, "宽字符 🎉" * 50, HOSTILE)
    await client.enqueue(metered.bind().options(queue="队列" * 30))
    feed = Feed(client)
    await feed.read()
    [group] = await client.error_groups()
    await client.set_limit(task=metered, key="键" * 50, max_concurrent=1)
    await client.set_schedule(actors.Schedule("表" * 50, 60, metered.bind()))
    screens = [views.Overview(), views.Help(), views.Limits(), views.Schedules()]
    for view in [*screens, views.view_of(DeadGroup(group.id, group))]:
        await view.read(feed)
        for width in (1, 7, 40, 80, 100, 170, 201):
            for height in (1, 2, 9, 16, 24, 30, 36, 44):
                lines = layout.frame(view, feed, [layout.hints(view, width)], width, height)
                assert [length(line) for line in lines] == [width] * height


def test_figures_fit_their_columns():
    values = [1.07**power for power in range(-150, 480)] + [9999.5, 99_950, 999_500, 0.9995]
    assert max(len(shown(value)) for value in values for shown in (number, span)) == 5


LOGS_AS_IT_DRAWS = """
import logging
from actors.dashboard import layout

def frame(*arguments, draw=layout.frame):
    for number in range(1002):
        logging.getLogger("shop").warning("record %d.", number)
    layout.frame = draw
    return draw(*arguments)

logging.basicConfig()
layout.frame = frame
"""


async def test_log_records_wait_until_the_terminal_is_given_back(client, url):
    async with open_terminal(url, program=LOGS_AS_IT_DRAWS + PROGRAM) as terminal:
        await terminal.type("q", r"record 1001\.")
        assert await terminal.ends_restored() == 0
    before, after = terminal.output.split(GIVEN_BACK)
    assert b"WARNING:shop:" not in before
    assert b"2 earlier records omitted" in after and after.count(b"WARNING:shop:") == 1000


@actors.task(name="flow")
async def flow() -> None:
    job = actors.current_job()
    for page in range(250):
        await job.step(f"page-{page}", trio.lowlevel.checkpoint)
    await job.step(HOSTILE, trio.lowlevel.checkpoint)
    await job.call("label", part.bind())


async def test_a_workflow_shows_its_steps_and_unread_signals(client, url):
    job = await client.enqueue(flow.bind())
    await job.signal(HOSTILE)
    async with actors.open_worker(client, [flow, part], grace=0), open_terminal(url) as terminal:
        await terminal.see(r"flow .* suspended", "└ part")
        assert "children" not in terminal.text
        await terminal.type(
            "4\r",
            r"label +call +open",
            r"no file \[/x\].* step +done",
            r"Unread signals.*\n no file \[/x\].* 1 ",
        )
        await terminal.type("2\x1b[F", "52 more")
        assert b"owned\x07" not in terminal.output
