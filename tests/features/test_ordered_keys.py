"""Ordered tasks: one job of a key at a time, by id."""

import psycopg
import pytest
import trio

import actors
from tests.support.stage import AT_ONCE, ONCE, claim_rounds, hold_for, states
from tests.support.waiting import idle, result, until


def of_key(stage, key):
    return [label for label in stage.started if label.startswith(key)]


async def test_a_key_goes_by_id_whatever_its_priorities_queues_and_retries(client, stage):
    work = stage.task(ordered="strict", retry=AT_ONCE)
    stage.fail("a1", "b3", times=2)
    await client.enqueue_many(
        work.bind(f"{key}{n}").options(key=key, priority=n % 3, queue="xy"[n % 2])
        for n in range(6)
        for key in "abc"
    )
    async with stage.worker(client), stage.worker(client):
        await idle(client)
    assert of_key(stage, "a") == ["a0", "a1", "a1", "a1", "a2", "a3", "a4", "a5"]
    assert of_key(stage, "b") == ["b0", "b1", "b2", "b3", "b3", "b3", "b4", "b5"]
    assert stage.peak <= 3


async def test_a_delayed_job_holds_its_key_and_no_other(autojump_clock, virtual, stage):
    work = stage.task(ordered="strict")
    first = await virtual.enqueue(work.bind("a1").options(key="a", delay=60))
    second, _ = await virtual.enqueue_many(work.bind(x).options(key=x[0]) for x in ("a2", "b1"))
    async with stage.worker(virtual):
        assert (await hold_for(virtual, "order")).key == "a"
        assert f"ordered behind job {first.id}, which is scheduled" in await second.why()
        await virtual.wait_idle()
    assert stage.started == ["b1", "a1", "a2"]


@pytest.mark.parametrize("way_out", ["replay", "purge"])
async def test_a_dead_job_holds_a_strict_key(client, stage, way_out):
    work = stage.task(ordered="strict", retry=ONCE)
    stage.fail("1", times=1)
    dead, later = await client.enqueue_many(work.bind(x).options(key="k") for x in "12")
    async with stage.worker(client):
        with pytest.raises(actors.JobFailed):
            await result(dead)
        await claim_rounds(client)
        assert "until that is replayed or purged" in await later.why()
        assert await getattr(dead, way_out)()
        await result(later)
    assert stage.started == (["1", "1", "2"] if way_out == "replay" else ["1", "2"])


async def test_a_replayed_job_waits_for_the_one_that_has_started(client, stage):
    work = stage.task(ordered="skip_dead", retry=ONCE)
    stage.fail("1", times=1)
    stage.hold("2")
    dead, *_ = await client.enqueue_many(work.bind(x).options(key="k") for x in "123")
    async with stage.worker(client):
        await stage.starts("2")
        await dead.replay()
        await claim_rounds(client)
        assert stage.started == ["1", "2"]
        stage.release()
        await idle(client)
    assert stage.started == ["1", "2", "1", "3"]


@pytest.mark.parametrize("other", [{"queue": "other"}, {"priority": 1}])
async def test_replaying_a_dead_job_gives_the_turn_to_an_older_one(
    autojump_clock, virtual, stage, other
):
    work = stage.task(ordered="strict", retry=ONCE)
    stage.fail("2", times=1)
    older = await virtual.enqueue(work.bind("1").options(key="k"))
    await older.cancel()
    dead = await virtual.enqueue(work.bind("2").options(key="k", **other))
    async with stage.worker(virtual):
        with pytest.raises(actors.JobFailed):
            await dead.result()
        await older.replay()
        await trio.sleep(1)  # The worker finds it held.
        await dead.replay()
        with trio.fail_after(1):
            await dead.result()
    assert stage.started == ["2", "1", "2"]


async def test_a_parent_keeps_its_key_while_it_waits(client, stage):
    work, part = stage.task(ordered="strict", steps=["finalize"]), stage.task("part")
    stage.spawn("1", part.bind("child").options(key="k"))
    stage.hold("child")
    await client.enqueue_many(work.bind(x).options(key="k") for x in "12")
    async with stage.worker(client):
        await stage.starts("child")
        await claim_rounds(client)
        stage.release()
        await idle(client)
    assert stage.started == ["1", "child", "1:finalize", "2", "2:finalize"]


async def test_a_descendant_on_its_ancestors_key_is_refused(client, stage):
    work, middle = stage.task(ordered="strict"), stage.task("middle")
    stage.spawn("top", middle.bind("middle"), work.bind("other key").options(key="other"))
    stage.spawn("middle", work.bind("bottom").options(key="k"))

    @actors.task(ordered="strict", retry=ONCE)
    async def flow(again: bool) -> None:
        await actors.current_job().call("again", flow.bind(False).options(key="k"))

    stage.tasks.append(flow)
    async with stage.worker(client):
        with pytest.raises(actors.JobFailed):
            await result(await client.enqueue(work.bind("top").options(key="k")))
        with pytest.raises(actors.JobFailed, match="could never start"):
            await result(await client.enqueue(flow.bind(True).options(key="k")))
    [refused] = await client.find(task=middle)
    assert "could never start" in refused.errors[-1].message


async def test_a_call_needs_a_key(autojump_clock, virtual, stage):
    with pytest.raises(actors.ConfigError, match="is ordered by key"):
        await virtual.enqueue(stage.task(ordered="strict").bind("x"))
    with pytest.raises(actors.ConfigError, match="skip_dead"):
        stage.task(ordered=True)


async def test_jobs_from_code_that_is_not_yet_ordered_keep_the_order(client, stage):
    old = stage.task()
    stage.tasks.pop()
    stage.task(ordered="strict", retry=AT_ONCE)
    stage.fail("3", times=1)
    stage.hold("3")
    first = await client.enqueue(old.bind("1").options(key="k", delay=3600))
    await client.enqueue(old.bind("2").options(key="k"))
    async with stage.worker(client):
        await claim_rounds(client)
        await first.run_now()
        await idle(client)
        jobs = await client.enqueue_many(old.bind(x).options(key="k") for x in "34")
        await stage.starts("3")
        await claim_rounds(client)
        assert await states(*jobs) == ["running", "pending"]
        stage.release()
        await idle(client)
    assert stage.started == list("12334")


async def test_a_job_that_commits_late_waits_for_a_later_one_that_has_started(postgres_url, stage):
    work = stage.task(ordered="strict", retry=AT_ONCE)
    stage.hold("2")
    stage.fail("2", times=1)
    async with actors.open_client(postgres_url) as client, stage.worker(client):
        with psycopg.connect(postgres_url) as connection:
            call = work.bind("1").options(key="k")
            await trio.to_thread.run_sync(actors.enqueue_on, connection, [call])
            await client.enqueue_many(work.bind(x).options(key="k") for x in "23")
            await stage.starts("2")
        stage.release()
        await until(lambda: len(stage.ended) == 4)
    assert stage.started == list("2213")
