"""Random programs, stopped and killed at random points, decide the same on every run."""

import contextlib
import logging

import pytest
import trio

import actors
from actors.store.finish import put_back
from actors.store.jobs.transitions import Transitions
from actors.testing import open_test_client
from actors.worker.workflows.journal import Journal
from actors.worker.workflows.opening import Opening
from tests.support.long import long
from tests.workflows.programs import OnAsyncio, OnTrio, World, child

LOOPS = {
    "trio": (OnTrio, actors.current_job, {}),
    "asyncio": (OnAsyncio, actors.aio.current_job, {"runs_in": "asyncio"}),
}
STOPS = 4
IS_STORED = "SELECT 1 FROM actors_steps WHERE kind = 'step' AND name = ? AND value IS NOT NULL"


def take_back(tx, job_id):
    """As after a kill, nothing more that the attempt says is stored."""
    transitions = Transitions(tx)
    for job in (yield from transitions.load([job_id])):
        if job.state == "running":
            put_back(transitions, job)
    yield from transitions.conclude()


async def send_signal(job, name, delay):
    await trio.sleep(delay)
    await job.signal(name, f"sent at {delay}")


async def run_for_a_while(client, job, tasks, world):
    chance, enough = world.chance, trio.Event()
    left = chance.randint(1, 25)

    def count_down():
        nonlocal left
        if (left := left - 1) == 0:
            enough.set()

    world.on_activity = count_down
    async with actors.open_worker(client, tasks, grace=0):
        with trio.move_on_after(chance.choice([1, 2, 5])):
            await enough.wait()
        for _ in range(chance.randrange(30)):
            await trio.lowlevel.checkpoint()
        if chance.random() < 0.5:
            world.generation += 1
            await client._store.write(take_back, job.id)
            killed_at, world.generation = world.generation, object()
        else:
            return
    world.generation = killed_at + 1


async def complaints_about(seed, loop):
    interpreter, current_job, options = LOOPS[loop]

    @actors.task(retry=actors.Retry(attempts=50, base=0.1, cap=1), **options)
    async def flow():
        await interpreter(world, current_job()).run(world.program)
        await current_job().sleep("so that all is replayed", 1)

    async with open_test_client() as client, trio.open_nursery() as nursery:
        database = client._store.driver.connection
        world = World(seed, lambda name: database.execute(IS_STORED, [name]).fetchall())
        job = await client.enqueue(flow.bind())
        for node in world.program.walk():
            if node.kind == "receive":
                nursery.start_soon(send_signal, job, node.name, world.chance.uniform(0, 8))
        for _ in range(STOPS):
            await run_for_a_while(client, job, [flow, child], world)
        async with actors.open_worker(client, [flow, child], grace=0):
            try:
                await job.result(timeout=3600)
            except (actors.JobFailed, TimeoutError) as error:
                world.complaints.append(f"{error}. {await job.why()}")
        nursery.cancel_scope.cancel()
    return world.complaints


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "actors")


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "seeds", [range(25), *(long(range(n, n + 250)) for n in range(25, 2000, 250))], ids=str
)
async def test_every_run_decides_the_same(autojump_clock, loop, seeds):
    found = {seed: each for seed in seeds if (each := await complaints_about(seed, loop))}
    assert found == {}


ENDINGS = ["return", "raise", "nest", "time out", "sleep", "branch", "same name"]
HISTORY = """
    SELECT name, turn, ordinal, kind, state, value, place, begun_after, bystanders, acted
    FROM actors_steps ORDER BY ordinal"""


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("steps", [0, 2])
async def test_the_opening_stores_what_the_feed_would(autojump_clock, monkeypatch, ending, steps):
    async def last(job):
        if ending == "raise":
            raise KeyError
        if ending == "nest":
            await job.step("inner", trio.sleep, 0)
        await trio.sleep(2 if ending == "time out" else 0)

    @actors.task(retry=actors.Retry(attempts=1))
    async def flow():
        job = actors.current_job()
        for number in range(steps):
            await job.step(f"plain-{number}", trio.sleep, 0)
        with contextlib.suppress(KeyError), trio.move_on_after(1):
            await job.step("last", last, job)
        if ending == "sleep":
            await job.sleep("pause", 1)
        async with trio.open_nursery() as nursery:
            if ending == "branch":
                nursery.start_soon(job.step, "beside", trio.sleep, 1)
            await job.step("last" if ending == "same name" else "after", trio.sleep, 0)

    async def history():
        async with open_test_client() as client, actors.open_worker(client, [flow]):
            job = await client.enqueue(flow.bind())
            await client.wait_idle()
            rows = client._store.driver.connection.execute(HISTORY).fetchall()
            return (await job.info()).state, rows

    state, rows = await history()
    assert (state, len(rows) > steps) == ("dead" if ending == "same name" else "completed", True)
    monkeypatch.setattr(Opening, "ask", lambda *_: None)
    assert await history() == (state, rows)


def forget_the_order(rows):
    """Outcomes come in the order in which they are asked for."""
    return [row._replace(place=None, bystanders=None) for row in rows]


def forget_the_errors(rows):
    return [row for row in rows if row.state != "failed" or row.kind != "step"]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("damage", [forget_the_order, forget_the_errors])
async def test_the_property_needs_both_the_order_and_the_errors(
    autojump_clock, monkeypatch, loop, damage
):
    take_in = Journal.take_in
    monkeypatch.setattr(Journal, "take_in", lambda self, rows: take_in(self, damage(rows)))
    for seed in range(100):
        if any("and is now" in each for each in await complaints_about(seed, loop)):
            return
    pytest.fail("no decision changed")
