"""A history as the checks see it: who ran what, and which attempts a fault excuses."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import actors
from actors.load.record import (
    FINALIZE,
    RUN,
    Attempt,
    History,
    Kind,
    Lane,
    Trace,
)
from actors.load.scenario import Scenario

# The store's clock, which times a delay, may be slewed against the monotonic one.
DRIFT = 0.02


class _Spans:
    """Stretches of time, merged."""

    def __init__(self, spans: Iterable[tuple[float, float]]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(spans):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        self._starts.append(math.inf)

    def next_start(self, moment: float) -> float:
        """The start of the span that holds `moment`, or else of the next one."""
        return self._starts[bisect.bisect_left(self._ends, moment)]


class Evidence:
    def __init__(
        self, scenario: Scenario, policies: Mapping[str, actors.TaskPolicy], history: History
    ) -> None:
        self.scenario = scenario
        self.policies = policies
        self.history = history
        self.jobs = history.jobs
        self.options = {p: scenario.slots[n - 1] for p, n in history.workers.items()}
        self.unleased: dict[int, _Spans] = {}
        self._delayed: dict[int, _Spans] = {}
        for process in history.workers:
            self._find_excuses(process)
        self.children: defaultdict[int, list[int]] = defaultdict(list)
        self.by_lane: defaultdict[Lane, list[Attempt]] = defaultdict(list)
        for job_id, job in self.jobs.items():
            self.by_lane[job.lane] += job.attempts
            if job.parent:
                self.children[job.parent].append(job_id)

    def exempt(self) -> int:
        """How many attempts were spared some check."""
        attempts = itertools.chain.from_iterable(self.by_lane.values())
        return sum(self.leased_until(each) < each.end or self.late(each) for each in attempts)

    def _find_excuses(self, process: int) -> None:
        """When the process may have been without its lease, and when slow to start a claim.

        An outage is no excuse: the queue promises that it robs nobody.
        """
        slack, lease = self.scenario.slack, self.options[process].lease
        unleased, delayed = [], []
        for strike in self.history.strikes:
            if strike.process == process:
                end = strike.end + slack if strike.kind == "stop" else math.inf
                unleased.append((strike.start, end))
        for stalled, start, end in self.history.stalls:
            if stalled == process and end - start > lease / 2:
                unleased.append((start, end + slack))
            if stalled == process and end - start > slack / 2:
                delayed.append((start, end + slack))
        self.unleased[process] = _Spans(unleased)
        self._delayed[process] = _Spans(unleased + delayed)

    def leased_until(self, attempt: Attempt) -> float:
        return self.unleased[attempt.process].next_start(attempt.start)

    def late(self, attempt: Attempt) -> bool:
        return self._delayed[attempt.process].next_start(attempt.start) <= attempt.start

    def leased(self, attempts: list[Attempt]) -> list[Attempt]:
        return [each for each in attempts if self.leased_until(each) > each.start]

    def name(self, job_id: int) -> str:
        return f"job {job_id} ({self.jobs[job_id].lane.task})"

    def when(self, moment: float) -> str:
        return f"{moment - self.history.origin:.3f} s"

    def done_at(self, job: Trace) -> float:
        """When the last of the job's own code first returned or completed it, or infinity."""
        if job.sightings and (commits := job.seen(Kind.COMMITTING)):
            return commits[0].at
        policy = self.policies.get(job.lane.task)
        return job.returned_at(FINALIZE if policy and policy.finalize else RUN)

    def worker(self, process: int) -> str:
        return f"worker {self.history.workers[process]}"
