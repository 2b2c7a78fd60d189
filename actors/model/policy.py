"""Policies: how tasks retry, what limits them, how queues are served and what is kept."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from actors.backoff import full_jitter
from actors.model import validation
from actors.model.limit import Limit, check_limits
from actors.model.rates import Rate, rate
from actors.model.validation import (
    Checked,
    Duration,
    at_least_one,
    instance_of,
    option,
    optional,
    positive_seconds,
)

RunsIn = Literal["asyncio", "process"]
Ordered = Literal["strict", "skip_dead"]

_cap = optional(validation.integer)


@dataclass(frozen=True)
class Retry(Checked):
    """How often a job is tried, and how long it waits in between. The first run counts."""

    attempts: int = option(20, at_least_one)
    base: Duration = option(1.0, validation.seconds)
    cap: Duration = option(300.0, validation.seconds)
    retry_after_cap: Duration = option(3600.0, validation.seconds)
    on: tuple[type[BaseException], ...] = option((Exception,), validation.exception_types)
    never_on: tuple[type[BaseException], ...] = option((), validation.exception_types)

    def covers(self, error: BaseException) -> bool:
        return isinstance(error, self.on) and not isinstance(error, self.never_on)

    def floor(self, retry_after: float | None) -> float:
        """The least delay that a server's Retry-After earns."""
        return min(retry_after or 0.0, _plain(self.retry_after_cap))

    def delay(self, failures: int, retry_after: float | None = None) -> float:
        curve = full_jitter(failures, _plain(self.base), _plain(self.cap))
        return max(curve, self.floor(retry_after)) if retry_after else curve


def _plain(duration: Duration) -> float:
    """Checked fields already hold seconds; this tells the type checker so."""
    assert not isinstance(duration, timedelta)
    return duration


@dataclass(frozen=True)
class Breaker(Checked):
    """Holds a task's jobs for `cooldown` once `failures` fall within `window`."""

    failures: int = option(5, lambda name, value: validation.integer(name, value, 1, 10_000))
    window: Duration = option(60.0, positive_seconds)
    cooldown: Duration = option(30.0, positive_seconds)
    probes: int = option(1, at_least_one)
    per_key: bool = option(False, validation.flag)

    @property
    def seconds(self) -> tuple[float, float]:
        """The window and the cooldown."""
        return _plain(self.window), _plain(self.cooldown)


@dataclass(frozen=True)
class Limits:
    """What may limit one scope, be it a queue, a task or one key of a task."""

    rate: Rate | None = None
    cap: int = 0
    budget: Rate | None = None
    breaker: Breaker | None = None

    def __bool__(self) -> bool:
        return bool(self.rate or self.cap or self.budget or self.breaker)

    def __str__(self) -> str:
        parts = [
            self.rate and f"rate {self.rate}",
            self.cap and f"cap {self.cap}",
            self.budget and f"retry budget {self.budget}",
            self.breaker,
        ]
        return ", ".join(str(part) for part in parts if part)

    @property
    def most_at_once(self) -> int:
        """How many jobs could start together, with none running and none started lately."""
        by_rate = self.rate.as_limit().capacity(0.0, 0.0) if self.rate else validation.MAX_COUNT
        return min(by_rate, self.cap or validation.MAX_COUNT)


class Override(NamedTuple):
    """What an operator has set in place of a scope's declared limits. None leaves one as it is."""

    rate: Rate | Literal["none"] | None = None
    cap: int | None = None

    def __str__(self) -> str:
        cap = None if self.cap is None else f"cap {self.cap or 'none'}"
        return ", ".join(filter(None, [f"rate {self.rate}" if self.rate else None, cap]))

    def on_top_of(self, earlier: "Override") -> "Override":
        return Override(self.rate or earlier.rate, earlier.cap if self.cap is None else self.cap)

    def apply_to(self, limits: Limits) -> Limits:
        if self.rate is not None:
            limits = replace(limits, rate=self.rate if isinstance(self.rate, Rate) else None)
        return limits if self.cap is None else replace(limits, cap=self.cap)


class Batching(NamedTuple):
    """Up to `size` jobs start together, and fewer once one has been ready for `max_wait`."""

    size: int
    max_wait: float


@dataclass(frozen=True)
class SharedPolicy:
    """The part of a task's, queue's or limit's policy that is stored, for every worker to obey."""

    limits: Limits = Limits()
    per_key: Limits = Limits()
    lifo: bool = False
    weight: int = 1
    named: tuple[str, ...] = ()  # The named limits that a task lists.
    aliases: tuple[
        str, ...
    ] = ()  # Only beside those, for workers that know another of their tasks.
    ordered: Ordered | None = None
    batching: Batching | None = None
    ageing: float | None = None
    has_key_overrides: bool = False

    def __str__(self) -> str:
        parts = [
            str(self.limits),
            self.per_key and f"per key {self.per_key}",
            self.named and f"limits {list(self.named)}",
            self.ordered and f"ordered {self.ordered}",
            self.batching and "batches of {} or after {:g} s".format(*self.batching),
            self.lifo and "lifo",
            self.weight > 1 and f"weight {self.weight}",
            self.ageing and f"ageing {self.ageing:g} s",
        ]
        return ", ".join(str(part) for part in parts if part)

    @classmethod
    def of_limit(cls, limit: Limit) -> "SharedPolicy":
        limits = Limits(limit.rate, limit.max_concurrent or 0)
        return cls(per_key=limits) if limit.per_key else cls(limits)

    @property
    def has_caps(self) -> bool:
        return bool(self.limits.cap or self.per_key.cap or self.has_key_overrides)

    @property
    def limits_keys(self) -> bool:
        return bool(self.per_key or self.has_key_overrides or self.ordered or self.batching)


def _age(name: str, value: object) -> timedelta:
    return timedelta(seconds=validation.seconds(name, value))


@dataclass(frozen=True)
class Retention(Checked):
    """A completed or cancelled job goes once it is outside the newest `keep` and `min_age` old.

    A dead job, and any tree with one in it, stays unless `dead_max_age` is set.
    """

    keep: int = option(
        10_000, lambda name, value: validation.integer(name, value, 0, validation.MAX_ID)
    )
    min_age: Duration = option(timedelta(days=1), _age)
    dead_max_age: Duration | None = option(None, optional(_age))

    @property
    def min_age_seconds(self) -> float:
        assert isinstance(self.min_age, timedelta)
        return self.min_age.total_seconds()

    @property
    def dead_max_age_seconds(self) -> float | None:
        return (
            self.dead_max_age.total_seconds() if isinstance(self.dead_max_age, timedelta) else None
        )


def _aliases(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        validation.refuse(name, value, 'give a list of names, as in aliases=["app.old_name"]')
    return tuple(validation.name(name, each) for each in value)


def _runs_in(name: str, value: object) -> object:
    if value not in (None, "asyncio", "process"):
        validation.refuse(
            name,
            value,
            'write runs_in="asyncio" on an async def or runs_in="process" on a plain def; '
            "without it, an async def runs in trio and a plain def in a thread",
        )
    return value


def _ordered(name: str, value: object) -> object:
    return validation.either(name, value, "strict", "skip_dead")


@dataclass(frozen=True, kw_only=True)
class TaskPolicy(Checked):
    """Every option of `@actors.task`."""

    name: str = option("", validation.name)
    aliases: tuple[str, ...] = option((), _aliases)
    queue: str = option("default", validation.name)
    priority: int = option(0, validation.priority)
    timeout: float | None = option(None, optional(positive_seconds))
    retry: Retry = option(Retry(), instance_of(Retry))
    rate_limit: Rate | None = option(None, rate)
    max_concurrent: int | None = option(None, _cap)
    max_in_flight: int | None = option(None, _cap)
    retry_budget: Rate | None = option(None, rate)
    breaker: Breaker | None = option(None, optional(instance_of(Breaker)))
    rate_limit_per_key: Rate | None = option(None, rate)
    max_concurrent_per_key: int | None = option(None, _cap)
    retry_budget_per_key: Rate | None = option(None, rate)
    limits: tuple[Limit, ...] = option((), check_limits)
    ordered: Ordered | None = option(None, optional(_ordered))
    preemptible: bool = option(False, validation.flag)
    retention: Retention | None = option(None, optional(instance_of(Retention)))
    finalize: Callable[..., Any] | None = option(None, optional(validation.function))
    abort: Callable[..., Any] | None = option(None, optional(validation.function))
    fail_fast: bool = option(True, validation.flag)
    runs_in: RunsIn | None = option(None, _runs_in)

    def shared(self) -> SharedPolicy:
        keyed = self.breaker is not None and self.breaker.per_key
        return SharedPolicy(
            Limits(
                self.rate_limit,
                self.max_concurrent or 0,
                self.retry_budget,
                None if keyed else self.breaker,
            ),
            Limits(
                self.rate_limit_per_key,
                self.max_concurrent_per_key or 0,
                self.retry_budget_per_key,
                self.breaker if keyed else None,
            ),
            named=tuple(sorted(limit.name for limit in self.limits)),
            ordered=self.ordered,
        )


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    """Limits and order for one queue. `open_worker` checks it, so that an error names the queue."""

    rate_limit: Rate | str | None = option(None, rate)
    max_concurrent: int | None = option(None, _cap)
    order: Literal["fifo", "lifo"] = option(
        "fifo", lambda name, value: validation.either(name, value, "fifo", "lifo")
    )
    weight: int = option(1, at_least_one)
    ageing: Duration | None = option(None, optional(positive_seconds))

    def shared(self) -> SharedPolicy:
        checked = validation.check_fields(self)
        return SharedPolicy(
            Limits(checked["rate_limit"], checked["max_concurrent"] or 0),
            lifo=checked["order"] == "lifo",
            weight=checked["weight"],
            ageing=checked["ageing"],
        )
