"""A dry run of a claim: which jobs it would take, if it had slots. Nothing is written."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.store.claim.awaited import Unfinished
from actors.store.claim.choose import Chooser
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.locking import Locker
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.limits.limiters import Limiters
from actors.store.preemption.hand_over import admit_by_id, as_group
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
        anywhere, groups = request._replace(local_capacity={}), list(map(as_group, jobs))
        yield from admit_by_id(self._limiters, anywhere, groups, Claimed(self.fairness))

    def choose(self, request: ClaimRequest, lanes: list[Lane]) -> Operation[list[Urgent]]:
        """The most urgent come first."""
        tx, result = self._limiters.tx, Claimed(self.fairness)
        request = request._replace(fairness=self.fairness, takes_suspect=False)
        chooser = _DryChooser(self._limiters, request, lanes, result, self._spoken_for)
        wakeups = set(tx.wakeups)
        yield from chooser.claim()
        tx.wakeups = wakeups  # No line has really changed, so nobody is to hear of it.
        self.fairness = result.fairness
        self.holds += result.holds.values()
        return sorted(chooser.chosen, key=lambda job: job.rank)


class _DryChooser(Chooser):
    def __init__(
        self,
        limiters: Limiters,
        request: ClaimRequest,
        lanes: list[Lane],
        result: Claimed,
        spoken_for: Collection[int],
    ) -> None:
        super().__init__(limiters.tx, request, limiters, lanes, (), result)
        self.chosen: list[Urgent] = []
        self._locker = locker = _SkippingLocker(limiters, request, result.fairness, (), result)
        self._skipped = locker.skipped = set(spoken_for)

    def _take(self, groups: list[KeyGroup]) -> Operation[None]:
        self.chosen += [Urgent(x.rank, job, x.lane.task) for x in groups for job in x.taken]
        self._skipped.update(job.id for job in self.chosen)  # A later pass would find them again.
        yield from ()


class _SkippingLocker(Locker):
    skipped: Collection[int] = ()

    def lock_first(self, wanted: Sequence[tuple[KeyGroup, int]]) -> Operation[None]:
        yield from super().lock_first(wanted)
        self._skip([group for group, _ in wanted])

    def lock_more(self, groups: list[KeyGroup], depth: int) -> Operation[None]:
        yield from super().lock_more(groups, depth)
        self._skip(groups)

    def _skip(self, groups: list[KeyGroup]) -> None:
        for group in groups:
            group.locked = [job for job in group.locked if job not in self.skipped]
