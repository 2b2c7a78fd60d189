"""This worker's lease, and its way of calling the store under it."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from actors.model.errors import StoreError, StoreLost
from actors.store import workers
from actors.store.batch import Call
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

    def begin(self, worker_id: int) -> None:
        self.worker_id = worker_id
        self._token = workers.first_token(worker_id)

    def next_token(self) -> int:
        self._token += 1
        return self._token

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
