"""Schedules: a call that is enqueued again and again."""

from dataclasses import dataclass, field, replace
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.recurrence import Cron, Interval
from actors.model.schedules import Definition
from actors.model.validation import Duration, blame, positive_seconds
from actors.tasks.codec import Codec
from actors.tasks.prepare import prepare
from actors.tasks.task import Call


class _Unnamed(str):
    """The zone of a schedule that names none."""


@dataclass(frozen=True)
class Schedule:
    """Enqueues `call` at each tick of `when`: a cron expression read in `tz`, or an interval."""

    name: str
    when: str | Duration
    call: Call[Any]
    tz: str | ZoneInfo = _Unnamed("UTC")
    ticks: Cron | Interval = field(init=False, repr=False)

    def __post_init__(self) -> None:
        try:
            validation.name("name", self.name)
            if not isinstance(self.call, Call):
                validation.refuse("call", self.call, "give a call, as in report.bind()")
            placement = self.call._placement
            if self.call._depends_on or placement.delay or placement.run_at is not None:
                raise ConfigError("its call cannot have delay, run_at or depends_on")
            zone = self._zone()
            ticks = (
                Cron(self.when, zone)
                if isinstance(self.when, str)
                else Interval(positive_seconds("when", self.when))
            )
        except ConfigError as error:
            blame(f"schedule {validation.brief(self.name)}", error)
        object.__setattr__(self, "ticks", ticks)

    def _defaulting_to(self, tz: str) -> "Schedule":
        return replace(self, tz=tz) if isinstance(self.tz, _Unnamed) else self

    def _define(self, codec: Codec) -> Definition:
        """As the store takes it."""
        return Definition(self.ticks, prepare([self.call], codec)[0])

    def _zone(self) -> ZoneInfo:
        try:
            return ZoneInfo(str(self.tz))
        except (ZoneInfoNotFoundError, ValueError, OSError):
            if not available_timezones():
                raise ConfigError(
                    f"tz={self.tz!r} cannot be looked up, since this system has no time zone "
                    "database; install one with `pip install tzdata`"
                ) from None
            validation.refuse("tz", self.tz, 'give an IANA zone, such as "Europe/Helsinki"')
