"""A unique key is held by at most one unfinished job for each task and key."""

import pytest
import trio

import actors
from tests.support.processes import Processes, Record
from tests.support.stage import AT_ONCE, error_types, states
from tests.support.waiting import idle, reaches, result, until


@actors.task
async def echo(text: str) -> str:
    return text


@actors.task(retry=actors.Retry(base=0))
async def hold(record: Record, text: str, fail: bool = False) -> str:
    record.note("started", text)
    await record.wait("release")
    record.note("ended", text)
    if fail:
        raise OSError
    return text


def keyed(text, unique_key="K", **options):
    return echo.bind(text).options(unique_key=unique_key, **options)


async def test_a_mixed_batch_gives_four_ids_in_order_and_two_new_rows(client):
    held = await client.enqueue(keyed("held"))
    before = client.commits
    jobs = await client.enqueue_many(
        [keyed("again"), keyed("first", "J"), keyed("second", "J"), echo.bind("keyless")]
    )
    assert client.commits == before + 1
    assert [job.duplicate for job in jobs] == [True, False, True, False]
    assert (jobs[0].id, jobs[1].id) == (held.id, jobs[2].id)
    texts = [(await job.info()).arguments["text"] for job in jobs]
    assert texts == ["held", "first", "first", "keyless"]
    assert len(await client.find()) == (await client.snapshot()).counts["pending"] == 3


async def test_a_key_is_scoped_by_task_and_key_but_not_by_queue(client):
    other = actors.task(echo.function, name="other")
    calls = [keyed("a"), keyed("a", key="x"), keyed("a", "k"), keyed("a", queue="elsewhere")]
    calls.append(other.bind("a").options(unique_key="K"))
    first = await client.enqueue_many(calls)
    assert [job.duplicate for job in first] == [False, False, False, True, False]
    assert [(await client.enqueue(call)).id for call in calls] == [job.id for job in first]


async def test_every_ending_frees_the_key(client):
    @actors.task
    async def end(how: str) -> None:
        if how == "dead":
            raise actors.GiveUp(how)

    async with actors.open_worker(client, [end]):
        for state in ("completed", "dead", "cancelled", "completed"):
            delay = 3600 if state == "cancelled" else None
            job = await client.enqueue(end.bind(state).options(unique_key="K", delay=delay))
            assert not job.duplicate
            if delay:
                await job.cancel()
            await reaches(job, state)


async def test_competing_clients_get_one_job_for_each_key(client, url):
    batches = []

    async def enqueue(sender):
        batches.append(await sender.enqueue_many(keyed("a", str(n)) for n in range(50)))

    async with actors.open_client(url) as other, trio.open_nursery() as nursery:
        for sender in [client, other] * 4:
            nursery.start_soon(enqueue, sender)
    assert len({tuple(job.id for job in batch) for batch in batches}) == 1
    assert sum(not job.duplicate for batch in batches for job in batch) == 50
    assert (await client.snapshot()).counts["pending"] == 50


async def test_the_key_is_held_while_running_and_through_a_retry(client, tmp_path):
    @actors.task
    async def throttled(record: Record) -> None:
        await record.wait("release")
        raise actors.RetryAfter(3600)

    record = Record(tmp_path / "record")
    call = throttled.bind(record).options(unique_key="K")
    async with actors.open_worker(client, [throttled]):
        job = await client.enqueue(call)
        for state in ("running", "scheduled"):
            await reaches(job, state)
            again = await client.enqueue(call)
            assert (again.id, again.duplicate) == (job.id, True)
            record.note("release")


@pytest.mark.parametrize("on_duplicate", ["keep", "replace"])
async def test_the_key_is_enqueued_again_during_a_rescue(client, url, tmp_path, on_duplicate):
    record = Record(tmp_path / "record")
    job = await client.enqueue(hold.bind(record, "old").options(unique_key="K"))
    with Processes() as processes:
        processes.worker(url, [hold], lease=0.5)
        await record.wait("started")
    again = await client.enqueue(
        hold.bind(record, "new").options(unique_key="K", on_duplicate=on_duplicate)
    )
    record.note("release")
    async with actors.open_worker(client, [hold], lease=0.5):
        await idle(client)
    if on_duplicate == "keep":
        assert (again.id, record.values("ended")) == (job.id, ["old"])
    else:
        assert ((await job.info()).state, record.values("ended")) == ("cancelled", ["new"])


async def test_replay_needs_the_key_to_be_free(client):
    old = await client.enqueue(keyed("old"))
    await old.cancel()
    new = await client.enqueue(keyed("new"))
    with pytest.raises(actors.DuplicateJob):
        await old.replay()
    assert await client.replay_all() == 0
    await new.cancel()
    assert await client.replay_all() == 1
    [holder] = await client.find(state="pending")
    assert (await client.enqueue(keyed("third"))).id == holder.id


async def test_a_replay_that_races_an_enqueue_leaves_one_holder(client, url):
    async def replay(job):
        try:
            await job.replay()
        except actors.DuplicateJob:
            assert (await job.info()).state == "cancelled"

    calls = [keyed("a", str(n)) for n in range(30)]
    jobs = await client.enqueue_many(calls)
    await client.cancel_all()
    async with actors.open_client(url) as other:
        for job, call in zip(jobs, calls, strict=True):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(replay, job)
                nursery.start_soon(other.enqueue, call)
    holders = await client.find(state="pending")
    assert sorted(int(info.unique_key) for info in holders) == list(range(30))


async def test_replace_takes_the_newest_arguments_and_start_time(client):
    first = await client.enqueue(keyed("a"))
    second = await client.enqueue(keyed("b", on_duplicate="replace", delay=3600))
    assert (second.id, second.duplicate) == (first.id, True)
    assert (await first.info()).state == "scheduled"
    await client.enqueue_many(keyed(text, on_duplicate="replace") for text in "cd")
    async with actors.open_worker(client, [echo]):
        assert await result(first) == "d"
    assert sum((await client.snapshot()).counts.values()) == 1
    with pytest.raises(actors.ConfigError, match="unique_key"):
        await client.enqueue(echo.bind("a").options(on_duplicate="replace"))


@pytest.mark.parametrize("fail", [False, True])
async def test_replace_waits_for_a_holder_that_has_started(client, tmp_path, fail):
    record = Record(tmp_path / "record")

    def call(text, fail=False):
        return hold.bind(record, text, fail).options(unique_key="K", on_duplicate="replace")

    async with actors.open_worker(client, [hold]):
        old = await client.enqueue(call("old", fail))
        await until(lambda: record.notes("started"))
        new = await client.enqueue(call("new"))
        newest = await client.enqueue(call("newest"))
        assert old.id != new.id == newest.id
        assert (await new.info()).state == "blocked"
        record.note("release")
        assert await result(new) == "newest"
    assert record.values("started") == ["old", "newest"]
    assert (await old.info()).state == ("cancelled" if fail else "completed")


async def test_replace_takes_the_newest_queue_priority_and_timeout(client):
    job = await client.enqueue(keyed("a", queue="old", timeout=1e-9))
    await client.enqueue(keyed("b", on_duplicate="replace", queue="new", priority=9))
    info, queues = await job.info(), (await client.snapshot()).queues
    assert (info.queue, info.priority) == ("new", 9)
    assert [name for name, counts in queues.items() if counts["pending"]] == ["new"]
    async with actors.open_worker(client, [echo], queues=["new"]):
        assert await result(job) == "b"


async def test_a_holder_that_expired_with_no_worker_up_swallows_no_call(client):
    old = await client.enqueue(keyed("old", expires_in=1e-6))
    dependent = await client.enqueue(echo.bind("x").options(depends_on=[old]))
    new = await client.enqueue(keyed("new"))
    assert await states(old, dependent, new) == ["cancelled", "cancelled", "pending"]
    assert (new.duplicate, await error_types(old)) == (False, ["Expired"])


async def test_a_holder_that_is_being_cancelled_swallows_no_call(client, stage):
    work = stage.task(steps=["abort"])
    stage.spawn("old", work.bind("child").options(delay=3600))
    stage.hold("old:abort")
    async with stage.worker(client):
        old = await client.enqueue(work.bind("old").options(unique_key="K"))
        await reaches(old, "waiting")
        await old.cancel()
        new, again = [await client.enqueue(work.bind("new").options(unique_key="K")) for _ in "12"]
        assert (await states(new), again.id) == (["blocked"], new.id)
        stage.release()
        assert await result(new) == "new"
    assert stage.started == ["old", "old:abort", "new"]


async def test_a_call_cannot_depend_on_the_job_that_it_replaces(client, stage):
    call = stage.task().bind("a").options(unique_key="K", on_duplicate="replace")
    stage.hold("a")
    async with stage.worker(client):
        job = await client.enqueue(call)
        await stage.starts("a")
        with pytest.raises(actors.ConfigError, match=f"depends on job {job.id}, whose unique key"):
            await client.enqueue(call.options(depends_on=[job]))


async def test_replace_leaves_a_child_to_its_parent_and_runs_after_it(client, stage):
    parent, child = stage.task("parent", steps=["finalize"]), stage.task("child", retry=AT_ONCE)
    stage.spawn("root", child.bind("spawned").options(unique_key="K"))
    stage.fail("spawned", times=1)
    await client.pause(task=child)
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await reaches(root, "waiting")
        call = child.bind("outside").options(unique_key="K", on_duplicate="replace")
        outside = await client.enqueue(call)
        await client.resume(task=child)
        assert (await result(root), await result(outside)) == (["spawned"], "outside")
    assert [each for each in stage.started if "root" not in each] == [*["spawned"] * 2, "outside"]


@pytest.mark.parametrize("held", [False, True])
async def test_a_child_spawned_as_optional_and_as_required_is_required(client, stage, held):
    call = stage.task("child").bind("bad").options(unique_key="K")
    stage.spawn("root", call, optional=True)
    stage.spawn("root", call)
    stage.fail("bad", error=actors.GiveUp("no"))
    if held:
        await client.enqueue(call.options(delay=3600))
    root = await client.enqueue(stage.task().bind("root"))
    async with stage.worker(client):
        await reaches(root, "dead")
    assert await error_types(root) == ["DuplicateJob" if held else "ChildFailed"]
