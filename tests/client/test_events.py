"""Events, middleware and progress."""

import logging
from collections import defaultdict
from contextlib import suppress

import pytest
import trio

import actors
from actors import Progress, Retry
from tests.support.stage import AT_ONCE, ONCE, error_types
from tests.support.waiting import idle, reaches, result, until


def drain(events):
    received = []
    with suppress(trio.WouldBlock):
        while True:
            received.append(events.receive_nowait())
    return received


def stories(events):
    """The kinds that each job went through."""
    kinds = defaultdict(list)
    for event in drain(events):
        kinds[event.job_id].append(event.kind)
    return {job_id: " ".join(each) for job_id, each in kinds.items()}


async def test_each_step_of_a_job_fires_once(client, stage):
    work, parent = stage.task(retry=Retry(2, base=0)), stage.task("parent", steps=["finalize"])
    stage.fail("flaky", times=1)
    stage.fail("dead")
    stage.fail("snoozy", error=actors.Snooze(0), times=1)
    stage.spawn("root", work.bind("child"))
    stage.hold("stopped")
    async with client.events() as events:
        calls = [work.bind(label) for label in ("ok", "flaky", "dead", "snoozy", "stopped")]
        calls += [work.bind("x").options(depends_on=[calls[2]]), parent.bind("root")]
        calls += [work.bind("x").options(delay=3600, expires_in=0.01)]
        jobs = await client.enqueue_many(calls)
        async with stage.worker(client):
            await stage.starts("stopped")
            await jobs[4].cancel()
            await jobs[4].cancel()
            await idle(client)
        assert list(stories(events).values()) == [
            "enqueued started completed",
            "enqueued started retrying started completed",
            "enqueued started retrying started dead",
            "enqueued started snoozed started completed",
            "enqueued started cancelled",
            "enqueued cancelled",
            "enqueued started waiting started completed",
            "enqueued cancelled",
            "enqueued started completed",
        ]


async def test_a_failing_tree_reports_each_end_once(client, stage):
    parent, work = stage.task("parent", steps=["abort"]), stage.task(retry=ONCE)
    stage.spawn("root", work.bind("bad"), work.bind("later").options(delay=3600))
    stage.fail("bad")
    async with client.events() as events:
        root = await client.enqueue(parent.bind("root"))
        async with stage.worker(client):
            await reaches(root, "dead")
        assert list(stories(events).values()) == [
            "enqueued started waiting started dead",
            "enqueued started dead",
            "enqueued cancelled",
        ]


async def test_enqueued_fires_per_entry_and_not_for_a_refused_batch(client, stage):
    work = stage.task()
    keyed = work.bind("x").options(unique_key="u", key="k", queue="q")

    async def refused():
        with pytest.raises(actors.ConfigError):
            await client.enqueue_many(
                [work.bind("x"), work.bind("y").options(depends_on=[999_999])]
            )

    async with client.events() as events:
        job, _ = await client.enqueue_many([keyed, keyed])
        assert [(e.job_id, e.task, e.queue, e.key, e.duplicate) for e in drain(events)] == [
            (job.id, "work", "q", "k", duplicate) for duplicate in (False, True)
        ]
        # Callers share a commit, which the bad one breaks up.
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(client.enqueue, work.bind("x"))
                nursery.start_soon(refused)
        assert list(stories(events).values()) == ["enqueued"] * 5


async def test_an_event_comes_after_its_commit(url, client, stage):
    work = stage.task(retry=ONCE)
    stage.hold("x")
    stage.fail("x")
    async with actors.open_client(url) as other, client.events() as events:
        job = await client.enqueue(work.bind("x"))
        async with stage.worker(client):
            assert [(await anext(events)).kind for _ in range(2)] == ["enqueued", "started"]
            assert (await other.job(job.id).info()).state == "running"
            stage.release()
            assert "x broke" in (await anext(events)).error
            assert (await other.job(job.id).info()).state == "dead"


async def test_pause_and_resume_are_events(autojump_clock, virtual):
    async with virtual.events() as events:
        await virtual.pause(queue="q")
        await virtual.resume(queue="q")
        assert [(e.kind, e.queue, e.task, e.job_id) for e in drain(events)] == [
            (kind, "q", None, None) for kind in ("paused", "resumed")
        ]


async def test_a_slow_subscriber_stalls_nobody_and_is_told_what_it_missed(
    autojump_clock, virtual, stage
):
    work = stage.task()
    async with virtual.events(buffer=10) as slow, virtual.events() as roomy, stage.worker(virtual):
        await virtual.enqueue_many([work.bind("x")] * 100)
        await idle(virtual)
        assert (len(drain(slow)), slow.missed) == (10, 290)
        assert (len(drain(roomy)), roomy.missed) == (300, 0)


async def test_middleware_wraps_each_attempt_of_each_phase_first_outermost(
    autojump_clock, virtual, stage
):
    def layer(name):
        async def middleware(job, call_next):
            stage.started.append(f"{name} {job.phase} {job.attempt}")
            try:
                await call_next()
            finally:
                stage.started.append(f"/{name}")

        return middleware

    parent = stage.task(steps=["finalize"], retry=AT_ONCE)
    stage.fail("x", times=1)
    async with stage.worker(virtual, middleware=[layer("a"), layer("b")]):
        assert await result(await virtual.enqueue(parent.bind("x"))) == []
    assert stage.started == [
        entry
        for attempt, label in [("run 1", "x"), ("run 2", "x"), ("finalize 1", "x:finalize")]
        for entry in (f"a {attempt}", f"b {attempt}", label, "/b", "/a")
    ]


async def skips(job, call_next):
    pass


async def swallows(job, call_next):
    with suppress(RuntimeError):
        await call_next()


async def raises(job, call_next):
    raise actors.GiveUp("not allowed")


@pytest.mark.parametrize("middleware", [skips, swallows, raises])
async def test_without_a_successful_call_next_the_attempt_has_failed(
    autojump_clock, virtual, stage, middleware
):
    work = stage.task(retry=ONCE)
    stage.fail("x")
    async with stage.worker(virtual, middleware=[middleware]):
        job = await virtual.enqueue(work.bind("x"))
        await reaches(job, "dead")
    assert len(await error_types(job)) == 1


async def test_the_result_is_the_handlers_and_a_second_call_keeps_one_spawn(
    autojump_clock, virtual, stage
):
    async def tries_twice(job, call_next):
        try:
            await call_next()
        except RuntimeError:
            await call_next()
        return "mine"

    parent = stage.task("parent", steps=["finalize"], retry=ONCE)
    stage.spawn("root", stage.task().bind("child"))
    stage.fail("root", times=1)
    async with stage.worker(virtual, middleware=[tries_twice]):
        assert await result(await virtual.enqueue(parent.bind("root"))) == ["child"]


async def test_progress_is_merged_and_seen_by_other_clients(url, client):
    done = trio.Event()

    @actors.task
    def count() -> None:
        for n in range(1, 5001):
            actors.current_job().progress(n, 10_000, "half\0way")
        trio.from_thread.run(done.wait)
        actors.current_job().progress(10_000, 10_000)

    async def halfway():
        return [
            j for j in (await other.snapshot()).running if j.progress and j.progress.done == 5000
        ]

    def heard():
        reported.extend(event.progress.done for event in drain(events) if event.kind == "progress")
        return reported

    reported = []
    async with (
        actors.open_client(url) as other,
        client.events(buffer=10_000) as events,
        actors.open_worker(client, [count], grace=0),
    ):
        job = await other.enqueue(count.bind())
        await until(halfway)
        assert (await job.info()).progress.message.startswith("half")
        await until(lambda: 5000 in heard())
        done.set()
        await result(job)
        assert (await job.info()).progress == Progress(10_000, 10_000)
        heard()
    assert reported == sorted(set(reported))
    assert len(reported) < 100


@pytest.mark.parametrize("bad", [(float("nan"), 1), ("many", 1), (1, 2, None), (10**400, 1)])
async def test_odd_progress_harms_no_other_job(autojump_clock, virtual, stage, bad):
    @actors.task(retry=ONCE)
    async def odd() -> None:
        actors.current_job().progress(*bad)
        await trio.sleep(5)

    stage.tasks.append(odd)
    work = stage.task()
    async with stage.worker(virtual):
        await virtual.enqueue_many([odd.bind(), work.bind("x").options(delay=10)])
        await idle(virtual)
    assert [job.state.finished for job in await virtual.find()] == [True, True]
    assert stage.started == ["x"]


async def test_unwanted_kinds_take_no_room_in_the_buffer(client, stage):
    async with client.events(buffer=2, kinds=["paused"]) as events:
        await client.pause(queue="default")
        await client.enqueue_many([stage.task().bind("x")] * 5)
        assert ([event.kind for event in drain(events)], events.missed) == (["paused"], 0)


@actors.task
async def nothing(n: int = 0) -> None:
    pass


async def test_a_broken_log_filter_undoes_no_commit(client, caplog):
    def broken(record):
        raise KeyError("job")

    caplog.set_level(logging.DEBUG, "actors")
    logging.getLogger("actors").addFilter(broken)
    try:
        async with trio.open_nursery() as nursery:
            for n in range(3):
                nursery.start_soon(client.enqueue, nothing.bind(n))
    finally:
        logging.getLogger("actors").removeFilter(broken)
    assert len(await client.find()) == 3
