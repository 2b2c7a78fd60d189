"""Which try of a step the calling code is part of."""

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


running_try: ContextVar[Try | None] = ContextVar("actors step", default=None)
