"""The line at a limiter: lanes that wait for it take turns, and a large job is saved up for.

Without it, whoever asks first when a limit opens would always win. A lane that a limiter refuses
joins its line, and capacity is then reserved for it until it is served. With 100 free under a cap:

    line            reserved from `resize`, which is behind both
    backup, 80      80
    mail, 1          1        so `resize` may start a job that costs up to 19

`store/claim/lines.py` decides who joins and who leaves.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol


class Contender(Protocol):
    """A lane, with the rank of its first job."""

    @property
    def queue(self) -> str: ...
    @property
    def task(self) -> str: ...
    @property
    def rank(self) -> int: ...


class Waiter(NamedTuple):
    since: float  # Orders every line alike, so that two lanes cannot each wait for the other.
    queue: str
    task: str
    rank: int  # These three are of its next job, where that is known.
    key: str
    cost: int
    reserves_until: float = 0.0  # Its worker renews this. Zero while something else holds it.
    gives_up_at: float = 0.0  # Set once its job fits, but has been given no slot.
    served: float = 0.0  # Jobs in its present turn, which is as long as its queue is heavy.

    @property
    def lane(self) -> tuple[str, str]:
        return self.queue, self.task


class Reserved(NamedTuple):
    starts: int
    """A fair share for each of the others. The last job to start may reach into this."""
    room: int
    """The cost of the next job of each lane that is ahead."""


class Line:
    """The waiters for which capacity is reserved during one claim."""

    def __init__(
        self,
        waiters: Iterable[Waiter],
        capacity: int,
        are_in_order_anyway: Callable[[Waiter, Contender], bool],
        weight_of: Callable[[str], int],
    ) -> None:
        self._waiters = {(each.queue, each.task): each for each in sorted(waiters)}
        self._capacity = capacity
        self._are_in_order_anyway = are_in_order_anyway
        self._weight_of = weight_of
        self._reserved: dict[tuple[str, str], Reserved] = {}

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._waiters.values())

    def place_of(self, lane: Contender) -> Waiter | None:
        return self._waiters.get((lane.queue, lane.task))

    def join(self, waiter: Waiter) -> None:
        """A lane that is in line already keeps its place."""
        self._waiters[waiter.queue, waiter.task] = waiter
        self._reserved.clear()

    def leave(self, lane: Contender) -> None:
        if self._waiters.pop((lane.queue, lane.task), None):
            self._reserved.clear()

    def reserved_from(self, lane: Contender) -> Reserved:
        if (name := (lane.queue, lane.task)) not in self._reserved:
            self._reserved[name] = self._work_out(lane)
        return self._reserved[name]

    def _work_out(self, lane: Contender) -> Reserved:
        # Priority comes before turns: of one queue's lanes, only the most urgent count.
        # The others go by the rank of its place, which a suspect may have made higher.
        rank = min(lane.rank, own.rank) if (own := self.place_of(lane)) else lane.rank
        best_ranks = {lane.queue: rank}
        for each in self._waiters.values():
            if (each.queue, each.task) != (lane.queue, lane.task):
                best_ranks[each.queue] = min(best_ranks.get(each.queue, each.rank), each.rank)
        ahead: list[Waiter] = []
        behind: list[Waiter] = []
        has_passed_own_place = False
        for each in self._waiters.values():
            if (each.queue, each.task) == (lane.queue, lane.task):
                has_passed_own_place = rank == best_ranks[lane.queue]
            elif each.rank > best_ranks[each.queue] or self._are_in_order_anyway(each, lane):
                continue
            else:
                (behind if has_passed_own_place else ahead).append(each)
        total = self._weight_of(lane.queue) + sum(self._weight_of(x.queue) for x in ahead + behind)

        def share(waiter: Waiter) -> int:
            return self._capacity * self._weight_of(waiter.queue) // total

        starts = sum(max(x.cost, share(x)) for x in ahead) + sum(map(share, behind))
        return Reserved(starts, sum(each.cost for each in ahead))
