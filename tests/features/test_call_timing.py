"""expires_in, and on_duplicate="replace"."""

from datetime import timedelta

import pytest
import trio

import actors
from tests.support.stage import AT_ONCE, START, claim_rounds, error_types, states
from tests.support.waiting import idle, reaches, result


def newest(work, label, **options):
    return work.bind(label).options(unique_key="u", on_duplicate="replace", **options)


async def test_a_job_expires_wherever_it_waits(client, stage):
    work = stage.task()
    await client.pause(queue="paused")
    need = await client.enqueue(work.bind("need").options(delay=3600))
    places = [{"queue": "paused"}, {"delay": 3600}, {"depends_on": [need]}]
    async with stage.worker(client):
        calls = [work.bind("x").options(expires_in=0.05, **place) for place in places]
        for job in await client.enqueue_many(calls):
            with pytest.raises(actors.JobCancelled, match="Expired"):
                await result(job)
    assert not stage.started


async def test_a_worker_that_comes_too_late_does_not_start_it_but_a_replay_does(client, stage):
    work = stage.task()
    job = await client.enqueue(work.bind("x").options(expires_in=1e-6))
    async with stage.worker(client):
        await reaches(job, "cancelled")
        assert not stage.started
        await job.replay()
        assert await result(job) == "x"


async def test_a_job_that_started_in_time_does_not_expire(autojump_clock, virtual, stage):
    work = stage.task()
    stage.hold("slow", "handed back")
    stage.fail("retried", error=actors.RetryAfter(600), times=1)
    stage.fail("snoozed", error=actors.Snooze(600), times=1)
    labels = ["slow", "handed back", "retried", "snoozed"]
    jobs = await virtual.enqueue_many(work.bind(x).options(expires_in=60) for x in labels)
    async with stage.worker(virtual):
        await trio.sleep(100)
        stage.release("slow")
        await result(jobs[0])
    stage.release()
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert await states(*jobs) == ["completed"] * 4


async def test_an_expired_job_takes_no_rate_token_and_frees_its_key(autojump_clock, virtual, stage):
    work = stage.task(rate_limit="1/m")
    stale = work.bind("stale").options(expires_in=10, unique_key="u")
    await virtual.enqueue_many([work.bind("first"), stale, work.bind("last")])
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert stage.started == ["first", "last"]
    assert stage.times[1] < 70
    assert not (await virtual.enqueue(stale)).duplicate


async def test_delay_and_run_at_are_kept_to(autojump_clock, virtual, stage):
    work = stage.task()
    async with stage.worker(virtual):
        await virtual.enqueue(work.bind("a").options(run_at=START + timedelta(hours=2)))
        await virtual.enqueue(work.bind("b").options(delay=timedelta(minutes=1)))
        await virtual.enqueue(work.bind("c").options(run_at=START - timedelta(days=1)))
        await virtual.wait_idle()
    assert stage.started == ["c", "b", "a"]
    assert all(0 <= at - due < 1 for at, due in zip(stage.times, [0, 60, 7200], strict=True))


async def test_replace_with_a_delay_is_a_debounce(autojump_clock, virtual, stage):
    work = stage.task()
    async with stage.worker(virtual):
        for n in range(5):
            await virtual.enqueue(newest(work, str(n), delay=60))
            await trio.sleep(50)
        await virtual.wait_idle()
    assert stage.started == ["4"]
    assert stage.times == pytest.approx([260], abs=1)


async def test_replace_updates_a_job_that_has_not_started(client, stage):
    work = stage.task()
    job = await client.enqueue(newest(work, "a"))
    again = await client.enqueue(newest(work, "b", delay=3600))
    assert (again.id, again.duplicate, await states(job)) == (job.id, True, ["scheduled"])
    batch = [newest(work, "c"), newest(work, "d"), work.bind("kept out").options(unique_key="u")]
    assert {each.id for each in await client.enqueue_many(batch)} == {job.id}
    async with stage.worker(client):
        assert await result(job) == "d"


async def test_the_last_replace_of_a_new_batch_wins(client, stage):
    work = stage.task()
    jobs = await client.enqueue_many(newest(work, label) for label in "abc")
    assert [job.duplicate for job in jobs] == [False, True, True]
    assert [job.arguments for job in await client.find()] == [{"label": "c"}]


async def test_replace_cuts_a_backoff_short(client, stage):
    work = stage.task()
    stage.fail("old", error=actors.RetryAfter(3600))
    async with stage.worker(client):
        job = await client.enqueue(newest(work, "old"))
        await reaches(job, "scheduled")
        await client.enqueue(newest(work, "new"))
        assert await result(job) == "new"


@pytest.mark.parametrize("ending", ["completes", "fails", "gives up", "snoozes", "is cancelled"])
async def test_a_replacement_waits_for_a_running_holder(client, stage, ending):
    work = stage.task(retry=AT_ONCE)
    stage.hold("old")
    errors = {"fails": RuntimeError(), "gives up": actors.GiveUp(), "snoozes": actors.Snooze(3600)}
    if ending in errors:
        stage.fail("old", error=errors[ending])
    async with stage.worker(client):
        old = await client.enqueue(newest(work, "old"))
        await stage.starts("old")
        new = await client.enqueue(newest(work, "new"))
        assert (await client.enqueue(newest(work, "newest"))).id == new.id != old.id
        await claim_rounds(client)
        assert await states(old, new) == ["running", "blocked"]
        await old.cancel() if ending == "is cancelled" else stage.release()
        await idle(client)
    assert (stage.started, stage.peak) == (["old", "newest"], 1)
    if ending == "fails":
        assert await error_types(old) == ["RuntimeError", "Replaced"]


async def test_a_cancelled_replacement_does_not_let_the_next_overlap_the_holder(client, stage):
    work = stage.task()
    stage.hold("old")
    async with stage.worker(client):
        await client.enqueue(newest(work, "old"))
        await stage.starts("old")
        await (await client.enqueue(newest(work, "dropped"))).cancel()
        await client.enqueue(newest(work, "new"))
        await claim_rounds(client)
        stage.release()
        await idle(client)
    assert (stage.started, stage.peak) == (["old", "new"], 1)


async def test_a_replacement_waits_for_a_holders_children_and_finalize(client, stage):
    parent = stage.task("parent", steps=["finalize"])
    stage.spawn("old", stage.task().bind("child"))
    stage.hold("child")
    async with stage.worker(client):
        await client.enqueue(newest(parent, "old"))
        await stage.starts("child")
        await client.pause(task=parent)
        stage.release()
        (old,) = await client.find(task=parent)
        await reaches(client.job(old.id), "pending")
        await client.enqueue(newest(parent, "new"))
        await client.resume(task=parent)
        await idle(client)
    assert stage.started == ["old", "child", "old:finalize", "new", "new:finalize"]


async def test_the_newest_arguments_always_run_and_never_two_at_once(url, client, stage):
    work = stage.task()
    async with actors.open_client(url) as other, stage.worker(client), stage.worker(other):
        for n in range(100):
            await (client, other)[n % 3 == 0].enqueue(newest(work, str(n)))
        await idle(client)
    numbers = [int(label) for label in stage.started]
    assert numbers == sorted(set(numbers))
    assert (numbers[-1], stage.peak) == (99, 1)
