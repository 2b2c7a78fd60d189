"""The one policy for trying the store again."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from actors.backoff import full_jitter
from actors.model.errors import Contended, StoreAway, StoreError, StoreLost

T = TypeVar("T")

logger = logging.getLogger("actors")

CALLERS_PATIENCE = 30.0
"""How long a user's call goes on trying while the database is away or its rows are locked."""
_COMPLAIN_EVERY = 10.0


class Patience:
    """Tries again with growing, jittered waits of up to `longest_wait`, until `deadline`.

    One with no deadline is a worker's, and nobody would see an error that it did not log.
    """

    def __init__(
        self, deadline: float = math.inf, longest_wait: float = 0.5, *, complains: bool = False
    ) -> None:
        self.deadline = deadline
        self._longest_wait = longest_wait
        self._complains = complains
        self._complain_at = -math.inf

    def delay(self, failures: int) -> float:
        return full_jitter(failures, 0.005, self._longest_wait)

    async def back_off(self, error: StoreError, failures: int) -> None:
        """Wait before the next try, or raise the error if there is to be none."""
        if isinstance(error, StoreLost) or trio.current_time() >= self.deadline:
            raise error
        self.complain(error, failures)
        await trio.sleep(self.delay(failures))

    def complain(self, error: StoreError, failures: int) -> None:
        if not isinstance(error, StoreAway | Contended):  # It will not pass by itself.
            level, is_news = logging.ERROR, self._complains or self.deadline == math.inf
        else:  # A lock that is taken for a moment is no news.
            level = logging.WARNING
            is_news = self._complains and failures > (9 if isinstance(error, Contended) else 4)
        if is_news and trio.current_time() > self._complain_at:
            self._complain_at = trio.current_time() + _COMPLAIN_EVERY
            logger.log(level, "the worker keeps trying the store: %s", error)

    async def retry(self, call: Callable[[], Awaitable[T]], on: type[StoreError] = StoreError) -> T:
        """Repeat a call that is safe to repeat, for as long as it raises `on`."""
        failures = 0
        while True:
            try:
                return await call()
            except on as error:
                failures += 1
                await self.back_off(error, failures)
