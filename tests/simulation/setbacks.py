"""Workers that get SIGTERM while threads run on, and a database that loses its last commits.

Nobody is killed here. So nothing may be left `running`, and no job may die of crashes. Where no
commit is lost, no job is even charged one, and a cap holds for the threads themselves.
"""

import contextlib
import contextvars
import dataclasses
import math
import sqlite3
import threading
from collections import Counter
from unittest import mock

import trio

import actors
from actors.store.drivers.driver import InDoubt
from actors.worker.handlers import in_thread
from tests.simulation.link import Link
from tests.simulation.workflows import Workflows
from tests.simulation.world import CONCURRENCY, LEASE, STORM, World

GRACE = 0.5
THREAD_CAP = 2
_process = contextvars.ContextVar("process")


@dataclasses.dataclass(eq=False)
class Process:
    """Its threads end with it."""

    threads: trio.Nursery
    last_call: tuple = ("", 0)  # The task, and how long the call is to take.


class Threads:
    """A `ThreadPool` on virtual time. A call is made at once, and nothing can hurry its result."""

    def __init__(self, world, open_thread, on_results):
        self.world, self.open_thread, self.on_results = world, open_thread, on_results
        self.process = _process.get()

    def submit(self, jobs):
        for job in jobs:
            results, self.process.last_call = [], ("", 0)
            thread = threading.Thread(target=self.call, args=(job, results))
            thread.start()
            thread.join()
            job.has_returned = False  # Or the worker would never leave its thread behind.
            self.process.threads.start_soon(self.block, job, results, *self.process.last_call)

    def call(self, job, results):
        with self.open_thread() as run:
            results.append(run(job)[0])

    async def block(self, job, results, task, seconds):
        at_work = self.world.threads_at_work
        at_work[task] += 1
        try:
            is_within_cap = at_work["capped thread"] <= THREAD_CAP
            assert is_within_cap or self.world.loses_commits, "threads passed their cap"
            await trio.sleep(seconds)
        finally:
            at_work[task] -= 1
        job.has_returned = True
        self.on_results(results)

    def close(self):
        return []


class Setbacks(World):
    def __init__(self, seed):
        super().__init__(0)
        self.random.seed(seed)
        self.has_askers = False
        self.loses_commits = seed % 2 == 1
        self.threads_at_work = Counter()

    def define_tasks(self):
        def block():
            job = actors.current_job()
            self.runs[job.id, job.phase] += 1
            self.returns[job.id, job.phase] += 1
            _process.get().last_call = job.task, self.random.choice([0.05, 0.5, 2.2, 4])

        async def conversation():
            self.note_run(job := actors.current_job())
            await job.step("first", trio.sleep, 0.3)
            await job.sleep("pause", 0.5)
            with contextlib.suppress(actors.JobFailed, actors.JobCancelled):
                await job.call("child", self.leaves[0].bind())
            await job.step("last", trio.sleep, 0.3)
            self.returns[job.id, job.phase] += 1

        super().define_tasks()
        retry = actors.Retry(attempts=3, base=0.2)
        added = [
            actors.task(block, name="thread"),
            actors.task(block, name="timed thread", timeout=0.5, retry=retry),
            actors.task(
                block, name="capped thread", timeout=0.5, retry=retry, max_concurrent=THREAD_CAP
            ),
            actors.task(conversation, name="conversation", retry=retry),
        ]
        self.leaves += added
        self.tasks += added

    async def keep_a_worker(self):
        while self.is_stormy():
            await self.serve(Link(self), trio.CancelScope(), self.random.uniform(0.5, 3))
        await self.serve(Link(self), trio.CancelScope())

    async def serve(self, link, scope, seconds=math.inf):
        options = {"concurrency": CONCURRENCY, "lease": LEASE, "grace": GRACE}
        async with trio.open_nursery() as threads:
            _process.set(Process(threads))
            with contextlib.suppress(InDoubt):
                async with (
                    self.open_client(link) as client,
                    actors.open_worker(client, self.tasks, **options),
                ):
                    await trio.sleep(seconds)
            threads.cancel_scope.cancel()

    async def produce(self, client):
        acknowledged = []
        async with trio.open_nursery() as nursery:
            if self.loses_commits:
                nursery.start_soon(self.lose_commits)
            while self.is_stormy():
                with contextlib.suppress(InDoubt):
                    acknowledged += await client.enqueue_many([self.call(), self.call()])
                await trio.sleep(self.random.uniform(0, 1))
        return [] if self.loses_commits else acknowledged

    async def lose_commits(self):
        """The second time, the workers that it misleads live on, and must put it right."""
        for at in (self.random.uniform(1, STORM - 3), STORM + 1):
            await trio.sleep_until(at)
            with contextlib.closing(sqlite3.connect(":memory:")) as standby:
                self.database.connection.backup(standby)
                await trio.sleep(self.random.choice([0.1, 0.6, 2.5]))
                standby.backup(self.database.connection)
            # The record of what has happened goes back too, but for the tokens.
            self.jobs, self.changes, self.rated_claims = {}, -1, []
            self.workflows = Workflows(self)
            self.workflows.replays.update(self.tokens.keys())  # Any job may now end otherwise.
            self.check()

    async def run(self):
        with (
            mock.patch.object(in_thread, "ThreadPool", lambda *given: Threads(self, *given)),
            mock.patch.object(in_thread, "_RETRY_SECONDS", 1),
        ):
            log = await super().run()
        query = "SELECT id, crashes, coalesce(errors, '') FROM actors_jobs"
        for job_id, crashes, errors in self.database.connection.execute(query):
            assert "WorkerLost" not in errors, f"job {job_id} is innocent, and dead"
            assert self.loses_commits or not crashes, f"a stop cost job {job_id} a crash"
        return log
