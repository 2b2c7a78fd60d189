"""The workflows of the simulation, and what must hold of them from one commit to the next."""

import contextlib
import contextvars
import itertools
import json
import math
import random
from collections import Counter

import trio

import actors
from actors.model.states import FAILED
from actors.store.drivers.driver import InDoubt

TIMEOUT = 0.3
# From the start of a receive: before it is stored, as its job is suspended, and round its timeout.
SIGNAL_DELAYS = [0, 0.001, 0.02, 0.02, 0.04, TIMEOUT - 0.02, TIMEOUT, TIMEOUT + 0.02, 1]
EXPECTED_ERRORS = (
    actors.JobFailed,
    actors.JobCancelled,
    actors.JobLost,
    actors.StoreError,
    InDoubt,
)
REPLAYS = [{}, {"from_start": True}, {"only_failed": True}]


class Workflows:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.client = self.nursery = None
        self.serials = itertools.count(1)
        self.steps, self.signals = {}, {}
        self.asked, self.acknowledged, self.received = set(), set(), Counter()
        self.replay_under_way = None
        self.replays = Counter()  # By job.
        self.complaints = []  # An assertion in a handler would only fail its job.

    async def run(self, seed: int, depth: int):
        """The handler. Its seed makes every run do the same things."""
        plan, job = random.Random(seed), actors.current_job()
        parts = [self.step, self.step, self.sleep, self.receive, self.receive, self.race]
        parts += [self.call, self.call] if depth < 2 else []
        self.world.note_run(job)
        try:
            for number in range(3):
                await plan.choice(parts)(job, f"part-{number}", plan, depth)
        except Exception as error:
            if unexpected := ExceptionGroup("", [error]).split(EXPECTED_ERRORS)[1]:
                self.complaints.append(f"job {job.id} raised {unexpected.exceptions!r}")
            raise
        await self.world.end_run(job)

    async def step(self, job, name, plan, depth):
        def stored_value():
            """A superseded attempt cannot know what its successor has stored."""
            is_current = self.world.jobs[job.id].token == job._attempt.claim.origin.token
            step = self.steps.get((job.id, 0, name, 0))
            return is_current, step and json.loads(step.value or "0")

        async def work() -> int:
            is_current, value = stored_value()
            if is_current and value:
                self.complaints.append(f"the stored step {name} of job {job.id} ran again")
            await trio.sleep(self.random.choice([0, 0.05, 0.5]))
            return next(self.serials)

        given = await job.step(name, work)
        is_current, value = stored_value()
        if is_current and given != value:
            self.complaints.append(f"step {name} of job {job.id} gave what is not stored")

    async def sleep(self, job, name, plan, depth):
        await job.sleep(name, plan.choice([0.001, 0.02, 0.5]))

    async def receive(self, job, name, plan, depth):
        timeout = plan.choice([None, TIMEOUT])
        self.ask_for_signal(job.id, name, "go")
        with contextlib.suppress(TimeoutError):
            await job.receive("go", int, timeout=timeout)

    async def call(self, job, name, plan, depth):
        calls = [self.world.call(depth + 1) for _ in range(plan.randint(1, 2))]
        caught = plan.choice([(), (actors.JobFailed, actors.JobCancelled)])
        with contextlib.suppress(*caught):
            await job.call_many(name, calls)

    async def race(self, job, name, plan, depth):
        async def finish_first(wait, *arguments):
            await wait(*arguments)
            nursery.cancel_scope.cancel()

        rival = plan.choice([self.step, self.sleep, self.call if depth < 2 else self.sleep])
        own_plan = random.Random(plan.random())  # The rival may lose before it has drawn.
        self.ask_for_signal(job.id, name, name)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(finish_first, job.receive, name)
            nursery.start_soon(finish_first, rival, job, name, own_plan, depth)

    def ask_for_signal(self, job_id, part, name):
        """Each receive gets one signal, so no later one can make up for a lost wakeup."""
        if (request := (job_id, part, self.replays[job_id])) not in self.asked:
            self.asked.add(request)
            outside_the_job, delay = contextvars.Context(), self.random.choice(SIGNAL_DELAYS)
            outside_the_job.run(self.nursery.start_soon, self.signal, job_id, name, delay)
            if self.random.random() < 0.15:
                outside_the_job.run(self.nursery.start_soon, self.cancel, job_id, delay)

    async def signal(self, job_id, name, delay):
        await trio.sleep(delay)
        job, value = self.client.job(job_id), next(self.serials)
        key = self.random.choice([None, str(value)])
        for _ in range(2 if key else 1):
            if await job.signal(name, value, unique_key=key):
                self.acknowledged.add(str(value))

    async def cancel(self, job_id, delay):
        await trio.sleep(delay)
        with contextlib.suppress(InDoubt):
            await self.client.job(job_id).cancel()

    async def replay_one(self):
        failed = [job.id for job in self.world.jobs.values() if job.state in FAILED]
        with_steps = [step.job_id for step in self.steps.values() if step.job_id in failed]
        if failed := failed + 3 * with_steps:
            await self.replay(self.random.choice(REPLAYS), self.random.choice(failed))

    async def replay(self, how, job_id):
        self.replay_under_way = how
        with contextlib.suppress(InDoubt, actors.ConfigError):
            await self.client.job(job_id).replay(**how)
        self.replay_under_way = None

    def forget(self, job_ids):
        self.steps = {key: step for key, step in self.steps.items() if step.job_id not in job_ids}

    def check(self, stored, revived):
        """Compare the rows after a commit with those before. It has replayed `revived`."""
        assert not self.complaints, self.complaints
        self.replays.update(revived)
        restarted = revived if (self.replay_under_way or {}).get("from_start") else ()
        for key, step in self.steps.items():
            if step.job_id in restarted:
                assert key not in stored.steps, f"{step} outlived a replay from the start"
            elif step.state == "done":
                now = stored.steps.get(key)
                # A result that had yet to be given may be cancelled, and is kept even then.
                same = now and (now.signal, now.value) == (step.signal, step.value)
                assert same, f"{step} was done, and has become {now}"

        self.check_timeouts(stored)
        receives = [
            step
            for key, step in stored.steps.items()
            if step.signal and not (key in self.steps and self.steps[key].signal)
        ]
        self.received.update(step.value for step in receives)
        given = Counter((step.job_id, step.signal) for step in receives)
        taken = Counter(
            (signal.job_id, signal.name)
            for signal in self.signals.values()
            if not signal.taken and not is_unread(stored.signals.get(signal.id))
        )
        assert given == taken, f"signals {taken} were taken, and {given} received"
        unread = Counter(signal.value for signal in stored.signals.values() if not signal.taken)
        copies = unread + self.received
        assert max(copies.values(), default=1) == 1, f"a signal was repeated: {copies}"
        assert self.acknowledged <= copies.keys(), "a signal was lost"
        self.steps, self.signals = stored.steps, stored.signals

    def check_timeouts(self, stored):
        """A receive takes a signal if, and only if, one was sent by its timeout."""
        for key, wait in stored.steps.items():
            ended_before = key in self.steps and not self.steps[key].is_open
            if wait.kind != "receive" or wait.due_at is None or wait.is_open or ended_before:
                continue
            sent = [
                signal.stored_at
                for signal in self.signals.values()
                if (signal.job_id, signal.name) == (wait.job_id, "go") and not signal.taken
            ]
            first = min(sent, default=math.inf)
            is_right = first <= wait.due_at if wait.signal else first >= wait.due_at
            assert is_right or wait.state == "cancelled", f"the wrong side won the race for {wait}"


def is_unread(signal):
    return signal is not None and not signal.taken
