"""Middleware that goes on after the handler has returned."""

import threading

import pytest
import trio

import actors
from tests.support.stage import ONCE, error_types
from tests.support.waiting import reaches, result, until


def lingering(seconds, finished):
    async def middleware(job, call_next):
        await call_next()
        await trio.sleep(seconds)
        finished.append(job.phase)

    return middleware


async def test_a_thread_that_returns_late_has_completed(client):
    @actors.task(timeout=0.2, retry=ONCE)
    def late() -> str:
        try:
            while True:
                trio.from_thread.check_cancelled()
                threading.Event().wait(0.005)
        except trio.Cancelled:
            return "done"

    finished = []
    async with actors.open_worker(client, [late], middleware=[lingering(0, finished)]):
        assert await result(await client.enqueue(late.bind())) == "done"
    assert finished == ["run"]


async def test_a_cancel_after_the_first_phase_returned_runs_abort(autojump_clock, virtual, stage):
    job = await virtual.enqueue(stage.task(steps=["finalize", "abort"]).bind("a"))
    finished = []
    async with stage.worker(virtual, middleware=[lingering(1, finished)]):
        await until(lambda: stage.ended)
        await job.cancel()
        await reaches(job, "cancelled")
    assert finished == ["run", "abort"]


async def test_it_takes_as_long_as_it_likes_if_nothing_stops_it(autojump_clock, virtual, stage):
    job = await virtual.enqueue(stage.task().bind("a"))
    async with stage.worker(virtual, middleware=[lingering(3600, [])]):
        assert await job.result() == "a"


async def test_one_that_hangs_is_cut_off_and_its_job_not_completed(autojump_clock, virtual, stage):
    timed, plain = stage.task("timed", timeout=10, retry=ONCE), stage.task("plain")
    jobs = await virtual.enqueue_many([timed.bind("a"), plain.bind("b")])
    async with stage.worker(virtual, middleware=[lingering(3600, [])]):
        with pytest.raises(actors.JobFailed):
            await jobs[0].result()
        assert (trio.current_time(), await error_types(jobs[0])) == (12, ["TimeoutError"])
    assert (trio.current_time(), (await jobs[1].info()).state) == (14, "pending")


async def test_its_own_children_are_kept_and_a_failed_call_s_are_not(client, stage):
    work = stage.task()
    stage.spawn("root", work.bind("child"))
    stage.fail("root", times=1)

    async def twice(job, call_next):
        if not job.parent_id:
            job.spawn_child(work.bind("before"))
        try:
            await call_next()
        except RuntimeError:
            await call_next()

    async with stage.worker(client, middleware=[twice]):
        await result(await client.enqueue(work.bind("root")))
    assert sorted(stage.started) == ["before", "child", "root", "root"]


async def test_one_with_the_wrong_parameters_is_refused(client, stage):
    with pytest.raises(actors.ConfigError, match="call_next"):
        async with stage.worker(client, middleware=[lambda job: None]):
            pass


async def with_a_finally(job, call_next):
    try:
        await call_next()
    finally:
        await trio.lowlevel.checkpoint()


async def test_its_finally_does_not_hide_that_a_thread_still_runs(client):
    started, release = threading.Event(), threading.Event()

    @actors.task
    def stubborn() -> None:
        started.set()
        release.wait(30)

    async with actors.open_worker(client, [stubborn], grace=0, middleware=[with_a_finally]):
        job = await client.enqueue(stubborn.bind())
        await until(started.is_set)
    state = (await job.info()).state
    release.set()
    assert state == "running"


async def test_its_finally_does_not_hide_a_late_error(autojump_clock, virtual):
    @actors.task(timeout=1)
    async def late() -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        raise actors.GiveUp("no")

    async with actors.open_worker(virtual, [late], middleware=[with_a_finally]):
        await reaches(job := await virtual.enqueue(late.bind()), "dead")
    assert await error_types(job) == ["GiveUp"]


@actors.task
async def nothing(n: int = 0) -> None:
    pass


async def in_a_nursery(job, call_next):
    async with trio.open_nursery():
        await call_next()


async def test_a_live_thread_is_not_handed_back_through_a_middleware_s_nursery(client):
    started, release = threading.Event(), threading.Event()

    @actors.task
    def stubborn() -> None:
        started.set()
        release.wait(30)

    async with actors.open_worker(client, [stubborn], grace=0, middleware=[in_a_nursery]):
        job = await client.enqueue(stubborn.bind())
        await until(started.is_set)
    state = (await job.info()).state
    release.set()
    assert state == "running"


async def test_an_unfit_payload_is_dead_at_once_through_a_middleware_s_nursery(client):
    @actors.task(name=nothing.name)
    async def changed(n: str) -> None:
        pass

    job = await client.enqueue(nothing.bind(1))
    async with actors.open_worker(client, [changed], middleware=[in_a_nursery]):
        await reaches(job, "dead")
    assert [error.type for error in (await job.info()).errors] == ["PayloadError"]
