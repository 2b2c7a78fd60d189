"""Databases as earlier releases left them open, whole, in this one.

Never edit a file in `formats`. A new schema version gets files of its own.
"""

import contextlib
import sqlite3
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import psycopg
import pytest
import trio

import actors

FORMATS = Path(__file__).parent / "formats"


@dataclass
class Order:
    number: int
    due: date


@actors.task(name="double", rate_limit="100/s", max_concurrent_per_key=2)
async def double(order: Order) -> int:
    return 2 * order.number


async def add_up(base: int, children: actors.Children[int]) -> int:
    return base + sum(await children.results())


@actors.task(name="total", finalize=add_up)
async def total() -> int:
    raise AssertionError("its first phase had already returned")


def load(url, version):
    if url.startswith("postgresql"):
        with psycopg.connect(url) as connection:
            connection.execute((FORMATS / f"postgres-{version}.sql").read_text())
    else:
        with contextlib.closing(sqlite3.connect(url)) as connection:
            connection.executescript((FORMATS / f"sqlite-{version}.sql").read_text())


async def results_of_plain_jobs(client):
    completed = reversed(await client.find(state="completed"))
    return [job.result for job in completed if job.task in ("double", "total")]


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_stored_jobs_in_every_state_are_finished(url, version):
    load(url, version)
    async with actors.open_client(url) as client:
        snapshot = await client.snapshot()
        assert all(snapshot.counts.values())
        assert "paused" in [hold.queue for hold in snapshot.holds if hold.reason == "pause"]
        [dead] = await client.find(state="dead", task="double")
        assert [(error.type, error.message) for error in dead.errors] == [("GiveUp", "no stock")]
        [running] = await client.find(state="running", task="double")
        assert running.progress == actors.Progress(1, 2, "halfway")
        again = double.bind(Order(0, date.max)).options(key="acme", unique_key="six")
        assert (await client.enqueue(again)).duplicate

        assert await client.replay_all(task="double") == 2
        await client.resume(queue="paused")
        schedule = actors.Schedule("yearly", "0 0 1 1 *", again.options(unique_key=None))
        async with actors.open_worker(client, [double, total], lease=0.5, schedules=[schedule]):
            with trio.fail_after(30):
                while len(results := await results_of_plain_jobs(client)) < 11:
                    await trio.sleep(0.01)

        assert results == [2, 4, 6, 8, 138, 18, 20, 10, 12, 14, 0]


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_jobs_that_were_dead_before_the_upgrade_are_in_groups(url, version):
    load(url, version)
    async with actors.open_client(url) as client:
        groups = await client.error_groups()
        assert sum(group.count for group in groups) == (await client.snapshot()).counts["dead"]
        [group] = await client.error_groups(task="double")
        assert (group.type, group.message) == ("GiveUp", "no stock")
        assert group.line.endswith('raise actors.GiveUp("no stock")')
        assert await client.replay_all(error_group=group) == group.count
        assert not await client.error_groups(task="double")
