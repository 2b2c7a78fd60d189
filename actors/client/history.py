"""The arguments of `history`."""

from datetime import timedelta

from actors.model import validation
from actors.store.history.periods import MINUTE, Range


def read_range(since: object, until: object, step: object) -> Range:
    seconds = None if step is None else validation.positive_seconds("step", step)
    if seconds and seconds % MINUTE:
        validation.refuse("step", step, "it must be whole minutes")
    end = None if until is None else _time("until", until)
    return Range(_time("since", since), end, int(seconds) if seconds else None)


def _time(option: str, value: object) -> float | timedelta:
    if isinstance(value, timedelta):
        return timedelta(seconds=validation.seconds(option, value))
    return validation.instant(option, value)
