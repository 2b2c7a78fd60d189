"""The chooser and the limiters, on random outlooks and limits. No database takes part."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from actors.model.limiter import NAMED, Scope
from actors.model.policy import Limits, SharedPolicy
from actors.model.rates import Rate
from actors.store.claim.admission import Admission
from actors.store.claim.choose import choose
from actors.store.claim.claim import has_more
from actors.store.claim.groups import Details
from actors.store.claim.lock import Locked
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.settle import settle
from actors.store.limits.limiters import Limiters
from actors.store.limits.policies import Policies
from actors.store.limits.running import Running
from actors.store.limits.stored import Stored
from actors.store.news import Bookmark, News
from actors.store.schema.stored_json import write_policy, write_usage

DISK = 10
POLICIES = {
    Scope(task="capped"): SharedPolicy(Limits(cap=3)),
    Scope(task="keyed"): SharedPolicy(per_key=Limits(cap=2)),
    Scope(task="rated"): SharedPolicy(Limits(Rate("1/s", burst=2))),
    Scope(task="ordered"): SharedPolicy(ordered="strict"),
    Scope(task="costly"): SharedPolicy(named=("disk",)),
    Scope(NAMED, "disk"): SharedPolicy(Limits(cap=DISK)),
    Scope("heavy"): SharedPolicy(weight=3),
}
TASKS = ["plain", "other", "capped", "keyed", "rated", "ordered", "costly"]


class Job:
    def __init__(self, id, chance, tasks):
        self.id, self.task, self.cost = id, chance.choice(tasks), chance.randint(1, DISK)
        self.queue, self.rank = chance.choice(["light", "heavy"]), chance.choice([-1, 0, 0, 0])
        self.key = chance.choice("aaabcd")
        self.costs = f'{{"disk": {self.cost}}}' if self.task == "costly" else None
        self.place = self.queue, self.task, self.rank, self.key


class Model:
    """One worker, with all of the jobs in view. Its claims are a second apart."""

    def __init__(self, seed, tasks=TASKS):
        self.chance = chance = random.Random(seed)
        self.pending = {n: Job(n, chance, tasks) for n in range(1, chance.randint(2, 120))}
        self.running, self.rated_at, self.now = [], [], 1000.0
        self.rows = {scope: Stored(policy=write_policy(x)) for scope, x in POLICIES.items()}
        self.outlook = outlook = Outlook()
        self.request = ClaimRequest(1, 0, TASKS, outlook)
        outlook.now = outlook.counted_at = self.now
        outlook.adopt(Policies(dict(self.rows)))
        outlook.bookmark = Bookmark(0, 0, [], 0, 0, 0)
        self.groups = {}
        for job in self.pending.values():
            if not (group := self.groups.get(job.place)):
                window = outlook.window(outlook.lane(job.place[:2]), job.rank)
                group = self.groups[job.place] = outlook.add(window, job.key, job.id, 0)
            group.jobs.append(job.id)
            group.details = [*group.details, Details(0.0, job.costs, 0)]

    def claim(self, slots):
        """As in a worker, one that leaves slots free is repeated while more might start."""
        self.outlook.now = self.now = self.now + 1
        started = self.claim_once(slots)
        for _ in range(100):
            if len(started) == slots or not has_more(self.request._replace(slots=1)):
                return started
            started += self.claim_once(slots - len(started))
        pytest.fail("it claims for ever")

    def claim_once(self, slots):
        running = [Running(x.queue, x.task, x.key, x.costs, 1, 0.0) for x in self.running]
        limiters = Limiters(self.outlook.policies, self.rows, self.now, running, running)
        claims = [SimpleNamespace(origin=job) for job in self.running]
        request = self.request._replace(slots=slots, running=claims)
        lanes = [lane for lane in request.lanes() if lane.has_jobs]
        to_hand = {group: len(group.jobs) for group in self.groups.values()}
        locked = Locked(limiters, lanes, to_hand, self.turns(), 0)
        gate = Admission(request, locked)
        gate.admit_offer(choose(request, lanes, self.outlook.spare))

        started = [self.pending.pop(job) for jobs in gate.started.values() for job in jobs]
        settle(request, gate, Claimed(), len(started) < slots)
        for scope, limiter in limiters.made.items():
            if limiter.changed:
                self.rows[scope] = self.rows[scope]._replace(usage=write_usage(limiter.usage))
        self.running += started
        self.rated_at += [self.now for job in started if job.task == "rated"]
        return started

    def turns(self):
        ordered = [(1, x, "running") for x in self.running] + [
            (3, x, "pending") for x in self.pending.values()
        ]
        return {
            ("ordered", job.key): Turn(stage, job.id, state, job.queue, job.task, job.rank, 0)
            for stage, job, state in reversed(ordered)
            if job.task == "ordered"
        }

    def finish_some(self):
        ended = [job for job in self.running if self.chance.random() < 0.5]
        self.running = [job for job in self.running if job not in ended]
        self.outlook.hear(News(freed={job.key for job in ended}), self.request.serves)

    def rounds(self):
        """For each claim: its slots, the jobs that it started, and what was running before."""
        concurrency = self.chance.choice([1, 3, 10, 50])
        for _ in range(2000):
            if not self.pending:
                return
            before = list(self.running)
            if slots := concurrency - len(before):
                yield slots, self.claim(slots), before
            self.finish_some()
        pytest.fail(f"{len(self.pending)} jobs never started")

    def count(self, task, key=None):
        return sum(x.task == task and key in (None, x.key) for x in self.running)

    def has_room_for(self, job):
        """For a task whose jobs all cost the same, and have no rate."""
        if job.task == "ordered":
            return self.turns()["ordered", job.key].id == job.id
        most = {"capped": 3, "keyed": 2}.get(job.task, math.inf)
        return self.count(job.task, job.key if job.task == "keyed" else None) < most


SEEDS = range(60)


def test_no_limit_is_passed_and_every_job_starts():
    for model in map(Model, SEEDS):
        for slots, started, _ in model.rounds():
            assert len(started) <= slots
            assert model.count("capped") <= 3
            assert all(model.count("keyed", key) <= 2 for key in "abcd")
            assert all(model.count("ordered", key) <= 1 for key in "abcd")
            assert sum(job.cost for job in model.running if job.task == "costly") <= DISK
            assert sum(at > model.now - 1 for at in model.rated_at) <= 1 + 2
            assert sum(at > model.now - 10 for at in model.rated_at) <= 10 + 2


def test_no_job_starts_before_an_older_one_of_its_group_or_ordered_key():
    for model in map(Model, SEEDS):
        for _, started, _ in model.rounds():
            for job in started:
                older = [x for x in model.pending.values() if x.id < job.id and x.key == job.key]
                assert not [x for x in older if x.place == job.place]
                assert not [x for x in older if x.task == job.task == "ordered"]


def test_a_job_with_room_waits_only_for_a_slot_and_for_no_lower_priority():
    for seed in SEEDS:
        model = Model(seed, ["plain", "other", "keyed", "ordered"])
        for slots, started, _ in model.rounds():
            for waiting in filter(model.has_room_for, model.pending.values()):
                assert len(started) == slots
                assert all(x.rank <= waiting.rank for x in started if x.queue == waiting.queue)


def test_no_slot_idles_beside_a_cap_with_room():
    for seed in SEEDS:
        model = Model(seed, ["plain", "capped"])
        for slots, started, _ in model.rounds():
            if any(map(model.has_room_for, model.pending.values())):
                assert len(started) == slots


def test_a_slot_goes_to_the_fewest_running_and_then_to_the_oldest():
    for seed in SEEDS:
        model = Model(seed, ["plain", "other"])
        weights = {"light": 1, "heavy": 3}
        for _, started, _ in model.rounds():
            by_queue = Counter(job.queue for job in model.running)
            by_key = Counter((job.queue, job.key) for job in model.running)
            for job, waiting in [(x, y) for x in started for y in model.pending.values()]:
                if job.queue != waiting.queue:
                    own, other = (weights[x.queue] for x in (job, waiting))
                    assert (by_queue[job.queue] - 1) / own <= by_queue[waiting.queue] / other
                elif job.rank == waiting.rank and job.key == waiting.key:
                    assert job.id < waiting.id
                elif job.rank == waiting.rank == 0:
                    assert by_key[job.queue, job.key] - 1 <= by_key[job.queue, waiting.key]


def test_every_key_has_a_turn_in_each_round():
    for seed in SEEDS:
        model = Model(seed, ["plain", "other"])
        waited = Counter()
        while model.pending:
            [job] = model.claim(1)
            model.running = []
            rivals = {(x.queue, x.rank, x.key) for x in model.pending.values()}
            waited.update(each for each in rivals if each[:2] == (job.queue, job.rank))
            del waited[job.queue, job.rank, job.key]
            assert max(waited.values(), default=0) < len("abcd")


def test_an_offer_with_no_limits_in_turn_is_for_no_more_than_the_slots():
    for seed in SEEDS:
        model = Model(seed, ["plain"])
        model.outlook.lane(("light", "capped")).held_by = Scope(task="capped")
        offer = choose(model.request._replace(slots=3), model.request.lanes())
        assert sum(offer.jobs.values()) == min(3, len(model.pending))
