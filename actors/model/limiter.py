"""A limiter decides how many jobs of one scope may start now.

Pauses, rates, caps, budgets and breakers are all kept by this one mechanism. The scope says
whom it applies to: a queue, a task, a key, or any combination of them.
"""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from actors.model.policy import Limits
from actors.model.validation import MAX_COUNT


class Scope(NamedTuple):
    """The jobs that match every part. An empty part matches anything."""

    queue: str = ""
    task: str = ""
    key: str = ""


class HoldReason(StrEnum):
    PAUSE = "pause"
    RETRY_AFTER = "retry_after"
    BREAKER = "breaker"
    CAP = "cap"
    RATE = "rate"
    PRESSURE = "pressure"
    NO_WORKER = "no_worker"


@dataclass(slots=True)
class Usage:
    """What a limiter remembers between transactions. Instants are on the store's clock."""

    held_until: float = 0.0
    rate_full_at: float = 0.0
    last_start: float = 0.0
    budget_full_at: float = 0.0
    failures: list[float] = field(default_factory=list)
    open_until: float = 0.0  # Not zero from when the breaker opens until a probe closes it.
    probes: list[int] = field(default_factory=list)


class Limiter:
    """One scope's limits at one instant. `capacity` is how many more jobs may start."""

    __slots__ = (
        "capacity",
        "changed",
        "limits",
        "now",
        "probing",
        "reason",
        "scope",
        "until",
        "usage",
    )

    def __init__(
        self,
        scope: tuple[str, str, str],
        limits: Limits,
        usage: Usage,
        now: float,
        paused: bool = False,
        running: int = 0,
    ) -> None:
        self.scope = scope
        self.limits = limits
        self.usage = usage
        self.now = now
        self.changed = False
        self.probing = bool(limits.breaker and usage.open_until)
        self.capacity = MAX_COUNT
        self.reason = HoldReason.PAUSE  # The tightest limit, which holds jobs once capacity is 0.
        self.until = math.inf

        if paused:
            self.capacity = 0
        if usage.held_until > now:
            self._narrow(0, HoldReason.RETRY_AFTER, usage.held_until)
        if limits.breaker and usage.open_until > now:
            self._narrow(0, HoldReason.BREAKER, usage.open_until)
        elif limits.breaker and usage.open_until:
            self._narrow(limits.breaker.probes - len(usage.probes), HoldReason.BREAKER)
        if limits.cap:
            self._narrow(limits.cap - running, HoldReason.CAP)
        if limits.rate:
            bucket = limits.rate.as_limit()
            # A rate that was raised must not go on paying the debts of the old one.
            most = usage.last_start + bucket.tolerance + bucket.interval
            usage.rate_full_at = min(usage.rate_full_at, most)
            tokens = bucket.capacity(usage.rate_full_at, now)
            spent = bucket.spend(usage.rate_full_at, now, tokens)
            self._narrow(tokens, HoldReason.RATE, bucket.opens_at(spent))

    @classmethod
    def with_capacity(cls, scope: Scope, capacity: int) -> "Limiter":
        """A limiter that admits `capacity` jobs, for a cap that a worker keeps by itself."""
        return cls(scope, Limits(cap=MAX_COUNT), Usage(), 0.0, running=MAX_COUNT - capacity)

    def _narrow(self, capacity: int, reason: HoldReason, until: float = math.inf) -> None:
        """Apply one limit. The first to leave no capacity stays the reason."""
        if capacity < self.capacity and self.capacity:
            self.capacity = capacity if capacity > 0 else 0
            self.reason, self.until = reason, until

    @property
    def opens_at(self) -> float:
        """No job can start before this. If a job's end would make room, that may be now."""
        timed = self.until < math.inf or self.reason is HoldReason.PAUSE
        return self.until if self.capacity <= 0 and timed else self.now

    def admit(self, job_ids: list[int]) -> None:
        self.capacity -= len(job_ids)
        usage = self.usage
        if self.limits.rate:
            bucket = self.limits.rate.as_limit()
            usage.rate_full_at = bucket.spend(usage.rate_full_at, self.now, len(job_ids))
            usage.last_start = self.now
            self.changed = True
        if self.probing:
            usage.probes += job_ids
            self.changed = True

    def hold(self, until: float) -> None:
        self.usage.held_until = max(self.usage.held_until, until)
        self.changed = True

    def can_retry(self) -> bool:
        if not self.limits.budget:
            return True
        bucket = self.limits.budget.as_budget()
        # A budget that was raised is at worst empty, whatever the old one had yet to regain.
        if self.usage.budget_full_at > (empty := self.now + bucket.tolerance + bucket.interval):
            self.usage.budget_full_at, self.changed = empty, True
        return bucket.capacity(self.usage.budget_full_at, self.now) > 0

    def spend_retry(self) -> None:
        if self.limits.budget:
            bucket = self.limits.budget.as_budget()
            self.usage.budget_full_at = bucket.spend(self.usage.budget_full_at, self.now, 1)
            self.changed = True

    def judge(self, job_id: int, *, healthy: bool | None) -> None:
        """Tell the breaker how an attempt ended. None says nothing about the service."""
        breaker, usage = self.limits.breaker, self.usage
        if not breaker:
            return
        window, cooldown = breaker.seconds
        if job_id in usage.probes:
            usage.probes.remove(job_id)
            if healthy is not None:
                usage.probes = []
                usage.open_until = 0.0 if healthy else self.now + cooldown
            self.changed = True
        elif healthy is False and not usage.open_until:
            usage.failures = [*(at for at in usage.failures if at > self.now - window), self.now]
            if len(usage.failures) >= breaker.failures:
                usage.failures = []
                usage.open_until = self.now + cooldown
            self.changed = True

    def idle_at(self) -> float:
        """When the usage will say no more than a new one would, and can be forgotten."""
        usage = self.usage
        ends = [usage.held_until, usage.rate_full_at, usage.budget_full_at]
        if self.limits.breaker:
            window, _ = self.limits.breaker.seconds
            ends += [at + window for at in usage.failures[-1:]]
            # No probe in a whole day means that the key has no jobs left.
            ends += [max(usage.open_until, self.now) + 86400] if usage.open_until else []
        return max(ends)
