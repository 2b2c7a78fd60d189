"""The checker passes a sound history, and fails each invariant when a violation is planted."""

import math
from dataclasses import replace

import pytest

from actors import State
from actors.load import Invariant, parse_scenario
from actors.load.checker import Checker
from actors.load.record import (
    ABORT,
    FINALIZE,
    RUN,
    Attempt,
    Enqueue,
    History,
    Kind,
    Lane,
    Sighting,
    Strike,
    entry,
    open_recorder,
)
from actors.load.report import make_report
from actors.load.scenario import Expect, Fault
from actors.load.workload import Workload

SCENARIO = parse_scenario("""
slack = 0.2
producers = { tasks = "plain", count = 1 }
workers = { count = 2, concurrency = 5, lease = 2 }
queues.narrow = { max_concurrent = 1 }
queues.slow = { rate_limit = "1/s" }
limits.tokens = { rate = { rate = "100/s", burst = 10 } }
limits.disk = { max_concurrent = 10 }
limits.account = { max_concurrent = 1, per_key = true }
[tasks]
summarise = { limits = ["tokens", "account"] }
backup = { limits = ["tokens", "disk", "account"] }
bulk = { batch = { size = 3 }, max_concurrent = 1, limits = "disk" }
yielding = { preemptible = true }
strict = { ordered = "strict" }
lenient = { ordered = "skip_dead" }
plain = {}
parent = { children = { task = "plain", count = 2 } }
capped = { max_concurrent = 2, max_concurrent_per_key = 1 }
bulkhead = { max_in_flight = 1 }
narrow = { queue = "narrow" }
slow = { queue = "slow" }
metered = { rate_limit = "10/s", rate_limit_per_key = { rate = "1/s", burst = 1 } }
budgeted = { retry_budget = "2/m" }
flow = { workflow = { steps = 1 } }
waiter = { workflow = { signals = 2 } }
payer = { workflow = { pays = true } }
""")
WORKLOAD = Workload(SCENARIO)


class Story(History):
    """A history that a test tells, job by job."""

    def __init__(self):
        super().__init__(workers={1: 1, 2: 2})

    def job(self, task="plain", start=None, end=None, *, key=None, process=1, **facts):
        job_id = len(self.jobs) + 1
        job = self.jobs[job_id]
        job.lane = Lane(task, WORKLOAD.tasks[task].policy.queue, key)
        job.state, job.endings = State.COMPLETED, 1
        job.due = None if "parent" in facts else 0.0
        for name, value in facts.items():
            setattr(job, name, value)
        if start is not None:
            self.run(job_id, start, end, process=process)
        return job_id

    def run(self, job_id, start, end=None, outcome=Kind.RETURNED, process=1, phase=RUN, number=1):
        attempt = Attempt(process, phase, number, start, end or start + 0.001, outcome)
        self.jobs[job_id].attempts.append(attempt)

    def family(self, finalize_at=5, children=2):
        parent = self.job("parent", 1)
        for _ in range(children):
            self.job("plain", 2, 3, parent=parent)
        self.run(parent, finalize_at, phase=FINALIZE)
        return parent

    def retried(self, task, starts):
        job = self.job(task)
        for n, start in enumerate(starts, 1):
            outcome = Kind.RETURNED if n == len(starts) else Kind.FAILED
            self.run(job, start, outcome=outcome, number=n)

    def cancelled_tree(self, start):
        root = self.job("parent", 1, state=State.CANCELLED, cancelled_at=2)
        child = self.job("parent", 1.5, parent=root, state=State.CANCELLED)
        self.job("plain", start, parent=child)
        self.run(root, 9, phase=ABORT)

    def workflow(self, task, *seen, **facts):
        """Each of `seen` is a kind, a time, the number of a step or receive, and a value."""
        sightings = tuple(Sighting(kind, at, 1, place, value) for kind, at, place, value in seen)
        self.job(task, 1, 9, sightings=sightings, **facts)

    def receives(self, *given):
        self.workflow("waiter", *((Kind.RECEIVED, 2 + n, *each) for n, each in enumerate(given)))

    def batch(self, size, start=1, **facts):
        for place in range(1, size + 1):
            self.jobs[self.job("bulk", start, start + 1, **facts)].attempts[
                0
            ].place_in_batch = place

    def turn(self, task, start, end=None, enqueue=(0, 0.1), key="a", **facts):
        return self.job(task, start, end, key=key, enqueue=Enqueue(*enqueue), **facts)

    def turn_between_retries(self, start):
        first = self.turn("lenient", None)
        self.run(first, 1, outcome=Kind.FAILED)
        self.run(first, 3, number=2)
        self.turn("lenient", start, enqueue=(0.05, 0.2))

    def broken(self):
        policies = {task.name: task.policy for task in WORKLOAD.served}
        found = Checker(SCENARIO, policies, self).violations()
        return {invariant for invariant, violations in found.items() if violations}


def paced(story, count, gap):
    for n in range(count):
        story.job("metered", n * gap, key=str(n))


def spend(story, costs, gap):
    """Two tasks, on two workers, share the rate."""
    for n, cost in enumerate(costs):
        task = ["summarise", "backup"][n % 2]
        story.job(task, 1 + n * gap, key=str(n), process=1 + n % 2, costs={"tokens": cost})


# For each: the invariant, a story with one number in it, a value that is fine and one that is not.
PLANTS = {
    "batch too large": (Invariant.CAPS, Story.batch, 3, 4),
    "batches past a cap": (Invariant.CAPS, lambda s, x: [s.batch(2), s.batch(2, x)], 2.1, 1.9),
    "costs of a batch": (Invariant.COSTS, lambda s, x: s.batch(2, costs={"disk": x}), 5, 6),
    "row ran twice": (Invariant.REPEATS, lambda s, x: [s.batch(1), s.run(1, 3, number=x)], 2, 1),
    "preempted": (
        Invariant.REPEATS,
        lambda s, x: [s.run(job := s.job(x), 1, 2, Kind.INTERRUPTED), s.run(job, 3)],
        "yielding",
        "plain",
    ),
    "costs in a window": (Invariant.COSTS, lambda s, x: spend(s, [60, x], 0.7), 50, 51),
    "steady excess of costs": (Invariant.COSTS, lambda s, x: spend(s, [110] * 40, x), 1, 0.95),
    "costs under a cap": (
        Invariant.COSTS,
        lambda s, x: [
            s.job("backup", 1, 2, key="a", costs={"disk": 7}),
            s.job("backup", 1.9, key="b", process=2, costs={"disk": x}),
        ],
        3,
        4,
    ),
    "a key of two tasks": (
        Invariant.COSTS,
        lambda s, x: [s.job("summarise", 1, 2, key="a"), s.job("backup", 1.9, key=x, process=2)],
        "b",
        "a",
    ),
    "turns overlap": (
        Invariant.ORDER,
        lambda s, x: [s.turn("lenient", 1, 2), s.turn("lenient", 1.9, key=x, process=2)],
        "b",
        "a",
    ),
    "newer job first": (
        Invariant.ORDER,
        lambda s, x: [s.turn("lenient", 2), s.turn("lenient", x)],
        3,
        1,
    ),
    "job of a later enqueue first": (
        Invariant.ORDER,
        lambda s, x: [s.turn("lenient", 2), s.turn("lenient", 1, enqueue=(x, 0.3))],
        0.09,
        0.11,
    ),
    "key lost in a backoff": (Invariant.ORDER, Story.turn_between_retries, 4, 2),
    "past a dead job": (
        Invariant.ORDER,
        lambda s, x: [s.turn(x, 1, state=State.DEAD), s.turn(x, 2)],
        "lenient",
        "strict",
    ),
    "stored step ran": (
        Invariant.STEPS,
        lambda s, x: s.workflow("flow", (Kind.STEP_GAVE, 3, 0, 7), (Kind.STEP_RAN, x, 0, 0)),
        2,
        4,
    ),
    "step changed": (
        Invariant.STEPS,
        lambda s, x: s.workflow("flow", (Kind.STEP_GAVE, 3, 0, 7), (Kind.STEP_GAVE, 4, 0, x)),
        7,
        8,
    ),
    "signal taken twice": (Invariant.SIGNALS, lambda s, x: s.receives((0, 1), (1, x)), 2, 1),
    "signal lost": (Invariant.SIGNALS, lambda s, x: s.receives((0, 1), (1, x)), 2, 0),
    "timeout forgotten": (
        Invariant.SIGNALS,
        lambda s, x: s.receives((0, 0), (0, x), (1, 1), (2, 2)),
        0,
        1,
    ),
    "paid twice": (Invariant.PAYMENTS, lambda s, x: s.workflow("payer", payments=x), 1, 2),
    "never paid": (Invariant.PAYMENTS, lambda s, x: s.workflow("payer", payments=x), 1, 0),
    "paid though cancelled": (
        Invariant.PAYMENTS,
        lambda s, x: s.workflow("payer", payments=x, state=State.CANCELLED),
        0,
        1,
    ),
    "ran on without suspending": (
        Invariant.REPEATS,
        lambda s, x: [s.run(job := s.job("flow"), 1, 2, x), s.run(job, 3)],
        Kind.SUSPENDED,
        Kind.RETURNED,
    ),
    "lost": (Invariant.ENDED, lambda s, x: s.job(start=1, state=x), State.COMPLETED, None),
    "stuck": (Invariant.ENDED, lambda s, x: s.job(state=x), State.CANCELLED, State.PENDING),
    "ended twice": (Invariant.ENDED, lambda s, x: s.job(start=1, endings=x), 1, 2),
    "completed unrun": (Invariant.ENDED, lambda s, x: s.job(start=x), 1, None),
    "stored twice": (Invariant.ENDED, lambda s, x: s.job(start=1, due=x), 0, None),
    "child lost": (Invariant.ENDED, lambda s, x: s.family(children=x), 2, 1),
    "ran twice": (
        Invariant.REPEATS,
        lambda s, x: [s.run(job := s.job(), 1, 2, x), s.run(job, 3, number=2)],
        Kind.FAILED,
        Kind.RETURNED,
    ),
    "retry overlaps": (
        Invariant.REPEATS,
        lambda s, x: [s.run(job := s.job(), 1, 2, Kind.FAILED), s.run(job, x, number=2)],
        2.1,
        1.9,
    ),
    "interrupted without a timeout": (
        Invariant.REPEATS,
        lambda s, x: [s.run(job := s.job(), 1, 2, Kind.INTERRUPTED), s.run(job, 3, number=x)],
        2,
        1,
    ),
    "first phase repeated": (Invariant.REPEATS, lambda s, x: x and s.run(s.family(), 6), 0, 1),
    "task cap": (
        Invariant.CAPS,
        lambda s, x: [s.job("capped", 1, 2, key=str(n), process=1 + n % 2) for n in range(x)],
        2,
        3,
    ),
    "key cap": (
        Invariant.CAPS,
        lambda s, x: [s.job("capped", 1, 2, key="a"), s.job("capped", 1.9, key=x)],
        "b",
        "a",
    ),
    "queue cap": (
        Invariant.CAPS,
        lambda s, x: [s.job("narrow", 1, 2), s.job("narrow", x, process=2)],
        2.001,
        1.999,
    ),
    "bulkhead": (
        Invariant.CAPS,
        lambda s, x: [s.job("bulkhead", 1, 2), s.job("bulkhead", 1, process=x)],
        2,
        1,
    ),
    "concurrency": (Invariant.CAPS, lambda s, x: [s.job("plain", 1, 2) for _ in range(x)], 5, 6),
    "task rate": (Invariant.RATES, lambda s, x: paced(s, 11, x), 0.081, 0.079),
    "small but steady excess": (Invariant.RATES, lambda s, x: paced(s, 200, x), 0.1, 0.098),
    "key rate": (
        Invariant.RATES,
        lambda s, x: [s.job("metered", n / 10, key="a") for n in range(x)],
        2,
        3,
    ),
    "queue rate": (Invariant.RATES, lambda s, x: [s.job("slow", 1), s.job("slow", x)], 2, 1.5),
    "retry budget": (Invariant.RATES, lambda s, x: s.retried("budgeted", [1, 2, 3, x]), 32, 4),
    "early": (Invariant.EARLY, lambda s, x: s.job(start=x, not_before=2), 2, 1.9),
    "before a dependency": (
        Invariant.DEPENDENCIES,
        lambda s, x: s.job(start=x, needs=(s.job("plain", 1, 2),)),
        2.001,
        1.999,
    ),
    "after a dead dependency": (
        Invariant.DEPENDENCIES,
        lambda s, x: s.job(start=3, needs=(s.job(start=1, state=x),)),
        State.COMPLETED,
        State.DEAD,
    ),
    "finalize": (Invariant.FINALIZE, lambda s, x: s.family(finalize_at=x), 3.001, 2.999),
    "cancelled grandchild": (Invariant.CANCEL, Story.cancelled_tree, 2.19, 2.21),
}


@pytest.mark.parametrize(("invariant", "tell", "fine", "bad"), PLANTS.values(), ids=PLANTS)
def test_planted_violation(invariant, tell, fine, bad):
    sound, planted = Story(), Story()
    tell(sound, fine)
    tell(planted, bad)
    assert (sound.broken(), planted.broken()) == (set(), {invariant})


@pytest.mark.parametrize("signalled", [False, True])
def test_a_waiting_workflow_is_asleep_only_if_it_has_its_signals(signalled):
    story = Story()
    story.workflow("waiter", state=State.WAITING, signalled=signalled)
    assert story.broken() - {Invariant.ENDED} == ({Invariant.WAITERS} if signalled else set())


def test_every_invariant_has_a_plant():
    planted = {invariant for invariant, *_ in PLANTS.values()}
    assert planted | {Invariant.WAITERS, Invariant.STOPS} == set(Invariant)


@pytest.mark.parametrize(
    ("strike", "excused"),
    [
        (Strike("kill", 2.5, 3, process=1), True),
        (Strike("term", 1.5, 3, process=1), True),
        (Strike("stop", 1.5, 5, process=1), True),
        (Strike("stop", 2.5, 3, process=2), False),  # Another process.
        (Strike("kill", 4.5, 5, process=1), False),  # After the second run.
        (Strike("stop", 0, 0.5, process=1), False),  # Over before the first.
        (Strike("outage", 1.5, 3), False),
    ],
)
def test_only_a_fault_on_the_holder_explains_a_second_run(strike, excused):
    story = Story()
    story.run(story.job("plain", 1, 2), 4, process=2)
    story.strikes.append(strike)
    assert story.broken() == (set() if excused else {Invariant.REPEATS})


def test_no_fault_explains_a_run_after_the_outcome_was_stored():
    story = Story()
    story.run(story.job("plain", 1, 2, ended_at=2.1), 4, process=2)
    story.strikes.append(Strike("kill", 2.5, 3, process=1))
    assert story.broken() == {Invariant.REPEATS}


@pytest.mark.parametrize(("resumed", "broken"), [(4, set()), (2.5, {Invariant.CAPS})])
def test_a_stall_frees_a_cap_only_if_it_could_cost_the_lease(resumed, broken):
    story = Story()
    story.job("narrow", 1, 5)
    story.job("narrow", 3.5, process=2)
    story.stalls.append((1, 2, resumed))
    assert story.broken() == broken


def test_finalize_need_not_wait_for_an_attempt_that_lost_its_lease():
    story = Story()
    child = story.jobs[story.family() + 1]
    child.attempts.insert(0, Attempt(2, RUN, 1, 1.5, 9, Kind.RETURNED))
    assert Invariant.FINALIZE in story.broken()
    story.strikes.append(Strike("stop", 1.6, 9, process=2))
    assert not story.broken()


def test_a_record_cut_short_by_a_kill_is_read(tmp_path):
    with open_recorder(tmp_path, 1) as recorder:
        lane = recorder.lane("plain", "default", "line\nbreak")
        recorder.append(entry(Kind.STARTED, 7, 1.0, lane=lane, number=1))
        recorder.append(entry(Kind.MEMORY, 0, 1.5, value=100))
        recorder.append(entry(Kind.RETURNED, 7, 2.0, value=1.0)[:-3])
    history = History()
    history.read(tmp_path)
    assert history.jobs[7].attempts == [Attempt(1, RUN, 1, 1.0, 1.5, None)]
    assert history.jobs[7].lane.key == "line\nbreak"


def test_figures():
    story = Story()
    for n in range(1, 101):
        story.job("plain", n, n + 0.25, ended_at=n + 0.5)
    rerun = story.job("slow", ended_at=20.5)
    story.run(rerun, 10, 11, None, process=2)
    story.run(rerun, 20)
    story.strikes.append(Strike("kill", 11, 12, process=2))
    report = make_report(SCENARIO, WORKLOAD, story, 120, [], "store", None)
    plain, timeline = report.tasks["plain"], report.timeline
    assert plain.wait == {"p50": 50, "p95": 95, "p99": 99, "max": 100}
    assert plain.end_to_end["p50"] == 50.5
    assert report.total.throughput == 101 / 100.5
    assert math.fsum(timeline.throughput) * timeline.step == 101
    assert (timeline.backlog[0], timeline.backlog[-1]) == (100, 0)
    assert [(f.worker, f.seconds, f.jobs) for f in report.faults] == [(2, 9, 1)]
    assert report.passed


def test_a_bound_on_recovery_needs_a_fault():
    story, scenario = Story(), replace(SCENARIO, expect=(Expect(max_recovery=5),))
    story.job("plain", 1, 2)
    [verdict] = make_report(scenario, WORKLOAD, story, 9, [], "store", None).expectations
    assert (verdict.passed, verdict.details) == (False, ("there was no fault to measure",))
    story.strikes.append(Strike("kill", 3, 4, process=2))
    assert make_report(scenario, WORKLOAD, story, 9, [], "store", None).expectations[0].passed


def test_the_user_s_own_task_may_have_lent_its_slot():
    scenario = replace(
        SCENARIO, tasks={**SCENARIO.tasks, "flow": replace(SCENARIO.tasks["plain"], use="app:f")}
    )
    policies = {task.name: task.policy for task in WORKLOAD.served}
    story = Story()
    for task in ["flow", "plain"] * 5:
        story.job(task, 1, 2)
    assert not Checker(scenario, policies, story).violations()[Invariant.CAPS]
    story.job("plain", 1, 2)
    assert Checker(scenario, policies, story).violations()[Invariant.CAPS]


@pytest.mark.parametrize(("kinds", "is_excused"), [(["term"], False), (["term", "kill"], True)])
def test_a_sigterm_excuses_no_crash(kinds, is_excused):
    scenario, story = replace(SCENARIO, faults=(Fault("term", at=(1,)),)), Story()
    story.job("plain", 1, crashes=1)
    story.strikes += [Strike(kind, 5, process=2) for kind in kinds]
    policies = {task.name: task.policy for task in WORKLOAD.served}
    assert bool(Checker(scenario, policies, story).violations()[Invariant.STOPS]) != is_excused
