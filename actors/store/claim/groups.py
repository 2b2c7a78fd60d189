"""The parts of an outlook. They follow the ready index, where rank is minus the priority:

queue  task  rank  key   ids
mail   send  -5    acme  31 40       a group  } a window  |
mail   send   0    acme  12 17 18    a group  | another   | a lane
mail   send   0    zeta  25          a group  |           |
mail   sync   0          9 10        a group, a window and a lane by itself
"""

import math
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.validation import MAX_COUNT, MAX_ID
from actors.store.limits.policies import Rules

MANY = MAX_ID
"""The number of jobs in a group whose end has not been seen."""
BEFORE_ANY_RANK = -MAX_COUNT - 1

LaneName = tuple[str, str]


class Lane:
    """The pending jobs of one task in one queue."""

    def __init__(self, queue: str, task: str, rules: Rules) -> None:
        self.queue, self.task, self.name = queue, task, (queue, task)
        self.rules = rules
        self.windows: dict[int, Window] = {}  # By rank.
        self.ranks_after: int | None = None
        """It may have ranks past this one, for which there are no windows yet."""
        self.pending = MANY
        """Its number of jobs, between their being counted and its ranks being found."""
        self.named: dict[int, Group] = {}
        """Jobs that are each a group by themselves, as suspects are."""
        self.in_turn = 0  # Groups, over all its windows.
        self.too_costly = 0  # Jobs that have been passed over, since no limit could admit them.

        # What its limiters said at the last claim that asked them.
        self.held_by: Scope | None = None
        self.last_started = 0
        self.is_probing = False
        self.saved_for: Group | None = None
        """The group of a large job that a limiter is saving up for."""

    @property
    def rank(self) -> int:
        """That of its most urgent job."""
        ranks = [rank for rank, window in self.windows.items() if window.groups]
        return min([*ranks, *(each.rank for each in self.named.values())], default=0)

    @property
    def has_jobs(self) -> bool:
        return bool(self.windows or self.named)


class Window:
    """The groups in view of one lane at one rank.

    A window walks through the keys in rounds, a page at a time. If it can remember all that it has
    met, it is whole, and from then on news alone keeps it so.
    """

    def __init__(self, lane: Lane, rank: int, next_key: str | None = None) -> None:
        self.lane, self.rank = lane, rank
        self.groups: dict[str, Group] = {}  # By key.
        self.in_turn = 0

        self.next_key = next_key
        """Where the round goes on. None between rounds."""
        # A round is for the jobs with ids between these. The first bound keeps it clear of dead
        # index entries. Without the second, keys that keep rising would make it last for ever.
        self.oldest, self.newest = 0, MAX_ID
        self.most_jobs = MANY
        """A first page that has found so many keys need not pass the dead entries of the rest."""

        # Of the groups that it has had no room to remember.
        self.next_round_at = math.inf
        self.oldest_forgotten = MAX_ID

    @property
    def is_whole(self) -> bool:
        return self.next_key is None and self.oldest_forgotten == MAX_ID

    def has_more(self, now: float) -> bool:
        """Whether there are keys out of view that may be able to start a job."""
        return self.next_key is not None or self.next_round_at <= now

    def forget(self, oldest: int, until: float) -> None:
        """Leave jobs from this id on to a later round, which is due at that time."""
        self.oldest_forgotten = min(self.oldest_forgotten, 0 if self.lane.rules.lifo else oldest)
        self.next_round_at = min(self.next_round_at, until)

    def begin_round(self) -> None:
        self.next_key, self.oldest, self.newest = "", self.oldest_forgotten, MAX_ID
        self.next_round_at, self.oldest_forgotten = math.inf, MAX_ID


class Details(NamedTuple):
    ready_since: float
    costs: str | None
    size: int


class Group:
    """The jobs of a lane that share a rank and a key, or without a window, some named jobs."""

    # Defaults stand on the class, since a look may make thousands and most never change them.
    details: list[Details] | tuple[()] = ()
    """Of the first of `jobs`, where choosing needs them."""
    is_in_turn = False
    held_until: float | None = None
    held_by: Scope | None = None
    is_probing = False
    picked = 0
    """The first of `jobs`, if they were picked out and are not simply the next."""
    is_suspect = False
    # For a suspect that is on trial: see `jobs/crashes.py`.
    company: int | None = None
    watch = 0.0

    def __init__(
        self, lane: Lane, window: Window | None, rank: int, key: str, head: int, unseen: int
    ) -> None:
        self.lane, self.window, self.rank, self.key = lane, window, rank, key
        self.head = head
        """Its next job has this id or lies beyond it, so no seek passes jobs that are done."""
        self.jobs: list[int] = []
        """The next ones, as far as they have been seen."""
        self.unseen = unseen
        """How many more it has, at most."""

    @classmethod
    def of_job(cls, lane: Lane, rank: int, key: str, job: int, is_suspect: bool) -> "Group":
        group = cls(lane, None, rank, key, job, 0)
        group.is_suspect = is_suspect
        group.pick([job])
        return group

    @property
    def jobs_per_slot(self) -> int:
        batching = self.lane.rules.batching
        return batching.size if batching and self.window else 1

    def pick(self, jobs: list[int], details: list[Details] | tuple[()] = ()) -> None:
        self.jobs, self.details, self.picked = jobs, details, jobs[0] if jobs else 0
        self.unseen = MANY if self.window else 0

    def go_back_to(self, job: int, more: int) -> None:
        """It has `more` jobs than was thought, of which none has a lower id than this."""
        lifo = self.lane.rules.lifo
        if self.jobs and (lifo or self.picked or job < self.jobs[-1]):
            more += len(self.jobs)
            self.jobs, self.details, self.picked = [], (), 0
        self.head = MAX_ID if lifo else min(self.head, job)
        self.unseen = min(self.unseen + more, MANY)

    def see(self, jobs: list[int], details: list[Details] | tuple[()], wanted: int) -> None:
        """These are its next jobs, of `wanted` that were asked for."""
        self.jobs, self.details, self.picked = jobs, details, 0
        self.unseen = MANY if len(jobs) == wanted else 0

    def confirm(self, jobs: list[int], details: list[Details] | tuple[()], wanted: int) -> bool:
        """`see`, but keep what is known of later jobs. False if they are not as expected."""
        known = self.jobs
        if len(jobs) < wanted or known[:wanted] != jobs[: len(known)]:
            self.see(jobs, details, wanted)
            return known == jobs[: len(known)]
        if wanted > len(known):
            self.jobs = jobs
            self.unseen = MANY if self.unseen == MANY else max(0, self.unseen - wanted + len(known))
        if details:
            self.details = [*details, *self.details[wanted:]]
        return True

    def move_on(self, count: int) -> None:
        """Its next `count` jobs are gone."""
        jobs = self.jobs
        if count and self.picked:
            self.pick([])
        elif count:
            self.head = jobs[count - 1] + (-1 if self.lane.rules.lifo else 1)
            del jobs[:count]
            if self.details:
                self.details = self.details[count:]
