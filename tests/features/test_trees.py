"""Parents and children: the two phases, failure, cancel, abort and replay."""

import functools
from dataclasses import dataclass

import pytest
import trio

import actors
from actors import Retry
from actors.testing import run_job
from tests.support.stage import AT_ONCE, ONCE, claim_rounds, error_types, states
from tests.support.waiting import idle, reaches, result

BOTH = ("finalize", "abort")


async def children_of(client, job):
    """Handles, in spawn order."""
    return [client.job(info.id) for info in reversed(await client.find(parent=job.id))]


@dataclass
class Part:
    number: int
    data: bytes


@actors.task
def make_part(number: int) -> Part:
    return Part(number, bytes([number % 256]))


async def join(first: Part, parts: actors.Children[Part]) -> list[Part]:
    assert actors.current_job().phase == "finalize"
    return [first, *await parts.results()]


@actors.task(finalize=join)
def split(count: int) -> Part:
    actors.current_job().spawn_children(
        make_part.bind(n).options(priority=n % 7) for n in range(1, count)
    )
    return Part(0, b"\0")


@pytest.mark.parametrize("count", [1, 1200])
async def test_finalize_gets_typed_results_in_spawn_order(client, count):
    async with actors.open_worker(client, [split, make_part], concurrency=20):
        parts = await result(await client.enqueue(split.bind(count)))
    assert parts == [make_part(n) for n in range(count)]


async def test_a_deep_tree_runs_in_one_slot_and_under_its_own_cap(client, stage):
    node = stage.task(steps=["finalize"], max_concurrent=1)
    for depth in range(20):
        stage.spawn(str(depth), node.bind(str(depth + 1)), node.bind("leaf"))
    async with stage.worker(client, concurrency=1):
        root = await client.enqueue(node.bind("0"))
        await result(root)
    finalized = [label for label in stage.started if label[0].isdigit() and ":" in label]
    assert finalized == [f"{depth}:finalize" for depth in range(20, -1, -1)]
    assert [job.parent_id for job in await client.find(parent=root.id)] == [root.id] * 2


async def test_a_tree_deeper_than_the_stack_ends_either_way(autojump_clock, virtual, stage):
    node = stage.task(retry=ONCE)
    for depth in range(1100):
        stage.spawn(str(depth), node.bind(str(depth + 1)))
    stage.fail("1100")
    async with stage.worker(virtual):
        root = await virtual.enqueue(node.bind("0"))
        await virtual.wait_idle()
    assert (await virtual.snapshot()).counts["dead"] == 1101
    assert await root.purge()
    assert not await virtual.find()


async def test_a_parent_without_finalize_waits_and_keeps_its_own_result(client, stage):
    work = stage.task()
    stage.spawn("root", work.bind("child"))
    stage.hold("child")
    async with stage.worker(client):
        root = await client.enqueue(work.bind("root"))
        await stage.starts("child")
        assert await states(root) == ["waiting"]
        stage.release()
        assert await result(root) == "root"


async def test_retries_repeat_only_their_own_phase(client, stage):
    parent = stage.task("parent", steps=BOTH, retry=Retry(3, base=0))
    stage.spawn("root", stage.task(retry=AT_ONCE).bind("child"))
    stage.fail("root", "child", "root:finalize", times=2)
    async with stage.worker(client):
        assert await result(await client.enqueue(parent.bind("root"))) == ["child"]
    assert stage.started == ["root"] * 3 + ["child"] * 3 + ["root:finalize"] * 3
    assert len(await client.find()) == 2


async def test_a_first_phase_that_never_returns_leaves_no_children_and_no_abort(client, stage):
    parent = stage.task("parent", steps=BOTH, retry=ONCE)
    stage.spawn("root", parent.bind("child"))
    stage.fail("root")
    async with stage.worker(client):
        await reaches(await client.enqueue(parent.bind("root")), "dead")
    assert (stage.started, len(await client.find())) == (["root"], 1)


async def test_fail_fast_cancels_siblings_and_then_aborts(client, stage):
    parent, work = stage.task("parent", steps=BOTH), stage.task(retry=ONCE)
    stage.spawn("root", work.bind("bad"), work.bind("slow"), work.bind("late").options(delay=3600))
    stage.hold("bad", "slow")
    stage.fail("bad")
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await stage.starts("bad", "slow")
        stage.release("bad")
        with pytest.raises(actors.JobFailed, match="ChildFailed"):
            await result(root)
    assert await states(*await children_of(client, root)) == ["dead", "cancelled", "cancelled"]
    assert stage.ended == ["root", "bad", "slow", "root:abort"]


async def test_without_fail_fast_all_children_run_first(client, stage):
    parent, work = stage.task("parent", steps=BOTH), stage.task(retry=ONCE)
    stage.spawn("root", work.bind("bad"), work.bind("good"))
    stage.fail("bad")
    async with stage.worker(client, concurrency=1):
        await reaches(await client.enqueue(parent.bind("root").options(fail_fast=False)), "dead")
    assert stage.started == ["root", "bad", "good", "root:abort"]


async def test_optional_children_never_fail_the_parent(client, stage):
    work = stage.task(retry=ONCE)
    stage.fail("bad")

    async def report(_: None, children: actors.Children[str]) -> list:
        with pytest.raises(actors.JobFailed):
            await children.results()
        return [[c.state, c.result, c.error and c.error.message] async for c in children]

    @actors.task(finalize=report)
    async def parent() -> None:
        actors.current_job().spawn_child(work.bind("bad"), optional=True)
        actors.current_job().spawn_child(work.bind("good"))

    async with actors.open_worker(client, [parent, work]):
        seen = await result(await client.enqueue(parent.bind()))
    assert seen == [["dead", None, "bad broke"], ["completed", "good", None]]


async def test_cancel_reaches_every_descendant_and_aborts_from_the_leaves_up(url, client, stage):
    node, work = stage.task("node", steps=BOTH), stage.task()
    stage.spawn("root", node.bind("middle"))
    stage.spawn("middle", work.bind("running"), work.bind("later").options(delay=3600))
    stage.spawn("middle", work.bind("optional"), optional=True)
    stage.hold("running", "optional")
    async with actors.open_client(url) as operator, stage.worker(client):
        root = await operator.enqueue(node.bind("root"))
        await stage.starts("running", "optional")
        assert await root.cancel()
        assert not await operator.find(state="scheduled")
        with pytest.raises(actors.JobCancelled):
            await result(root)
    assert [job.state for job in await client.find()] == ["cancelled"] * 5
    assert stage.ended[-2:] == ["middle:abort", "root:abort"]


async def test_a_parent_ends_only_after_its_child_has_unwound(client, stage):
    unwinding, done = trio.Event(), trio.Event()

    @actors.task
    async def stubborn() -> None:
        try:
            stage.started.append("stubborn")
            await trio.sleep_forever()
        finally:
            unwinding.set()
            with trio.move_on_after(30, shield=True):
                await done.wait()

    stage.tasks.append(stubborn)
    stage.spawn("root", stubborn.bind())
    parent = stage.task(steps=BOTH)
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await stage.starts("stubborn")
        await root.cancel()
        await unwinding.wait()
        await claim_rounds(client)
        assert await states(root, *await children_of(client, root)) == ["waiting", "running"]
        done.set()
        await reaches(root, "cancelled")


@pytest.mark.parametrize("cause", ["fails", "is cancelled"])
async def test_abort_follows_a_finalize_that_does_not_complete(client, stage, cause):
    parent = stage.task(steps=BOTH, retry=ONCE)
    stage.hold("root:finalize")
    stage.fail("root:finalize")
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await stage.starts("root:finalize")
        await root.cancel() if cause == "is cancelled" else stage.release()
        await reaches(root, "dead" if cause == "fails" else "cancelled")
    assert stage.ended == ["root", "root:finalize", "root:abort"]


async def test_abort_is_stored_retried_and_proof_against_a_second_cancel(client, stage):
    parent = stage.task(steps=BOTH, retry=Retry(3, base=0))
    stage.spawn("root", parent.bind("child").options(delay=3600))
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await reaches(root, "waiting")
    await root.cancel()
    await root.cancel()
    stage.hold("root:abort")
    stage.fail("root:abort")
    async with stage.worker(client):
        await stage.starts("root:abort")
        await root.cancel()
        await claim_rounds(client)
        assert stage.running == ["root:abort"]
        stage.release()
        await idle(client)
    info = await root.info()
    assert (info.state, stage.started.count("root:abort")) == ("cancelled", 3)
    assert [e.phase for e in info.errors if e.message == "root:abort broke"] == ["abort"] * 3
    with pytest.raises(actors.JobCancelled, match="Cancelled"):
        await root.result()


@pytest.mark.parametrize(
    ("steps", "broken", "again"),
    [
        (["finalize"], "root:finalize", ["root:finalize"]),
        (BOTH, "root:finalize", ["root", "child", "root:finalize"]),
        (["finalize"], "child", ["root", "child", "root:finalize"]),
    ],
)
async def test_where_a_replayed_parent_starts(client, stage, steps, broken, again):
    parent = stage.task("parent", steps=steps, retry=ONCE)
    stage.spawn("root", stage.task(retry=ONCE).bind("child"))
    stage.fail(broken, times=1)
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await reaches(root, "dead")
        before = len(stage.started)
        assert await root.replay()
        assert await result(root) == ["child"]
    assert stage.started[before:] == again


async def test_replaying_a_child_in_time_saves_its_parent(client, stage):
    parent, work = stage.task("parent", steps=BOTH, fail_fast=False), stage.task(retry=ONCE)
    stage.spawn("root", work.bind("flaky"), work.bind("slow"))
    stage.fail("flaky", times=1)
    stage.hold("slow")
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await stage.starts("flaky")
        flaky, slow = await children_of(client, root)
        await reaches(flaky, "dead")
        stage.hold("flaky")
        await flaky.replay()
        stage.release("slow")
        await result(slow)
        assert await states(root) == ["waiting"]
        stage.release()
        assert await result(root) == ["flaky", "slow"]


async def test_a_dead_parents_child_is_replayed_through_the_parent(client, stage):
    work = stage.task(retry=ONCE)
    stage.spawn("root", work.bind("child"))
    stage.fail("child", times=1)
    async with stage.worker(client):
        root = await client.enqueue(work.bind("root"))
        await reaches(root, "dead")
        (child,) = await children_of(client, root)
        with pytest.raises(actors.ConfigError, match="parent"):
            await child.replay()
        assert await client.replay_all(state="dead") == 1
        assert await result(root) == "root"
        await idle(client)
    assert stage.started == ["root", "child"] * 2


async def test_a_child_of_an_earlier_run_cannot_settle_the_replayed_parent(client, stage):
    parent, work = stage.task("parent", steps=["finalize"]), stage.task(retry=ONCE)
    stage.spawn("root", work.bind("child"))
    stage.fail("child", times=1)
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await reaches(root, "dead")
        (old,) = await children_of(client, root)
        stage.hold("child")
        await root.replay()
        await stage.starts("child", "child")
        with pytest.raises(actors.ConfigError):
            await old.replay()
        stage.release()
        assert await result(root) == ["child"]


async def test_an_optional_child_is_replayed_after_its_parent_completed(client, stage):
    parent = stage.task("parent", steps=BOTH)
    stage.spawn("root", stage.task(retry=ONCE).bind("child"), optional=True)
    stage.fail("child", times=1)
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await result(root)
        (child,) = await children_of(client, root)
        await child.replay()
        await result(child)
        await idle(client)
    assert stage.started == ["root", "child", "root:finalize", "child"]


async def test_the_unique_keys_of_children(client, stage):
    parent, work = stage.task("parent", steps=BOTH), stage.task()
    free, held = (work.bind(key).options(unique_key=key) for key in ("free", "held"))
    stage.spawn("lenient", free, free)
    stage.spawn("lenient", held, optional=True)
    stage.spawn("strict", work.bind("sibling"), held)
    holder = await client.enqueue(held.options(delay=3600))
    async with stage.worker(client):
        lenient, strict = await client.enqueue_many(map(parent.bind, ["lenient", "strict"]))
        assert await result(lenient) == ["free"]
        await reaches(strict, "dead")
    assert "DuplicateJob" in await error_types(strict)
    assert "strict:abort" in stage.started
    assert not await children_of(client, strict)
    assert await states(holder) == ["scheduled"]


async def test_a_waiting_parent_holds_its_unique_key(client, stage):
    work = stage.task()
    stage.spawn("root", work.bind("child").options(delay=3600))
    call = work.bind("root").options(unique_key="u")
    async with stage.worker(client):
        root = await client.enqueue(call)
        await reaches(root, "waiting")
        assert (await client.enqueue(call)).id == root.id
    await root.cancel()
    assert not (await client.enqueue(call)).duplicate


async def test_a_parents_timeout_and_expiry_do_not_cover_its_wait(autojump_clock, virtual, stage):
    parent = stage.task("parent", steps=BOTH, timeout=5)
    stage.spawn("root", stage.task().bind("child").options(delay=600))
    async with stage.worker(virtual):
        root = await virtual.enqueue(parent.bind("root").options(expires_in=10))
        assert await root.result() == ["child"]


async def test_spawning_from_finalize_is_an_error_not_a_lost_child(autojump_clock, virtual, stage):
    work = stage.task()

    async def finalize(_: None, children: actors.Children) -> None:
        actors.current_job().spawn_child(work.bind("late"))

    @actors.task(finalize=finalize, retry=ONCE)
    async def parent() -> None:
        pass

    async with actors.open_worker(virtual, [parent, work]):
        with pytest.raises(actors.JobFailed, match="spawn"):
            await result(await virtual.enqueue(parent.bind()))


async def test_a_parent_whose_spawn_was_refused_is_replayed_from_its_first_phase(client, stage):
    parent = stage.task("parent", steps=["finalize"])
    child = stage.task().bind("child").options(unique_key="u")
    stage.spawn("root", child)
    holder = await client.enqueue(child.options(delay=3600))
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await reaches(root, "dead")
        await holder.cancel()
        await root.replay()
        assert await result(root) == ["child"]


async def test_a_parent_cancelled_while_waiting_is_replayed_from_its_first_phase(client, stage):
    parent = stage.task("parent", steps=["finalize"])
    stage.spawn("root", stage.task().bind("child"), optional=True)
    stage.hold("child")
    async with stage.worker(client):
        root = await client.enqueue(parent.bind("root"))
        await stage.starts("child")
        await root.cancel()
        await reaches(root, "cancelled")
        stage.release()
        await root.replay()
        assert await result(root) == ["child"]


async def test_finalize_may_be_a_partial():
    async def join(separator: str, value: str, children: actors.Children[None]) -> str:
        return separator.join(value)

    @actors.task(finalize=functools.partial(join, "-"))
    async def letters() -> str:
        return "ab"

    assert await run_job(letters.bind()) == "a-b"
