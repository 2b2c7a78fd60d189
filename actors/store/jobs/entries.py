"""The entries of one enqueue, and what has been decided about each so far."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from actors.model.work import Entry, NewJob, Placement
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_unique_key, _tags = attrgetter("unique_key"), attrgetter("tags")
_times: Callable[[Placement], Any] = attrgetter("delay", "run_at", "expires_in")
_NO_TIMES = {(None, None, None)}


class Family(NamedTuple):
    """The parent and the root of each entry, where the entries are children."""

    parents: Sequence[int]
    roots: Sequence[int]


class Holder(NamedTuple):
    """The stored job that holds a unique key."""

    task: str
    key: str
    unique_key: str
    id: int
    queue: str
    state: str
    phase: int
    parent_id: int | None
    final_state: str | None
    created_at: float
    expires_at: float | None
    has_steps: bool


class Start(NamedTuple):
    state: str
    run_at: float
    expires_at: float | None
    is_delayed: int


class Entries:
    """Kept by column, with one place in each for every entry."""

    placements: Sequence[Placement]
    arguments: Sequence[str]
    needs: Sequence[tuple[int | Entry, ...]]

    def __init__(self, jobs: Sequence[NewJob], family: Family | None) -> None:
        self.placements, self.arguments, self.needs = zip(*jobs, strict=True)
        self.family = family
        first, count = self.placements[0], len(jobs)
        self.are_alike = first == self.placements[-1] and self.placements.count(first) == count
        """Whether one placement stands for them all, as for calls of a task without options."""
        distinct = self.placements[:1] if self.are_alike else self.placements
        self.has_unique_keys = any(map(_unique_key, distinct))
        self.start_at_once = set(map(_times, distinct)) == _NO_TIMES
        self.has_needs = any(self.needs)
        self.has_tags = any(map(_tags, distinct))

        self.ids: Sequence[int] = ()
        self.new: Sequence[int] = range(count)
        """The positions of the entries that become rows."""
        self.duplicates: list[int] = []
        """Those of the entries that resolve to another job."""
        self.replaced: dict[Holder, int] = {}
        """Stored jobs that take the arguments and options of the entry at a position."""
        self.successions: dict[int, int] = {}
        """For a new job that takes over a unique key, the started holder that it has to follow."""
        self.blocked: set[int] = set()
        """The ids of the jobs that have to wait for others."""

    def arrivals(self) -> list[Placement]:
        """The entries that add a job to their queue."""
        moved = [
            n for holder, n in self.replaced.items() if holder.queue != self.placements[n].queue
        ]
        return [self.placements[position] for position in (*self.new, *moved)]

    def start_of(
        self, tx: Transaction, position: int, *, blocked: bool, replacing: Holder | None = None
    ) -> Start:
        each = self.placements[position]
        run_at = tx.now + (each.delay or 0.0) if each.run_at is None else each.run_at
        if each.max_delay is not None:
            first_enqueue = replacing.created_at if replacing else tx.now
            run_at = min(run_at, max(first_enqueue + each.max_delay, tx.now))
        state = "blocked" if blocked else "scheduled" if run_at > tx.now else "pending"
        if state != "pending" or each.expires_in:
            tx.wakeups.add(Topic.TIMER)
        expires_at = tx.now + each.expires_in if each.expires_in else None
        return Start(state, run_at, expires_at, int(each.run_at is None))
