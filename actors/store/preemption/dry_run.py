"""A dry run of a claim: which jobs it would take, if it had slots. Nothing is written."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.store.claim.by_id import ClaimById, Unfinished
from actors.store.claim.choose import Chooser
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.locking import Locker
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation


class Urgent(NamedTuple):
    """A job that could start."""

    rank: int
    id: int
    task: str


class DryRun:
    """Each choice counts against the limits of the next, since all share unsaved limiters."""

    def __init__(self, limiters: Limiters, request: ClaimRequest) -> None:
        self.fairness = request.fairness
        self.holds: list[float] = []
        """The seconds until each limit that held a job may open."""
        self._limiters = limiters
        self._spoken_for: set[int] = set()

    def count_as_started(
        self, request: ClaimRequest, jobs: Collection[Unfinished]
    ) -> Operation[None]:
        self._spoken_for.update(job.id for job in jobs)
        anywhere = request._replace(local_capacity={})
        by_id = ClaimById(self._limiters, anywhere, Lines(self._limiters, anywhere, ()))
        yield from by_id.lock(jobs)
        for job in jobs:
            by_id.admit(job)

    def choose(self, request: ClaimRequest, lanes: list[Lane]) -> Operation[list[Urgent]]:
        """The most urgent come first."""
        tx, result = self._limiters.tx, Claimed(self.fairness.copy())
        request = request._replace(takes_suspect=False)
        locker = _DryLocker(self._limiters, request, result, self._spoken_for)
        wakeups = set(tx.wakeups)
        yield from Chooser(self._limiters, request, lanes, locker, result).claim()
        tx.wakeups = wakeups  # No line has really changed, so nobody is to hear of it.
        self.fairness = result.fairness
        self.holds += result.holds.values()
        return sorted(locker.chosen, key=lambda job: job.rank)


class _DryLocker(Locker):
    """It lists jobs in place of taking them. They stay pending, so it has to pass over them."""

    def __init__(
        self, limiters: Limiters, request: ClaimRequest, result: Claimed, skip: Collection[int]
    ) -> None:
        super().__init__(limiters, request, result)
        self.chosen: list[Urgent] = []
        self._skipped = set(skip)

    def lock_first(self, wanted: Sequence[tuple[KeyGroup, int]]) -> Operation[None]:
        yield from super().lock_first(wanted)
        self._skip([group for group, _ in wanted])

    def lock_more(self, groups: list[KeyGroup], depth: int) -> Operation[None]:
        yield from super().lock_more(groups, depth)
        self._skip(groups)

    def take(self, groups: list[KeyGroup]) -> Operation[Counter[tuple[str, str]]]:
        self.chosen += [Urgent(x.rank, job, x.lane.task) for x in groups for job in x.taken]
        self._skipped.update(job.id for job in self.chosen)
        yield from ()
        return Counter()

    def _skip(self, groups: list[KeyGroup]) -> None:
        for group in groups:
            group.locked = [job for job in group.locked if job not in self._skipped]
