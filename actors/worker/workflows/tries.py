"""Which try of a step the calling code is part of."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field

from actors.model.steps import StepRow


@dataclass(eq=False, slots=True)
class Try:
    """One call of a step's function."""

    attempt: object
    name: str
    nested: list[StepRow] = field(default_factory=list)
    """The steps that it has taken itself, whose names a later try may use again."""
    is_over: bool = False


running_try: ContextVar[Try | None] = ContextVar("actors step", default=None)

ending_lock = threading.RLock()
"""Held to end a try, and to emit in one: a thread that it has left behind may be doing that."""


def try_of(attempt: object) -> Try | None:
    within = running_try.get()
    return within if within and within.attempt is attempt else None
