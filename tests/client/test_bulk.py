"""Cancelling, replaying and purging by filter give the same result wherever the batches fall."""

import random

import pytest

import actors
from actors.client import bulk
from actors.store.jobs import cancel, prune
from tests.support.effort import metered_client
from tests.support.stage import ONCE, states
from tests.support.waiting import idle, reaches, result


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(bulk, "_BATCH", 10)


@pytest.mark.parametrize("optional", [False, True])
async def test_a_parent_is_cancelled_and_does_not_see_its_children_end(client, stage, optional):
    parent, child = stage.task("parent", steps=["finalize"]), stage.task("child")
    stage.spawn("root", *[child.bind("x").options(delay=3600)] * 25, optional=optional)
    job = await client.enqueue(parent.bind("root"))
    async with stage.worker(client):
        await reaches(job, "waiting")
        assert await client.cancel_all() == 26
        await idle(client)
    assert (await states(job), stage.started) == (["cancelled"], ["root"])


async def test_a_job_that_is_still_unwinding_is_not_counted_twice(client, stage):
    stage.hold("root:abort")
    stage.spawn("root", stage.task("child").bind("x").options(delay=3600))
    job = await client.enqueue(stage.task(steps=["abort"]).bind("root"))
    async with stage.worker(client):
        await reaches(job, "waiting")
        assert [await client.cancel_all(), await client.cancel_all()] == [2, 0]


def chain(task, length):
    calls = [task.bind("0")]
    for n in range(1, length):
        calls.append(task.bind(str(n)).options(depends_on=[calls[-1]]))
    return calls


async def test_a_graph_in_any_order_is_replayed_whole(client, stage):
    calls = chain(stage.task(), 35)
    random.Random(0).shuffle(calls)
    await client.enqueue_many(calls)
    assert [await client.cancel_all(), await client.replay_all()] == [35, 35]
    async with stage.worker(client):
        await idle(client)
    assert stage.started == [str(n) for n in range(35)]


@pytest.mark.parametrize("step", [1, -1])
async def test_cancelling_a_chain_visits_each_job_a_few_times(url, stage, step):
    async with actors.open_client(url) as client:
        await client.enqueue_many(chain(stage.task(), 1500)[::step])
    async with metered_client(url) as (client, meter):
        assert await client.cancel_all() == 1500
    assert meter.rows < 400 * 1500


async def test_only_the_newest_job_of_a_unique_key_is_replayed(client, stage):
    work = stage.task()
    for n in range(15):
        await (await client.enqueue(work.bind(str(n)).options(unique_key="K"))).cancel()
    async with stage.worker(client):
        assert await client.replay_all() == 1
        await idle(client)
    assert stage.started == ["14"]


async def die_in_finalize(client, stage):
    parent = stage.task("parent", steps=["finalize"], retry=ONCE)
    stage.spawn("root", *map(stage.task("child").bind, "abc"))
    stage.fail("root:finalize", times=1)
    job = await client.enqueue(parent.bind("root"))
    async with stage.worker(client):
        await reaches(job, "dead")
    return job


async def test_children_that_a_replay_would_read_are_not_purged(client, stage):
    job = await die_in_finalize(client, stage)
    assert await client.purge(state="completed") == 0
    await job.replay()
    async with stage.worker(client):
        assert await result(job) == list("abc")
    assert stage.started.count("root") == 1


@pytest.mark.parametrize("replayed_first", [False, True])
async def test_a_replay_in_the_middle_of_a_purge_sees_all_children(client, stage, replayed_first):
    job = await die_in_finalize(client, stage)
    doomed = await client._store.read(prune.find_purgeable, [job.id])
    if replayed_first:
        await job.replay()
    assert await client._store.write(prune.delete, doomed[:2]) == 2 * (not replayed_first)
    await job.replay()
    async with stage.worker(client):
        assert await result(job) == list("abc")


async def test_a_replayed_parent_under_a_completed_root_keeps_its_children(client, stage):
    work = stage.task(steps=["finalize"], retry=ONCE)
    leaf = stage.task("leaf")
    stage.spawn("root", work.bind("middle"), optional=True)
    stage.spawn("middle", leaf.bind("quick"), leaf.bind("slow"))
    stage.fail("middle", times=1)
    stage.hold("slow")
    async with stage.worker(client):
        await result(await client.enqueue(work.bind("root")))
        middle = client.job((await client.find(state="dead"))[0].id)
        await middle.replay()
        await stage.starts("quick", "slow")
        await reaches(client.job((await client.find(task=leaf))[-1].id), "completed")
        assert await client.purge(state="completed") == 0
        stage.release()
        assert await result(middle) == ["quick", "slow"]


async def test_a_job_that_has_left_the_state_since_it_was_listed_is_spared(client, stage):
    stage.hold("x")
    jobs = await client.enqueue_many([stage.task().bind("x")] * 2)
    async with stage.worker(client, concurrency=1):
        await stage.starts("x")
        ids = [job.id for job in jobs]
        assert await client._store.write(cancel.cancel_listed, ids, "pending") == (1, [])
        stage.release()
        await idle(client)
    assert await states(*jobs) == ["completed", "cancelled"]


@pytest.mark.parametrize("method", ["cancel_all", "replay_all", "purge", "pause"])
async def test_a_missing_value_does_not_widen_a_change(client, stage, method):
    work = stage.task()
    jobs = await client.enqueue_many(work.bind(key).options(key=key) for key in "ab")
    await jobs[0].cancel()
    names = ["queue", "task", "key"] + ([] if method == "pause" else ["state", "parent"])
    for name in names:
        for missing in (None, "", [], False):
            for others in ({}, {"queue": "default", "task": work}):
                with pytest.raises(actors.ConfigError, match=name):
                    await getattr(client, method)(**others | {name: missing})
    assert await states(*jobs) == ["cancelled", "pending"]
    assert not [hold for hold in (await client.snapshot()).holds if hold.reason == "pause"]


async def test_a_pause_takes_no_filter_that_it_would_ignore(client):
    with pytest.raises(actors.ConfigError, match="state"):
        await client.pause(queue="mail", state="pending")


async def test_none_still_finds_any_job_and_names_a_pause_as_its_hold_does(client, stage):
    await client.enqueue(stage.task().bind("x").options(key="acme"))
    assert len(await client.find(key=None)) == 1
    await client.pause(key="acme")
    [hold] = [hold for hold in (await client.snapshot()).holds if hold.reason == "pause"]
    assert await client.resume(queue=hold.queue, task=hold.task, key=hold.key)
