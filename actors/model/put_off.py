"""Lets a step that an integration takes, such as an agent's tool, wait for signals.

No step can wait. So one that comes to a receive ends there, the integration receives in its place,
and the function is called again as another step. It is then given the answers that it has had.
"""

from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple


class Receive(NamedTuple):
    names: list[str]
    timeout: float | None


class Answer(NamedTuple):
    names: list[str]
    signal: tuple[str, Any] | None
    """Its name and value, or None after a timeout."""


class PutOff(BaseException):
    """Unwinds a step's function that has to wait. Let it pass."""


class Call:
    """One call of the function."""

    def __init__(self, step: str, answers: Sequence[Answer], results: dict[str, Any]) -> None:
        self.step = step
        self.answers = deque(answers)
        """Those that it has yet to come to. Until then it only repeats itself."""
        self.results = results
        """Of the steps that it has taken itself, in this call and in earlier ones of this run."""
        self.wanted: Receive | None = None

    def receive(self, wanted: Receive) -> Answer:
        if self.answers:
            return self.answers.popleft()
        self.wanted = self.wanted or wanted
        raise PutOff


current_call: ContextVar[Call | None] = ContextVar("actors.put_off", default=None)
