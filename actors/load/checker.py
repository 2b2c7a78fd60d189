"""The checker: does the history keep the queue's promises?

Handlers see their own start and end, which lie inside the claim. So caps and order are checked
exactly, while rates and cancels, which count claims, allow the scenario's `slack`.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any

import actors
from actors import State
from actors.load.record import (
    ABORT,
    FINALIZE,
    RUN,
    TIMED_OUT,
    Attempt,
    History,
    Kind,
    Lane,
    Sighting,
    Trace,
)
from actors.load.scenario import Scenario, Workflow

# The store's clock, which times a delay, may be slewed against the monotonic one.
_DRIFT = 0.02


class Invariant(StrEnum):
    ENDED = "Every acknowledged job ended, once"
    REPEATS = "A job ran twice only where a fault explains it"
    CAPS = "No cap was passed"
    RATES = "No rate was passed"
    EARLY = "No job started early"
    DEPENDENCIES = "No job started before its dependencies"
    FINALIZE = "Each finalize followed all its children"
    CANCEL = "Nothing of a cancelled tree started afterwards"
    STEPS = "No stored step ran again"
    SIGNALS = "Each signal was taken once, in order"
    WAITERS = "No workflow was left asleep"
    PAYMENTS = "Each completed job paid once, and no other paid"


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


class Checker:
    def __init__(
        self, scenario: Scenario, policies: Mapping[str, actors.TaskPolicy], history: History
    ) -> None:
        self._scenario = scenario
        self._policies = policies
        self._history = history
        self._jobs = history.jobs
        self._options = {p: scenario.slots[n - 1] for p, n in history.workers.items()}
        self._unleased: dict[int, _Spans] = {}
        self._delayed: dict[int, _Spans] = {}
        for process in history.workers:
            self._find_excuses(process)
        self._children: defaultdict[int, list[int]] = defaultdict(list)
        self._by_lane: defaultdict[Lane, list[Attempt]] = defaultdict(list)
        for job_id, job in self._jobs.items():
            self._by_lane[job.lane] += job.attempts
            if job.parent:
                self._children[job.parent].append(job_id)

    def violations(self) -> dict[Invariant, list[str]]:
        found = {
            Invariant.ENDED: list(self._ended()),
            Invariant.REPEATS: list(self._repeats()),
            Invariant.CAPS: list(self._caps()),
            Invariant.RATES: [*self._rates(), *self._budgets()],
            Invariant.EARLY: list(self._early()),
            Invariant.DEPENDENCIES: list(self._dependencies()),
            Invariant.FINALIZE: list(self._finalizes()),
            Invariant.CANCEL: list(self._cancels()),
        }
        if any(spec.workflow for spec in self._scenario.tasks.values()):
            found |= {
                Invariant.STEPS: list(self._steps()),
                Invariant.SIGNALS: list(self._signals()),
                Invariant.WAITERS: list(self._waiters()),
                Invariant.PAYMENTS: list(self._payments()),
            }
        return found

    def exempt(self) -> int:
        """How many attempts were spared some check."""
        attempts = itertools.chain.from_iterable(self._by_lane.values())
        return sum(self._leased_until(each) < each.end or self._late(each) for each in attempts)

    def _find_excuses(self, process: int) -> None:
        """When the process may have been without its lease, and when slow to start a claim.

        An outage is no excuse: the queue promises that it robs nobody.
        """
        slack, lease = self._scenario.slack, self._options[process].lease
        unleased, delayed = [], []
        for strike in self._history.strikes:
            if strike.process == process:
                end = strike.end + slack if strike.kind == "stop" else math.inf
                unleased.append((strike.start, end))
        for stalled, start, end in self._history.stalls:
            if stalled == process and end - start > lease / 2:
                unleased.append((start, end + slack))
            if stalled == process and end - start > slack / 2:
                delayed.append((start, end + slack))
        self._unleased[process] = _Spans(unleased)
        self._delayed[process] = _Spans(unleased + delayed)

    def _leased_until(self, attempt: Attempt) -> float:
        return self._unleased[attempt.process].next_start(attempt.start)

    def _late(self, attempt: Attempt) -> bool:
        return self._delayed[attempt.process].next_start(attempt.start) <= attempt.start

    def _leased(self, attempts: list[Attempt]) -> list[Attempt]:
        return [each for each in attempts if self._leased_until(each) > each.start]

    def _name(self, job_id: int) -> str:
        return f"job {job_id} ({self._jobs[job_id].lane.task})"

    def _when(self, moment: float) -> str:
        return f"{moment - self._history.origin:.3f} s"

    def _done_at(self, job: Trace) -> float:
        """When the last of the job's own code first returned or completed it, or infinity."""
        if job.sightings and (commits := job.seen(Kind.COMMITTING)):
            return commits[0].at
        policy = self._policies.get(job.lane.task)
        return job.returned_at(FINALIZE if policy and policy.finalize else RUN)

    def _ended(self) -> Iterator[str]:
        strangers = 0
        for job_id, job in self._jobs.items():
            spec = self._scenario.tasks.get(job.lane.task)
            strangers += job.due is None and not job.parent
            if job.state is None:
                yield f"{self._name(job_id)} is lost: the store does not have it"
            elif not job.state.finished:
                yield f"{self._name(job_id)} is stuck: it is still {job.state}"
            elif job.endings > 1:
                yield f"{self._name(job_id)} was ended {job.endings} times"
            elif job.state is not State.COMPLETED:
                continue
            elif self._done_at(job) == math.inf:
                yield f"{self._name(job_id)} is completed, but its handler never returned"
            elif spec and spec.offspring:
                spawned, found = spec.offspring.count, len(self._children.get(job_id, ()))
                if found != spawned:
                    yield f"{self._name(job_id)} spawned {spawned} children, but has {found}"
        # The user's own handlers may enqueue jobs, which no producer knows of.
        synthetic = not any(spec.use for spec in self._scenario.tasks.values())
        if synthetic and strangers > self._history.in_doubt:
            yield f"the store has {strangers - self._history.in_doubt} jobs that nobody enqueued"

    def _repeats(self) -> Iterator[str]:
        for job_id, job in self._jobs.items():
            if len(job.attempts) < 2:
                continue
            for old, new in itertools.pairwise(self._leased(job.attempts)):
                timed_out = old.outcome is Kind.INTERRUPTED and new.number > old.number
                unfinished = old.outcome in (Kind.FAILED, Kind.SUSPENDED)
                moved_on = new.phase > old.phase or unfinished or timed_out
                explained = (moved_on and old.end <= new.start) or (
                    self._leased_until(old) <= new.start
                )
                if not explained or new.phase < old.phase or new.start > job.ended_at:
                    yield (
                        f"{self._name(job_id)} ran at {self._when(old.start)} "
                        f"and again at {self._when(new.start)}"
                    )

    def _limited(self, option: str) -> Iterator[tuple[str, Any, list[Attempt]]]:
        """Each queue, task and key that sets `option`, with its value and its attempts."""
        groups: defaultdict[tuple[str, Any], list[Attempt]] = defaultdict(list)
        for (task, queue, key), attempts in self._by_lane.items():
            policy = self._policies.get(task)
            for owner, limit in (
                (f"queue {queue}", getattr(self._scenario.queues.get(queue), option, None)),
                (f"task {task}", getattr(policy, option, None)),
                (f"task {task}, key {key}", getattr(policy, f"{option}_per_key", None)),
            ):
                if limit:
                    groups[owner, limit] += attempts
        return ((owner, limit, attempts) for (owner, limit), attempts in groups.items())

    def _caps(self) -> Iterator[str]:
        for owner, cap, attempts in self._limited("max_concurrent"):
            yield from self._cap(owner, cap, attempts)
        for owner, cap, attempts in self._limited("max_in_flight"):
            for process, own in _by_process(attempts).items():
                yield from self._cap(f"{owner}, in {self._worker(process)}", cap, own)
        for process, own in _by_process(itertools.chain(*self._by_lane.values())).items():
            yield from self._cap(self._worker(process), self._options[process].concurrency, own)

    def _worker(self, process: int) -> str:
        return f"worker {self._history.workers[process]}"

    def _cap(self, owner: str, cap: int, attempts: list[Attempt]) -> Iterator[str]:
        leased = self._leased(attempts)
        starts = sorted(each.start for each in leased)
        ends = sorted(min(each.end, self._leased_until(each)) for each in leased)
        # Start n + cap must wait for the nth end.
        for start, end in zip(starts[cap:], ends, strict=False):
            if start < end:
                yield f"{owner}: more than {cap} ran at once at {self._when(start)}"
                return

    def _rates(self) -> Iterator[str]:
        for owner, rate, attempts in self._limited("rate_limit"):
            starts = sorted(a.start for a in attempts if a.phase == RUN and not self._late(a))
            count = math.ceil(rate.count)
            period = rate.period * count / rate.count
            # Slack may hide an excess in one period, but not in many.
            for periods in (2**n for n in range(len(starts).bit_length())):
                most, window = periods * count + rate.burst, periods * period - self._scenario.slack
                spans = zip(starts, starts[most:], strict=False)
                if crowded := next(((a, b) for a, b in spans if b - a < window), None):
                    first, last = map(self._when, crowded)
                    yield f"{owner}: {most + 1} started from {first} to {last}, past {rate}"
                    break

    def _budgets(self) -> Iterator[str]:
        """A retry is paid for at the failure and starts later, so only the total is bounded."""
        if not any(p.retry_budget or p.retry_budget_per_key for p in self._policies.values()):
            return
        retries = {
            id(new)
            for job in self._jobs.values()
            for old, new in itertools.pairwise(self._leased(job.attempts))
            if new.phase == RUN and new.number > old.number
        }
        for owner, rate, attempts in self._limited("retry_budget"):
            began = min((each.start for each in attempts), default=0.0)
            for n, start in enumerate(sorted(a.start for a in attempts if id(a) in retries)):
                earned = (start - began + _DRIFT) * rate.count / rate.period
                if n + 1 > max(1, rate.count) + rate.burst + earned + 0.01:
                    yield f"{owner}: {n + 1} retries by {self._when(start)}, past its budget {rate}"
                    break

    def _early(self) -> Iterator[str]:
        for job_id, job in self._jobs.items():
            if job.attempts and (early := job.not_before - job.attempts[0].start) > _DRIFT:
                yield f"{self._name(job_id)} started {early:.3f} s early"

    def _dependencies(self) -> Iterator[str]:
        for job_id, job in self._jobs.items():
            for need_id in job.needs if job.attempts else ():
                need = self._jobs[need_id]
                if need.state is not State.COMPLETED or self._done_at(need) > job.attempts[0].start:
                    yield f"{self._name(job_id)} started before {self._name(need_id)} completed"

    def _finalizes(self) -> Iterator[str]:
        for parent_id, child_ids in self._children.items():
            attempts = self._jobs[parent_id].attempts if parent_id in self._jobs else []
            began = next((each.start for each in attempts if each.phase == FINALIZE), None)
            if began is None:
                continue
            for child_id in child_ids:
                child = self._jobs[child_id]
                ends = [min(a.end, self._leased_until(a)) for a in self._leased(child.attempts)]
                if child.state is State.COMPLETED:
                    ends.append(self._done_at(child))
                if not (child.state and child.state.finished) or max(ends, default=began) > began:
                    yield f"{self._name(parent_id)} finalized before {self._name(child_id)} ended"

    def _cancels(self) -> Iterator[str]:
        for root_id, root in self._jobs.items():
            if root.cancelled_at == math.inf:
                continue
            tree = [root_id]
            for job_id in tree:
                tree += self._children.get(job_id, ())
                for attempt in self._jobs[job_id].attempts:
                    after = attempt.start - root.cancelled_at
                    if (
                        after > self._scenario.slack
                        and attempt.phase != ABORT
                        and not self._late(attempt)
                    ):
                        yield (
                            f"{self._name(job_id)} started {after:.3f} s after "
                            f"{self._name(root_id)} was cancelled"
                        )

    def _workflows(self) -> Iterator[tuple[str, Trace, Workflow]]:
        for job_id, job in self._jobs.items():
            if (spec := self._scenario.tasks.get(job.lane.task)) and spec.workflow:
                yield self._name(job_id), job, spec.workflow

    def _steps(self) -> Iterator[str]:
        """A step that has given its value is stored. Only a superseded attempt may not know."""
        for name, job, _ in self._workflows():
            stored: dict[int, Sighting] = {}
            for gave in job.seen(Kind.STEP_GAVE):
                if stored.setdefault(gave.place, gave).value != gave.value:
                    yield f"{name}: step {gave.place} gave another value at {self._when(gave.at)}"
            for ran in job.seen(Kind.STEP_RAN):
                leased = self._unleased[ran.process].next_start(ran.at) > ran.at
                if leased and ran.place in stored and stored[ran.place].at < ran.at:
                    yield f"{name}: step {ran.place} ran again at {self._when(ran.at)}"

    def _signals(self) -> Iterator[str]:
        for name, job, spec in self._workflows():
            given: dict[int, float] = {}
            for each in job.seen(Kind.RECEIVED):
                if given.setdefault(each.place, each.value) != each.value:
                    yield f"{name}: receive {each.place} changed at {self._when(each.at)}"
            taken = [int(value) for _, value in sorted(given.items()) if value != TIMED_OUT]
            count = spec.signals if job.state is State.COMPLETED else len(taken)
            if taken != list(range(1, count + 1)):
                yield f"{name} took {taken} of the signals 1 to {spec.signals}"

    def _waiters(self) -> Iterator[str]:
        for job_id, job in self._jobs.items():
            spec = self._scenario.tasks.get(job.lane.task)
            if not (spec and spec.workflow and job.state is State.WAITING):
                continue
            states = (self._jobs[child].state for child in self._children.get(job_id, ()))
            answered = all(state and state.finished for state in states)
            last_run = max((each.end for each in job.attempts), default=0.0)
            slept = last_run + spec.workflow.sleep < self._history.close
            if answered and slept and (job.signalled or not spec.signals):
                yield f"{self._name(job_id)} is still waiting, though all that it waits for is over"

    def _payments(self) -> Iterator[str]:
        for name, job, spec in self._workflows():
            if job.payments != int(spec.pays and job.state is State.COMPLETED):
                yield f"{name} is {job.state}, and has {job.payments} payments"


def _by_process(attempts: Iterable[Attempt]) -> dict[int, list[Attempt]]:
    groups = defaultdict(list)
    for attempt in attempts:
        groups[attempt.process].append(attempt)
    return groups
