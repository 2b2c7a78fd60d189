"""What a handler raises to steer its own job."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from actors.backoff import parse_retry_after
from actors.model import validation
from actors.model.limit import Limit
from actors.model.validation import Duration
from actors.tasks.prepare import not_a_call
from actors.tasks.task import Call


class RetryAfter(Exception):
    """A failure whose retry waits at least `value`: a duration, an instant, or a header's text.

    `pause` holds the whole task, this key of it, or all who share a limit, on all workers.
    """

    # Defaults for a subclass that does not call this __init__.
    value: Duration | datetime | str | None = None
    pause: Literal["task", "key"] | Limit | None = None

    def __init__(
        self,
        value: Duration | datetime | str | None,
        pause: Literal["task", "key"] | Limit | None = None,
    ) -> None:
        if pause not in (None, "task", "key") and not isinstance(pause, Limit):
            validation.refuse("pause", pause, 'it must be "task", "key", an actors.Limit or None')
        super().__init__(value)
        self.value = value
        self.pause = pause

    def seconds(self, now: datetime | None = None) -> float | None:
        """The wait that was asked for, or None if it is unreadable."""
        value = self.value
        if isinstance(value, datetime) and value.utcoffset() is not None:
            value = max(value - (now or datetime.now(UTC)), timedelta())
        value = value.total_seconds() if isinstance(value, timedelta) else value
        return parse_retry_after(str(value), now)


class Snooze(Exception):
    """Run this job again after `duration`. No attempt is spent."""

    seconds = 0.0

    def __init__(self, duration: Duration) -> None:
        super().__init__(duration)
        self.seconds = validation.seconds("duration", duration)


class Restart(BaseException):
    """Go on as this call of the same task, with an empty history and new idempotency keys.

    It is no failure, so `except Exception` lets it pass.
    """

    def __init__(self, call: Call[Any]) -> None:
        if not isinstance(call, Call):
            raise not_a_call("Restart", call)
        super().__init__(call)
        self.call = call


class GiveUp(Exception):
    """Make this job dead at once, for this reason."""
