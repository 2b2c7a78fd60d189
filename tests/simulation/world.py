"""The workers and the producer of one seed, and what must hold of any job."""

import contextlib
import dataclasses
import math
import random
from collections import Counter, defaultdict
from unittest import mock

import trio
import trio.testing

import actors
from actors.client.client import Client, run_client
from actors.client.options import Options
from actors.model.states import FAILED, SUSPECT_CRASHES, TRANSITIONS
from actors.store.clock import Clock
from actors.store.drivers.driver import InDoubt
from actors.store.drivers.memory import MemoryDriver
from actors.store.drivers.sqlite.connection import DIALECT, executor
from actors.store.store import open_store
from actors.store.transaction import Transaction
from actors.store.workers import worker_of
from actors.worker import messages
from tests.simulation.batches import Batches
from tests.simulation.limits import Limits
from tests.simulation.link import Link
from tests.simulation.order import Order
from tests.simulation.preemption import Preemption
from tests.simulation.workflows import Workflows
from tests.support import invariants

LEASE = 2.0
STORM = 10.0
DRAIN = 300.0
RATE = 3
CAPS = {"capped": (2, 0), "keyed": (0, 1), "asker": (6, 0)}
CONCURRENCY = 4
FAULTS = ["before", "after", "lost commit", "rolled back", "rolled back"]
# How long news of a commit may take to reach a scheduler whose link is up.
LONGEST_DISAGREEMENT = 1.5
# Longer than any rate's window, pause or breaker's cooldown, and than the look that follows it.
LONGEST_IDLENESS = 3.0
RECORD_MOVES = """
    CREATE TEMP TABLE moves (old, new);
    CREATE TEMP TRIGGER record_move AFTER UPDATE OF state ON actors_jobs
    WHEN old.state <> new.state BEGIN INSERT INTO moves VALUES (old.state, new.state); END"""


def contents(value):
    """A copy of a message that shares nothing with it that could change."""
    if dataclasses.is_dataclass(value):
        assert value.__dataclass_params__.frozen, f"{value} is not frozen"
    elif isinstance(value, list | tuple | set):
        return [contents(each) for each in value]
    elif isinstance(value, dict):
        return contents(list(value.items()))
    return value


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.faults = {
            self.random.randrange(20, 700): self.random.choice(FAULTS) for _ in range(70)
        }
        self.has_askers = seed % 3 == 0  # They make a run twice as long.
        self.has_workflows = seed % 3 == 1
        self.has_limits = seed % 3 == 2
        self.workflows, self.limits, self.order = Workflows(self), Limits(self), Order(self)
        self.has_batches, self.has_preemption = seed % 6 == 2, seed % 6 == 5
        self.batches, self.preemption = Batches(self), Preemption(self)
        self.idle_since = math.inf
        self.calls = 0
        self.stores = []
        self.database = MemoryDriver(1.8e9, Clock())
        self.jobs, self.changes = {}, -1
        self.tokens = defaultdict(set)  # Of every claim of each job.
        self.rated_claims = []
        self.runs, self.returns = Counter(), Counter()  # By job and phase.
        self.log = []
        self.messages = []  # With what each held when it was sent.
        self.records_moves = False

    def is_stormy(self):
        return trio.current_time() < STORM

    def check(self):
        connection = self.database.connection
        if self.changes == connection.total_changes:
            return
        if self.records_moves:
            for move in connection.execute("DELETE FROM moves RETURNING old, new").fetchall():
                assert move in TRANSITIONS, f"{move} is not in the table"
        self.changes, now = connection.total_changes, self.database.now()
        before = self.jobs
        tx = Transaction(DIALECT, now)
        stored = tx.run(invariants.check(tx, CAPS), executor(connection))
        self.jobs = stored.jobs
        if purged := before.keys() - self.jobs.keys():
            self.order.note_purged([before[job_id] for job_id in purged])
            self.workflows.forget(purged)
        revived = [x.id for x in before.values() if x.finished_at and self.jobs.get(x.id, x) != x]
        for job_id in revived:
            replaying = self.workflows.replay_under_way is not None
            assert replaying and before[job_id].state in FAILED, "a job ended twice"
        self.workflows.check(stored, revived)
        claimed = [x for x in self.jobs.values() if x.token and x.token not in self.tokens[x.id]]
        for job in claimed:
            self.tokens[job.id].add(job.token)
            if job.task == "rated":
                self.rated_claims.append(now)
                assert sum(at >= now - 1 for at in self.rated_claims) <= RATE
        if self.has_limits:
            self.limits.check(claimed, now)
            self.order.check(claimed)
            self.check_idleness()
        if self.has_batches:
            self.batches.check(claimed, now)
        if self.has_preemption:
            self.preemption.check(before, claimed)

    def read(self, job_id, column):
        query = f"SELECT {column} FROM actors_jobs WHERE id = ?"
        return self.database.connection.execute(query, [job_id]).fetchone()[0]

    def check_idleness(self):
        """Once the storm is over, workers do not stand idle beside a job that nothing holds."""
        jobs = self.jobs.values()
        ready = [job for job in jobs if job.state == "pending" and not self.order.obstacle(job)]
        if self.is_stormy() or not ready or any(job.token for job in jobs):
            self.idle_since = math.inf
        self.idle_since = min(self.idle_since, now := trio.current_time())
        assert now - self.idle_since < LONGEST_IDLENESS, f"nothing runs, though {ready[0]} could"

    async def check_scheduler(self, worker, link):
        """The jobs that a scheduler has are the rows under its tokens, but for news on its way."""
        scheduler, worker_ids, since = worker._runtime.scheduler, set(), {}
        while True:
            await trio.sleep(0.25)
            now = trio.current_time()
            worker_ids.add(worker.id)
            in_hand = {(claim.id, claim.origin.token) for claim in scheduler.slots.claims}
            stored = {
                (job.id, job.token)
                for job in self.jobs.values()
                if job.token and worker_of(job.token) in worker_ids
            }
            since = {each: since.get(each, now) for each in in_hand ^ stored}
            for each, at in since.items():
                lasted = now - max(at, link.away_until)
                assert lasted < LONGEST_DISAGREEMENT, f"the scheduler is wrong about {each}"

    def watching_messages(self):
        send = trio.MemorySendChannel.send_nowait

        def note_and_send(channel, message):
            send(channel, message)
            if isinstance(message, list) or type(message).__module__ == messages.__name__:
                self.messages.append((message, contents(message)))

        return mock.patch.object(trio.MemorySendChannel, "send_nowait", note_and_send)

    @contextlib.asynccontextmanager
    async def open_client(self, link):
        async with open_store(link) as store:
            self.stores.append(store)
            async with run_client(Client(store, Options())) as client:
                yield client

    def note_run(self, job):
        self.runs[job.id, job.phase] += 1
        self.log.append((trio.current_time(), job.id, job.phase))

    async def end_run(self, job, run_times=(0, 0.05, 0.5, 3)):
        await trio.sleep(self.random.choice(run_times))
        if self.random.random() < 0.2 and job.phase != "abort":
            raise self.random.choice([OSError(), OSError(), actors.Snooze(0.3), actors.GiveUp()])
        self.returns[job.id, job.phase] += 1

    def define_tasks(self):
        async def behave(*_):
            self.note_run(job := actors.current_job())
            await self.end_run(job)

        async def flow(seed: int, depth: int):
            await self.workflows.run(seed, depth)

        async def finalize(value, children):
            async for child in children:
                assert child.state.finished
            await behave()

        async def work():
            await behave()

        async def parent(depth: int):
            calls = [self.call(depth + 1) for _ in range(self.random.randrange(4))]
            actors.current_job().spawn_children(calls, optional=self.random.random() < 0.3)
            await behave()

        async def ask():
            """It may give up, be refused because of its cap, or see the other job fail."""
            client, call = actors.current_job().client, self.call(depth=1)
            with contextlib.suppress(InDoubt, actors.ActorsError):
                awaited = await client.enqueue(call)
                with trio.move_on_after(self.random.choice([0.1, math.inf, math.inf])):
                    await awaited.result()
            await behave()

        retry = actors.Retry(attempts=3, base=0.2)

        def task(name, function=work, **policy):
            return actors.task(name=name, retry=retry, **policy)(function)

        self.parent = task("parent", parent, finalize=finalize, abort=behave)
        self.flow = task("flow", flow)
        self.leaves = [
            task("plain", timeout=2),
            task("capped", max_concurrent=2),
            task("keyed", max_concurrent_per_key=1),
            task("rated", rate_limit=f"{RATE}/s", breaker=actors.Breaker(2, 5, 1)),
        ]
        self.tasks = [self.parent, self.flow, *self.leaves]
        if self.has_limits:
            self.tasks += [*self.limits.define_tasks(task), *self.order.define_tasks(task)]
        if self.has_batches:
            self.tasks += self.batches.define_tasks(retry)
        if self.has_preemption:
            self.tasks += self.preemption.define_tasks(task)
        if self.has_askers:
            self.leaves.append(task("asker", ask, max_concurrent=6))
            self.tasks.append(self.leaves[-1])

    def call(self, depth=0):
        if self.has_workflows and self.random.random() < (0.15 if depth else 0.6):
            return self.flow.bind(self.random.getrandbits(32), depth)
        if self.has_limits and self.random.random() < 0.9:
            # An ordered child could wait for a job that waits for its parent.
            return self.random.choice([self.limits] if depth else [self.limits, self.order]).call()
        if depth < 2 and self.random.random() < 0.3:
            return self.parent.bind(depth)
        delay = self.random.choice([None, None, 1])
        return (
            self.random.choice(self.leaves)
            .bind()
            .options(key=self.random.choice("ab"), delay=delay)
        )

    async def keep_a_worker(self):
        """Run workers one after another, each of which meets a bad end until the storm is over."""
        async with trio.open_nursery() as nursery:
            while True:
                link, scope = Link(self), trio.CancelScope()
                nursery.start_soon(self.serve, link, scope)
                await trio.sleep(self.random.uniform(1, 6))
                if trio.current_time() > STORM:
                    return
                fate = self.random.choice(["kill", "cut off", "stop"])
                if fate == "cut off":
                    link.away_until = trio.current_time() + self.random.uniform(0.5, 3) * LEASE
                    await trio.sleep(3 * LEASE)
                if fate == "kill":
                    link.away_until = float("inf")
                scope.cancel()

    async def serve(self, link, scope):
        options = {"concurrency": 2 if self.has_preemption else CONCURRENCY, "lease": LEASE}
        with scope, contextlib.suppress(InDoubt):
            async with (
                self.open_client(link) as client,
                actors.open_worker(client, self.tasks, **options) as worker,
            ):
                await self.check_scheduler(worker, link)

    async def produce(self, client):
        acknowledged = []
        while trio.current_time() < STORM:
            first, second = self.call(), self.call()
            needs = self.random.choice([[], [first], acknowledged[-1:]])
            calls = [first, second.options(depends_on=needs)]
            if self.has_limits and self.random.random() < 0.4:
                calls += (self.batches if self.has_batches else self.preemption).calls()
            with contextlib.suppress(InDoubt, actors.ConfigError):
                acknowledged += await client.enqueue_many(calls)
                if self.has_limits and self.random.random() < 0.2:
                    self.make_suspect(acknowledged[-2])
                if self.random.random() < 0.3:
                    await self.random.choice(acknowledged).cancel()
            # Limits and order matter only while jobs crowd each other.
            await trio.sleep(self.random.uniform(0, 1.5 if self.has_limits else 2))
            if self.has_limits and self.random.random() < 0.4:
                await self.workflows.replay_one()
            if self.has_workflows:  # They take more commits, so there are fewer of them.
                await trio.sleep(self.random.uniform(0, 2))
                await self.workflows.replay_one()
        return acknowledged

    def make_suspect(self, job):
        """A claim takes such a job by another path, and few go through two crashes by chance."""
        mark = "UPDATE actors_jobs SET crashes = ? WHERE id = ? AND started_at IS NULL"
        self.database.connection.execute(mark, [SUSPECT_CRASHES, job.id])

    async def run(self):
        self.define_tasks()
        async with self.open_client(Link(self)) as client, trio.open_nursery() as nursery:
            self.database.connection.executescript(RECORD_MOVES)
            self.records_moves = True
            self.workflows.client, self.workflows.nursery = client, nursery
            for _ in range(3):
                nursery.start_soon(self.keep_a_worker)
            acknowledged = await self.produce(client)
            # One worker that meets no fault, in case the last of the others never started.
            nursery.start_soon(self.serve, Link(self), trio.CancelScope())
            if self.has_limits:
                nursery.start_soon(self.order.keep_freeing_keys, client)
            with trio.move_on_after(DRAIN) as patience:
                await client.wait_idle()
            assert not patience.cancelled_caught, "the jobs never drained"
            nursery.cancel_scope.cancel()

        for message, sent in self.messages:
            assert contents(message) == sent, f"{message} was changed after it was sent"
        assert {job.id for job in acknowledged} <= self.jobs.keys() | self.order.purged
        for job in self.jobs.values():
            runs = sum(self.runs[job.id, phase] for phase in ("run", "finalize", "abort"))
            assert runs <= len(self.tokens[job.id]), f"{job} ran without a claim"
            if job.state == "completed":
                assert self.returns[job.id, "finalize" if job.task == "parent" else "run"], job
                assert self.workflows.replays[job.id] or not self.runs[job.id, "abort"], job
            elif job.task == "parent" and job.phase:
                assert self.runs[job.id, "abort"], f"{job} was never aborted"
        return self.log
