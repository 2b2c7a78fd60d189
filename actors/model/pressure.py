"""Back-pressure: which priorities a loaded machine stops claiming."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class PressureSource:
    """A named reading from 0 (idle) to 1 (exhausted). `value()` must not block."""

    name: str
    value: Callable[[], float]


def min_priority(pressure: float) -> int | None:
    """The lowest priority that still starts: 0 from 0.7, then 1 from 0.8, rising to 10 at 1."""
    if pressure < 0.7:
        return None
    if pressure < 0.8:
        return 0
    return 1 + round((min(pressure, 1.0) - 0.8) * 45)
