"""Compensation with `on_abort`, and replays of jobs that have undone something."""

import pytest
import trio

import actors
from tests.support import invariants
from tests.support.waiting import reaches, result, until
from tests.workflows.support import DAY, ONCE, children_of, started, suspended_at


class Saga:
    def __init__(self):
        self.log, self.keys, self.broken = [], [], set()

        @actors.task(retry=ONCE)
        async def undo(name: str) -> None:
            self.log.append(f"undo {name}")
            if f"slow {name}" in self.broken:
                await actors.current_job().receive("finish")
            if f"undo {name}" in self.broken:
                raise OSError

        async def do(name):
            self.log.append(name)
            self.keys.append(actors.current_job().idempotency_key(name))

        @actors.task(retry=ONCE)
        async def flow():
            job = actors.current_job()
            await job.step("quote", do, "quote")
            for name in ("reserve", "charge"):
                await job.on_abort(name, undo.bind(name))
                await job.step(name, do, name)
            if not await job.receive("go"):
                raise actors.GiveUp("no")

        self.tasks = flow, undo


@pytest.fixture
def saga():
    return Saga()


@pytest.mark.parametrize("end", ["dead", "cancelled", "completed"])
async def test_they_run_newest_first_unless_the_job_completes(client, saga, end):
    saga.broken.add("undo charge")
    async with started(client, *saga.tasks) as job:
        await suspended_at(job, "go")
        await (job.cancel() if end == "cancelled" else job.signal("go", end == "completed"))
        await reaches(job, end)
        undone = [] if end == "completed" else ["undo charge", "undo reserve"]
        assert saga.log == ["quote", "reserve", "charge", *undone]
        await client._store.read(invariants.check, {})
        if undone:
            saga.broken.clear()
            dead, _ = await children_of(client, job)
            assert await client.job(dead.id).replay()
            await result(client.job(dead.id))


async def test_no_later_cancel_stops_them(autojump_clock, virtual, saga):
    saga.broken.add("slow charge")
    flow, undo = saga.tasks

    @actors.task
    async def outer():
        await actors.current_job().call("saga", flow.bind())

    async with started(virtual, outer, flow, undo) as top:
        [inner] = await until(lambda: children_of(virtual, top))
        job = virtual.job(inner.id)
        await job.signal("go", False)
        [undoing] = await until(lambda: children_of(virtual, job))
        assert "It will be dead once" in await job.why()
        assert await top.cancel()
        assert not await job.cancel()
        await virtual.job(undoing.id).signal("finish")
        await reaches(top, "cancelled")
    assert [x.state for x in await children_of(virtual, job)] == ["completed", "completed"]


async def test_nothing_ships_on_a_refunded_charge(client, saga):
    async with started(client, *saga.tasks) as job:
        await job.signal("go", False)
        await reaches(job, "dead")
        before = await job.steps()
        for how in ({}, {"from_step": "charge"}, {"from_step": "go"}):
            with pytest.raises(actors.ConfigError, match="on_abort 'reserve' has run"):
                await job.replay(**how)
        with pytest.raises(actors.ConfigError, match="did you mean 'reserve'"):
            await job.replay(from_step="reserv")
        assert await job.steps() == before

        saga.log.clear()
        assert await job.replay(from_step="reserve")
        await job.signal("go", False)
        await reaches(job, "dead")
    assert saga.log == ["reserve", "charge", "undo charge", "undo reserve"]
    assert len(set(saga.keys)) == 5


async def test_a_replay_from_a_step_renews_only_the_dropped_keys(autojump_clock, virtual):
    keys = []

    @actors.task(retry=ONCE)
    async def flow():
        job = actors.current_job()
        keys.append([job.idempotency_key(name) for name in ("a", "b", "other")])
        for name in "ab":
            await job.step(name, str)
        raise OSError

    async with started(virtual, flow) as job:
        for how in ({"from_step": "b"}, {}, None):
            await reaches(job, "dead")
            assert how is None or await job.replay(**how)
    assert [old == new for old, new in zip(*keys[:2], strict=True)] == [True, False, True]
    assert keys[1] == keys[2]


@pytest.mark.parametrize("stop", ["shutdown", "timeout", "cancel"])
async def test_clean_up_runs_only_if_the_job_will_not_go_on(autojump_clock, virtual, stop):
    log, working = [], trio.Event()

    async def ship():
        if not working.is_set():
            working.set()
            await trio.sleep_forever()
        log.append("ship")

    @actors.task(timeout=60)
    async def flow():
        job = actors.current_job()
        try:
            await job.step("ship", ship)
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await job.step("release", log.append, "release")
            raise

    async with started(virtual, flow) as job:
        await working.wait()
        if stop == "cancel":
            await job.cancel()
            await reaches(job, "cancelled")
            with pytest.raises(actors.ConfigError, match="because it was cancelled"):
                await job.replay()
        elif stop == "timeout":
            await result(job, DAY)
    if stop == "shutdown":
        async with actors.open_worker(virtual, [flow]):
            await result(job)
    assert log == ["release" if stop == "cancel" else "ship"]
