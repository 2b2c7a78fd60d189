"""The jobs of the simulation that have costs, and the limits that they must keep together.

Each job carries its costs as an argument too, so the checks owe nothing to the store's own sums.
"""

import json
from dataclasses import dataclass

import trio

import actors
from actors.store.limits.running import FOLLOWS

TOKENS = actors.Limit("tokens", rate="10/0.7s")
DISK = actors.Limit("disk", max_concurrent=10)
ACCOUNT = actors.Limit("account", max_concurrent=4, per_key=True)
QUOTA = actors.Limit("quota", rate=actors.Rate("4/0.7s", burst=2), per_key=True)
COSTS = {TOKENS: [0, 2, 4, 7, 10], DISK: [0, 3, 6, 10], ACCOUNT: [2, 3, 4], QUOTA: [2, 4, 6]}
PAUSE = 0.8
CHANCES = {"report": 0.3, "pause": 0.06}  # In each attempt.


@dataclass
class Start:
    """One claim of a job, and the least that the store may count it for."""

    job_id: int
    token: int
    key: str
    at: float
    costs: dict[actors.Limit, int]
    reported: tuple[actors.Limit, int] | None = None
    pauses: actors.Limit | None = None

    def shares(self, limit, other):
        return limit in self.costs and (not limit.per_key or self.key == other.key)


class Limits:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.starts = []
        self.costs_by_row = {}  # For the jobs of batch tasks.
        self.running = {}  # By job and token.
        self.pauses = []  # The limit, the start that paused it, and until when.

    def define_tasks(self, task):
        async def spend(costs: dict[str, int]):
            self.world.note_run(job := actors.current_job())
            await self.use_limits(job)
            await self.world.end_run(job, run_times=(0, 0.05, 0.5, 1))

        self.tasks = [
            task("summarise", spend, limits=[TOKENS, ACCOUNT]),
            task("translate", spend, limits=[TOKENS, QUOTA], queue="other"),
            task("download", spend, limits=[DISK, QUOTA]),
            task("backup", spend, limits=[DISK, ACCOUNT], queue="other"),
        ]
        return self.tasks

    def call(self, task=None):
        task = task or self.random.choice(self.tasks)
        given = [limit for limit in task.policy.limits if self.random.random() < 0.8]
        costs = {limit.name: self.random.choice(COSTS[limit]) for limit in given}
        key, priority = self.random.choice("aab"), self.random.choice([0, 0, 1])
        return task.bind(costs).options(cost=costs, key=key, priority=priority)

    async def use_limits(self, job):
        """Now and then, correct an estimate or pause a limit."""
        start = self.running.get((job.id, job._attempt.claim.origin.token))
        if not (start and start.costs):  # The first if its worker has lost it already.
            return
        limit, luck = self.random.choice(list(start.costs)), self.random.random()
        if luck < CHANCES["report"]:
            await trio.sleep(self.random.choice([0, 0.1]))
            job.report_cost(limit, cost := self.random.choice(COSTS[limit]))
            # A refund may count from now on, but a surcharge only once it is committed.
            start.reported, start.costs[limit] = (limit, cost), min(cost, start.costs[limit])
        elif 1 - luck < CHANCES["pause"]:
            start.pauses = limit
            raise actors.RetryAfter(PAUSE, pause=limit)

    def check(self, claimed, now):
        """The last commit has claimed these jobs."""
        jobs = self.world.jobs
        ended = [x for x in self.running.values() if jobs[x.job_id].token != x.token]
        for start in ended:
            del self.running[start.job_id, start.token]
        new = [self.note_start(job, now) for job in claimed]
        for start in new:
            for limit in start.costs:
                self.check_start(start, limit)
        # These come last, since the commit may have made its claim first.
        for start in ended:
            state = jobs[start.job_id].state
            if start.pauses and state == "scheduled":
                self.pauses.append((start.pauses, start, now + PAUSE))
            if start.reported and state == "completed":
                start.costs.update([start.reported])
        for start in self.running.values():
            if start.reported and self.is_charged(start):
                start.costs.update([start.reported])

    def note_start(self, job, now):
        [task] = [each for each in self.world.tasks if each.name == job.task]
        arguments = json.loads(self.world.read(job.id, "arguments"))
        given = self.costs_by_row[arguments["row"]] if task.batching else arguments.get("costs", {})
        # In a batch, the jobs that have no cost count for 1 together.
        default = int(self.world.read(job.id, "charged") != FOLLOWS)
        costs = {limit: given.get(limit.name, default) for limit in task.policy.limits}
        start = self.running[job.id, job.token] = Start(job.id, job.token, job.key, now, costs)
        self.starts.append(start)
        return start

    def check_start(self, start, limit):
        name = f"{limit.name} of key {start.key}" if limit.per_key else limit.name
        for paused, cause, until in self.pauses:
            is_paused = paused == limit and cause.shares(limit, start) and start.at < until
            assert not is_paused, f"{name} was paused, and yet admitted {start}"
        if not start.costs[limit]:  # It adds nothing, even where a surcharge has passed the limit.
            return
        if limit.max_concurrent:
            sharing = [x for x in self.running.values() if x.shares(limit, start)]
            total = sum(each.costs[limit] for each in sharing)
            assert total <= limit.max_concurrent, f"{name} is past its cap: {sharing}"
        if rate := limit.rate:
            recent = [x for x in self.starts if x.at >= start.at - rate.period]
            sharing = [x for x in recent if x.shares(limit, start)]
            total = sum(each.costs[limit] for each in sharing)
            assert total <= rate.count + rate.burst, f"{name} is past its rate: {sharing}"

    def is_charged(self, start):
        limit, cost = start.reported
        return json.loads(self.world.read(start.job_id, "charged") or "{}").get(limit.name) == cost
