"""Keeping jobs that snooze from using up a limit.

Such a job comes back to its old place, so a few old ones could take every start between them.
Where a limit binds, each start of an old job is therefore owed to a newer one, and until that is
repaid, news of old jobs is kept out of the outlook.
"""

from collections.abc import Container, Iterable

from actors.model.limiter import Scope
from actors.model.work import Claim, Ready
from actors.store.claim.groups import Group, LaneName


class Snoozes:
    def __init__(self) -> None:
        self.newest: dict[LaneName, int] = {}
        """The highest id that has been seen to snooze. Jobs up to it count as old."""
        self.owed: dict[Scope, int] = {}  # By the limit that binds.
        self._bound_by: dict[tuple[str, str, str], Scope] = {}  # By lane, and key if it is its own.
        self._kept_out: dict[Scope, list[Ready]] = {}

    def note_snoozed(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            name = claim.origin.queue, claim.origin.task
            self.newest[name] = max(self.newest.get(name, 0), claim.id)

    def note_started(self, group: Group, jobs: list[int], bound_by: Scope) -> None:
        old = sum([job <= self.newest.get(group.lane.name, 0) for job in jobs])
        self.owed[bound_by] = max(0, self.owed.get(bound_by, 0) + old - (len(jobs) - old))
        if old:
            self._bound_by[*group.lane.name, bound_by.key] = bound_by

    def keeps_out(self, ready: Ready) -> bool:
        if not self._bound_by or ready.first > self.newest.get(lane := ready[:2], 0):
            return False
        scope = self._bound_by.get((*lane, ready.key)) or self._bound_by.get((*lane, ""))
        if scope:
            self._kept_out.setdefault(scope, []).append(ready)
        return scope is not None

    def is_keeping_out(self, lane: LaneName) -> bool:
        return any(each[:2] == lane for each in self._bound_by)

    def take_due(self, holding_jobs: Container[Scope | None]) -> list[Ready]:
        """The news that need wait no longer, since nothing is owed or nobody is left to repay."""
        settled = {x for x, owed in self.owed.items() if not (owed and x in holding_jobs)}
        if settled:
            self.owed = {x: owed for x, owed in self.owed.items() if x not in settled}
            self._bound_by = {name: x for name, x in self._bound_by.items() if x not in settled}
        return [ready for scope in sorted(settled) for ready in self._kept_out.pop(scope, ())]
