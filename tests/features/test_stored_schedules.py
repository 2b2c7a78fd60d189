"""Stored schedules, and steering those in code."""

from datetime import timedelta
from itertools import pairwise

import pytest
import trio

import actors
from actors import Schedule
from tests.support.connections import sql
from tests.support.stage import START, canary
from tests.support.waiting import until

HOUR = 3600


@pytest.fixture
def work(stage):
    return stage.task()


def at(hours):
    return START + timedelta(hours=hours)


async def ticks(client):
    """The label and hour of each job, oldest first."""
    return [
        (job.arguments["label"], round((job.run_at - START).total_seconds() / HOUR, 3))
        for job in reversed(await client.find())
    ]


async def test_workers_that_lack_the_task_make_one_job_per_tick(autojump_clock, virtual, work):
    call = work.bind("x").options(queue="q", priority=3, key="k", headers={"a": "b"}, timeout=5)
    async with actors.open_worker(virtual, [canary]), actors.open_worker(virtual, [canary]):
        await trio.sleep(0.5 * HOUR)
        await virtual.set_schedule(Schedule("s", "0 * * * *", call, tz="Europe/Oslo"))
        await trio.sleep(3 * HOUR)
    assert await ticks(virtual) == [("x", 1), ("x", 2), ("x", 3)]
    last = await actors.testing.assert_enqueued(virtual, call)
    assert await virtual.schedules() == [
        actors.ScheduleInfo(
            *("s", "0 * * * *", "Europe/Oslo", "work", "q", {"label": "x"}),
            stored=True,
            in_code=False,
            paused=False,
            last_at=at(3),
            last_job_id=last.id,
            next_at=at(4),
        )
    ]


async def test_setting_it_again_keeps_the_beat_unless_that_changes(
    autojump_clock, virtual, stage, work
):
    async with stage.worker(virtual):
        for label, hours in ("a", 1), ("b", 1), ("c", 1), ("d", 0.5):
            await virtual.set_schedule(Schedule("s", timedelta(hours=hours), work.bind(label)))
            await trio.sleep(0.7 * HOUR)
        await virtual.delete_schedule("s")
        await trio.sleep(5 * HOUR)
    assert await ticks(virtual) == [("b", 1), ("c", 2), ("d", 2.6)]
    assert await virtual.schedules() == []


@pytest.mark.parametrize("stored", [True, False])
async def test_a_pause_survives_deploys_and_its_ticks_are_skipped(
    autojump_clock, virtual, stage, work, stored
):
    async def deploy(label, when):
        schedule = Schedule("s", when, work.bind(label))
        if stored:
            await virtual.set_schedule(schedule)
        return stage.worker(virtual, schedules=[] if stored else [schedule])

    async with await deploy("old", "0 * * * *"):
        await trio.sleep(1.5 * HOUR)
        assert [await virtual.pause_schedule("s") for _ in range(2)] == [True, False]
        await trio.sleep(2 * HOUR)
    async with await deploy("new", HOUR):
        await trio.sleep(10.2 * HOUR)
        [info] = await virtual.schedules()
        assert (info.paused, info.next_at, info.last_at) == (True, None, at(1))
        assert await (await virtual.run_schedule("s")).result() == "new"
        assert [await virtual.resume_schedule("s") for _ in range(2)] == [True, False]
        await trio.sleep(2 * HOUR)
    assert await ticks(virtual) == [("old", 1), ("new", 13.7), ("new", 14.5), ("new", 15.5)]


async def test_a_stored_schedule_beats_the_code_until_it_is_deleted(
    autojump_clock, virtual, stage, work
):
    coded = [Schedule("s", "0 * * * *", work.bind("coded"))]
    async with stage.worker(virtual, schedules=coded):
        await virtual.set_schedule(Schedule("s", "30 * * * *", work.bind("stored")))
        await trio.sleep(1.2 * HOUR)
    async with stage.worker(virtual, schedules=coded):
        await trio.sleep(HOUR)
        [info] = await virtual.schedules()
        assert (info.stored, info.in_code, info.when) == (True, True, "30 * * * *")
        await virtual.delete_schedule("s")
        [info] = await virtual.schedules()
        assert (info.stored, info.arguments, info.next_at) == (False, {"label": "coded"}, at(3))
        with pytest.raises(actors.ConfigError, match="in the code of a running worker"):
            await virtual.delete_schedule("s")
        await trio.sleep(HOUR)
    assert await ticks(virtual) == [("stored", 0.5), ("stored", 1.5), ("coded", 3)]
    [info] = await virtual.schedules()
    assert (info.in_code, info.next_at) == (False, None)
    await virtual.delete_schedule("s")
    assert await virtual.schedules() == []


async def test_more_schedules_than_a_batch_all_tick(autojump_clock, virtual, stage, work):
    for number in range(250):
        await virtual.set_schedule(Schedule(f"s{number}", "@hourly", work.bind(str(number))))
    async with stage.worker(virtual):
        await trio.sleep(1.5 * HOUR)
    assert sorted(map(int, stage.started)) == list(range(250))


@pytest.mark.parametrize("verb", ["pause", "resume", "run", "delete"])
async def test_a_mistyped_name_gets_the_nearest(autojump_clock, virtual, work, verb):
    act = getattr(virtual, f"{verb}_schedule")
    with pytest.raises(actors.ConfigError, match="there are no schedules"):
        await act("nigthly")
    await virtual.set_schedule(Schedule("nightly", "@daily", work.bind("x")))
    with pytest.raises(actors.ConfigError, match="did you mean 'nightly'"):
        await act("nigthly")
    with pytest.raises(actors.ConfigError, match="NUL"):
        await act("a\0")


async def test_what_is_no_schedule_is_refused(autojump_clock, virtual, stage):
    with pytest.raises(actors.ConfigError, match=r"actors\.Schedule"):
        await virtual.set_schedule("nightly")
    with pytest.raises(actors.ConfigError, match="key"):
        keyed = stage.task(max_concurrent_per_key=1)
        await virtual.set_schedule(Schedule("s", "@daily", keyed.bind("x")))


async def test_two_clients_tick_once_and_a_broken_schedule_stops_no_other(
    url, client, stage, work, caplog
):
    await client.set_schedule(Schedule("broken", "* * * * * *", work.bind("broken"), "Asia/Tokyo"))
    sql(url, "UPDATE actors_schedules SET stored = replace(stored, 'Asia', 'Mars')")
    sql(url, "UPDATE actors_schedules SET next_at = 0")
    coded = [Schedule("coded", "@yearly", work.bind("coded"))]
    async with (
        actors.open_client(url) as other,
        stage.worker(client, schedules=coded),
        stage.worker(other),
    ):
        await client.set_schedule(Schedule("s", 0.02, work.bind("x")))
        await until(lambda: len(stage.started) >= 15)
        assert await other.pause_schedule("s") and await other.resume_schedule("s")
        await other.delete_schedule("s")
        assert await (await other.run_schedule("coded")).result() == "coded"
        assert [each.name for each in await other.schedules()] == ["broken", "coded"]
    times = sorted(x.run_at for x in await client.find() if x.arguments == {"label": "x"})
    beats = [(b - a).total_seconds() / 0.02 for a, b in pairwise(times)]
    assert all(round(beat) >= 1 and abs(beat - round(beat)) < 0.01 for beat in beats), beats
    assert caplog.text.count("schedule broken cannot tick") == 2  # Once by each worker.


async def test_a_schedule_of_which_only_the_place_is_stored_keeps_it(url, client, work):
    sql(url, "INSERT INTO actors_schedules (name, ticks, next_at) VALUES ('s', 'every 9.0 s', 4e9)")
    assert await client.schedules() == []
    async with actors.open_worker(client, [work], schedules=[Schedule("s", 9, work.bind("x"))]):
        [info] = await until(client.schedules)
    assert info.next_at.timestamp() == 4e9


def test_the_blocking_client_runs_one_and_gives_its_own_kind_of_job(sqlite_url, work):
    with actors.blocking.open_client(sqlite_url, headers=lambda: {"trace": "1"}) as client:
        client.set_schedule(Schedule("s", "@daily", work.bind("x").options(unique_key="u")))
        first, second = client.run_schedule("s"), client.run_schedule("s")
        assert (first.info().task, second.id, second.duplicate) == ("work", first.id, True)
    assert sql(sqlite_url, "SELECT headers FROM actors_jobs")[0][0].count("trace") == 1
