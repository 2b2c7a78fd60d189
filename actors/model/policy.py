"""Policies: how tasks retry, what limits them, how queues are served and what is kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, Literal, NoReturn

from actors.backoff import full_jitter
from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.rates import Rate, rate
from actors.model.validation import Duration

Check = Callable[[str, Any], Any]


def option(default: Any, check: Check) -> Any:
    """A field of a `Checked` dataclass. `check(name, value)` returns the value to keep."""
    return field(default=default, metadata={"check": check})


class Checked:
    """A frozen dataclass whose fields carry their own checks."""

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            checked = each.metadata["check"](each.name, getattr(self, each.name))
            object.__setattr__(self, each.name, checked)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def instance_of(kind: type) -> Check:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kind):
            validation.refuse(name, value, f"give an actors.{kind.__name__}(...)")
        return value

    return check


def at_least_one(name: str, value: object) -> int:
    return validation.integer(name, value, least=1)


def positive_seconds(name: str, value: object) -> float:
    return validation.seconds(name, value, positive=True)


def priority(name: str, value: object) -> int:
    return validation.integer(name, value, least=-validation.MAX_COUNT)


def _exception_types(name: str, value: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        validation.refuse(name, value, "give a tuple of exception classes")
    return kinds


def _function(name: str, value: object) -> object:
    if not callable(value):
        validation.refuse(name, value, "give a function")
    return value


def _order(name: str, value: object) -> object:
    if value not in ("fifo", "lifo"):
        validation.refuse(name, value, 'it must be "fifo" or "lifo"')
    return value


_cap = optional(validation.integer)


@dataclass(frozen=True)
class Retry(Checked):
    """How often a job is tried, and how long it waits in between. The first run counts."""

    attempts: int = option(20, at_least_one)
    base: Duration = option(1.0, validation.seconds)
    cap: Duration = option(300.0, validation.seconds)
    retry_after_cap: Duration = option(3600.0, validation.seconds)
    on: tuple[type[BaseException], ...] = option((Exception,), _exception_types)
    never_on: tuple[type[BaseException], ...] = option((), _exception_types)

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

    @property
    def most_at_once(self) -> int:
        """How many jobs could start together, with none running and none started lately."""
        by_rate = self.rate.as_limit().room(0.0, 0.0) if self.rate else validation.MAX_COUNT
        return min(by_rate, self.cap or validation.MAX_COUNT)


@dataclass(frozen=True)
class SharedPolicy:
    """The part of a task's or queue's policy that is stored, for every worker to obey."""

    limits: Limits = Limits()
    per_key: Limits = Limits()
    lifo: bool = False
    weight: int = 1


@dataclass(frozen=True, kw_only=True)
class TaskPolicy(Checked):
    """Every option of `@actors.task`."""

    name: str = option("", validation.name)
    queue: str = option("default", validation.name)
    priority: int = option(0, priority)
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
    finalize: Callable[..., Any] | None = option(None, optional(_function))
    abort: Callable[..., Any] | None = option(None, optional(_function))
    fail_fast: bool = option(True, validation.flag)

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
        )


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    """Limits and order for one queue. `open_worker` checks it, since only there has it a name."""

    rate_limit: Rate | str | None = None
    max_concurrent: int | None = None
    order: Literal["fifo", "lifo"] = "fifo"
    weight: int = 1

    def shared(self) -> SharedPolicy:
        cap = _cap("max_concurrent", self.max_concurrent) or 0
        return SharedPolicy(
            Limits(rate("rate_limit", self.rate_limit), cap),
            lifo=_order("order", self.order) == "lifo",
            weight=at_least_one("weight", self.weight),
        )


@dataclass(frozen=True)
class Retention(Checked):
    """A completed or cancelled job goes once it is outside the newest `keep` and `min_age` old."""

    keep: int = option(
        10_000, lambda name, value: validation.integer(name, value, 0, validation.MAX_ID)
    )
    min_age: Duration = option(
        timedelta(days=1), lambda name, value: timedelta(seconds=validation.seconds(name, value))
    )

    @property
    def min_age_seconds(self) -> float:
        assert isinstance(self.min_age, timedelta)
        return self.min_age.total_seconds()


def build(kind: Any, options: Mapping[str, Any]) -> Any:
    """`kind(**options)`, with the nearest right name for a misspelt one."""
    validation.refuse_unknown(options, (each.name for each in fields(kind)))
    return kind(**options)


def blame(owner: str, error: ConfigError) -> NoReturn:
    raise ConfigError(f"{owner}: {error}") from None
