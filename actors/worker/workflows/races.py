"""Waits that are open side by side end in the same order on every run.

On a later run several may be over already. If each returned at once, chance would pick the winner
of a race. So a wait lets whatever ended before it go first, and gives that time to cancel it.
"""

import bisect
import math
import sys
from collections.abc import Iterable

import trio

from actors.model.steps import Step, StepKey
from actors.worker.workflows.suspension import QUIET_LOOKS, Suspension

_LOOKS_FOR_A_CANCEL = 8  # Under asyncio it takes several turns of the loop to arrive.

Place = tuple[float, int]
_LAST: Place = (math.inf, 0)


def _place_of(wait: Step | None) -> Place:
    if wait and wait.ended_at is not None:
        return wait.ended_at, wait.ordinal
    # A call whose children have ended is over, though only the next look at it records that.
    return (sys.float_info.max, wait.ordinal) if wait and wait.children_left == 0 else _LAST


class Races:
    def __init__(self, suspension: Suspension, stored: Iterable[Step]) -> None:
        """`stored` are the steps and waits that the handler has not had yet."""
        self._suspension = suspension
        self._places = {step.key: place for step in stored if (place := _place_of(step)) != _LAST}
        self._over = sorted(self._places.values())
        self._line: list[tuple[Place, trio.lowlevel.ParkingLot]] = []
        self._winner_ended_at: float | None = None  # Until it has had time to cancel others.

    def note_over(self, wait: Step) -> None:
        self.forget(wait.key)
        self._places[wait.key] = _place_of(wait)
        bisect.insort(self._over, _place_of(wait))

    def note_returned(self, step: Step) -> None:
        self.forget(step.key)
        self._winner_ended_at = step.ended_at

    def forget(self, key: StepKey) -> None:
        if place := self._places.pop(key, None):
            over = self._over
            del over[bisect.bisect_left(over, place) : bisect.bisect_right(over, place)]

    async def let_earlier_go_first(self, wait: Step | None) -> None:
        """`wait` is None if it is yet to be stored."""
        entry = (place := _place_of(wait)), trio.lowlevel.ParkingLot()
        bisect.insort(self._line, entry, key=lambda each: each[0])
        try:
            while True:
                if self._line[0] is not entry:
                    await entry[1].park()
                elif self._over and self._over[0] < place:
                    await self._wait_for_first(place)
                elif self._may_have_lost(wait):
                    await self._wait_for_cancel()
                else:
                    return
        finally:
            self._line.remove(entry)
            if self._line:
                self._line[0][1].unpark()

    async def _wait_for_first(self, place: Place) -> None:
        """Not for long, since a deploy may have dropped that wait from the code."""
        progress = len(self._over), self._suspension.replayed
        for _ in range(QUIET_LOOKS):
            await self._suspension.pause()
            if progress != (len(self._over), self._suspension.replayed):
                return
        del self._over[: bisect.bisect_left(self._over, place)]

    def _may_have_lost(self, wait: Step | None) -> bool:
        if self._winner_ended_at is None or not self._suspension.has_branches:
            return False
        return wait is None or wait.began_at <= self._winner_ended_at

    async def _wait_for_cancel(self) -> None:
        winner = self._winner_ended_at
        if self._suspension.in_threads:
            await self._suspension.pause()
        for _ in range(_LOOKS_FOR_A_CANCEL):
            await trio.lowlevel.checkpoint()
        if self._winner_ended_at == winner:
            self._winner_ended_at = None
