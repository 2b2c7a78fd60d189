"""A limiter decides how many jobs of one scope may start now.

Pauses, rates, caps, budgets and breakers are all kept by this one mechanism. The scope says
whom it applies to: a queue, a task, a key, any combination of them, or a named limit.

A job costs 1, except under a named limit, where it costs what its call says. So there are two
measures. `room` is the largest cost that fits. `capacity` is how many jobs of cost 1 may start,
which is less while a rate spreads its starts out. A job needs some capacity, and room for its cost.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from actors.model.limit import MAX_COST, largest_cost
from actors.model.policy import Limits
from actors.model.rates import Log, Rate

NAMED = "\x1flimit"
"""Stands for the queue in the scope of a named limit, whose name then stands for the task."""


class Scope(NamedTuple):
    """The jobs that match every part. An empty part matches anything."""

    queue: str = ""
    task: str = ""
    key: str = ""

    @classmethod
    def of_limit(cls, name: str, key: str = "") -> "Scope":
        return cls(NAMED, name, key)

    @property
    def is_named(self) -> bool:
        return self.queue == NAMED

    @property
    def limit(self) -> str:
        """The name of its limit, or nothing."""
        return self.task if self.queue == NAMED else ""

    def parts(self) -> dict[str, str]:
        """Those that it has, by the names that users know."""
        names = ("", "limit", "key") if self.is_named else self._fields
        return {name: part for name, part in zip(names, self, strict=True) if name and part}

    def __str__(self) -> str:
        return ", ".join(f"{name} {part!r}" for name, part in self.parts().items())


class HoldReason(StrEnum):
    PAUSE = "pause"
    RETRY_AFTER = "retry_after"
    BREAKER = "breaker"
    CAP = "cap"
    RATE = "rate"
    PRESSURE = "pressure"
    NO_WORKER = "no_worker"
    ORDER = "order"
    BATCH = "batch"
    TURN = "turn"
    TOO_COSTLY = "too_costly"
    SLOTS = "slots"
    SUSPECT = "suspect"


class Waiter(NamedTuple):
    """A lane's place in the line at a limiter: see `store/claim/lines.py`."""

    since: float
    queue: str
    task: str
    rank: int  # These three are of its next job.
    key: str | None  # None if any job of the lane will do.
    cost: int
    kept_until: float = 0.0  # Room is kept for it until then.
    claims: float = 0.0  # That have served it in its present turn, whose length goes by weight.

    @property
    def lane(self) -> tuple[str, str]:
        return self.queue, self.task


Line = dict[tuple[str, str], Waiter]  # By queue and task.


class Refusal(NamedTuple):
    limiter: "Limiter"
    reason: HoldReason
    until: float  # Infinity if time alone will not open it.
    cost: int


@dataclass(slots=True)
class Usage:
    """What a limiter remembers between transactions. Instants are on the store's clock."""

    held_until: float = 0.0
    rate_full_at: float = 0.0
    last_start: float = 0.0
    budget_full_at: float = 0.0
    failures: Sequence[float] = ()
    open_until: float = 0.0  # Not zero from when the breaker opens until a probe closes it.
    probes: Sequence[int] = ()
    window: Log = ()  # These two are for a named limit's rate.
    interval: float = 0.0
    line: Line = field(default_factory=dict)


_ANY_CAP = Limits(cap=MAX_COST)
_CLOCK_TOLERANCE = 0.1  # A stored instant that is further ahead shows that the clock stepped back.


class Limiter:
    """One scope's limits at one instant."""

    # Defaults stand on the class, since a claim may make thousands and most never change them.
    name = ""
    """Of a named limit, under which jobs have costs."""
    changed = False
    probing = False
    line: Line = {}  # noqa: RUF012, since an empty one is replaced, and never changed
    """As it stands during a claim, until `store_line`."""
    reason = HoldReason.CAP  # The tightest limit, which holds jobs once capacity is 0.
    until = math.inf

    def __init__(
        self,
        scope: tuple[str, str, str],
        limits: Limits,
        usage: Usage | None,
        now: float,
        paused: bool = False,
        running: int = 0,
    ) -> None:
        self.scope = scope
        self.limits = limits
        self.now = now
        self.running = running
        """The costs of the jobs that are running."""
        self.capacity = MAX_COST
        if scope[0] == NAMED:
            self.name = scope[1]
        if usage is None and not (limits.rate or paused):  # As for most of the many keys.
            self.capacity = self.room = max(0, limits.cap - running) if limits.cap else MAX_COST
            return

        self.usage = usage = usage or Usage()
        if usage.last_start > now + _CLOCK_TOLERANCE:
            self._follow_clock_back(usage.last_start - now)
        self.line = dict(usage.line)
        if paused:
            self.capacity, self.reason = 0, HoldReason.PAUSE
        if usage.held_until > now:
            self._narrow(0, HoldReason.RETRY_AFTER, usage.held_until)
        if limits.breaker and usage.open_until:
            self.probing = True
            if usage.open_until > (latest := now + limits.breaker.seconds[1]) + _CLOCK_TOLERANCE:
                usage.open_until, self.changed = latest, True
            if usage.open_until > now:
                self._narrow(0, HoldReason.BREAKER, usage.open_until)
            self._narrow(limits.breaker.probes - len(usage.probes), HoldReason.BREAKER)
        if limits.cap:
            self._narrow(limits.cap - running, HoldReason.CAP)
        self.room = self.capacity
        if limits.rate and self.name:
            self._apply_weighted_rate(limits.rate)
        elif limits.rate:
            bucket = limits.rate.as_limit()
            # A rate that was raised must not go on paying the debts of the old one.
            most = usage.last_start + bucket.tolerance + bucket.interval
            usage.rate_full_at = min(usage.rate_full_at, most)
            tokens = bucket.capacity(usage.rate_full_at, now)
            spent = bucket.spend(usage.rate_full_at, now, tokens)
            self._narrow(tokens, HoldReason.RATE, bucket.opens_at(spent))

    @cached_property
    def usage(self) -> Usage:
        return Usage()

    @classmethod
    def with_capacity(
        cls,
        scope: tuple[str, str, str],
        capacity: int,
        reason: HoldReason = HoldReason.CAP,
        until: float = math.inf,
    ) -> "Limiter":
        """A limiter for a bound that is worked out elsewhere, and has nothing to store."""
        limiter = cls(scope, _ANY_CAP, None, 0.0, False, MAX_COST - capacity)
        limiter.reason, limiter.until = reason, until
        return limiter

    def _follow_clock_back(self, seconds: float) -> None:
        """Take the last start to have been just now, so a rate loses a period at most."""
        usage, self.changed = self.usage, True
        usage.last_start, usage.rate_full_at = self.now, usage.rate_full_at - seconds
        usage.window = [(at - seconds, cost) for at, cost in usage.window]
        usage.line = {}

    def _apply_weighted_rate(self, rate: Rate) -> None:
        usage, now, (bucket, window) = self.usage, self.now, rate.as_weighted_limit()
        if usage.interval > bucket.interval and usage.rate_full_at > now:  # It has been raised.
            usage.rate_full_at = now + (usage.rate_full_at - now) * bucket.interval / usage.interval
            self.changed = True
        usage.interval, usage.window = bucket.interval, window.recent(usage.window, now)
        room = window.room(usage.window)
        self.room = min(self.room, room)
        tokens = min(room, bucket.capacity(usage.rate_full_at, now))
        opens_at = max(bucket.opens_at(usage.rate_full_at), window.opens_at(usage.window, 1))
        self._narrow(tokens, HoldReason.RATE, max(opens_at, now + bucket.interval * (tokens > 0)))

    def _narrow(self, capacity: int, reason: HoldReason, until: float = math.inf) -> None:
        """Apply one limit. The first to leave no capacity stays the reason."""
        if capacity < self.capacity and self.capacity:
            self.capacity = capacity if capacity > 0 else 0
            self.reason, self.until = reason, until

    @property
    def largest_cost(self) -> int:
        return largest_cost(self.limits.rate, self.limits.cap)

    @property
    def keeps_line(self) -> bool:
        """A key's own order covers its jobs, except under a named limit."""
        return bool((self.limits.rate or self.limits.cap) and (self.name or not self.scope[2]))

    # What a job may take, if so much is `kept` for others

    def count_fitting(self, costs: Iterable[int], kept: int) -> int:
        """How many jobs may start, if the next ones have these costs."""
        count, total = 0, kept
        for cost in costs:
            if total >= self.capacity or total + cost > self.room:
                break
            count, total = count + 1, total + cost
        return count

    def refusal(self, cost: int = 1, kept: int = 0) -> Refusal | None:
        """None if a job with this cost may start."""
        if kept < self.capacity and kept + cost <= self.room:
            return None
        return Refusal(self, *self._hold_on(cost), cost)

    def _hold_on(self, cost: int) -> tuple[HoldReason, float]:
        if self.name and cost > self.largest_cost:
            return HoldReason.TOO_COSTLY, math.inf
        if self.capacity <= 0:
            return self.reason, self.until
        if self.limits.cap and cost > self.limits.cap - self.running:
            return HoldReason.CAP, math.inf
        if self.name and self.limits.rate and cost > self.room:
            _, window = self.limits.rate.as_weighted_limit()
            return HoldReason.RATE, window.opens_at(self.usage.window, cost)
        waiters = [each for each in self.line.values() if each.kept_until > self.now]
        # If room is being saved up for a large job, the rate's next token is of no use.
        next_token = self.until if all(each.cost == 1 for each in waiters) else math.inf
        return HoldReason.TURN, min([next_token, *[each.kept_until for each in waiters]])

    # Changes

    def admit(self, job_ids: list[int], cost: int | None = None) -> None:
        """Start these jobs, which cost that much together, or 1 each."""
        cost = len(job_ids) if cost is None else cost
        self.capacity -= cost
        self.room -= cost
        self.running += cost
        if not ((rate := self.limits.rate) or self.probing):
            return
        usage = self.usage
        if rate and self.name:
            bucket, window = rate.as_weighted_limit()
            usage.rate_full_at = bucket.spend(usage.rate_full_at, self.now, cost)
            usage.window = window.spend(usage.window, self.now, cost)
            if self.reason is HoldReason.RATE:
                paced = bucket.opens_at(usage.rate_full_at)
                self.until = max(self.until, paced, window.opens_at(usage.window, 1))
        elif rate:
            usage.rate_full_at = rate.as_limit().spend(usage.rate_full_at, self.now, cost)
        if rate:
            usage.last_start, self.changed = self.now, True
        if self.probing:
            usage.probes = [*usage.probes, *job_ids]
            self.changed = True

    def store_line(self, places: Sequence[Waiter]) -> None:
        old, new = list(self.usage.line.values()), sorted(places)
        if len(old) != len(new) or not all(map(self._is_as_good, old, new)):
            self.usage.line, self.changed = {each.lane: each for each in new}, True
        self.line = dict(self.usage.line)

    def _is_as_good(self, old: Waiter, new: Waiter) -> bool:
        """Whether a stored place can be left as it is, which spares a write."""
        left, wanted = old.kept_until - self.now, new.kept_until - self.now
        is_in_time = old.kept_until == new.kept_until or 0.6 * wanted < left < 2 * wanted
        return is_in_time and old._replace(since=new.since, kept_until=new.kept_until) == new

    def correct(self, started_at: float, change: int) -> None:
        """A job's cost has turned out to be more or, if `change` is negative, less."""
        if not self.limits.rate:
            return
        usage, (bucket, window) = self.usage, self.limits.rate.as_weighted_limit()
        if change > 0:
            tokens = min(change, window.most)  # A slip of the pen must not close it for years.
            usage.rate_full_at = bucket.spend(usage.rate_full_at, self.now, tokens)
            usage.window = window.spend(usage.window, self.now, change)
        elif started_at + window.seconds > self.now:
            usage.rate_full_at += change * bucket.interval
            usage.window = window.refund(usage.window, started_at, -change)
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
            usage.probes = [each for each in usage.probes if each != job_id]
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
        # A place in line outlasts its room, since its worker may have no slot for a while.
        ends += [self.now + 86400] if usage.line else []
        if usage.window and self.limits.rate:
            ends.append(usage.window[-1][0] + self.limits.rate.as_weighted_limit()[1].seconds)
        if self.limits.breaker:
            window, _ = self.limits.breaker.seconds
            ends += [at + window for at in usage.failures[-1:]]
            # No probe in a whole day means that the key has no jobs left.
            ends += [max(usage.open_until, self.now) + 86400] if usage.open_until else []
        return max(ends)
