"""Called children, with the cancels, replays and purges that reach them."""

from collections import Counter

import pytest
import trio

import actors
from actors.store.jobs import prune, retention
from actors.testing import run_job
from tests.support.connections import sql
from tests.support.waiting import reaches, result, until
from tests.workflows.flows import double, square
from tests.workflows.support import DAY, ONCE, children_of, started, suspended_at


class Parts:
    """A task that fails for the names in `broken`, and counts its runs."""

    def __init__(self):
        self.broken, self.runs = {"bad"}, Counter()

        @actors.task(retry=ONCE)
        async def part(name: str) -> str:
            self.runs[name] += 1
            if name in self.broken:
                raise OSError(f"{name} broke")
            return name

        self.task, self.bind = part, part.bind


@pytest.fixture
def parts():
    return Parts()


async def joined(_: None, children: actors.Children[str]) -> str:
    return " ".join(await children.results())


def tree_of(parts, **options):
    @actors.task(finalize=joined, fail_fast=False, **options)
    async def tree() -> None:
        actors.current_job().spawn_children(map(parts.bind, ["good", "bad"]))

    return tree


async def test_a_caught_failure_is_the_same_on_every_run(autojump_clock, virtual, parts):
    @actors.task(retry=ONCE)
    async def flow():
        job = actors.current_job()
        with pytest.raises(actors.JobFailed, match="bad broke"):
            await job.call_many("parts", map(parts.bind, ["good", "bad"]))
        if not await job.receive("go"):
            await job.call("other", parts.bind("other"))
        return await job.call_many("none", [])

    parts.broken.add("other")
    async with started(virtual, flow, parts.task) as job:
        await job.signal("go", False)
        await reaches(job, "dead")
        parts.broken.clear()
        await job.replay()
        assert await result(job) == []
    assert parts.runs == {"good": 1, "bad": 1, "other": 2}


@pytest.mark.parametrize("how", ["replay", "replay_all", "only_failed"])
async def test_a_replay_reaches_down_to_the_child_that_failed(client, parts, how):
    @actors.task
    async def inner():
        return await actors.current_job().call_many("parts", map(parts.bind, ["good", "bad"]))

    @actors.task
    async def outer():
        await actors.current_job().step("step", parts.task, "step")
        return await actors.current_job().call("inner", inner.bind())

    async with started(client, outer, inner, parts.task) as job:
        assert len((await reaches(job, "dead")).errors) == 1
        parts.broken.clear()
        if how == "replay_all":
            assert await client.replay_all(state="dead")
        else:
            assert await job.replay(only_failed=how == "only_failed")
        assert await result(job) == ["good", "bad"]
    assert parts.runs == {"step": 1, "good": 1, "bad": 2}


async def test_a_replay_from_the_start_drops_steps_and_changes_keys(client, parts):
    keys = []

    @actors.task
    async def flow():
        job = actors.current_job()
        await job.step("key", keys.append, job.idempotency_key("key"))
        assert job.headers == {}
        return await job.call_many("parts", map(parts.bind, ["good", "bad"]))

    async with started(client, flow, parts.task) as job:
        await reaches(job, "dead")
        parts.broken.clear()
        await job.replay(from_start=True)
        assert await result(job) == ["good", "bad"]
    assert len(set(keys)) == 2
    assert parts.runs == {"good": 2, "bad": 2}


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("only_failed", [False, True])
async def test_only_failed_keeps_the_children_that_completed(
    autojump_clock, virtual, parts, called, only_failed
):
    tree = tree_of(parts)

    @actors.task
    async def flow():
        return await actors.current_job().call("tree", tree.bind())

    async with started(virtual, flow if called else tree, tree, parts.task) as job:
        await reaches(job, "dead")
        parts.broken.clear()
        await job.replay(only_failed=only_failed)
        assert await result(job) == "good bad"
    assert parts.runs == {"good": 1 if only_failed else 2, "bad": 2}


async def test_only_failed_is_refused_after_an_abort(autojump_clock, virtual, parts):
    async def undo(_: None) -> None:
        await actors.current_job().step("undo", double, 1)

    async with started(virtual, tree_of(parts, abort=undo), parts.task) as job:
        await reaches(job, "dead")
        with pytest.raises(actors.ConfigError, match="abort"):
            await job.replay(only_failed=True)


async def test_a_workflow_may_call_and_then_spawn(autojump_clock, virtual, parts):
    @actors.task(finalize=joined)
    async def flow() -> None:
        job = actors.current_job()
        job.spawn_child(parts.bind("early"))
        job.spawn_child(parts.bind(await job.call("c", parts.bind("called")) + "!"))

    async with started(virtual, flow, parts.task) as job:
        assert await result(job) == "early called!"
    assert parts.runs == {"early": 1, "called": 1, "called!": 1}


@pytest.mark.parametrize("state", ["waiting", "running", "scheduled", "pending"])
async def test_a_cancel_reaches_called_children_and_a_replay_revives_them(client, state):
    troubled = [state]

    @actors.task
    async def inner():
        return await actors.current_job().receive("inner")

    @actors.task
    async def flow():
        job, results = actors.current_job(), []

        async def call():
            results.append(await job.call("c", inner.bind()))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(call)
            await job.receive("go")
            if "running" in troubled:
                await job.step("hang", trio.sleep_forever)
            if "scheduled" in troubled:
                raise actors.RetryAfter(DAY)
        return results

    async with actors.open_worker(client, [inner]):
        async with started(client, flow) as job:
            await suspended_at(job, "c")
            if state in ("running", "scheduled"):
                await job.signal("go")
                await reaches(job, state)
            if state != "pending":
                assert await job.cancel()
                await reaches(job, "cancelled")
        if state == "pending":
            await job.signal("go")
            assert await job.cancel()
            await reaches(job, "cancelled")
        [child] = await children_of(client, job)
        assert child.state == "cancelled"

        troubled.clear()
        assert await job.replay()
        await job.signal("go")
        await client.job(child.id).signal("inner", 7)
        async with actors.open_worker(client, [flow]):
            assert await result(job) == [7]


async def test_a_cancelled_child_raises_in_its_caller(autojump_clock, virtual):
    @actors.task
    async def flow():
        try:
            await actors.current_job().call("c", square.bind(1))
        except actors.JobCancelled:
            return "cancelled"

    async with started(virtual, flow) as job:
        [child] = await until(lambda: children_of(virtual, job))
        await virtual.job(child.id).cancel()
        assert await result(job) == "cancelled"


async def test_calls_may_share_a_unique_key_and_depend_on_each_other(autojump_clock):
    @actors.task(retry=ONCE)
    async def flow():
        first = square.bind(2).options(unique_key="k")
        calls = [first, square.bind(9).options(unique_key="k")]
        calls.append(square.bind(3).options(depends_on=[first]))
        return await actors.current_job().call_many("c", calls)

    assert await run_job(flow.bind(), [square]) == [4, 4, 9]


async def test_a_call_that_cannot_be_stored_fails_its_own_job_alone(client):
    @actors.task(retry=ONCE)
    async def flow(needs: list[int]):
        return await actors.current_job().call("c", square.bind(2).options(depends_on=needs))

    bad, good = await client.enqueue_many([flow.bind([10**9]), flow.bind([])])
    async with actors.open_worker(client, [flow, square]):
        assert await result(good) == 4
        with pytest.raises(actors.JobFailed, match="1000000000"):
            await result(bad)


async def test_run_job_gives_the_error_of_a_called_child(parts):
    @actors.task
    async def flow():
        await actors.current_job().call("c", parts.bind("bad"))

    with pytest.raises(actors.JobFailed, match="bad broke"):
        await run_job(flow.bind(), [parts.task])
    with pytest.raises(actors.ConfigError, match="not in tasks"):
        await run_job(flow.bind())


def rows_left(url):
    return [sql(url, f"SELECT count(*) FROM actors_{x}")[0][0] for x in ("steps", "signals")]


async def test_steps_and_signals_are_purged_with_their_job(client, url, parts):
    @actors.task
    async def flow():
        await actors.current_job().receive("go")
        await actors.current_job().call("c", parts.bind("bad"))

    async with started(client, flow, parts.task) as job:
        await job.signal("unread")
        await job.signal("go", unique_key="k")
        await reaches(job, "dead")
    [child] = await children_of(client, job)
    assert not await client.job(child.id).purge()
    assert rows_left(url) == [2, 2]
    assert await job.purge()
    assert rows_left(url) == [0, 0]


async def test_finalize_sees_no_called_child(autojump_clock, parts):
    @actors.task(finalize=joined)
    async def flow() -> None:
        await actors.current_job().call("c", parts.bind("called"))

    assert await run_job(flow.bind(), [parts.task]) == ""


async def test_steps_and_signals_are_pruned_with_their_job(client, url):
    @actors.task
    async def flow():
        await actors.current_job().receive("go")
        await actors.current_job().call("c", square.bind(1))

    async with started(client, flow, square) as job:
        await job.signal("go", unique_key="k")
        await result(job)
    assert rows_left(url) == [2, 1]
    nothing = actors.Retention(keep=0, min_age=0)
    doomed, _ = await client._store.read(retention.find_prunable, retention.Sweep(), nothing)
    assert await client._store.write(prune.delete, doomed) == 2
    assert rows_left(url) == [0, 0]


async def test_steps_show_the_results_and_errors_of_calls(client, parts):
    @actors.task
    async def flow():
        job = actors.current_job()
        await job.call("one", parts.bind("a"))
        await job.call_many("two", map(parts.bind, ["b", "c"]))
        await job.call_many("none", [])
        await job.call_many("mixed", map(parts.bind, ["good", "bad"]), return_exceptions=True)

    async with started(client, flow, parts.task) as job:
        await result(job)
    steps = {step.name: step for step in await job.steps()}
    assert (steps["one"].result, steps["two"].result) == ("a", ["b", "c"])
    assert (steps["mixed"].result, str(steps["mixed"].error)) == (
        ["good", None],
        "OSError: bad broke",
    )
