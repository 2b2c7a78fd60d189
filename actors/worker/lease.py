"""This worker's lease, and the jobs that it holds under it."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from actors.backoff import full_jitter
from actors.model.errors import Contended, StoreError
from actors.model.work import Claim
from actors.store import workers
from actors.store.sql.dialects import Operation
from actors.store.store import Store

T = TypeVar("T")

logger = logging.getLogger("actors")

_COMPLAIN_EVERY = 10.0


class Lease:
    def __init__(self, store: Store, beat: float, timeout: float = 15.0) -> None:
        self.held: set[Claim] = set()  # From claim to finish.
        self._store = store
        self._timeout = timeout  # For a reply from the store, past which the connection is dropped.
        self._beat = beat
        self._complained_at = float("-inf")
        self.begin(0)

    def begin(self, worker_id: int) -> None:
        self.worker_id = worker_id
        self._token = workers.first_token(worker_id)

    def next_token(self) -> int:
        self._token += 1
        return self._token

    def call(
        self, operation: Callable[..., Operation[T]], *args: Any, write: bool = True
    ) -> Awaitable[T]:
        """Try the store once."""
        return self._store.try_once(operation, *args, write=write, timeout=self._timeout)

    async def back_off(self, error: StoreError, failures: int) -> None:
        """Wait before the store is tried again: never so long that the lease could run out."""
        if self._store.closed:
            raise error
        now = trio.current_time()
        # A lock that is taken for a moment is no news.
        lasting = failures > 8 or (failures > 3 and not isinstance(error, Contended))
        if lasting and now - self._complained_at > _COMPLAIN_EVERY:
            self._complained_at = now
            logger.warning("the worker keeps trying the store: %s", error)
        await trio.sleep(full_jitter(failures, 0.01, self._beat))

    async def insist(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call that is safe to repeat, until the store takes it."""
        failures = 0
        while True:
            try:
                return await call()
            except StoreError as error:
                failures += 1
                await self.back_off(error, failures)
