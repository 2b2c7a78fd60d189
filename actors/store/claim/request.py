"""What a worker asks of a claim, and what it gets back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.validation import MAX_COUNT
from actors.model.work import Claim
from actors.store.claim.fairness import Fairness
from actors.store.claim.groups import Lane


class Plan(NamedTuple):
    """What one claim learnt, which spares the next the round trips to find it out.

    It only says where to look. What may start is always checked in the claim's own transaction.
    """

    lanes: tuple[Lane, ...] = ()
    """Those with ready jobs that this worker serves."""
    is_plain: bool = False
    """Whether that is one key group, with no key and no limits, so there is nothing to decide."""
    locks: Mapping[tuple[str, str], frozenset[Scope]] = {}
    """For each lane, its scopes that have limits."""
    has_caps: bool = False
    """Whether any of those has a cap, so that running jobs must be counted."""
    most_at_once: Mapping[tuple[str, str], int] = {}
    """For each lane whose next jobs can be told in advance, the most that its limits allow."""


@dataclass(frozen=True, eq=False)
class LocalCap:
    """A bound that one worker keeps on the jobs of some tasks together.

    A task's `max_in_flight` is one, over its names. So is the number of child processes.
    """

    tasks: frozenset[str]
    most: int
    is_lent: bool = False
    """Whether a handler that awaits a job lends it its place, as it does its slot."""


class ClaimRequest(NamedTuple):
    token: int
    """Stored on the jobs that are taken. An outcome counts only while its job still has it."""
    slots: int
    tasks: Collection[str]
    queues: Collection[str] | None = None
    fairness: Fairness = Fairness()
    plan: Plan = Plan()
    plan_is_stale: bool = True
    expects_jobs: bool = True
    """If false, there is a claim only if this very transaction makes jobs ready."""
    local_capacity: Mapping[LocalCap, int] = {}
    """How many more may start under each of this worker's own caps."""
    held: Collection[Scope] = ()
    """Queues and tasks that a limit is known to hold for now."""
    max_rank: int = MAX_COUNT
    """Minus the lowest priority to take."""
    takes_suspect: bool = True
    """Whether it may take one job that has been in several crashes."""
    waits_for_locks: bool = True
    """If false, lanes are skipped whose limits another transaction has locked."""
    aliases: Mapping[str, str] = {}
    """For each of `tasks` that is an alias, the task's own name."""
    running: Collection[Claim] = ()
    """The jobs that this worker will still have."""
    snoozing: Collection[tuple[str, str]] = ()
    """The lanes whose jobs this worker has seen snooze."""
    batch_sizes: Mapping[str, int] = {}
    """For each of `tasks` that is a batch task in this worker's code, the most in one call."""

    def local_capacity_of(self, task: str, most: int) -> int:
        """How many of `most` jobs of a task this worker's own caps allow."""
        for cap, capacity in self.local_capacity.items():
            if task in cap.tasks:
                most = min(most, capacity)
        return most

    def serves(self, queue: str, task: str) -> bool:
        return task in self.tasks and (self.queues is None or queue in self.queues)

    def not_held(self, lanes: Collection[Lane]) -> list[Lane]:
        if not self.held:
            return list(lanes)
        return [
            lane
            for lane in lanes
            if Scope(queue=lane.queue) not in self.held
            and Scope(task=self.aliases.get(lane.task, lane.task)) not in self.held
        ]


ONLOOKER = ClaimRequest(token=0, slots=0, tasks=())
"""It serves no lane, and so takes every place in a line at its word."""


@dataclass(slots=True)
class Claimed:
    fairness: Fairness
    plan: Plan = Plan()
    looked_afresh: bool = False
    """Whether the plan is new. Only then do too few jobs show that no more are ready."""
    claims: list[Claim] = field(default_factory=list)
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
