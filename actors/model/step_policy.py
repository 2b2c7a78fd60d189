"""What a step may have in place of a plain name."""

from dataclasses import dataclass, field

from actors.model import validation
from actors.model.policy import Retry
from actors.model.validation import Checked, Duration, instance_of, option, optional


@dataclass(frozen=True)
class Step(Checked):
    """A step's name, with tries of its own or a time limit for each try.

    With `retry`, the handler sees only the last try's error, and the task's retries add none.
    """

    name: str = field(metadata={"check": validation.name})
    retry: Retry | None = option(None, optional(instance_of(Retry)))
    timeout: Duration | None = option(None, optional(validation.positive_seconds))

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"step {self.name!r} timed out after {self.timeout:g} s")
