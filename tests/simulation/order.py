"""The ordered jobs of the simulation, and whose turn it must have been at each claim."""

import contextlib

import trio

import actors
from actors.model.states import FINISHED
from actors.store.drivers.driver import InDoubt
from tests.simulation.limits import DISK

TASKS = ["strict", "skip_dead"]


class Order:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.started = set()  # And not ended. A replayed job starts afresh.
        self.purged = set()
        self.is_purging = False

    def define_tasks(self, task):
        async def deliver(costs: dict[str, int]):
            self.world.note_run(job := actors.current_job())
            await self.world.limits.use_limits(job)
            luck = self.random.random()
            if luck < 0.2:
                await job.sleep("wait", 0.4)
            elif luck < 0.3:
                job.spawn_child(self.world.call(depth=2))
            elif luck < 0.45:
                raise actors.GiveUp
            await self.world.end_run(job, run_times=(0, 0.05, 0.5))

        self.tasks = [
            task("strict", deliver, ordered="strict"),
            task("skip_dead", deliver, ordered="skip_dead", limits=[DISK]),
        ]
        return self.tasks

    def call(self):
        """Its priority, delay and queue all tempt a claim to take it out of turn."""
        call = self.world.limits.call(self.random.choice(self.tasks))
        delay = self.random.choice([None, None, 1])
        return call.options(delay=delay, queue=self.random.choice(["default", "default", "other"]))

    async def keep_freeing_keys(self, client):
        """What an operator does about the dead jobs that hold strict keys."""
        while True:
            await trio.sleep(1)
            for job in [x for x in self.world.jobs.values() if holds_key_in_death(x)][:1]:
                if self.random.random() < 0.5:
                    await self.world.workflows.replay({}, job.id)
                    continue
                self.is_purging = True
                with contextlib.suppress(InDoubt):
                    await client.purge(state="dead", task=job.task, key=job.key)
                self.is_purging = False

    def note_purged(self, jobs):
        assert self.is_purging and all(job.state in FINISHED for job in jobs), f"{jobs} vanished"
        self.purged.update(job.id for job in jobs)

    def check(self, claimed):
        """The last commit has claimed these jobs."""
        jobs = self.world.jobs
        self.started = {each for each in self.started if jobs[each].state not in FINISHED}
        for job in claimed:
            assert not (obstacle := self.obstacle(job)), f"{job} was claimed {obstacle}"
            self.started.add(job.id)

    def obstacle(self, job):
        """Why it is not this job's turn, or None."""
        for other in self.world.jobs.values() if job.task in TASKS else ():
            if (other.task, other.key) != (job.task, job.key) or other.id == job.id:
                continue
            if other.id in self.started:
                return f"while another kept its key: {other}"
            if holds_key_in_death(other):
                return f"past a dead job: {other}"
            if job.id not in self.started and other.id < job.id and other.state not in FINISHED:
                return f"ahead of an older job: {other}"
        return None


def holds_key_in_death(job):
    return job.task == "strict" and job.state == "dead"
