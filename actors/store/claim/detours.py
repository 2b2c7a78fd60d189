"""The two cases in which a claim does not begin at the head of a key group.

- A job that snoozes comes back to its old place, so a few old jobs could use up a limit between
  them. Where jobs snooze and a limit binds, every other claim therefore goes on with a sweep
  through the whole group, which gives each of its jobs a turn.
- Jobs that cost more than a lowered limit allows are passed over, and not read again for a while.
"""

from collections.abc import Collection
from typing import NamedTuple

from actors.store.claim.groups import KeyGroup
from actors.store.limits.limiters import Limiters

_MOST_REMEMBERED = 2000

_Name = tuple[str, str, int, str]


class _Sweep(NamedTuple):
    position: int
    is_due: bool


class _TooCostly(NamedTuple):
    ends_at: int  # The id after the last of them.
    jobs: int
    largest_costs: list[int]  # What the limiters allowed then.
    since: float

    def is_fresh(self, now: float) -> bool:
        return now < self.since + min(self.jobs * 0.0005, 30.0)


def _largest_costs(group: KeyGroup) -> list[int]:
    return [limiter.largest_cost for limiter in group.limiters if limiter.name]


def _sweep_name(group: KeyGroup, limiters: Limiters) -> _Name:
    """Under a queue's limit its tasks are one sequence, oldest first, and so share a sweep."""
    queue, task, rank, key = group.name
    return queue, "" if limiters.policy(queue).limits else task, rank, key


class Detours:
    def __init__(self) -> None:
        self._sweeps: dict[_Name, _Sweep] = {}
        self._too_costly: dict[_Name, _TooCostly] = {}
        self._sweeping: set[_Name] = set()  # These two are of the present claim.
        self._sweep_of: dict[_Name, _Name] = {}

    def __bool__(self) -> bool:
        return bool(self._sweeps or self._too_costly)

    def copy(self) -> "Detours":
        twin = Detours()
        twin._sweeps, twin._too_costly = dict(self._sweeps), dict(self._too_costly)
        return twin

    def place_cursor(self, group: KeyGroup, limiters: Limiters) -> None:
        if group.lifo:
            return
        if known := self._too_costly.get(group.name):
            if known.is_fresh(limiters.tx.now) and known.largest_costs == _largest_costs(group):
                group.cursor = max(group.cursor, known.ends_at)
            else:
                del self._too_costly[group.name]
        sweep = self._sweeps.get(name := _sweep_name(group, limiters))
        if sweep and sweep.is_due:
            self._sweeping.add(name)
            self._sweep_of[group.name] = name
            group.cursor, group.is_in_order = max(group.cursor, sweep.position), False

    def wrap_round(self, groups: list[KeyGroup]) -> list[KeyGroup]:
        """Send the groups whose sweep has found no job back to their heads, and return them."""
        sweeping = [group for group in groups if group.name in self._sweep_of]
        going_on = {self._sweep_of[group.name] for group in sweeping if group.locked}
        at_end = [group for group in sweeping if self._sweep_of[group.name] not in going_on]
        for group in at_end:
            group.cursor, group.exhausted = group.head, False
        return at_end

    def note_taken(
        self, groups: list[KeyGroup], limiters: Limiters, snoozing: Collection[tuple[str, str]]
    ) -> bool:
        """True if a sweep may have left older jobs that could start now."""
        queues = {queue for queue, _ in snoozing}
        last_taken: dict[_Name, int] = {}
        binding = set()
        for group in groups:
            queue, task, _, _ = name = _sweep_name(group, limiters)
            if (queue, task) in snoozing or (not task and queue in queues):
                last_taken[name] = max(last_taken.get(name, 0), group.taken[-1])
                if group.capacity <= 0:
                    binding.add(name)
        for name, last in last_taken.items():
            old = self._sweeps.pop(name, _Sweep(0, False))
            if name in self._sweeping:
                self._sweeps[name] = _Sweep(last + 1, False)
            elif name in binding or old.position:
                self._sweeps[name] = _Sweep(max(old.position, last + 1), name in binding)
        while len(self._sweeps) > _MOST_REMEMBERED:
            del self._sweeps[next(iter(self._sweeps))]
        return bool(self._sweeping)

    def note_too_costly(self, group: KeyGroup, jobs: int, now: float) -> None:
        """All of the group's jobs before its cursor cost too much."""
        old = self._too_costly.pop(group.name, _TooCostly(0, 0, [], now))
        known = _TooCostly(group.cursor, old.jobs + jobs, _largest_costs(group), old.since)
        self._too_costly[group.name] = known
        if len(self._too_costly) > _MOST_REMEMBERED:
            del self._too_costly[next(iter(self._too_costly))]
