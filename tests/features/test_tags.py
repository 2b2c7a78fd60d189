"""Tags, and the other options that `JobInfo` shows."""

from datetime import timedelta

import pytest
import trio

import actors
from actors.testing import assert_enqueued
from tests.support import round_trips
from tests.support.effort import stored_rows
from tests.support.stage import START
from tests.support.waiting import idle, reaches, result

ODD = "100%_'\"\\ é\n[/x]"


async def tagged(client, tag):
    return [job.id for job in await client.find(tag=tag)]


@actors.task
def leaf() -> list[str]:
    return actors.blocking.current_job().tags


@actors.task
async def branch() -> list[str]:
    return await actors.current_job().call("leaf", leaf.bind().options(tags=["leaf", "root"]))


@actors.task
async def root() -> dict[str, str]:
    actors.current_job().spawn_child(branch.bind().options(tags=["branch"]))
    return actors.current_job().headers


async def test_children_inherit_tags_whether_spawned_or_called(client):
    job = await client.enqueue(root.bind().options(tags=["root", ODD, ODD], headers={"a": "b"}))
    async with actors.open_worker(client, [root, branch, leaf]):
        assert await result(job) == {"a": "b"}
    lowest, middle, top = await client.find(tag=ODD)
    assert (top.tags, top.headers) == (["root", ODD], {"a": "b"})
    assert lowest.tags == middle.result == ["root", ODD, "branch", "leaf"]
    assert await tagged(client, "branch") == [lowest.id, middle.id]


@pytest.mark.parametrize("size", [4, 2100])
async def test_each_job_of_a_batch_gets_its_own_tags(client, stage, size):
    call = stage.task().bind("x")
    jobs = await client.enqueue_many(
        call.options(tags=["odd", str(n)] if n % 2 else []) for n in range(size)
    )
    assert await tagged(client, "odd") == [job.id for job in jobs[::-2][:100]]
    assert await tagged(client, "1") == [jobs[1].id]


async def test_tags_are_replaced_with_the_call_and_go_with_the_job(url, client, stage):
    call = stage.task().bind("x").options(unique_key="u")
    job = await client.enqueue(call.options(tags=["old", "both"]))
    await client.enqueue(call.options(tags=["ignored"]))
    replacing = call.options(on_duplicate="replace")
    await client.enqueue(replacing.options(tags=["both", "new"]))
    found = [await tagged(client, tag) for tag in ("old", "ignored", "both", "new")]
    assert found == [[], [], [job.id], [job.id]]
    await client.enqueue(replacing)
    assert ((await job.info()).tags, await tagged(client, "new")) == ([], [])

    await client.enqueue(replacing.options(tags=["last"]))
    assert await client.cancel_all(tag="last") == 1
    await job.replay(from_start=True)
    assert ((info := await job.info()).tags, info.headers) == (["last"], {})
    await job.cancel()
    assert await client.purge(tag="last") == 1
    assert stored_rows(url)["actors_tags"] == 0


def test_a_tagged_enqueue_is_one_round_trip(postgres_url):
    @round_trips.in_lockstep
    async def enqueue(url, relay):
        async with actors.open_client(url) as client:
            return await relay.count(lambda: client.enqueue(leaf.bind().options(tags=["a", "b"])))

    assert enqueue(postgres_url) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tags": "one"}, "give a list"),
        ({"tags": {"customer": "7"}}, "give a list"),
        ({"tags": [""]}, "not empty"),
        ({"tags": [7]}, "a string"),
        ({"tags": ["a\0"]}, "no NUL"),
        ({"tags": ["é" * 128]}, "255 bytes"),
        ({"tags": map(str, range(33))}, "at most 32"),
    ],
)
def test_bad_tags_are_refused(options, message):
    with pytest.raises(actors.ConfigError, match=message):
        leaf.bind().options(**options)


async def test_inherited_tags_count_toward_the_limit(autojump_clock, virtual):
    job = await virtual.enqueue(root.bind().options(tags=map(str, range(32))))
    async with actors.open_worker(virtual, [root]):
        assert "at most 32 tags" in (await reaches(job, "dead")).errors[0].message


async def test_assert_enqueued_compares_tags(autojump_clock, virtual):
    await virtual.enqueue(leaf.bind().options(tags=["a", "b"]))
    await assert_enqueued(virtual, leaf.bind().options(tags=["b"]))
    with pytest.raises(AssertionError, match="tags is"):
        await assert_enqueued(virtual, leaf.bind().options(tags=["c"]))


async def test_info_shows_a_jobs_options_and_its_worker(autojump_clock, virtual, stage):
    work = stage.task(timeout=5)
    stage.hold("x")
    needs = await virtual.enqueue_many([work.bind("a"), work.bind("b")])
    job = await virtual.enqueue(work.bind("x").options(depends_on=needs, expires_in=60))
    info = await job.info()
    assert info.depends_on == [need.id for need in needs]
    assert (info.timeout, info.expires_at) == (5, START + timedelta(seconds=60))
    async with stage.worker(virtual) as worker:
        assert (await reaches(job, "running")).worker_id == worker.id
        stage.release()
        await idle(virtual)
    assert (await job.info()).worker_id is None


@pytest.mark.parametrize(
    ("failures", "state", "attempts"),
    [(0, "running", 1), (1, "running", 2), (1, "scheduled", 1), (0, "pending", 0)],
)
async def test_a_cancelled_job_shows_the_attempts_that_began(
    autojump_clock, virtual, failures, state, attempts
):
    @actors.task
    async def work() -> None:
        if actors.current_job().attempt <= failures:
            raise actors.RetryAfter(10)
        await trio.sleep_forever()

    job = await virtual.enqueue(work.bind())
    async with actors.open_worker(virtual, [leaf if state == "pending" else work]):
        await trio.sleep(5 if state == "scheduled" else 50)
        assert (await job.info()).state == state
        await job.cancel()
        assert (await reaches(job, "cancelled")).attempts == attempts
