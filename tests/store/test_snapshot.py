"""snapshot(): counts, workers, trees and holds, without a scan."""

from collections import Counter
from dataclasses import FrozenInstanceError
from datetime import UTC, datetime, timedelta

import pytest
import trio

import actors
from actors import State
from tests.support.effort import metered_client
from tests.support.stage import ONCE, START, hold_for
from tests.support.waiting import reaches, result, until


async def test_an_empty_store_has_a_zero_for_every_state(client):
    snapshot = await client.snapshot()
    assert snapshot.counts == dict.fromkeys(State, 0)
    assert not (snapshot.lanes or snapshot.workers or snapshot.holds or snapshot.oldest_pending)
    with pytest.raises(FrozenInstanceError):
        snapshot.counts = {}


async def test_counts_and_trees_match_the_jobs_in_every_state(client, stage):
    work, other = stage.task(retry=ONCE), stage.task("other", queue="idle")
    stage.spawn("root", work.bind("middle"))
    stage.spawn("middle", work.bind("done"), work.bind("leaf"))
    stage.hold("leaf")
    stage.fail("dead")
    later = work.bind("x").options(delay=3600)
    calls = [work.bind("root"), work.bind("dead"), other.bind("x"), other.bind("x"), later]
    root, dead, cancelled, *_ = await client.enqueue_many(
        [*calls, other.bind("x").options(depends_on=[later])]
    )
    await cancelled.cancel()
    async with stage.worker(client, queues=["default"]) as worker:
        await stage.starts("leaf", "done")
        leaf, done, middle = await client.find(limit=3)
        await result(client.job(done.id))
        await reaches(dead, "dead")
        snapshot, jobs = await client.snapshot(), await client.find()
    assert snapshot.counts == Counter(job.state for job in jobs)
    for part, table in ("queue", snapshot.queues), ("task", snapshot.tasks):
        counted = {(name, state): n for name in table for state, n in table[name].items() if n}
        assert counted == Counter((getattr(job, part), job.state) for job in jobs)
    assert [(j.id, j.parent_id, j.worker_id, j.attempt) for j in snapshot.running] == [
        (leaf.id, middle.id, worker.id, 1)
    ]
    assert {j.id: (j.children, j.children_left) for j in snapshot.waiting} == {
        root.id: (1, 1),
        middle.id: (2, 1),
    }


async def test_a_worker_reports_its_slots_and_times_until_it_leaves(client, stage):
    work = stage.task(retry=ONCE)
    stage.hold("stuck")
    stage.fail("bad")
    waited = datetime.now(UTC) - timedelta(hours=1)
    labels = ["ok"] * 5 + ["bad", "stuck"]
    await client.enqueue_many(work.bind(label).options(run_at=waited) for label in labels)

    async def reported():
        (worker,) = (await client.snapshot()).workers
        return (worker.succeeded, worker.failed, worker.running) == (5, 1, 1) and worker

    async with stage.worker(client, concurrency=9, queues=["default"], lease=2):
        worker = await until(reported)
        snapshot = await client.snapshot()
    assert (worker.concurrency, worker.queues, worker.lease) == (9, ("default",), 2)
    assert worker.actors
    assert all(0 <= actor.fill <= actor.capacity for actor in worker.actors.values())
    assert snapshot.wait_time.p50 == pytest.approx(3600, abs=60)
    assert 0 <= snapshot.run_time.p50 <= snapshot.run_time.p99 < 60
    assert not (await client.snapshot()).workers


async def test_the_oldest_pending_job_is_dated_from_when_it_became_ready(
    autojump_clock, virtual, stage
):
    work = stage.task()
    await virtual.pause(task=work)
    async with stage.worker(virtual):
        await virtual.enqueue(work.bind("x").options(delay=100))
        await trio.sleep(200)
        await virtual.enqueue(work.bind("x").options(priority=5))
        oldest = (await virtual.snapshot()).oldest_pending
    assert (oldest - START).total_seconds() == pytest.approx(100, abs=1)


async def test_with_no_worker_an_overdue_job_ages_and_is_held(autojump_clock, virtual, stage):
    await virtual.enqueue(stage.task("due").bind("x").options(delay=100))
    await virtual.enqueue(stage.task("later").bind("x").options(delay=300))
    await trio.sleep(200)
    snapshot = await virtual.snapshot()
    assert snapshot.oldest_pending == START + timedelta(seconds=100)
    assert [(hold.task, hold.reason) for hold in snapshot.holds] == [("due", "no_worker")]


async def test_caps_and_missing_workers_are_shown_as_holds(client, stage):
    capped, unknown = stage.task("capped", max_concurrent=1), stage.task("unknown")
    stage.tasks.remove(unknown)
    stage.hold("x")
    jobs = await client.enqueue_many([capped.bind("x"), capped.bind("x"), unknown.bind("x")])
    async with stage.worker(client):
        await stage.starts("x")
        assert (await hold_for(client, "cap")).task == "capped"
        assert (await hold_for(client, "no_worker")).task == "unknown"
        await jobs[2].cancel()
        stage.release()
        await result(jobs[1])
        assert not (await client.snapshot()).holds


async def test_a_snapshot_does_not_scan_the_jobs(url, stage):
    work = stage.task()
    async with actors.open_client(url) as client:
        await client.enqueue_many([work.bind("x"), work.bind("x").options(delay=3600)] * 10_000)
        await client.enqueue_many(work.bind("x").options(key=str(n)) for n in range(10_000))
    async with metered_client(url) as (client, meter):
        assert (await client.snapshot()).counts["pending"] == 20_000
    assert meter.rows < 10_000


async def test_a_snapshot_does_not_scan_overdue_jobs(url, stage):
    async with actors.open_client(url) as client:
        await client.enqueue_many([stage.task().bind("x").options(delay=0.001)] * 30_000)
    async with metered_client(url) as (client, meter):
        assert (await client.snapshot()).oldest_pending
    assert meter.rows < 15_000
