"""What the store asks of a database."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from actors.model.errors import StoreAway
from actors.store.clock import Clock
from actors.store.sql.dialects import Dialect
from actors.store.sql.operation import Operation
from actors.store.transaction import Effects, Transaction
from actors.store.wakeups import Wakeups


class Work(Protocol):
    """All that one transaction does."""

    @property
    def repeatable(self) -> bool:
        """Whether committing it twice would do no harm."""

    def __call__(self, tx: Transaction) -> Operation[Any]: ...


class Committed(NamedTuple):
    result: Any
    effects: Effects


class InDoubt(StoreAway):
    """The connection was lost during the commit, which may or may not have happened."""

    in_doubt = True
    find_out: Callable[[float], Awaitable[Committed | None]]
    """Asks the database, with a timeout. None means that it has not happened, and never will."""


Transact = Callable[[Work, float], Committed]
"""Commits work with a timeout, and blocks until then."""


class LockWaits:
    """Which workers are being kept from writing. In most databases, none can be."""

    def note(self, worker_id: int) -> None:
        """Its heartbeat has just failed to get through."""

    def forget(self, worker_id: int) -> None:
        """It has got through, or is gone."""

    def has_waited_within(self, worker_id: int, seconds: float) -> bool:
        return False


class Driver(Protocol):
    dialect: Dialect
    clock: Clock
    lock_waits: LockWaits
    location: str
    """Where the database is, with no password."""
    identity: str
    """The same for two clients of one database, as far as can be told."""

    @property
    def commits(self) -> int:
        """How many write transactions it has committed."""

    async def transact(self, work: Work, *, write: bool, timeout: float) -> Committed:
        """Run `work` in one transaction. Raises `StoreError`, `Surprise` and what `work` raises.

        `timeout` bounds the server's silence, and not the whole time. If this is cancelled,
        nothing was written, unless the server had gone silent over the commit.
        """

    async def repeat_apart(self, step: Callable[[Transact], float]) -> None:
        """Call `step` until cancelled, resting for the seconds that it returns.

        The calls go on while the event loop is blocked.
        """

    async def build_indexes(self) -> None:
        """Build those that an upgrade has left for later, holding no writer up."""

    async def relay_wakeups(self, wakeups: Wakeups) -> None:
        """Notify `wakeups` of what other clients do, until cancelled."""
