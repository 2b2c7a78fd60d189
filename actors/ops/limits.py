"""Limits in words."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import actors


class LimitRef(NamedTuple):
    """What an override is set on: a named limit, a queue or a task, and perhaps one key."""

    limit: str | None = None
    queue: str | None = None
    task: str | None = None
    key: str | None = None

    @classmethod
    def of(cls, info: actors.LimitInfo | actors.Hold) -> "LimitRef":
        return cls(info.limit, info.queue, info.task, info.key)

    @property
    def is_valid(self) -> bool:
        return [self.limit, self.queue, self.task].count(None) == 2

    @property
    def arguments(self) -> dict[str, Any]:
        """For `set_limit` and `reset_limit`."""
        return {name: part for name, part in self._asdict().items() if part is not None}

    def __str__(self) -> str:
        return ", ".join(f"{name} {part!r}" for name, part in self.arguments.items())


def bounds(values: actors.LimitInfo | actors.LimitValues | None) -> str:
    """As in "rate 10/s, cap 5". An override that lifts one has "rate none" or "cap none"."""
    if values is None:
        return ""
    parts = [f"rate {values.rate}"] if values.rate else []
    if (cap := values.max_concurrent) is not None:
        parts.append(f"cap {cap:,}" if cap else "cap none")
    return ", ".join(parts)


def in_force(target: LimitRef, limits: Iterable[actors.LimitInfo]) -> str:
    """One sentence on what limits `target` now."""
    by_target: dict[LimitRef, list[actors.LimitInfo]] = {}
    for info in limits:
        by_target.setdefault(LimitRef.of(info), []).append(info)
    for_all_keys = [x for x in by_target.get(target._replace(key=None), ()) if x.per_key]
    parts = [
        f"{bounds(info)} for each key" if info.per_key else bounds(info)
        for info in by_target.get(target, for_all_keys)
        if bounds(info)
    ]
    return f"Now in force for {target}: {'; '.join(parts) or 'no rate or cap of its own'}."


def fullest_use(info: actors.LimitInfo) -> tuple[int, float] | None:
    """What is used, and the most, of its cap or its rate. A bound for each key says nothing."""
    pairs = [(info.in_use, info.max_concurrent), (info.rate_used, info.rate_count)]
    shares = [(used, most) for used, most in pairs if used is not None and most]
    return None if info.per_key else max(shares, key=lambda x: x[0] / x[1], default=None)
