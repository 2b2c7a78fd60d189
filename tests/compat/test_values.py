"""The values that one release stores and another reads."""

import json
import os
import socket
import time
from unittest.mock import ANY

import pytest
import trio

import actors
from tests.support.connections import sql
from tests.support.stage import ONCE
from tests.support.waiting import reaches, result, until

NO_LIMITS = {"rate": None, "cap": 0, "budget": None, "breaker": None}


def in_seconds(seconds):
    """Instants are seconds since 1970. The margin allows for a slow machine."""
    return pytest.approx(time.time() + seconds, abs=60)


def stored(url, column, table, where="true"):
    """The JSON in a column of the one row that has any, or None if there is no such row yet."""
    rows = sql(url, f"SELECT {column} FROM {table} WHERE {column} IS NOT NULL AND {where}")
    assert len(rows) <= 1
    return json.loads(rows[0][0]) if rows else None


async def test_a_job(client, url):
    @actors.task(name="greet", queue="mail")
    async def greet(name: str, times: int) -> dict[str, int]:
        return {name: times}

    call = greet.bind("Zoë", 2).options(
        priority=5, key="acme", unique_key="once", timeout=9, headers={"trace": "1"}
    )
    job = await client.enqueue(call)
    assert sql(
        url,
        "SELECT state, queue, task, key, unique_key, rank, timeout, phase, run_at, arguments"
        " FROM actors_jobs",
    ) == [
        (
            *("pending", "mail", "greet", "acme", "once", -5, 9.0, 0, in_seconds(0)),
            '{"name":"Zo\\u00eb","times":2}',
        )
    ]
    assert stored(url, "headers", "actors_jobs") == {"trace": "1"}
    async with actors.open_worker(client, [greet]):
        await result(job)
    assert sql(url, "SELECT state, result, token FROM actors_jobs") == [
        ("completed", '{"Zo\\u00eb":2}', None)
    ]


async def test_policies(client, url, stage):
    stage.task(
        rate_limit=actors.Rate("100/m", burst=3),
        rate_limit_per_key="2/s",
        max_concurrent=7,
        max_concurrent_per_key=4,
        retry_budget="10/h",
        breaker=actors.Breaker(failures=6, window=50, cooldown=20, probes=2),
    )
    mail = actors.QueuePolicy(max_concurrent=9, order="lifo", weight=3)
    async with stage.worker(client, queue_policies={"mail": mail}):
        of_task = stored(url, "policy", "actors_limits", "(queue, task, key) = ('', 'work', '')")
        of_queue = stored(url, "policy", "actors_limits", "(queue, task, key) = ('mail', '', '')")
    assert of_task == {
        "limits": {
            "rate": {"text": "100/m", "burst": 3, "count": 100.0, "period": 60.0},
            "cap": 7,
            "budget": {"text": "10/h", "burst": 0, "count": 10.0, "period": 3600.0},
            "breaker": {"failures": 6, "window": 50, "cooldown": 20, "probes": 2, "per_key": False},
        },
        "per_key": NO_LIMITS
        | {"rate": {"text": "2/s", "burst": 0, "count": 2.0, "period": 1.0}, "cap": 4},
        "lifo": False,
        "weight": 1,
    }
    assert of_queue == {
        "limits": NO_LIMITS | {"cap": 9},
        "per_key": NO_LIMITS,
        "lifo": True,
        "weight": 3,
    }


async def test_the_usage_of_limits(client, url, stage):
    work = stage.task(rate_limit="1/h", retry_budget="2/d", breaker=actors.Breaker(failures=2))
    stage.fail("job", error=actors.RetryAfter(1800, pause="task"))
    async with stage.worker(client):
        await reaches(await client.enqueue(work.bind("job")), "scheduled")
    assert stored(url, "usage", "actors_limits", "task = 'work'") == [
        in_seconds(1800),  # Held until.
        in_seconds(3600),  # The rate is full again.
        in_seconds(0),  # The last start.
        in_seconds(43200),  # The retry budget is full again.
        [in_seconds(0)],  # The failures that count toward the breaker.
        0.0,  # The breaker is open until.
        [],  # The jobs that probe it.
    ]


async def test_the_usage_of_an_open_breaker(client, url, stage):
    work = stage.task(retry=ONCE, breaker=actors.Breaker(failures=1, cooldown=0.01))
    stage.fail("first")
    stage.hold("probe")
    async with stage.worker(client):
        await reaches(await client.enqueue(work.bind("first")), "dead")
        probe = await client.enqueue(work.bind("probe"))
        await stage.starts("probe")
        usage = stored(url, "usage", "actors_limits", "task = 'work'")
    assert usage == [0.0, 0.0, 0.0, 0.0, [], in_seconds(0), [probe.id]]


async def test_a_pause(client, url):
    await client.pause(queue="mail", key="acme")
    assert sql(url, "SELECT queue, task, key, is_paused FROM actors_limits") == [
        ("mail", "", "acme", 1)
    ]


async def test_errors_are_a_line_of_json_each(client, url, stage):
    work = stage.task(retry=actors.Retry(attempts=2, base=0))
    stage.fail("job", error=ValueError("naïve\nlines"))
    async with stage.worker(client):
        await reaches(await client.enqueue(work.bind("job")), "dead")
    [(errors, failures, verdict)] = sql(url, "SELECT errors, failures, verdict FROM actors_jobs")
    entries = [json.loads(line) for line in errors.split("\n")]
    # The type, message, traceback, attempt, phase and time, and the line that raised.
    line = "raise error.with_traceback(None)"
    assert entries == [
        ["ValueError", "naïve\nlines", ANY, n, 0, in_seconds(0), line] for n in (1, 2)
    ]
    assert entries[0][2].startswith("Traceback (most recent call last):\n")
    assert (errors.isascii(), failures, verdict) == (True, 2, "dead")


async def test_the_phases_and_verdicts_of_a_tree(client, url, stage):
    work = stage.task(steps=["finalize", "abort"])
    stage.spawn("root", work.bind("child"))
    stage.hold("root:finalize", "root:abort")
    async with stage.worker(client):
        root = await client.enqueue(work.bind("root"))
        query = f"SELECT phase, verdict, children FROM actors_jobs WHERE id = {root.id}"
        await stage.starts("root:finalize")
        assert sql(url, query) == [(1, None, 1)]
        await root.cancel()
        await stage.starts("root:abort")
        assert sql(url, query) == [(2, "cancelled", 1)]


async def test_progress(client, url):
    @actors.task
    async def report() -> None:
        actors.current_job().progress(1, 2, "halfway")
        await trio.sleep_forever()

    await client.enqueue(report.bind())
    async with actors.open_worker(client, [report], grace=0):
        assert await until(lambda: stored(url, "progress", "actors_jobs")) == [1, 2, "halfway"]


async def test_a_claim_token_is_the_worker_id_above_a_serial_of_36_bits(client, url, stage):
    work = stage.task()
    stage.hold("first", "second")
    async with stage.worker(client):
        pass  # So that the next worker's id is not 1.
    async with stage.worker(client) as worker:
        for label in ("first", "second"):
            await client.enqueue(work.bind(label))
            await stage.starts(label)
        [(first,), (second,)] = sql(url, "SELECT token FROM actors_jobs ORDER BY id")
        assert sql(url, "SELECT id FROM actors_workers") == [(worker.id,)] == [(2,)]
    assert 2 << 36 < first < second < 3 << 36


async def test_the_profile_of_a_worker_and_its_schedules(client, url, stage):
    """Readers pick the keys that they know, so a profile may have more than these."""
    work = stage.task()
    call = work.bind("job")
    schedules = [
        actors.Schedule("yearly", "0 0 1 1 *", call, tz="Europe/Paris"),
        actors.Schedule("daily", 86400, call),
    ]
    ticks = {"yearly": "0 0 1 1 * in Europe/Paris", "daily": "every 86400.0 s"}
    async with actors.open_worker(
        client, [work], concurrency=7, queues=["default"], schedules=schedules
    ):
        profile = stored(url, "profile", "actors_workers")
        await until(lambda: len(sql(url, "SELECT 1 FROM actors_schedules")) == 2)
        assert dict(sql(url, "SELECT name, ticks FROM actors_schedules")) == ticks
    assert profile == profile | {
        "name": f"{socket.gethostname()}:{os.getpid()}",
        "concurrency": 7,
        "tasks": ["work"],
        "queues": ["default"],
        "schedules": ticks,
    }


async def test_the_report_of_a_heartbeat(client, url, stage):
    """A report may have more keys too, but the entry of an actor may not grow."""

    def report_of_all_three():
        report = stored(url, "report", "actors_workers") or {}
        counts = [report.get(key) for key in ("succeeded", "failed", "running")]
        return counts == [1, 1, 1] and report["pressure"] and report

    work = stage.task(retry=ONCE)
    stage.fail("fails")
    stage.hold("runs")
    await client.enqueue_many(work.bind(label) for label in ("succeeds", "fails", "runs"))
    async with stage.worker(
        client, lease=2, pressure=[actors.PressureSource("disk", lambda: 0.25)]
    ):
        report = await until(report_of_all_three)
    assert (report["pressure"], report["min_priority"]) == ({"disk": 0.25}, None)
    for percentiles in (report["wait_times"], report["run_times"]):
        assert len(percentiles) == 100 and percentiles == sorted(percentiles)
        assert 0 <= percentiles[0] <= percentiles[-1] < 60
    # How full its channel is, the channel's capacity, and its last batch.
    assert report["actors"] == report["actors"] | {
        name: [ANY, 1000, ANY] for name in ("rate limiter", "scheduler", "dispatcher", "finalizer")
    }


async def test_a_heartbeat_tells_which_jobs_its_handlers_await(client, url, stage):
    absent = await client.enqueue(stage.task().bind("later").options(delay=3600))

    @actors.task(name="waiter", max_in_flight=3)
    async def waiter() -> None:
        await absent.result()

    def report_of_the_wait():
        report = stored(url, "report", "actors_workers") or {}
        return "awaited" in report and report

    job = await client.enqueue(waiter.bind())
    async with actors.open_worker(client, [waiter], lease=1, grace=0):
        report = await until(report_of_the_wait)
    assert (report["awaited"], report["max_in_flight"]) == ([[job.id, [absent.id]]], {"waiter": 3})
