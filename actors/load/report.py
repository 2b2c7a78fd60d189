"""The figures of a run, and the verdicts on them. All times are seconds."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from actors import State
from actors.load.checker import Checker
from actors.load.record import RUN, History, Kind, Lane, Trace
from actors.load.scenario import Expect, Network, Scenario
from actors.load.workload import Workload

_POINTS = 60
_EXAMPLES = 5


@dataclass(frozen=True)
class Verdict:
    """`details` has what was measured, or the first few violations."""

    claim: str
    passed: bool
    details: tuple[str, ...] = ()

    @classmethod
    def of(cls, claim: str, violations: Sequence[str]) -> Self:
        more = [f"and {len(violations) - _EXAMPLES:,} more"] if violations[_EXAMPLES:] else []
        return cls(claim, not violations, (*violations[:_EXAMPLES], *more))


@dataclass(frozen=True)
class Figures:
    """Of some jobs. `wait` and `end_to_end` map p50, p95, p99 and max, or are empty."""

    jobs: int
    attempts: int
    completed: int
    dead: int
    cancelled: int
    throughput: float
    wait: dict[str, float]
    end_to_end: dict[str, float]


@dataclass(frozen=True)
class Timeline:
    """For each `step`: jobs ended per second, and the jobs due but not ended at its close."""

    step: float
    throughput: list[float]
    backlog: list[int]


@dataclass(frozen=True)
class Recovery:
    """`seconds` runs from the strike until it is over and the jobs that it cut off run again."""

    kind: str
    worker: int | None
    at: float
    seconds: float
    jobs: int


@dataclass(frozen=True)
class Report:
    scenario: str
    seed: int
    store: str
    kept: str | None
    elapsed: float
    total: Figures
    tasks: dict[str, Figures]
    dead_by_error: dict[str, int]
    in_doubt: int
    timeline: Timeline
    peak_memory_mb: dict[int, float]
    faults: list[Recovery]
    slack: float
    exempt_attempts: int
    invariants: list[Verdict]
    expectations: list[Verdict]
    network: Network | None = None
    payments: int = 0

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in (*self.invariants, *self.expectations))

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}


def make_report(
    scenario: Scenario,
    workload: Workload,
    history: History,
    elapsed: float,
    conduct: list[Verdict],
    store: str,
    kept: str | None,
) -> Report:
    checker = Checker(scenario, {task.name: task.policy for task in workload.served}, history)
    measures = _Measures(history, elapsed)
    memory: dict[int, float] = {}
    for process, worker in history.workers.items():
        memory[worker] = max(memory.get(worker, 0.0), history.memory.get(process, 0.0) / 2**20)
    faults = measures.recoveries()
    expectations: list[Verdict] = []
    for expect in scenario.expect:
        task = workload.tasks[expect.task].name if expect.task else None
        expectations += _judge(expect, measures.figures(task, expect.key), faults, memory)
    errors = Counter(job.error for job in history.jobs.values() if job.error)
    return Report(
        scenario=scenario.name,
        seed=scenario.seed,
        store=store,
        kept=kept,
        elapsed=elapsed,
        total=measures.figures(),
        tasks={task: measures.figures(task) for task in measures.tasks},
        dead_by_error=dict(errors.most_common()),
        in_doubt=history.in_doubt,
        timeline=measures.timeline(),
        peak_memory_mb=dict(sorted(memory.items())),
        faults=faults,
        slack=scenario.slack,
        exempt_attempts=checker.exempt(),
        invariants=[*(Verdict.of(k.value, v) for k, v in checker.violations().items()), *conduct],
        expectations=expectations,
        network=scenario.network,
        payments=sum(job.payments for job in history.jobs.values()),
    )


def _judge(
    expect: Expect, figures: Figures, faults: list[Recovery], memory: dict[int, float]
) -> Iterator[Verdict]:
    scope = "".join(f"{k} {v}: " for k, v in (("task", expect.task), ("key", expect.key)) if v)
    recovery = max((each.seconds for each in faults), default=None)
    bounds = [
        ("throughput", "at least", expect.min_throughput, figures.throughput, " jobs/s"),
        ("dead jobs", "at most", expect.max_dead, figures.dead, ""),
        *((f"wait {p}", "at most", s, figures.wait.get(p), " s") for p, s in expect.wait.items()),
        *(
            (f"end to end {p}", "at most", s, figures.end_to_end.get(p), " s")
            for p, s in expect.end_to_end.items()
        ),
        ("recovery", "at most", expect.max_recovery, recovery, " s"),
        ("peak memory", "at most", expect.max_memory_mb, max(memory.values()), " MB"),
    ]
    for name, relation, bound, value, unit in bounds:
        if bound is None:
            continue
        claim = f"{scope}{name} {relation} {bound:,g}{unit}"
        if value is None or not figures.jobs:
            missing = "fault" if name == "recovery" and not faults else "such job"
            yield Verdict(claim, False, (f"there was no {missing} to measure",))
        else:
            passed = value >= bound if relation == "at least" else value <= bound
            yield Verdict(claim, passed, (f"was {round(value, 3):,g}{unit}",))


def _percentiles(samples: list[float]) -> dict[str, float]:
    samples.sort()
    ranks = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0} if samples else {}
    return {name: max(0.0, samples[math.ceil(q * len(samples)) - 1]) for name, q in ranks.items()}


def _made_child_at(parent: Trace, started: float) -> float:
    """When a child that started then was spawned, or its workflow began to wait for it."""
    if (returned := parent.returned_at(RUN)) <= started:
        return returned
    runs = (each for each in parent.attempts if each.outcome is Kind.SUSPENDED)
    return max((each.end for each in runs if each.start < started), default=math.inf)


class _Measures:
    def __init__(self, history: History, elapsed: float) -> None:
        self._history = history
        self._close = history.origin + elapsed
        self._waits: defaultdict[Lane, list[float]] = defaultdict(list)
        self._totals: defaultdict[Lane, list[float]] = defaultdict(list)
        self._states: defaultdict[Lane, Counter[State | None]] = defaultdict(Counter)
        self._attempts: Counter[Lane] = Counter()
        self._dues: list[float] = []
        self._ends: list[float] = []
        for job in history.jobs.values():
            self._add(job)
        self._dues.sort()
        self._ends.sort()
        self.tasks = sorted({lane.task for lane in self._states})
        # Faults with a set time may keep a run open long after its last job.
        drained = self._ends and len(self._ends) == len(self._dues)
        self._busy = max(1e-3, self._ends[-1] - history.origin if drained else elapsed)

    def _add(self, job: Trace) -> None:
        jobs, lane = self._history.jobs, job.lane
        self._states[lane][job.state] += 1
        self._attempts[lane] += len(job.attempts)
        due = job.due
        if due is None:
            started = job.attempts[0].start if job.attempts else self._close
            due = min(started, _made_child_at(jobs.get(job.parent, Trace()), started))
        end = self._end_of(job, due)
        self._dues.append(min(due, end))
        if job.attempts:
            ready = max([due, *(self._end_of(jobs[need], due) for need in job.needs)])
            self._waits[lane].append(job.attempts[0].start - ready)
        elif end == math.inf:  # Leaving out those that never started would flatter the rest.
            self._waits[lane].append(self._close - due)
        if end < math.inf:
            self._ends.append(end)
        if job.state is State.COMPLETED:
            self._totals[lane].append(end - due)

    def _end_of(self, job: Trace, due: float) -> float:
        """Infinity if it has not ended. A worker may die between a commit and the note of it."""
        if not (job.state and job.state.finished):
            return math.inf
        if job.endings:
            return job.ended_at
        if job.attempts:
            return job.attempts[-1].end
        return due if job.cancelled_at == math.inf else job.cancelled_at

    def figures(self, task: str | None = None, key: str | None = None) -> Figures:
        lanes = [x for x in self._states if task in (None, x.task) and key in (None, x.key)]
        states = sum((self._states[lane] for lane in lanes), Counter[State | None]())
        return Figures(
            jobs=states.total(),
            attempts=sum(self._attempts[lane] for lane in lanes),
            completed=states[State.COMPLETED],
            dead=states[State.DEAD],
            cancelled=states[State.CANCELLED],
            throughput=states[State.COMPLETED] / self._busy,
            wait=_percentiles([each for lane in lanes for each in self._waits[lane]]),
            end_to_end=_percentiles([each for lane in lanes for each in self._totals[lane]]),
        )

    def timeline(self) -> Timeline:
        origin = self._history.origin
        step = (self._close - origin) / _POINTS
        edges = [origin + step * n for n in range(_POINTS + 1)]
        ended = [bisect.bisect(self._ends, edge) for edge in edges]
        return Timeline(
            step,
            [(after - before) / step for before, after in itertools.pairwise(ended)],
            [bisect.bisect(self._dues, x) - n for x, n in zip(edges[1:], ended[1:], strict=True)],
        )

    def recoveries(self) -> list[Recovery]:
        history = self._history
        # By process: the start of each attempt that had to be repeated, and of its repeat.
        repeats = defaultdict(list)
        for job in history.jobs.values():
            for old, new in itertools.pairwise(job.attempts):
                same = (old.phase, old.number) == (new.phase, new.number)
                if same and old.outcome is not Kind.SUSPENDED:
                    repeats[old.process].append((old.start, new.start))
        found = []
        for strike in history.strikes:
            over = min(strike.end, self._close)
            again = [
                b for a, b in repeats.get(strike.process or 0, ()) if a < over and b > strike.start
            ]
            ended = bisect.bisect(self._ends, over)
            if strike.kind == "outage" and bisect.bisect(self._dues, over) > ended:
                over = self._ends[ended] if ended < len(self._ends) else self._close
            seconds = max([over, *again]) - strike.start
            worker = history.workers.get(strike.process or 0)
            at = strike.start - history.origin
            found.append(Recovery(strike.kind, worker, at, seconds, len(again)))
        return found
