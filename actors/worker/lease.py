"""This worker's lease, and its way of calling the store under it."""

import math
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from actors.model.errors import StoreError, StoreLost
from actors.store import workers
from actors.store.calls import Call
from actors.store.commit_queue import Request
from actors.store.retry import Patience
from actors.store.sql.operation import Operation
from actors.store.store import Store
from actors.store.wakeups import Wakeup

T = TypeVar("T")

_SHORTEST_TIMEOUT, _LAST_TIMEOUT = 5.0, 1.0


class Lease:
    def __init__(self, store: Store, seconds: float, beat: float) -> None:
        self.store = store
        # It never waits so long between tries that the lease could run out.
        self.patience = Patience(longest_wait=beat, complains=True)
        self._seconds = seconds
        self.begin(0)

    def begin(self, worker_id: int, instance: str = "") -> None:
        self.identity = workers.Identity(worker_id, instance)
        self.is_kept = True
        """False while it cannot be renewed. The worker then claims nothing."""
        self.last_token = workers.starting_token(worker_id, self.store.clock.date())

    @property
    def worker_id(self) -> int:
        return self.identity.id

    async def take_out(self, register: Callable[[str], Awaitable[int]]) -> None:
        """Begin a new lease. `register` stores it under the name given, and returns its id."""
        presence, unused = self.store.driver.presence, os.urandom(6).hex()
        presence.begin(instance := unused)
        try:
            worker_id, unused = await register(instance), self.identity.instance
            self.begin(worker_id, instance)
        finally:
            presence.end(unused)

    def touch(self) -> bool:
        """Renew it with no transaction, where the database allows that. For any thread."""
        return self.store.driver.presence.touch(self.identity.instance)

    def let_go(self) -> None:
        """Call this unless threads run on. Their jobs are then rescued when the process ends."""
        self.store.driver.presence.end(self.identity.instance)

    def next_token(self) -> int:
        """Call this only once every earlier claim is in the worker's slots, or is given up."""
        self.last_token += 1
        return self.last_token

    def give_up_soon(self) -> None:
        """A worker that is leaving tries the store for one more lease, and no longer."""
        self.patience.deadline = min(self.patience.deadline, trio.current_time() + self._seconds)

    @property
    def has_given_up(self) -> bool:
        return trio.current_time() >= self.patience.deadline

    def request(
        self, operation: Callable[..., Operation[Any]], *args: Any, author: Wakeup | None = None
    ) -> Request:
        timeout = max(self._seconds, _SHORTEST_TIMEOUT)
        if self.patience.deadline < math.inf:
            timeout = min(timeout, max(self.patience.deadline - trio.current_time(), _LAST_TIMEOUT))
        return Request(Call(operation, args), self.patience, timeout, author)

    def call(
        self,
        operation: Callable[..., Operation[T]],
        *args: Any,
        write: bool = True,
        author: Wakeup | None = None,
    ) -> Awaitable[T]:
        """Try the store once."""
        return self.store.try_once(self.request(operation, *args, author=author), write=write)

    def retry(self, operation: Callable[..., Operation[T]], *args: Any) -> Awaitable[T]:
        """Repeat a write that is safe to repeat, until it is stored or the worker gives up."""
        return self.patience.retry(lambda: self.call(operation, *args))

    async def back_off(self, error: StoreError, failures: int) -> None:
        """Wait before the next try. This raises only an error that nothing can outlast."""
        if isinstance(error, StoreLost) or not self.has_given_up:
            await self.patience.back_off(error, failures)
        else:
            await trio.lowlevel.checkpoint()
