"""What the rate limiter and the scheduler tell each other."""

from typing import NamedTuple

from actors.model.limiter import Scope

Holds = dict[Scope, float]
"""Scopes that a claim found held, and the seconds until each may open."""


class Allowance(NamedTuple):
    """What is not worth trying to claim for now."""

    held: frozenset[Scope] = frozenset()
    min_priority: int | None = None
    widened: bool = False  # Whether something has opened since the last one.
