"""When a schedule ticks. Each kind's `str` is stored, to tell when a schedule has changed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from actors.model import validation

# Longer than any clock change. A search that starts this far back cannot begin inside a
# repeated hour that matters, where local time alone does not say which pass it is.
_LOOK_BACK = 3 * 3600

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


@dataclass(frozen=True)
class Interval:
    seconds: float
    repeats = True

    def __str__(self) -> str:
        return f"every {self.seconds!r} s"

    def first_after(self, now: float) -> float:
        return now + self.seconds

    def advance(self, due: float, now: float) -> tuple[float, float]:
        """The latest tick from `due` to `now`, and the one after it."""
        latest = due + (now - due) // self.seconds * self.seconds
        return latest, latest + self.seconds


@dataclass(frozen=True)
class Cron:
    """Five fields, or six with the seconds first, or a nickname such as `@daily`."""

    expression: str
    zone: ZoneInfo

    def __post_init__(self) -> None:
        word = self.expression.strip().lower()
        if word.startswith("@"):
            if word not in _NICKNAMES:
                validation.refuse("when", self.expression, f"use one of {', '.join(_NICKNAMES)}")
            object.__setattr__(self, "expression", _NICKNAMES[word])
        self._matches_after(datetime.now(self.zone))  # That checks it.

    def __str__(self) -> str:
        return f"{self.expression} in {self.zone}"

    @property
    def repeats(self) -> bool:
        """Whether it ticks again in an hour that the clock goes through twice."""
        minute, hour = self.expression.split()[-5:-3]
        return minute.startswith("*") or hour.startswith("*")

    def first_after(self, now: float) -> float:
        ticks = self._repeating_ticks(now) if self.repeats else self._fixed_ticks(now)
        return next((tick for tick in ticks if tick > now), math.inf)

    def _repeating_ticks(self, now: float) -> Iterator[float]:
        """Each instant at which the clock matches: none in a gap, and both passes of an hour."""
        start = datetime.fromtimestamp(now, self.zone)
        if start.fold:
            start = datetime.fromtimestamp(now - _LOOK_BACK, self.zone)
        return (tick.timestamp() for tick in self._matches_after(start))

    def _fixed_ticks(self, now: float) -> Iterator[float]:
        """Each time of day once: on its first pass, or as the gap that skips it ends."""
        # cronsim has this rule only for five fields, so it is given times without a zone.
        for tick in self._matches_after(self._wall_clock(now)):
            while self._wall_clock(instant := tick.replace(tzinfo=self.zone).timestamp()) != tick:
                tick = tick.replace(second=0) + timedelta(minutes=1)
            yield instant

    def _matches_after(self, start: datetime) -> Iterator[datetime]:
        from cronsim import CronSim, CronSimError  # Late, since many programs have no schedule.

        try:
            return CronSim(self.expression, start)
        except CronSimError as error:
            validation.refuse("when", self.expression, f'{error}; write cron as in "0 2 * * *"')

    def _wall_clock(self, instant: float) -> datetime:
        return datetime.fromtimestamp(instant, self.zone).replace(tzinfo=None, fold=0)

    def advance(self, due: float, now: float) -> tuple[float, float]:
        """The latest tick from `due` to `now`, and the one after it."""
        # Halve the gap, so that a long outage costs no more than a short one.
        latest, limit = due, now
        while (following := self.first_after(latest)) <= now:
            middle = (following + limit) / 2
            later = self.first_after(middle)
            latest, limit = (later, limit) if later <= now else (following, middle)
        return latest, following


def read_when(text: str) -> tuple[str | timedelta, str | None]:
    """The `when` and `tz` of a schedule, from the `str` of its ticks."""
    if text.startswith("every "):
        return timedelta(seconds=float(text.split()[1])), None
    expression, _, zone = text.rpartition(" in ")
    return expression, zone


def read_ticks(text: str) -> Cron | Interval:
    """The reverse of `str`."""
    when, zone = read_when(text)
    if isinstance(when, str):
        return Cron(when, ZoneInfo(str(zone)))
    return Interval(float(text.split()[1]))  # A timedelta would round it.
