"""The workflows in the files of versions 2 and 3, each caught at another point, are finished."""

import os
import sys

import pytest
import trio

import actors
from tests.compat import branching_flows, finished_calls
from tests.compat.release import released
from tests.compat.test_formats import Order, load
from tests.support.waiting import result


def charge(number: int) -> Order:
    raise AssertionError("its result is stored")


@actors.task(name="label", queue="labels")
async def label(number: int) -> str:
    return f"label {number}"


@actors.task(name="flow", queue="flows")
async def flow(number: int) -> str:
    job = actors.current_job()
    order = await job.step("charge", charge, number)
    try:
        answer = await job.receive("approval", str, timeout=3600 if number == 5 else None)
    except TimeoutError:
        answer = "late"
    await job.sleep("pause", 3600 if number == 2 else 0)
    labels = await job.call_many("labels", [label.bind(number), label.bind(-number)])
    return f"{order.due:%d %b}, {answer}, {', '.join(labels)}"


@pytest.mark.parametrize("version", [2, 3])
async def test_stored_workflows_are_finished(url, version):
    load(url, version)
    async with actors.open_client(url) as client:
        found = {job.arguments["number"]: job for job in await client.find(task="flow")}
        assert {n: (job.state, job.steps[-1].kind) for n, job in found.items()} == {
            1: ("waiting", "receive"),
            2: ("waiting", "sleep"),
            3: ("waiting", "call"),  # One of its two children has completed.
            4: ("running", "step"),  # Its worker is gone, and its signal unread.
            5: ("waiting", "receive"),  # Its timeout has passed.
            6: ("dead", "call"),  # Of a child's failure.
        }
        jobs = {number: client.job(job.id) for number, job in sorted(found.items())}
        assert not await jobs[2].signal("approval", "again", unique_key="taken")
        assert await jobs[1].signal("approval", "now")
        assert await jobs[6].replay()
        async with actors.open_worker(client, [flow, label], lease=0.5):
            assert [await result(job) for job in jobs.values()] == [
                "01 Jan, now, label 1, label -1",
                "02 Jan, yes, label 2, label -2",
                "03 Jan, yes, stored 3, label -3",
                "04 Jan, unread, label 4, label -4",
                "05 Jan, late, label 5, label -5",
                "06 Jan, yes, stored 6, label -6",
            ]


async def run_on_last_release(module, folder, *arguments):
    released("0.2.0", "actors").extractall(folder / "release")
    environment = os.environ | {"PYTHONPATH": str(folder / "release")}
    await trio.run_process([sys.executable, "-P", module.__file__, *arguments], env=environment)


async def test_calls_values_and_schedules_of_the_last_release_read_as_before(url, tmp_path):
    await run_on_last_release(finished_calls, tmp_path, url)
    tasks, plain = [finished_calls.echo, finished_calls.flow], finished_calls.LOOKS_MARKED
    async with actors.open_client(url) as client, actors.open_worker(client, tasks):
        await client.job(1).signal("go", "sent")
        assert await result(client.job(1)) == [plain, plain, [1, 2], "failed", "sent", plain]
        tick = await client.run_schedule("hourly")
        assert await result(tick) == plain
        info = await tick.info()
        assert (info.tags, info.headers, info.key, info.priority) == (["acme"], {"a": "b"}, "k", 3)


async def test_branches_that_the_last_release_left_in_mid_flight_are_finished(url, tmp_path):
    notes = tmp_path / "notes"
    await run_on_last_release(branching_flows, tmp_path, url, notes)
    before = notes.read_text().splitlines()

    tasks = [*branching_flows.FLOWS, branching_flows.part]
    async with actors.open_client(url) as client, actors.open_worker(client, tasks):
        in_a_nursery, races, fallback = map(client.job, (1, 2, 3))
        for job, signal in ((in_a_nursery, "go"), (races, "no"), (fallback, "go")):
            await job.signal(signal, "sent")
        assert await result(in_a_nursery) == ["sent", -7]
        assert await result(races) == ["0 no", "1 yes", "2 no"]
        assert await result(fallback) == "invoiced"
    # The step whose error was not stored runs once more, and no other does.
    assert sorted(notes.read_text().splitlines()[len(before) :]) == [
        *("2 no", "after 0", "after 1", "declined")
    ]
