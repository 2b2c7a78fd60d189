"""Rates: how they are written, and how starts are spaced to keep them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from actors.model import validation
from actors.model.errors import ConfigError

_SPELLINGS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_UNITS = {word: length for length, words in _SPELLINGS.items() for word in words.split()}
_NUMBER = r"(\d[\d_]{0,15}(?<!_)(?:\.\d{1,12})?|\.\d{1,12})"
_RATE = re.compile(rf"{_NUMBER} ?/ ?{_NUMBER}? ?([a-z]+)", re.ASCII)
_WINDOW_ENTRIES = 100
_RULE = 'write a count above zero, a slash and a period, as in "100/m", "0.5/s" or "10/5s"'


class Bucket(NamedTuple):
    """A token bucket whose whole state is one instant: when it will be full again."""

    interval: float
    tolerance: float

    def capacity(self, full_at: float, now: float) -> int:
        spare = self.tolerance - max(0.0, full_at - now)
        return 0 if spare < 0 else int(spare / self.interval) + 1

    def opens_at(self, full_at: float) -> float:
        return full_at - self.tolerance

    def spend(self, full_at: float, now: float, tokens: int) -> float:
        return max(full_at, now) + tokens * self.interval


Log = Sequence[tuple[float, int]]
"""The costs that started lately, each with its instant, oldest first."""


class Window(NamedTuple):
    """At most so much cost in any stretch of so many seconds.

    A bucket alone cannot keep a rate of jobs that differ in cost: whether a large one borrows its
    tokens or saves them up, some window holds more than the rate.
    """

    seconds: float
    most: int

    def recent(self, log: Log, now: float) -> Log:
        return [(at, cost) for at, cost in log if at + self.seconds > now]

    def room(self, log: Log) -> int:
        return self.most - sum([cost for _, cost in log])

    def opens_at(self, log: Log, cost: int) -> float:
        """When there will be room for this cost."""
        room, opens_at = self.room(log), 0.0
        for at, spent in log:
            if room >= cost:
                break
            room, opens_at = room + spent, at + self.seconds
        return opens_at

    def spend(self, log: Log, now: float, cost: int) -> Log:
        """Starts that are close share an entry, at the later instant, so the log stays short."""
        grain = self.seconds / _WINDOW_ENTRIES
        if log and log[-1][0] // grain >= now // grain:
            *earlier, (at, spent) = log
            return [*earlier, (max(now, at), spent + cost)]
        return [*log, (now, cost)]

    def refund(self, log: Log, started_at: float, cost: int) -> Log:
        for n, (at, spent) in enumerate(log):
            if at >= started_at:
                return [*log[:n], (at, max(0, spent - cost)), *log[n + 1 :]]
        return log


@dataclass(frozen=True)
class Rate:
    """At most `count` in any `period` seconds, plus `burst`."""

    text: str = field(compare=False)
    burst: int = 0
    count: float = field(init=False, repr=False)
    period: float = field(init=False, repr=False)

    def __post_init__(self) -> None:
        validation.integer("burst", self.burst)
        count, period = _parse(self.text)
        object.__setattr__(self, "count", count)
        object.__setattr__(self, "period", period)

    def __str__(self) -> str:
        return f"{self.text} (burst {self.burst})" if self.burst else self.text

    @property
    def most_in_window(self) -> int:
        return math.ceil(self.count) + self.burst

    def as_limit(self) -> Bucket:
        """Evenly spaced starts: any `count + 1` of them span more than a period."""
        return self._bucket

    @cached_property
    def _bucket(self) -> Bucket:
        count, period, slack, margin = self._spacing()
        interval = (period + slack + margin) / count
        return Bucket(interval, slack + self.burst * interval)

    def as_weighted_limit(self) -> tuple[Bucket, Window]:
        """The window keeps the rate, so the bucket has only to spread the costs over it."""
        count, period, slack, margin = self._spacing()
        interval = (period + margin) / count
        bucket = Bucket(interval, slack + self.burst * interval)
        return bucket, Window(period + margin, self.most_in_window)

    def _spacing(self) -> tuple[int, float, float, float]:
        count = math.ceil(self.count)
        period = self.period * count / self.count
        # A late claim may catch up by `slack`. `margin` absorbs the uneven time from claim to
        # start, so that whoever counts the starts sees the rate kept too.
        slack = margin = min(0.04 * period, 0.25)
        return count, period, slack, margin

    def as_budget(self) -> Bucket:
        """A period's worth of tokens, which may all be spent at once."""
        # On the grid of an instant's float, so that rounding cannot eat the last token.
        interval = max(1, int(self.period / self.count * 2**21)) / 2**21
        return Bucket(interval, (max(1, int(self.count)) + self.burst - 1) * interval)


def _parse(text: object) -> tuple[float, float]:
    tidy = " ".join(text.lower().split()) if isinstance(text, str) and len(text) < 100 else ""
    match = _RATE.fullmatch(tidy)
    if match and match[3] in _UNITS:
        count = float(match[1].replace("_", ""))
        period = float((match[2] or "1").replace("_", "")) * _UNITS[match[3]]
        if count > 0 and 0 < period / count <= validation.MAX_SECONDS:
            return count, period
    validation.refuse("rate", text, _RULE)


def rate(option: str, value: Rate | str | None) -> Rate | None:
    if value is None or isinstance(value, Rate):
        return value
    try:
        return Rate(value)
    except ConfigError:
        pass
    validation.refuse(option, value, _RULE)
