"""What the actors tell each other. Messages are immutable, so no state is shared through them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.work import Claim
from actors.store.workers import AttemptId

# Between the scheduler and the rate limiter

SHORTEST_HOLD = 0.004
"""Waking for each token of a high rate would cost a transaction each."""


class Holds(NamedTuple):
    """Queues, tasks and keys that a claim found held, and the seconds until each may open."""

    seconds: Mapping[Scope, float]
    since: float
    """When that claim was sent. The next one needs as long to reach the database."""


class Allowance(NamedTuple):
    """What is not worth trying to claim for now."""

    held: frozenset[Scope] = frozenset()
    min_priority: int | None = None
    widened: bool = False  # Whether something has opened since the last one.


# From the scheduler to the dispatcher


class Start(NamedTuple):
    claims: Sequence[Claim]
    stopped: bool = False  # Then their handlers are not to run, and they are released at once.


class Stop(NamedTuple):
    """Cancel the attempts at these jobs."""

    claims: Sequence[Claim]


@dataclass(frozen=True)
class Interrupt:
    """Cancel every attempt, and start no more. The worker sends it to the scheduler first."""


Command = Start | Stop | Interrupt

# From the finalizer to the scheduler


class Finished(NamedTuple):
    """The finalizer is done with these jobs, which it had to see to by itself."""

    claims: Sequence[Claim]
    stored: bool  # If not, they stay `running` until the lease runs out.


# To the scheduler, from the worker, its maintenance and its handlers


@dataclass(frozen=True)
class StopClaiming:
    """Let the jobs in hand end, and then stop."""


class Cancelled(NamedTuple):
    """Every attempt, on any worker, that is now to stop."""

    attempts: frozenset[AttemptId]


class Superseded(NamedTuple):
    """The store no longer has these jobs under their tokens, so their attempts are to stop."""

    claims: Sequence[Claim]


class LeftBehind(NamedTuple):
    """The job's thread is stuck past its timeout. It needs no slot, but still counts for caps."""

    claim: Claim


@dataclass(frozen=True, eq=False)
class Awaiting:
    """A handler has begun to wait for another job's result, and lends it its slot."""

    lender: Claim
    job_id: int
    on_deadlock: Callable[[str], None]


class DoneAwaiting(NamedTuple):
    wait: Awaiting


Notice = StopClaiming | Interrupt | Cancelled | Superseded | LeftBehind | Awaiting | DoneAwaiting
