"""Dead jobs are grouped by cause, and a group's count is exactly what its filter selects."""

import ipaddress
import random
from collections import Counter

import pytest
import trio

import actors
from actors.model import causes, history
from actors.store.history import deaths
from actors.store.schema.version_3.history import raising_line
from tests.support.long import seeds
from tests.support.stage import ONCE


def break_in(way, text):
    if way == "here":
        raise ValueError(f"{text} is lost")
    if way == "there":
        raise ValueError(f"{text} was not found")
    if way == "library":
        ipaddress.ip_address(text)
    if way == "chained":
        try:
            {}[text]
        except KeyError as error:
            raise RuntimeError(text) from error


LINES = {
    "here": 'raise ValueError(f"{text} is lost")',
    "there": 'raise ValueError(f"{text} was not found")',
    "library": "ipaddress.ip_address(text)",
    "chained": "raise RuntimeError(text) from error",
}
QUOTED_TRACEBACK = 'remote said:\n  File "/srv/other.py", line 3, in f\n    explode()\n'


@actors.task(retry=ONCE)
async def work(way: str, text: str = "") -> None:
    break_in(way, text)


@actors.task(retry=ONCE)
async def in_nursery(way: str, text: str) -> None:
    async def child():
        break_in(way, text)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(child)


@actors.task(retry=ONCE)
def in_thread(way: str, text: str) -> None:
    break_in(way, text)


@actors.task(retry=ONCE, runs_in="asyncio")
async def in_asyncio(way: str, text: str) -> None:
    break_in(way, text)


@actors.task(retry=ONCE, runs_in="process")
def in_process(way: str, text: str) -> None:
    break_in(way, text)


async def clean_up(_) -> None:
    raise OSError("the clean-up failed too")


@actors.task(retry=ONCE, abort=clean_up)
async def parent() -> None:
    actors.current_job().spawn_children([work.bind("here")])


async def drain(client, calls, tasks=(work, parent)):
    async with actors.open_worker(client, tasks):
        jobs = await client.enqueue_many(calls)
        await client.wait_idle()
    return jobs


@pytest.mark.parametrize("task", [work, in_nursery, in_thread, in_asyncio, in_process])
async def test_the_cause_is_the_users_line_wherever_the_handler_runs(sqlite_url, task):
    texts = ["ann@example.com", QUOTED_TRACEBACK]
    async with actors.open_client(sqlite_url) as client:
        await drain(client, [task.bind(way, text) for way in LINES for text in texts], [task])
        groups = await client.error_groups()
        assert {group.line: group.count for group in groups} == dict.fromkeys(LINES.values(), 2)
        # An upgrade has only the text, and must put older jobs in the same groups.
        for job in await client.find():
            [error] = job.errors
            if not (task in (in_nursery, in_process) and "\n" in job.arguments["text"]):
                assert raising_line(error.traceback, error.message) == error.line


def test_a_program_that_is_installed_among_its_libraries(monkeypatch):
    monkeypatch.setattr(causes, "library_paths", lambda: ("",))
    with pytest.raises(ValueError, match="IPv4") as caught:
        break_in("library", "x")
    assert history.describe(caught.value).line == LINES["library"]


async def test_a_group_is_exactly_what_its_filter_selects(client):
    calls = [work.bind("here", f"user{n}@example.com") for n in range(1200)]
    jobs = await drain(client, [*calls, work.bind("there").options(queue="other")])
    [late] = await drain(client, [work.bind("here", "last").options(queue="other")])
    large, small = await client.error_groups()
    assert (large.task, large.type, large.message) == (work.name, "ValueError", "last is lost")
    assert (large.count, small.count) == (1201, 1)
    assert large.first_at < large.last_at == (await late.info()).finished_at
    assert [x.count for x in await client.error_groups(queue="other")] == [1, 1]
    assert not await client.error_groups(task=parent)

    assert [job.id for job in await client.find(error_group=small)] == [jobs[-1].id]
    assert not await client.find(error_group=small.id, state="completed")
    assert await client.purge(error_group=large, queue="other") == 1
    assert await client.replay_all(error_group=large.id) == 1200
    assert await client.error_groups() == [small]
    with pytest.raises(actors.ConfigError, match="ErrorGroup or its id"):
        await client.find(error_group="ValueError")


async def test_a_failed_abort_function_is_not_the_cause(client):
    await drain(client, [parent.bind()])
    [group] = await client.error_groups(task=parent)
    assert (group.type, group.line, group.count) == ("ChildFailed", "", 1)


@pytest.mark.parametrize("seed", seeds(10, quick=1))
async def test_counts_follow_any_deaths_replays_and_purges(client, seed):
    chance = random.Random(seed)
    async with actors.open_worker(client, [work, parent]):
        for _ in range(8):
            calls = [work.bind(chance.choice([*LINES, "fine"]), "x") for _ in range(10)]
            calls = [call.options(queue=chance.choice("ab")) for call in [*calls, parent.bind()]]
            await client.enqueue_many(calls)
            await chance.choice([client.replay_all, client.purge])(queue=chance.choice("ab"))
            await client.wait_idle()
            if chance.random() < 0.5:
                await client._store.write(deaths.fold_counts)
            ends = [
                (job.task, next(x for x in reversed(job.errors) if x.phase != "abort"))
                for job in await client.find(state="dead", limit=1000)
            ]
            groups = await client.error_groups()
            assert {(x.task, x.type, x.line): x.count for x in groups} == Counter(
                (task, error.type, error.line) for task, error in ends
            )
