"""What a worker asks of a claim, and what it gets back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.validation import MAX_COUNT
from actors.model.work import Claim
from actors.store.claim.groups import Lane
from actors.store.claim.outlook import Outlook


@dataclass(frozen=True, eq=False)
class LocalCap:
    """A bound that one worker keeps on the jobs of some tasks together.

    A task's `max_in_flight` is one, over its names. So is the number of child processes.
    """

    tasks: frozenset[str]
    most: int
    is_lent: bool = False
    """Whether a handler that awaits a job lends it its place, as it does its slot."""


class Trials(NamedTuple):
    """Where a worker stands with suspects: see `jobs/crashes.py`."""

    watched: Sequence[int] = ()
    """For each that it is watching, how many may be watched together."""
    has_waited: bool = False
    """Whether it has waited long enough for its other jobs to end, for one that is to run alone."""


class ClaimRequest(NamedTuple):
    token: int
    """Stored on the jobs that are taken. An outcome counts only while its job still has it."""
    slots: int
    tasks: Collection[str]
    outlook: Outlook
    now: float = 0.0
    """On the worker's clock."""
    queues: Collection[str] | None = None
    has_news: bool = True
    """Whether jobs may have become ready that the outlook does not have."""
    expects_jobs: bool = True
    """If false, there is a claim only if this very transaction makes jobs ready."""
    local_capacity: Mapping[LocalCap, int] = {}
    """How many more may start under each of this worker's own caps."""
    held: Collection[Scope] = ()
    """Queues and tasks that a limit is known to hold for now."""
    max_rank: int = MAX_COUNT
    """Minus the lowest priority to take."""
    trials: Trials = Trials()
    waits_for_locks: bool = True
    """If false, lanes are skipped whose limits another transaction has locked."""
    running: Collection[Claim] = ()
    """The jobs that this worker will still have."""

    def serves(self, queue: str, task: str) -> bool:
        return task in self.tasks and (self.queues is None or queue in self.queues)

    def less(self, tasks: Sequence[str]) -> "ClaimRequest":
        """What is left to ask for, once a job of each of these has started."""
        capacity = {
            cap: most - sum([task in cap.tasks for task in tasks])
            for cap, most in self.local_capacity.items()
        }
        return self._replace(slots=self.slots - len(tasks), local_capacity=capacity)

    def lanes(self) -> list[Lane]:
        """Those in view that are not known to be held as a whole."""
        lanes = [lane for lane in self.outlook.lanes.values() if not lane.rules.is_paused]
        if not self.held:
            return lanes
        own_name = self.outlook.policies.own_name
        lanes = [lane for lane in lanes if (lane.queue, "", "") not in self.held]
        return [lane for lane in lanes if ("", own_name(lane.task), "") not in self.held]


@dataclass(slots=True)
class Claimed:
    outlook: Outlook | None = None
    """The request's, if the claim has changed it. It is a copy if another process did the work."""
    has_heard_news: bool = False
    """Only if it has do too few jobs show that no more are ready."""
    claims: list[Claim] = field(default_factory=list)
    on_trial: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By job, the company that each may have, and for how many seconds it is to be watched."""
    is_waiting_to_be_alone: bool = False
    reply_lost: bool = False
    """Whether it may have taken jobs that are not in `claims`. If so, they must be handed back."""
    holds: dict[Scope, float] = field(default_factory=dict)
    """Scopes that a limit holds, and the seconds until each may open."""
    has_more: bool = False
    """Whether more jobs may be able to start at once, though it has left slots free."""
    contended: bool = False
    """Whether another transaction had locked jobs that were next."""
    locked_out: bool = False
    """Whether another transaction had locked a limit."""
