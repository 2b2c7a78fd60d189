"""Bridges to other systems. Each module but `batcher` needs an extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import actors


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into one that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; it comes with the {extra!r} extra. "
            f'In a clone of trio-actors, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None


def seconds(option: str, value: object, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        rule = "give seconds as a number, or a timedelta"
    elif not number >= 0 or (positive and not number):
        rule = f"it must be {'more than zero' if positive else 'zero or more'}"
    else:
        return float(number)
    raise actors.ConfigError(f"{option}={value!r} is not valid: {rule}")
