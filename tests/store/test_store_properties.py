"""Random trees, graphs, workflows, cancels and crashes, by competing actors on the real store."""

import contextlib
import random
from collections import defaultdict

import pytest
import trio

import actors
from actors.model.errors import Contended
from actors.model.history import Failure
from actors.model.limiter import Scope
from actors.model.policy import Limits, SharedPolicy
from actors.model.states import FINISHED, Phase
from actors.model.steps import CALLED, Changes, RunEnd, StepRow, receive_name
from actors.model.work import Ending, Entry, NewJob, Outcome, Placement, Spawn
from actors.store import rescue, timers, workers
from actors.store.claim.claim import conclude, finish_and_claim
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import ClaimRequest
from actors.store.finish import finish
from actors.store.jobs import cancel, prune, replay
from actors.store.jobs.enqueue import enqueue
from actors.store.jobs.replay_scope import Replay
from actors.store.workflows import completion, requests, signals
from tests.support import invariants
from tests.support.long import seeds

CAPS = {"capped": (2, 0), "keyed": (0, 1)}
TASKS = ["plain", *CAPS]
POLICIES = {
    Scope(task=task): SharedPolicy(Limits(cap=in_all), Limits(cap=per_key))
    for task, (in_all, per_key) in CAPS.items()
}


def silence(tx, worker_id):
    yield "UPDATE actors_workers SET heartbeat_at = 0 WHERE id = :id", {"id": worker_id}


class Actor:
    """A producer, an operator and a worker in one, with no runtime between it and the store."""

    def __init__(self, store, random, world):
        self.store, self.random, self.world = store, random, world
        self.held, self.stale = [], []
        self.waits = defaultdict(list)  # Those of each claim that were open when it last looked.

    async def register(self):
        self.id = await self.store.write(workers.register, 1000.0, {"name": "actor"}, POLICIES)
        self.token, self.outlook, self.now = workers.first_token(self.id), Outlook(), 0

    def new_jobs(self, most, children=False):
        pick, chance, jobs = self.random.choice, self.random.random, []
        for entry in range(self.random.randint(not children, most)):
            task, keyed = pick(TASKS), chance() < 0.15
            placement = Placement(
                pick("ab"),
                task,
                key=pick("xyz") if task == "keyed" else "",
                rank=pick([0, 0, 1]),
                fail_fast=pick([0, 1]),
                delay=0.002 if chance() < 0.1 else None,
                expires_in=0.002 if chance() < 0.05 else None,
                optional=int(children and chance() < 0.3),
            )
            if keyed:
                placement = placement._replace(
                    task="plain", key="", unique_key=pick("uv"), replace=chance() < 0.5
                )
            needs = [Entry(self.random.randrange(entry))] if entry and chance() < 0.3 else []
            needs += self.some_ids(1) if chance() < 0.2 else []
            jobs.append(NewJob(placement, "{}", tuple(needs)))
        return jobs

    def some_ids(self, count):
        known = sorted(self.world.jobs)[-25:]
        return self.random.sample(known, min(count, len(known)))

    async def enqueue(self):
        with contextlib.suppress(actors.ConfigError):
            ids = await self.store.write(enqueue, self.new_jobs(4))
            self.world.acknowledged.update(ids)

    async def claim(self, calm=False):
        self.token += 1
        request = ClaimRequest(self.token, self.random.randint(1, 6), TASKS, self.outlook)
        # An outlook that is out of date must do no harm.
        self.now += calm
        request = request._replace(now=self.now, has_news=calm or self.random.random() < 0.5)
        claimed = await self.store.write(finish_and_claim, [], request)
        conclude(request, claimed, 0)
        self.held += claimed.claims

    def outcome(self, held, calm):
        roll = 0 if calm else self.random.random()
        if roll > 0.2 and self.waits[held]:
            return Outcome(held, Ending.SUSPENDED, run_end=RunEnd(waits=self.waits[held]))
        if roll < 0.4:
            ending = Ending.ABORTED if held.phase == Phase.ABORT else Ending.COMPLETED
            return Outcome(held, ending, "1")
        if roll < 0.7 and held.phase == Phase.RUN:
            steps = [self.random.random() < 0.6 for _ in range(2)]
            spawn = Spawn(self.new_jobs(3, children=True), *steps)
            return Outcome(held, Ending.SPAWNED, "0", spawn=spawn)
        if roll < 0.9:
            delay = self.random.choice([None, 0.0, 0.002])
            return Outcome(held, Ending.FAILED, failure=Failure("Error", "planned"), delay=delay)
        return Outcome(held, self.random.choice([Ending.SNOOZED, Ending.RELEASED]), delay=0.001)

    async def finish(self, calm=False):
        self.random.shuffle(self.held)
        count = len(self.held) if calm else self.random.randint(0, len(self.held))
        batch, self.held = self.held[:count], self.held[count:]
        outcomes = [self.outcome(each, calm) for each in batch]
        assert await self.store.write(finish, outcomes) == len(outcomes)
        self.stale += batch

    async def finish_again(self):
        outcomes = [self.outcome(each, False) for each in self.stale[-5:]]
        assert await self.store.write(finish, outcomes) == 0

    def first_phases(self, claims):
        """One of these claims, or none."""
        claims = [each for each in claims if each.phase == Phase.RUN]
        return self.random.sample(claims, min(1, len(claims)))

    async def wait(self):
        for held in self.first_phases(self.held):
            kind, children = self.random.choice(["sleep", "receive", "call"]), []
            name = receive_name(["go"]) if kind == "receive" else kind
            step = StepRow(held.id, 0, name, self.random.randrange(2), 1, kind)
            if kind == "receive" and any(each.name == name for each in self.waits[held]):
                return  # A handler may not wait twice at once for one signal.
            for job in self.new_jobs(2) if kind == "call" else ():
                placement = job.placement._replace(optional=CALLED, unique_key=None, replace=False)
                children.append(NewJob(placement, "{}"))
            seconds = {"sleep": 0.01, "receive": self.random.choice([None, 0.01])}.get(kind)
            begin = requests.Begin(step, seconds, children)
            request = requests.Request(held.id, held.origin.token, begins=[begin], looks=True)
            [answer] = await self.store.write(requests.advance, [request])
            over = [each for each in answer.over if each.row.key == step.key]
            taken = Changes([x.row for x in over], [x.signal_id for x in over if x.signal_id])
            await self.store.write(requests.advance, [request._replace(changes=taken, begins=[])])
            others = [each for each in self.waits[held] if each != step.key]
            self.waits[held] = (
                [*others, step.key] if answer.rows[0].is_open and not over else others
            )

    async def step_again(self):
        for stale in self.first_phases(self.stale):
            late = Changes([StepRow(stale.id, 0, "late", 0, 1, "step", "done", value="1")])
            request = requests.Request(stale.id, stale.origin.token, late)
            assert await self.store.write(requests.advance, [request]) == [None]

    async def signal(self):
        receivers = sorted({x.job_id for x in self.world.steps.values() if x.kind == "receive"})
        sent = [signals.Signal(job_id, "go", None, "1") for job_id in receivers]
        if sent:
            await self.store.write(signals.send, self.random.sample(sent, min(3, len(sent))))

    async def complete_on(self):
        for held in self.first_phases(self.held):
            with contextlib.suppress(actors.ConfigError):  # It has called children.
                done = completion.Completion(held.id, held.origin, "1", None, None)
                await self.store.write(completion.complete, done)
                self.held.remove(held)
                self.stale.append(held)

    async def crash(self):
        await self.store.write(silence, self.id)
        rescued = 0
        # A job that another transaction has locked is left for the next round.
        while self.id in [each.id for each in await self.store.read(rescue.find_silent)]:
            rescued += (await self.store.write(rescue.rescue, self.id, 1000.0) or ("", 0))[1]
        assert rescued == len(self.held)
        self.stale, self.held = self.stale + self.held, []
        await self.register()

    async def cancel(self):
        await self.store.write(cancel.cancel, self.some_ids(2))

    async def replay(self):
        await self.store.write(replay.replay, self.some_ids(6), self.random.choice(list(Replay)))

    async def fire(self):
        for chore in timers.CHORES:
            await self.store.write(chore)

    async def purge(self):
        doomed = await self.store.read(prune.find_purgeable, self.some_ids(2))
        self.world.purged.update(job for job, *_ in doomed)
        await self.store.write(prune.delete, doomed)

    async def run(self, steps):
        moves = [self.enqueue, self.claim, self.finish] * 3
        moves += [self.finish_again, self.crash, self.cancel, self.replay, self.fire, self.purge]
        moves += [self.wait] * 4 + [self.step_again, self.signal, self.complete_on]
        for _ in range(steps):
            with contextlib.suppress(Contended):
                await self.random.choice(moves)()
            await self.world.check()


class World:
    def __init__(self, store):
        self.store = store
        self.jobs, self.acknowledged, self.purged, self.completed = {}, set(), set(), set()
        self.steps = {}

    async def check(self):
        acknowledged, completed = set(self.acknowledged), set(self.completed)
        jobs, self.steps, _ = await self.store.read(invariants.check, CAPS)
        self.jobs = jobs
        assert acknowledged - self.purged <= jobs.keys()
        assert all(jobs[each].state == "completed" for each in completed if each in jobs)
        self.completed |= {job.id for job in jobs.values() if job.state == "completed"}


@pytest.mark.parametrize("seed", seeds(8, quick=2))
async def test_the_promises_hold_through_any_history(client, seed):
    world = World(client._store)
    team = [Actor(client._store, random.Random(f"{seed} {n}"), world) for n in range(3)]
    async with trio.open_nursery() as nursery:
        for actor in team:
            await actor.register()
            nursery.start_soon(actor.run, 90)

    with trio.fail_after(60):
        while any(job.state not in FINISHED for job in world.jobs.values()):
            for actor in team:
                await actor.fire()
                await actor.signal()
                await actor.claim(calm=True)
                await actor.finish(calm=True)
            await world.check()
    assert len(world.completed) > 10
