"""A task's own retention replaces the worker's, on every worker."""

import pytest
import trio

import actors
from actors import Retention
from tests.support.waiting import idle, until

NOTHING = Retention(keep=0, min_age=0, dead_max_age=0)
HOUR, DAY = 3600, 86400


def make(name, retention=None, children=()):
    async def function(fails: bool = False) -> None:
        if fails:
            raise actors.GiveUp("no")
        actors.current_job().spawn_children([each.bind() for each in children])

    return actors.task(function, name=name, retention=retention)


async def left(client):
    jobs = await client.find(limit=10_000)
    return sorted(job.task + "!" * (job.state == "dead") for job in jobs)


async def test_each_task_has_its_own_count_also_on_a_worker_that_does_not_know_it(client):
    audit, ping, usual = make("audit", Retention()), make("ping", Retention(2, 0)), make("usual")
    calls = [audit.bind(), ping.bind(), usual.bind()] * 1100
    async with actors.open_worker(client, [audit, usual]):
        await client.enqueue_many([*calls, audit.bind(fails=True), usual.bind(fails=True)])
        async with actors.open_worker(client, [ping], retention=Retention(min_age=DAY)):
            await idle(client)

    async def is_pruned():
        return len(await left(client)) <= 1106

    async with actors.open_worker(client, [], retention=Retention(3, 0, dead_max_age=0)):
        await until(is_pruned)
    assert await left(client) == ["audit"] * 1100 + ["audit!"] + ["ping"] * 2 + ["usual"] * 3


async def test_its_ages_hold_whether_longer_or_shorter(autojump_clock, virtual):
    brief = make("brief", Retention(0, HOUR, dead_max_age=3 * HOUR))
    tasks = [brief, make("usual"), make("long", Retention(0, 7 * DAY))]
    await virtual.enqueue_many(task.bind(fails) for task in tasks for fails in (False, True))
    async with actors.open_worker(virtual, tasks, retention=Retention(0, DAY, dead_max_age=DAY)):
        for time, expected in [
            (0.9 * HOUR, "brief brief! long long! usual usual!"),
            (2.9 * HOUR, "brief! long long! usual usual!"),
            (0.9 * DAY, "long long! usual usual!"),
            (6.9 * DAY, "long long!"),
            (8 * DAY, "long!"),
        ]:
            await trio.sleep_until(time)
            assert await left(virtual) == expected.split()


@pytest.mark.parametrize(
    ("of_root", "of_child", "kept_for"),
    [
        (Retention(0, HOUR), None, HOUR),
        (None, Retention(0, HOUR), DAY),
        (Retention(0, HOUR), Retention(0, 3 * DAY), 3 * DAY),
        (None, Retention(1, HOUR), None),
    ],
)
async def test_a_tree_goes_by_its_root_unless_a_job_in_it_is_to_stay(
    autojump_clock, virtual, of_root, of_child, kept_for
):
    child = make("child", of_child)
    root = make("root", of_root, [child])
    await virtual.enqueue(root.bind())
    async with actors.open_worker(virtual, [root, child], retention=Retention(0, DAY)):
        await trio.sleep(0.9 * (kept_for or 2 * DAY))
        assert await left(virtual) == ["child", "root"]
        await trio.sleep(0.3 * (kept_for or DAY))
        assert await left(virtual) == ([] if kept_for else ["child", "root"])


async def test_the_code_that_starts_last_decides(autojump_clock, virtual):
    before, after = make("work", Retention()), make("work")
    await virtual.enqueue(before.bind())
    for task, expected in [(before, ["work"]), (after, [])]:
        async with actors.open_worker(virtual, [task], retention=NOTHING):
            await trio.sleep(10)
        assert await left(virtual) == expected
