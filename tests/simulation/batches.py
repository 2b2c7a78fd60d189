"""The batch tasks of the simulation: what a call may hold, when it may start, and what it gives."""

import itertools
import json

import trio

import actors
from actors.model.states import SUSPECT_CRASHES
from tests.simulation.limits import COSTS, DISK, QUOTA

SIZE, MAX_WAIT = 3, 0.6


class Batches:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.serials = itertools.count(1)

    def define_tasks(self, retry):
        async def echo(rows: list[int]) -> list[int | Exception]:
            jobs = actors.current_job().batch
            for job in jobs:
                self.world.note_run(job)
            await trio.sleep(self.random.choice([0, 0.05, 0.5]))
            if self.random.random() < 0.1:
                raise OSError
            return [self.answer(job, row) for job, row in zip(jobs, rows, strict=True)]

        def task(name, **policy):
            options = {"size": SIZE, "max_wait": MAX_WAIT, "name": name, "retry": retry}
            return actors.batch_task(**options, **policy)(echo)

        self.index = task("index", max_concurrent=1)
        self.upload = task("upload", limits=[DISK, QUOTA])
        return [self.index, self.upload]

    def answer(self, job, row):
        if self.random.random() < 0.2:
            return self.random.choice([OSError(), actors.Snooze(0.3), actors.GiveUp()])
        self.world.returns[job.id, job.phase] += 1
        return row

    def calls(self):
        task, key = self.random.choice([self.index, self.upload]), self.random.choice("ab")
        return [self.call(task).options(key=key) for _ in range(self.random.randint(1, SIZE + 1))]

    def call(self, task):
        given = [limit for limit in task.policy.limits if self.random.random() < 0.5]
        costs = {limit.name: self.random.choice(COSTS[limit][:2]) for limit in given}
        call = task.bind(row := next(self.serials)).options(cost=costs)
        self.world.limits.costs_by_row[row] = costs
        return call

    def check(self, claimed, now):
        """The last commit has claimed these jobs. With its cap, `index` has one call at a time."""
        jobs, read = self.world.jobs.values(), self.world.read
        running = [job for job in jobs if job.task == "index" and job.token]
        calls = {(job.token, job.key) for job in running}
        assert len(calls) <= 1 and len(running) <= SIZE, f"this is more than one batch: {running}"
        if running and running[0] in claimed and len(running) < SIZE:
            is_suspect = read(running[0].id, "crashes") >= SUSPECT_CRASHES
            is_due = min(job.run_at for job in running) + MAX_WAIT <= now + 1e-5
            assert is_suspect or is_due, f"a short batch did not wait: {running}"
        for job in jobs:
            if (
                job.task in ("index", "upload")
                and job.finished_at == now
                and job.state == "completed"
            ):
                row = json.loads(read(job.id, "arguments"))["row"]
                assert json.loads(job.result) == row, f"{job} has the result of another row"
