"""A job's stream: what handlers add to it, and what readers get."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

T_co = TypeVar("T_co", covariant=True)

MOST_BYTES = 32 * 2**20
"""A stream keeps at least this much of its end."""
BYTES_PER_ITEM = 100
"""Counted beside each item's JSON, so that the bound on bytes also bounds the rows."""
OUTSIDE = ""
"""In place of a step's name, for what a handler emits outside any step."""


@dataclass(frozen=True)
class StreamItem(Generic[T_co]):
    """A value that a job emitted, or else a mark that takes earlier ones back."""

    number: int
    """Counts the job's items from 1, across its attempts."""
    value: T_co
    """None in a mark."""
    step: str | None
    resets_from: int | None
    """In a mark: drop the items of the same `step` that have this number or a later one."""


class Change(Enum):
    EMIT = auto()
    STEP_FAILED = auto()  # The try came to nothing.
    ENTRY_BEGUN = auto()  # So the job is a workflow, and later runs will come as far again.
    RETURNED = auto()  # So the handler has emitted all that it is going to.
    BEGUN_AGAIN = auto()  # Middleware has called the handler once more.


class StreamChange(NamedTuple):
    kind: Change
    step: str = OUTSIDE
    value: str = ""  # As JSON.
    turn: int = 0  # How many values the run has emitted outside steps, this one included.

    def size(self) -> int:
        return len(self.value) + BYTES_PER_ITEM


class StreamChanges(NamedTuple):
    """The latest changes that one attempt has made. The store may have the first ones already."""

    after: int
    """How many it made before these."""
    changes: Sequence[StreamChange]
    succeeded: Collection[str] = ()
    """The steps, or `OUTSIDE`, whose results are stored in the same transaction."""
