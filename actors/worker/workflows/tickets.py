"""What passes between a run and the code that has asked it for an entry."""

from collections.abc import Sequence
from enum import Enum, auto

from actors.model.steps import StepKey, StepRow
from actors.model.work import NewJob
from actors.worker.workflows.branches.base import Branch
from actors.worker.workflows.setbacks import Setback
from actors.worker.workflows.waiters import Waiter


class Stage(Enum):
    ASKED = auto()  # It is looked up at the next calm.
    NEW = auto()  # It is begun once no stored outcome can be given.
    BEGINNING = auto()  # What led to it is being stored.
    RUNNING = auto()  # Its caller is in the step's function.
    OPEN = auto()  # A wait that is not over, or a step's backoff.
    BLOCKED = auto()  # It was cancelled on an earlier run, and waits for that again.
    ENDED = auto()  # Its outcome waits for its turn.
    CLOSED = auto()  # Its caller has been given that, or a refusal.


_NOT_PARKED = Stage.RUNNING, Stage.CLOSED


class Ticket:
    # Defaults stand on the class, since most tickets never change them.
    stage = Stage.ASKED
    branch: Branch
    seconds: float | None = None
    """From its beginning until it is due."""
    children: Sequence[NewJob] = ()
    has_turn = True
    """False for a step inside another, or after the job's cancel. Those are given at once."""
    handling: BaseException | None = None
    """The exception in whose `except` or `finally` it was asked for."""
    is_cancelled = False
    was_given = False
    """Whether an earlier run went on from its outcome, which no cancel can then take back."""
    is_stored = True
    """False while its outcome must be committed before it is given."""
    is_news = False
    """Whether its outcome is to be stored once it has been given."""
    signal_id: int | None = None
    setback: Setback | None = None
    refusal: BaseException | None = None

    def __init__(self, key: StepKey, row: StepRow, waiter: Waiter) -> None:
        self.key = key
        self.row = row
        self.waiter = waiter

    @property
    def is_parked(self) -> bool:
        return self.stage not in _NOT_PARKED
