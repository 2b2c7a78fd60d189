"""How the loops of maintenance use the store: one at a time, and patiently."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import trio

from actors.model.errors import Contended
from actors.store.retry import Patience
from actors.store.sql.operation import Operation
from actors.worker.lease import Lease
from actors.worker.settings import Settings

T = TypeVar("T")

_LONGEST_REST = 3600.0


class Chores:
    def __init__(self, lease: Lease, settings: Settings) -> None:
        self.lease = lease
        self.settings = settings
        self.store = lease.store
        self.clock = lease.store.clock
        self.patience = Patience(longest_wait=settings.beat)
        # Chores take turns on one connection. Rescues wait for none of them.
        self._turn = trio.Lock()

    async def call(self, operation: Callable[..., Operation[T]], *args: Any, write: bool) -> T:
        async with self._turn:
            return await self.lease.call(operation, *args, write=write)

    async def read(self, operation: Callable[..., Operation[T]], *args: Any) -> T:
        return await self.patience.retry(lambda: self.call(operation, *args, write=False))

    async def write(self, operation: Callable[..., Operation[T]], *args: Any) -> T:
        return await self.patience.retry(lambda: self.call(operation, *args, write=True))

    async def write_at_once(self, operation: Callable[..., Operation[T]], *args: Any) -> T:
        """Without waiting for a turn."""
        return await self.patience.retry(lambda: self.lease.call(operation, *args))

    async def unless_locked(self, call: Callable[..., Awaitable[T]], *args: Any) -> T | None:
        """Leave work for the next round if another transaction has its rows, and go on."""

        async def try_once() -> T | None:
            with suppress(Contended):
                return await call(*args)
            return None

        return await self.patience.retry(try_once)

    def rest(self, seconds: float) -> float:
        """For chores that have to be done now and then, even where nothing polls."""
        return min(self.clock.poll_interval(seconds), _LONGEST_REST)
