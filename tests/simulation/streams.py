"""A world in which jobs emit, and readers follow them through the workers' bad ends.

Each try emits values that no other does, and gives them as its result. So a completed job's result
says exactly what its reader must be left with.
"""

import contextlib
import itertools
import random

import trio

import actors
from actors.model.states import FAILED
from actors.store.drivers.driver import InDoubt
from tests.simulation.link import Link
from tests.simulation.world import World
from tests.support.streams import standing


class Streams(World):
    def __init__(self, seed):
        super().__init__(seed)
        self.has_askers = self.has_workflows = self.has_limits = False
        self.has_batches = self.has_preemption = False
        self.workflows.check = lambda *_: None  # A `Restart` drops steps that were done.
        self.serials = itertools.count()
        self.heard = {}  # By job.

    def define_tasks(self):
        async def talk() -> list:
            self.note_run(job := actors.current_job())
            said = await self.say(fails=False)
            await self.end_run(job, (0, 0.05))
            return said

        async def converse(seed: int, said: list, restarts: int) -> list:
            self.note_run(job := actors.current_job())
            said = said + await self.take_turns(job, random.Random(seed + restarts))
            if restarts:
                raise actors.Restart(self.converse.bind(seed, said, restarts - 1))
            await self.end_run(job, (0, 0.05))
            return said

        retry = actors.Retry(attempts=4, base=0.2)
        self.talk = actors.task(name="talk", retry=retry)(talk)
        self.converse = actors.task(name="converse", retry=retry)(converse)
        self.tasks = [self.talk, self.converse]

    async def say(self, fails: bool = True) -> list:
        job, said = actors.current_job(), []
        for _ in range(self.random.randrange(5)):
            said.append([job.step_name, next(self.serials)])
            job.emit(said[-1])
            if seconds := self.random.choice([0, 0, 0.01, 0.3]):
                await trio.sleep(seconds)
        if fails and self.random.random() < 0.2:
            raise OSError
        return said

    async def take_turns(self, job, plan):
        async def step(name, retry=None):
            results[name] = await job.step(actors.Step(name, retry), self.say)

        said = []
        for turn in range(2):
            results = {}
            said.append([None, f"after {len(said)} and {said[-1:]}"])
            job.emit(said[-1])
            async with trio.open_nursery() as nursery:
                for branch in range(plan.randint(1, 2)):
                    retry = plan.choice([None, actors.Retry(attempts=9, base=0.1)])
                    nursery.start_soon(step, f"{turn}-{branch}", retry)
            said += [each for name in sorted(results) for each in results[name]]
            if plan.random() < 0.5:
                await job.sleep(f"rest-{turn}", 0.02)
        return said

    def call(self, depth=0):
        if self.random.random() < 0.4:
            return self.talk.bind()
        return self.converse.bind(self.random.getrandbits(32), [], self.random.randrange(2))

    async def produce(self, client):
        async with self.open_client(Link(self)) as readers, trio.open_nursery() as nursery:
            acknowledged = []
            while self.is_stormy():
                with contextlib.suppress(InDoubt, actors.ConfigError):
                    acknowledged.append(job := await client.enqueue(self.call()))
                    nursery.start_soon(self.follow, readers.job(job.id))
                    if self.random.random() < 0.2:
                        await self.random.choice(acknowledged).cancel()
                await trio.sleep(self.random.uniform(0, 1.5))
                await self.replay_one(client)
            nursery.start_soon(self.serve, Link(self), working := trio.CancelScope())
            with trio.fail_after(300):
                await client.wait_idle()
            working.cancel()
        for job in acknowledged:
            await self.follow(client.job(job.id))  # A replay may have added more.
            await self.check_stream(client.job(job.id))
        return acknowledged

    async def replay_one(self, client):
        if failed := [job.id for job in self.jobs.values() if job.state in FAILED]:
            how = self.random.choice([{}, {"from_step": "0-0"}, {"from_step": "1-0"}])
            self.workflows.replay_under_way = how
            with contextlib.suppress(InDoubt, actors.ConfigError):
                await client.job(self.random.choice(failed)).replay(**how)
            self.workflows.replay_under_way = None

    async def follow(self, job):
        """Now and then it drops its connection, and asks again from the last item."""
        heard = self.heard.setdefault(job.id, [])
        while True:
            with trio.move_on_after(self.random.choice([0.05, 1, 300])):
                async for item in job.stream(after=len(heard)):
                    assert item.number == len(heard) + 1, f"{item} is out of order"
                    heard.append(item)
                return

    async def check_stream(self, job):
        heard, info = self.heard[job.id], await job.info()
        assert heard == [item async for item in job.stream()], "an item changed once it was read"
        assert all(x.resets_from or x.step == x.value[0] for x in heard), "an item left its step"
        if info.state == "completed":
            found, wanted = by_step(standing(heard)), by_step(info.result)
            assert found == wanted, f"the reader of job {job.id} has {found}, and not {wanted}"
        elif info.task == "talk":
            assert not standing(heard), f"the reader of job {job.id} has what came to nothing"


def by_step(values):
    """Parallel steps may interleave, but each must keep its own order."""
    return sorted(values, key=lambda value: value[0] or "")
