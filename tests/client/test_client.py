"""Enqueueing, reading, cancelling and replaying jobs."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import actors
from actors import State
from actors.testing import open_test_client
from tests.support.waiting import idle, reaches, result, until


@actors.task
async def double(n: int) -> int:
    return 2 * n


@actors.task(queue="mail", priority=3)
async def refuse(reason: str) -> None:
    raise actors.GiveUp(reason)


def ids(jobs):
    return [job.id for job in jobs]


async def counts(client):
    return {state: n for state, n in (await client.snapshot()).counts.items() if n}


async def test_info_follows_a_job_to_its_result(client):
    job = await client.enqueue(double.bind(21).options(queue="q", key="k", priority=-2))
    info = await job.info()
    assert (info.id, info.task, info.queue, info.key) == (job.id, double.name, "q", "k")
    assert (info.arguments, info.priority, info.state) == ({"n": 21}, -2, State.PENDING)
    assert (info.attempts, info.errors, info.parent_id, info.progress) == (0, [], None, None)
    assert (info.started_at, info.finished_at, job.duplicate) == (None, None, False)
    assert abs(info.created_at - datetime.now(UTC)) < timedelta(minutes=1)
    async with actors.open_worker(client, [double]):
        assert await result(job) == 42
    info = await job.info()
    assert (info.state, info.attempts, info.result) == ("completed", 1, 42)
    assert info.created_at <= info.started_at <= info.finished_at
    assert await job.result() == 42


async def test_another_client_sees_results_and_many_may_wait(client, url):
    job = await client.enqueue(double.bind(1))
    seen = []

    async def wait(handle):
        seen.append(await result(handle))

    async with actors.open_client(url) as other, trio.open_nursery() as nursery:
        for handle in (job, job, other.job(job.id), other.job(job.id, double)):
            nursery.start_soon(wait, handle)
        with trio.move_on_after(0.02):
            await job.result()  # A waiter that gives up must not take the others with it.
        async with actors.open_worker(client, [double]):
            await until(lambda: len(seen) == 4)
    assert seen == [2] * 4


async def test_enqueue_many_keeps_input_order(client):
    assert await client.enqueue_many([]) == []
    jobs = await client.enqueue_many(
        double.bind(n).options(priority=n % 3, queue=f"q{n % 2}") for n in range(2500)
    )
    stored = {info.id: info.arguments["n"] for info in await client.find(limit=3000)}
    assert [stored[job.id] for job in jobs] == list(range(2500))
    assert await counts(client) == {"pending": 2500}


async def test_enqueue_many_is_all_or_nothing(client):
    def failing():
        yield from map(double.bind, range(3000))
        raise KeyError

    with pytest.raises(KeyError):
        await client.enqueue_many(failing())
    with pytest.raises(actors.ConfigError, match="entry 1"):
        await client.enqueue_many([double.bind(1), double])
    with pytest.raises(actors.ConfigError, match="entry 3000"):
        await client.enqueue_many(
            [*map(double.bind, range(3000)), double.bind(1).options(depends_on=[10**9])]
        )
    assert await client.find() == []
    assert await counts(client) == {}


async def test_callers_who_share_a_commit_do_not_share_a_mistake(client):
    stored, refused = {}, []

    async def enqueue(n):
        try:
            needs = [10**9] if n == 50 else []
            stored[n] = await client.enqueue(double.bind(n).options(depends_on=needs))
        except actors.ConfigError:
            refused.append(n)

    before = client.commits
    async with trio.open_nursery() as nursery:
        for n in range(100):
            nursery.start_soon(enqueue, n)
    assert refused == [50]
    found = {info.arguments["n"]: info.id for info in await client.find(limit=200)}
    assert found == {n: job.id for n, job in stored.items()}

    before = client.commits
    async with trio.open_nursery() as nursery:
        for n in range(100, 200):
            nursery.start_soon(enqueue, n)
    assert client.commits - before < 50


async def test_a_cancelled_enqueue_is_whole_or_absent(client):
    for turn in range(20):
        with trio.move_on_after(turn * 0.0002):
            await client.enqueue_many([double.bind(turn)] * 10)
    await client.enqueue_many([double.bind(0)] * 10)
    await until(lambda: agrees(client))


async def agrees(client):
    stored = len(await client.find(limit=1000))
    assert stored % 10 == 0
    return await counts(client) == {"pending": stored}


async def test_higher_priority_runs_first_across_tasks(client):
    order = []

    async def note(label: str) -> None:
        order.append(label)

    one, two = actors.task(note, name="one"), actors.task(note, name="two", priority=1)
    await client.enqueue_many(
        [
            one.bind("e").options(priority=-1),
            one.bind("c"),
            two.bind("b"),
            one.bind("d"),
            one.bind("a").options(priority=2**31 - 1),
        ]
    )
    async with actors.open_worker(client, [one, two], concurrency=1):
        await idle(client)
    assert order == list("abcde")


async def test_a_delayed_job_does_not_start_early(client):
    soon = datetime.now(UTC) + timedelta(seconds=0.3)
    async with actors.open_worker(client, [double]):
        far, past, delayed, timed = await client.enqueue_many(
            [
                double.bind(0).options(run_at=datetime(9998, 1, 1, tzinfo=UTC)),
                double.bind(1).options(run_at=datetime(1900, 1, 1, tzinfo=UTC)),
                double.bind(2).options(delay=timedelta(seconds=0.3)),
                double.bind(3).options(run_at=soon),
            ]
        )
        assert [await result(job) for job in (past, delayed, timed)] == [2, 4, 6]
        for job in (delayed, timed):
            assert (await job.info()).started_at >= soon - timedelta(milliseconds=2)
        assert (await far.info()).state == "scheduled"
        with trio.move_on_after(0.2) as waiting:
            await client.wait_idle()
        assert waiting.cancelled_caught
        await far.cancel()
        await idle(client)


async def test_find_filters_and_pages_newest_first(client):
    a, b, c, d = await client.enqueue_many(
        [
            double.bind(1).options(key="k"),
            refuse.bind("no"),
            double.bind(2).options(delay=3600),
            double.bind(3).options(queue="mail", key="k"),
        ]
    )
    for filters, expected in [
        ({}, [d, c, b, a]),
        ({"state": "scheduled"}, [c]),
        ({"state": State.PENDING, "task": double}, [d, a]),
        ({"task": refuse.name}, [b]),
        ({"queue": "mail"}, [d, b]),
        ({"key": "k"}, [d, a]),
        ({"queue": "' OR ''='"}, []),
        ({"parent": a.id}, []),
        ({"limit": 2}, [d, c]),
        ({"limit": 2, "before": c.id}, [b, a]),
    ]:
        assert ids(await client.find(**filters)) == ids(expected), filters
    for filters in ({"state": "done"}, {"limit": -1}, {"queue": "\0"}, {"before": "3"}):
        with pytest.raises(actors.ConfigError, match=next(iter(filters))):
            await client.find(**filters)


async def test_a_missing_job_is_not_found_and_its_id_is_not_reused(client):
    job = await client.enqueue(double.bind(1))
    assert not await job.purge()
    await job.cancel()
    assert await job.purge()
    for handle in (job, client.job(2**62)):
        for method in (handle.info, handle.result, handle.cancel, handle.replay, handle.purge):
            with trio.fail_after(30), pytest.raises(actors.JobNotFound, match=str(handle.id)):
                await method()
    assert (await client.enqueue(double.bind(1))).id > job.id


async def test_a_cancelled_job_does_not_run_until_replayed(client):
    jobs = await client.enqueue_many([double.bind(1), double.bind(2).options(delay=3600)])
    for job in jobs:
        assert not await job.replay()
        assert await job.cancel()
        assert not await job.cancel()
        with pytest.raises(actors.JobCancelled, match=double.name):
            await job.result()
    async with actors.open_worker(client, [double]):
        await result(await client.enqueue(double.bind(0)))
        assert await counts(client) == {"cancelled": 2, "completed": 1}
        for job, expected in zip(jobs, (2, 4), strict=True):
            assert await job.replay()
            assert await result(job) == expected
            assert not await job.cancel()
            assert not await job.replay()


@pytest.mark.parametrize("elsewhere", [False, True], ids=["same client", "other client"])
async def test_a_running_job_stays_running_until_it_has_unwound(client, url, elsewhere):
    started, unwinding, release = trio.Event(), trio.Event(), trio.Event()

    @actors.task
    async def stubborn() -> None:
        try:
            started.set()
            await trio.sleep_forever()
        finally:
            unwinding.set()
            with trio.move_on_after(30, shield=True):
                await release.wait()

    async with actors.open_worker(client, [stubborn], lease=2), actors.open_client(url) as other:
        job = await client.enqueue(stubborn.bind())
        await until(started.is_set)
        assert await (other if elsewhere else client).job(job.id).cancel()
        await until(unwinding.is_set)
        assert (await job.info()).state == "running"
        release.set()
        with pytest.raises(actors.JobCancelled):
            await result(job)
    assert [error.type for error in (await job.info()).errors] == ["Cancelled"]


async def test_a_handler_that_outruns_its_cancel_decides_the_outcome(client):
    release = trio.Event()

    @actors.task(retry=actors.Retry(base=0))
    async def deaf(then: str) -> str:
        with trio.move_on_after(30, shield=True):
            await release.wait()
        if then == "return":
            return "done"
        raise actors.Snooze(0) if then == "snooze" else OSError

    async with actors.open_worker(client, [deaf]) as worker:
        jobs = await client.enqueue_many(map(deaf.bind, ["return", "fail", "snooze"]))
        await until(lambda: worker.running == 3)
        assert await client.cancel_all(task=deaf) == 3
        release.set()
        await idle(client)
    assert [(await job.info()).state for job in jobs] == ["completed", "cancelled", "cancelled"]


async def test_bulk_cancel_replay_and_purge_cover_many_batches(client):
    await client.enqueue_many(map(double.bind, range(2100)))
    spared = await client.enqueue(refuse.bind("no"))
    progress = []
    assert await client.purge() == 0
    assert await client.cancel_all(task=double, on_progress=progress.append) == 2100
    assert progress == sorted(progress) and progress[-1] == 2100
    assert await counts(client) == {"cancelled": 2100, "pending": 1}
    assert await client.replay_all(state="dead") == 0
    assert await client.replay_all(queue="default") == 2100
    assert await counts(client) == {"pending": 2101}
    await client.cancel_all(queue="default")
    assert await client.purge(state="cancelled") == 2100
    assert ids(await client.find()) == [spared.id]
    assert await counts(client) == {"pending": 1}


async def test_replay_all_ends_although_its_jobs_die_again(client):
    async with actors.open_worker(client, [refuse]):
        jobs = await client.enqueue_many([refuse.bind("no")] * 1200)
        await idle(client)
        with trio.fail_after(30):
            assert await client.replay_all(state="dead") == 1200
        await reaches(jobs[0], "dead")


async def test_max_pending_refuses_a_whole_batch(url):
    async with actors.open_client(url, max_pending={"mail": 2}) as client:
        keyed = refuse.bind("a").options(unique_key="k", delay=3600)
        first = await client.enqueue(keyed)
        with pytest.raises(actors.QueueFull, match="mail"):
            await client.enqueue_many([double.bind(1), refuse.bind("b"), refuse.bind("c")])
        assert ids(await client.find()) == [first.id]
        await client.enqueue_many([refuse.bind("b"), keyed, *map(double.bind, range(5))])
        with pytest.raises(actors.QueueFull):
            await client.enqueue(refuse.bind("c"))
        await first.cancel()
        assert not (await client.enqueue(keyed)).duplicate


async def test_the_longest_names_and_keys_fit_together(client):
    def noise(length, start):  # Text that PostgreSQL cannot compress to fit its index.
        return "".join(chr(0x4E00 + (start + n) ** 3 % 20_000) for n in range(length // 3))

    task = actors.task(double.function, name=noise(255, 1), queue=noise(255, 100))
    call = task.bind(1).options(key=noise(1000, 200), unique_key=noise(1000, 600))
    async with actors.open_worker(client, [task]):
        assert await result(await client.enqueue(call)) == 2


async def test_a_closed_client_says_so(url):
    async with actors.open_client(url) as client:
        job = await client.enqueue(double.bind(1))
    for method in (job.info, job.result, client.wait_idle, lambda: client.enqueue(double.bind(1))):
        with trio.fail_after(10), pytest.raises(actors.ActorsError, match="closed"):
            await method()


async def test_a_wait_that_begins_after_a_replay_never_gets_the_earlier_end(client, monkeypatch):
    job = await client.enqueue(double.bind(1))
    await job.cancel()
    read, replied, release = client._store.read, trio.Event(), trio.Event()

    async def slow_read(*args):
        monkeypatch.undo()
        rows = await read(*args)
        replied.set()
        await release.wait()
        return rows

    monkeypatch.setattr(client._store, "read", slow_read)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(job.result)
        await until(replied.is_set)
        nursery.cancel_scope.cancel()
    assert await job.replay()
    async with actors.open_worker(client, [double]):
        release.set()
        assert await result(job) == 2


@actors.task
async def forever() -> None:
    await trio.sleep_forever()


async def test_a_cancel_that_races_the_claim_is_delivered(autojump_clock):
    async with open_test_client() as client, actors.open_worker(client, [forever]):
        for _ in range(50):
            job = await client.enqueue(forever.bind())
            await job.cancel()
            with trio.fail_after(1), pytest.raises(actors.JobCancelled):
                await job.result()


async def test_a_replayed_job_shows_nothing_of_its_last_run(client):
    @actors.task
    async def halfway() -> None:
        actors.current_job().progress(1, 2)
        raise actors.GiveUp("no")

    job = await client.enqueue(halfway.bind())
    async with actors.open_worker(client, [halfway]):
        assert (await reaches(job, "dead")).progress
    await job.replay()
    info = await job.info()
    assert (info.progress, info.started_at) == (None, None)
