"""What the store asks of a database."""

from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

from actors.store.sql.dialects import Dialect, Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic, Wakeups

T = TypeVar("T")
Work = Callable[[Transaction], Operation[T]]


class Driver(Protocol):
    dialect: Dialect
    location: str
    """Where the database is, with no password."""
    commits: int

    async def transact(self, work: Work[T], *, write: bool, timeout: float) -> T:
        """Run `work` in one transaction, once. Raises only `StoreError` and what `work` raises.

        `timeout` bounds the wait for any one reply. The caller shields this from cancellation.
        """

    def announce(self, topics: Collection[Topic]) -> None:
        """Tell other processes, soon and at best effort."""

    async def relay_wakeups(self, wakeups: Wakeups) -> None:
        """Ring `wakeups` for what other processes do, until cancelled."""
