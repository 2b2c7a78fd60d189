"""Schedules: one job per tick, whoever is running."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
import trio

import actors
from actors import Schedule
from actors.testing import open_test_client
from tests.support.processes import Processes, Record
from tests.support.stage import START
from tests.support.waiting import idle, until

HOUR = 3600


class Ticks(list):
    """The `scheduled_for` of each run of `.task`."""

    def __init__(self):
        @actors.task(name="tick")
        async def tick(label: str = "") -> None:
            self.append(actors.current_job().scheduled_for)

        self.task = tick

    async def serve(self, client, seconds, when, label="", **zone):
        schedule = Schedule("s", when, self.task.bind(label), **zone)
        async with actors.open_worker(client, [self.task], schedules=[schedule]):
            await trio.sleep(seconds)

    def hours(self):
        return [(at - START).total_seconds() / HOUR for at in self]


@pytest.fixture
def ticks():
    return Ticks()


@pytest.mark.parametrize("when", ["0 * * * *", timedelta(hours=1)])
async def test_restarts_keep_the_beat_and_missed_ticks_run_once(
    autojump_clock, virtual, ticks, when
):
    for _ in range(5):
        await ticks.serve(virtual, 0.7 * HOUR, when)
    await trio.sleep(1000 * HOUR)
    await ticks.serve(virtual, HOUR, when)
    assert ticks.hours() == pytest.approx([1, 2, 3, 1003, 1004], abs=1e-4)


@pytest.mark.parametrize(("day", "hours"), [((2027, 3, 28), 23), ((2027, 10, 31), 25)])
async def test_clock_changes(autojump_clock, day, hours):
    zone, hourly, daily = ZoneInfo("Europe/Berlin"), Ticks(), Ticks()
    midnight = datetime(*day, tzinfo=zone)
    for ticks, when, span in (hourly, "30 * * * *", hours), (daily, "0 2 * * *", 48):
        async with open_test_client(midnight) as client:
            await ticks.serve(client, span * HOUR, when, tz=zone.key)
    assert [(at.astimezone(UTC) - midnight).total_seconds() for at in hourly] == [
        (n + 0.5) * HOUR for n in range(hours)
    ]
    assert [(at.astimezone(zone).date() - midnight.date()).days for at in daily] == [0, 1]


async def test_a_changed_schedule_takes_effect_and_a_dropped_one_stops(
    autojump_clock, virtual, ticks
):
    await ticks.serve(virtual, 60, "0 0 1 6 *")
    await ticks.serve(virtual, HOUR, "0 * * * *", "old")
    await ticks.serve(virtual, HOUR, "0 * * * *", "new")
    async with actors.open_worker(virtual, [ticks.task]):
        await trio.sleep(3 * HOUR)
    assert ticks.hours() == [1, 2]
    assert [job.arguments["label"] for job in await virtual.find()] == ["new", "old"]


async def test_two_versions_of_a_schedule_do_not_fight_during_a_deploy(
    autojump_clock, virtual, ticks
):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ticks.serve, virtual, 24.2 * HOUR, "0 * * * *")
        await trio.sleep(60)
        nursery.start_soon(ticks.serve, virtual, 24.2 * HOUR, "30 * * * *")
    assert ticks.hours() == [n + 0.5 for n in range(24)]


async def test_a_schedule_goes_on_when_a_worker_that_changed_it_has_left(
    autojump_clock, virtual, ticks
):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ticks.serve, virtual, 6.5 * HOUR, "0 * * * *")
        await trio.sleep(1.5 * HOUR)
        await ticks.serve(virtual, HOUR, "0 0 1 6 *")
    assert ticks.hours() == [1, 3, 4, 5, 6]


async def test_a_unique_key_keeps_ticks_from_piling_up(autojump_clock, virtual, stage):
    call = stage.task().bind("x").options(unique_key="u", queue="q", priority=3)
    stage.hold("x")
    async with stage.worker(virtual, schedules=[Schedule("s", timedelta(minutes=1), call)]):
        await trio.sleep(630)
        assert [(job.queue, job.priority) for job in await virtual.find()] == [("q", 3)]
        stage.release()
        await trio.sleep(60)
    assert stage.times == pytest.approx([60, 660], abs=1)


@pytest.mark.parametrize(
    ("when", "tz"), [("61 * * * *", "UTC"), ("* * * * *", "Mars/Base"), (timedelta(0), "UTC")]
)
def test_a_bad_schedule_is_refused_by_name(ticks, when, tz):
    with pytest.raises(actors.ConfigError, match="schedule 'nightly'"):
        Schedule("nightly", when, ticks.task.bind(), tz=tz)


@pytest.mark.parametrize(
    ("when", "first"),
    [
        ("@hourly", "2030-01-02T04:00"),
        ("@daily", "2030-01-03T00:00"),
        (" @Midnight", "2030-01-03T00:00"),
        ("@weekly", "2030-01-06T00:00"),
        ("@monthly", "2030-02-01T00:00"),
        ("@yearly", "2031-01-01T00:00"),
        ("@annually", "2031-01-01T00:00"),
        ("15 10 * * * *", "2030-01-02T03:10:15"),
    ],
)
def test_cron_takes_nicknames_and_a_field_of_seconds(ticks, when, first):
    schedule = Schedule("report", when, ticks.task.bind())
    now = datetime.fromisoformat("2030-01-02T03:04Z").timestamp()
    assert schedule.ticks.first_after(now) == datetime.fromisoformat(f"{first}Z").timestamp()


def test_an_unknown_nickname_lists_the_known_ones(ticks):
    with pytest.raises(actors.ConfigError, match=r"@reboot.*@daily"):
        Schedule("report", "@reboot", ticks.task.bind())


def test_a_system_without_time_zones_is_told_what_to_install():
    program = (
        "import sys; sys.modules['tzdata'] = None; import actors, zoneinfo;"
        "zoneinfo.reset_tzpath([]);"
        "actors.Schedule('a', '@daily', actors.task(lambda: 1).bind(), tz='Europe/Oslo')"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install tzdata" in ended.stderr.splitlines()[-1]


async def test_two_schedules_of_one_name_are_refused(autojump_clock, virtual, ticks):
    twins = [Schedule("twin", when, ticks.task.bind()) for when in ("0 * * * *", "5 * * * *")]
    with pytest.raises(actors.ConfigError, match="twin"):
        async with actors.open_worker(virtual, [ticks.task], schedules=twins):
            pass


@actors.task
async def note_tick(record: Record) -> None:
    record.note("tick", actors.current_job().scheduled_for.timestamp())


async def serve_ticks(url, record):
    schedule = Schedule("s", timedelta(milliseconds=20), note_tick.bind(record))
    async with actors.open_client(url) as client:
        options = {"schedules": [schedule], "retention": actors.Retention(0, 0)}
        async with actors.open_worker(client, [note_tick], **options):
            record.note("up")
            await record.wait("stop")


async def test_two_workers_make_one_job_per_tick_with_nothing_retained(url, client, tmp_path):
    record = Record(tmp_path / "record")
    with Processes() as processes:
        workers = [processes.run(serve_ticks, url, record) for _ in range(2)]
        await record.wait("up", 2)
        await record.wait("tick", len(record.notes("tick")) + 30)
        record.note("stop")
        await until(lambda: [worker.exitcode for worker in workers] == [0, 0])
    async with actors.open_worker(client, [note_tick]):
        await idle(client)
    beats = [(b - a) / 0.02 for a, b in pairwise(sorted(record.values("tick")))]
    assert all(round(beat) >= 1 and abs(beat - round(beat)) < 0.01 for beat in beats), beats
