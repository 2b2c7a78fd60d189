"""depends_on: graphs, what is refused, and long chains."""

import pytest
import trio

import actors
from tests.support.long import long
from tests.support.stage import AT_ONCE, ONCE, claim_rounds, error_types, states
from tests.support.waiting import idle, reaches, result


async def test_a_graph_of_calls_jobs_and_ids_runs_in_order(client, stage):
    work = stage.task(retry=AT_ONCE)
    stage.fail("top", times=1)
    stage.hold("right")
    top = await client.enqueue(work.bind("top"))
    left = work.bind("left").options(depends_on=[top, top.id])
    right = work.bind("right").options(depends_on=[top.id], unique_key="r")
    bottom = work.bind("bottom").options(depends_on=[left, right, top], priority=9)
    jobs = await client.enqueue_many([bottom, right, left])
    assert await states(*jobs) == ["blocked"] * 3
    async with stage.worker(client):
        await result(jobs[2])
        await claim_rounds(client)
        assert await states(jobs[0]) == ["blocked"]
        stage.release()
        await idle(client)
        await result(await client.enqueue(work.bind("after").options(depends_on=jobs)))
    assert stage.started[:2] + stage.started[4:] == ["top", "top", "bottom", "after"]


async def test_a_dependent_waits_for_a_whole_tree_and_for_its_own_delay(
    autojump_clock, virtual, stage
):
    work = stage.task()
    stage.spawn("root", work.bind("child").options(delay=100))
    root = await virtual.enqueue(work.bind("root"))
    await virtual.enqueue_many(
        work.bind(str(n)).options(depends_on=[root], delay=n) for n in (50, 200)
    )
    async with stage.worker(virtual):
        await virtual.wait_idle()
    assert stage.times == pytest.approx([0, 100, 100, 200], abs=1)


async def test_a_failure_cancels_dependents_which_can_be_replayed_after_it(client, stage):
    work = stage.task(retry=ONCE)
    stage.fail("a", times=1)
    first = work.bind("a")
    second = work.bind("b").options(depends_on=[first])
    a, b, c = await client.enqueue_many(
        [first, second, work.bind("c").options(depends_on=[second])]
    )
    async with stage.worker(client):
        with pytest.raises(actors.JobCancelled, match="DependencyFailed"):
            await result(c)
    with pytest.raises(actors.ConfigError):
        await b.replay()
    for job in a, b, c:
        await job.replay()
    assert await states(a, b, c) == ["pending", "blocked", "blocked"]
    async with stage.worker(client):
        await result(c)
    assert stage.started == ["a", "a", "b", "c"]


async def test_replay_all_brings_back_a_cancelled_chain(client, stage):
    jobs = await client.enqueue_many(reversed(chain(stage.task(), 5)))
    await jobs[-1].cancel()
    assert await client.replay_all(state="cancelled") == 5
    async with stage.worker(client):
        await idle(client)
    assert stage.started == list("01234")


async def test_a_cancelled_dependent_stays_cancelled_and_a_replayed_one_waits_once(client, stage):
    work = stage.task()
    needs = await client.enqueue_many([work.bind("a"), work.bind("b")])
    gone, back = await client.enqueue_many(work.bind(x).options(depends_on=needs) for x in "xy")
    await gone.cancel()
    await back.cancel()
    await back.replay()
    async with stage.worker(client, concurrency=1):
        await idle(client)
    assert stage.started == ["a", "b", "y"]


async def test_a_bad_dependency_is_refused_by_entry_and_nothing_is_stored(client, stage):
    work = stage.task()
    holder = work.bind("holder").options(unique_key="u")
    _, failed = await client.enqueue_many([holder, work.bind("failed")])
    await failed.cancel()
    fresh = work.bind("fresh").options(unique_key="v")
    for need in 999_999, failed, work.bind("not in the batch"):
        batch = [holder, fresh, fresh, work.bind("x"), work.bind("y").options(depends_on=[need])]
        with pytest.raises(actors.ConfigError, match="entry 4"):
            await client.enqueue_many(batch)
    assert len(await client.find()) == 2


async def test_a_dependency_on_a_duplicate_is_one_on_its_holder(client, stage):
    work = stage.task()
    holder = await client.enqueue(work.bind("holder").options(unique_key="u", delay=3600))
    again = work.bind("again").options(unique_key="u")
    _, dependent = await client.enqueue_many([again, work.bind("x").options(depends_on=[again])])
    await holder.cancel()
    assert await error_types(dependent) == ["DependencyFailed"]


async def test_a_cycle_made_by_deduplication_is_refused(client, stage):
    work = stage.task()
    twin = work.bind("twin").options(unique_key="u")
    middle = work.bind("middle").options(depends_on=[twin])
    first = work.bind("first").options(unique_key="u", depends_on=[middle])
    with pytest.raises(actors.ConfigError, match=r"entry \d"):
        await client.enqueue_many([first, middle, twin])
    assert not await client.find()


async def test_a_cycle_made_by_replace_is_refused(client, stage):
    work = stage.task()
    holder = await client.enqueue(work.bind("a").options(unique_key="u"))
    dependent = await client.enqueue(work.bind("b").options(depends_on=[holder]))
    with pytest.raises(actors.ConfigError, match="entry 0"):
        await client.enqueue(
            work.bind("c").options(unique_key="u", on_duplicate="replace", depends_on=[dependent])
        )
    assert await states(holder, dependent) == ["pending", "blocked"]


@pytest.mark.parametrize("target", ["parent", "root", "dependent of the root"])
async def test_a_child_that_would_wait_for_its_ancestor_fails_the_spawn(client, stage, target):
    work = stage.task()
    root = await client.enqueue(work.bind("root"))
    after = await client.enqueue(work.bind("after").options(depends_on=[root]))

    @actors.task
    async def parent() -> None:
        job = actors.current_job()
        need = {"parent": job.id, "root": root}.get(target, after)
        job.spawn_child(work.bind("child").options(depends_on=[need]))

    stage.tasks.append(parent)
    stage.spawn("root", parent.bind())
    async with stage.worker(client):
        await idle(client)
    assert await states(root, after) == ["dead", "cancelled"]
    assert stage.started == ["root"]


async def test_two_trees_cannot_wait_for_each_other(client, stage):
    work = stage.task()
    a, b = await client.enqueue_many([work.bind("a"), work.bind("b")])
    stage.spawn("a", work.bind("x").options(depends_on=[b]))
    stage.spawn("b", work.bind("y").options(depends_on=[a]))
    async with stage.worker(client):
        await idle(client)
    assert await states(a, b) == ["dead", "dead"]


async def test_siblings_can_depend_on_each_other(client, stage):
    work = stage.task()
    stage.spawn("root", *reversed(chain(work, 3)))
    async with stage.worker(client):
        await result(await client.enqueue(work.bind("root")))
    assert stage.started == ["root", "0", "1", "2"]


async def test_no_dependent_is_stranded_by_a_job_that_ends_as_it_is_enqueued(url, client, stage):
    work = stage.task()

    async def extend(producer):
        last = await producer.enqueue(work.bind("x"))
        for _ in range(25):
            free = await producer.enqueue(work.bind("x"))
            last = await producer.enqueue(work.bind("x").options(depends_on=[last, free]))

    async with actors.open_client(url) as other, stage.worker(client), stage.worker(other):
        async with trio.open_nursery() as nursery:
            for producer in [client, other] * 2:
                nursery.start_soon(extend, producer)
        await idle(client)
    assert len(stage.started) == 4 * 51


async def test_a_thousand_jobs_fan_in_and_out(client, stage):
    work = stage.task()
    sources = [work.bind("source") for _ in range(1000)]
    hub = work.bind("hub").options(depends_on=sources)
    await client.enqueue_many(
        [*sources, hub, *[work.bind("sink").options(depends_on=[hub])] * 1000]
    )
    async with stage.worker(client):
        await idle(client)
    assert stage.started == ["source"] * 1000 + ["hub"] + ["sink"] * 1000


def chain(work, length):
    calls = [work.bind("0")]
    for n in range(1, length):
        calls.append(work.bind(str(n)).options(depends_on=[calls[-1]]))
    return calls


@pytest.mark.parametrize("length", [3000, long(100_000)])
async def test_a_long_chain_is_stored_started_and_cancelled(client, stage, length):
    jobs = await client.enqueue_many(chain(stage.task(), length))
    stage.hold("20")
    async with stage.worker(client):
        await stage.starts("20")
        await jobs[20].cancel()
        await reaches(jobs[-1], "cancelled", patience=120)
    counts = (await client.snapshot()).counts
    assert (counts["completed"], counts["cancelled"]) == (20, length - 20)


async def test_a_cycle_through_a_job_that_could_be_replayed_is_refused(client, stage):
    work = stage.task()
    late = work.bind("late").options(unique_key="K", on_duplicate="replace", delay=3600)
    need = await client.enqueue(late)
    stage.spawn("root", work.bind("child").options(depends_on=[need]), optional=True)
    stage.spawn("root", work.bind("slow").options(delay=3600))
    root = await client.enqueue(work.bind("root"))
    async with stage.worker(client):
        await reaches(root, "waiting")
    await client.cancel_all(state="blocked")
    with pytest.raises(actors.ConfigError, match="cycle"):
        await client.enqueue(late.options(depends_on=[root]))
