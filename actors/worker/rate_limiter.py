"""The rate limiter knows what is held and until when, and wakes the scheduler when that ends.

Admission itself is decided in the claim's transaction, since only there can it be exact across
workers. This actor saves the scheduler from asking when the answer is known to be no.
"""

import logging
import math
from collections.abc import Sequence

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.limiter import Scope
from actors.model.pressure import PressureSource, min_priority
from actors.store.clock import Clock
from actors.worker.messages import SHORTEST_HOLD, Allowance, Holds

logger = logging.getLogger("actors")

_LONGEST_HOLD = 2.0
_SAMPLE_SECONDS = 0.25


class RateLimiter:
    def __init__(self, sources: Sequence[PressureSource], clock: Clock) -> None:
        self._sources = sources
        self._clock = clock
        # A new worker may store a policy that lifts a hold.
        self._longest_hold = clock.poll_interval(_LONGEST_HOLD)
        self._held: dict[Scope, float] = {}
        self._key_opens = math.inf  # The claim that it wakes finds which key, and the next.
        self._broken: set[str] = set()
        self.pressure: dict[str, float] = {}
        self.batch = 0
        self._sample()

    @property
    def allowance(self) -> Allowance:
        pressure = max(self.pressure.values(), default=0.0)
        return Allowance(frozenset(self._held), min_priority(pressure))

    @enable_ki_protection
    async def run(
        self, holds: trio.MemoryReceiveChannel[Holds], allowances: trio.MemorySendChannel[Allowance]
    ) -> None:
        with holds, allowances:
            sent = self.allowance
            while True:
                with self._clock.move_on_at(self._next_change()):
                    try:
                        self._hold(await holds.receive())
                    except trio.EndOfChannel:
                        return
                opened = self._release(self._clock.now())
                allowance = self.allowance
                if opened or allowance != sent:
                    widened = opened or allowance.min_priority != sent.min_priority
                    await allowances.send(allowance._replace(widened=widened))
                    sent = allowance

    def _next_change(self) -> float:
        return min(self._key_opens, self._sample_at, *self._held.values())

    def _hold(self, holds: Holds) -> None:
        self.batch = len(holds.seconds)
        for scope, seconds in holds.seconds.items():
            until = holds.since + min(max(seconds, SHORTEST_HOLD), self._longest_hold)
            if scope.key:
                self._key_opens = min(self._key_opens, until)
            else:
                self._held[scope] = until

    def _release(self, now: float) -> bool:
        if now >= self._sample_at:
            self._sample()
        opened = min([self._key_opens, *self._held.values()]) <= now
        self._held = {scope: until for scope, until in self._held.items() if until > now}
        if self._key_opens <= now:
            self._key_opens = math.inf
        return opened

    def _sample(self) -> None:
        self._sample_at = self._clock.now() + _SAMPLE_SECONDS if self._sources else math.inf
        for source in self._sources:
            try:
                value = float(source.value())
            except Exception:
                value = 0.0
                if source.name not in self._broken:
                    self._broken.add(source.name)
                    logger.exception("the pressure source %r failed, and counts as 0", source.name)
            self.pressure[source.name] = min(value, 1.0) if value > 0 else 0.0
