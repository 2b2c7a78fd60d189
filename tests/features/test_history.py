"""The history of attempts: what it counts, how true its times are, and how long it is kept."""

import json
import math
import random
from datetime import UTC, datetime, timedelta

import pytest
import trio

import actors
from actors.model.periods import BOUNDS, Histogram, Tally
from actors.store.history import periods
from actors.store.history.periods import DAY, HOUR, MINUTE, Place
from tests.support.stage import ONCE, START
from tests.support.waiting import until


@actors.task(queue="slow")
async def nap(seconds: float) -> None:
    await trio.sleep(seconds)


@actors.task(retry=actors.Retry(attempts=2, base=0))
async def fail() -> None:
    raise ValueError("no")


@actors.task(retry=ONCE)
async def parent() -> None:
    actors.current_job().spawn_children([fail.bind()])


@actors.batch_task(size=10, max_wait=0)
async def several(numbers: list[int]) -> None: ...


TASKS = [nap, fail, parent, several]


async def totals(client, since=timedelta(minutes=5), **options):
    found = await client.history(since, **options)
    return tuple(sum(getattr(x, name) for x in found) for name in ("succeeded", "failed", "dead"))


async def count_rows(client, table):
    def count(tx):
        return (yield f"SELECT count(*) FROM {table}", {})[0][0]

    return await client._store.read(count)


async def test_it_covers_all_workers_and_outlives_them_and_their_jobs(url):
    async with actors.open_client(url) as client:
        async with actors.open_worker(client, TASKS), actors.open_worker(client, TASKS):
            await client.enqueue_many([*(nap.bind(0) for _ in range(30)), fail.bind()])
            await client.enqueue_many([parent.bind(), *map(several.bind, range(7))])
            await client.wait_idle()
        await client.purge()
    async with actors.open_client(url) as client:
        for _ in ("as news", "folded"):
            assert await totals(client) == (38, 4, 3)
            assert await totals(client, step=timedelta(days=1)) == (38, 4, 3)
            assert await totals(client, queue="slow") == (30, 0, 0)
            assert await totals(client, task=fail) == (0, 4, 2)
            assert await totals(client, task=parent.name, queue="default") == (1, 0, 1)
            assert await totals(client, task=fail, queue="slow") == (0, 0, 0)
            by_lane = await client._store.read(periods.read_totals)
            assert by_lane["slow", nap.name].runs.count_up_to(math.inf) == 30
            await client._store.write(periods.fold)
            assert not await count_rows(client, "actors_history_news")


async def test_another_process_sees_a_running_workers_attempts(client, url):
    async with actors.open_worker(client, TASKS), actors.open_client(url) as other:
        await client.enqueue(nap.bind(0))

        async def is_seen():
            return await totals(other) == (1, 0, 0)

        await until(is_seen)


async def test_each_attempt_counts_in_the_minute_that_it_ends(autojump_clock, virtual):
    await virtual.enqueue_many(nap.bind(90) for _ in range(3))
    await trio.sleep(10)
    async with actors.open_worker(virtual, TASKS):
        await virtual.wait_idle()
        empty, busy = await virtual.history(START)
    assert empty == actors.Period(START, 0, 0, 0, None, None)
    assert (busy.start, busy.succeeded) == (START + timedelta(minutes=1), 3)
    assert busy.wait_time.p50 == pytest.approx(10, rel=0.1)
    assert busy.run_time.p99 == pytest.approx(90, rel=0.1)
    assert await virtual.history(START, until=busy.start) == [empty]


async def test_minutes_are_kept_for_two_days_and_hours_for_ninety(autojump_clock, virtual):
    async def fold_after(days):
        await trio.sleep(days * DAY)
        await virtual._store.write(periods.fold)
        return await count_rows(virtual, "actors_history")

    place = Place(int(START.timestamp()), "default", "work")
    await virtual._store.write(periods.store, {place: Tally(succeeded=5)})
    assert await fold_after(2) == 9  # Of the task, its queue and all; by minute, hour and ever.
    assert len(await virtual.history(timedelta(days=2))) == 2 * DAY // MINUTE + 1
    assert await totals(virtual, START) == (5, 0, 0)
    assert await fold_after(88) == 6
    assert len(await virtual.history(START)) == 90 * DAY // HOUR + 1
    assert await totals(virtual, datetime(1970, 1, 1, tzinfo=UTC)) == (5, 0, 0)
    with pytest.raises(actors.ConfigError, match="by the minute for two days"):
        await virtual.history(START, step=600)
    assert await fold_after(2) == 3


async def test_workers_fold_the_news(autojump_clock, virtual):
    async with actors.open_worker(virtual, TASKS):
        await virtual.enqueue(fail.bind())
        await trio.sleep(3 * HOUR)
        assert not await count_rows(virtual, "actors_history_news")
        assert await totals(virtual, START) == (0, 2, 1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"since": datetime(2030, 1, 1)}, "aware datetime"),
        ({"since": START, "step": 90}, "whole minutes"),
        ({"since": START, "step": 0}, "more than zero"),
        ({"since": START, "until": START + timedelta(days=30)}, "at most 10,000"),
    ],
)
async def test_bad_arguments(autojump_clock, virtual, options, complaint):
    with pytest.raises(actors.ConfigError, match=complaint):
        await virtual.history(**options)


@pytest.mark.parametrize("seed", range(20))
def test_percentiles_are_within_a_tenth_however_they_are_added_up(seed):
    chance = random.Random(seed)
    middle, spread = chance.uniform(-6, 8), chance.uniform(0, 2)
    parts = [
        [chance.lognormvariate(middle, spread) for _ in range(chance.randint(1, 300))]
        for _ in range(chance.randint(1, 5))
    ]
    total = Tally()
    for part in parts:
        total.add(Tally.from_stored(*Tally(runs=Histogram.of(part)).as_stored()))
    ordered = sorted(each for part in parts for each in part)
    found = total.runs.percentiles()
    assert found.p50 == pytest.approx(ordered[math.ceil(len(ordered) * 0.5) - 1], rel=0.07)
    assert found.p99 == pytest.approx(ordered[math.ceil(len(ordered) * 0.99) - 1], rel=0.07)
    assert total.runs.total == pytest.approx(sum(ordered))


def test_the_stored_form_of_a_histogram():
    stored = Tally(runs=Histogram.of([-1, 0, 0.25, 1, 1e12])).as_stored()
    assert json.loads(stored[3]) == [[[], [], 0], [[0, 136, 151, 375], [2, 1, 1, 1], 1e12 + 1.25]]
    assert (BOUNDS[136], BOUNDS[151]) == (0.25, 1)
