"""What the store asks of a database."""

from collections.abc import Awaitable, Callable, Collection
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


class Presence:
    """Shows that a worker is alive, with no transaction. Most databases have no way to."""

    def begin(self, instance: str) -> None:
        """Before the worker registers under this name."""

    def touch(self, instance: str) -> bool:
        """Whether it has been shown, as of now. Any thread may call this."""
        return False

    def end(self, instance: str) -> None:
        """No job runs under this name any more."""

    def sweep(self, registered: Collection[str]) -> None:
        """Clear away what dead workers have left, but for these."""


class Driver(Protocol):
    dialect: Dialect
    clock: Clock
    presence: Presence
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
