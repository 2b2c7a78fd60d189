"""Handlers that run in threads, which can be asked to stop but not made to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import outcome
import trio

from actors.model.work import Claim

_SECONDS_BEFORE_JUMP = 1.0


class _Watch:
    """Stands in for a limiter, through which trio tells when a thread starts and ends.

    The dispatcher's bound is the only limit on threads.
    """

    def __init__(self) -> None:
        self.started = False
        self.ended = trio.Event()

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        self.started = True

    def release_on_behalf_of(self, borrower: object) -> None:
        self.ended.set()


class Threads:
    def __init__(self) -> None:
        self._waits: set[trio.CancelScope] = set()
        self._abandon_at = float("inf")
        self._running, self._threshold = 0, 0.0

    async def run(self, function: Callable[[], Any], claim: Claim) -> Any:
        """If cancelled, waits for the thread. One that then returns has still returned."""
        with self._holding_the_clock():
            ending = await self._run(function, claim)
        return ending.unwrap()

    @contextmanager
    def _holding_the_clock(self) -> Iterator[None]:
        """A test's autojumping clock would take the wait for a thread for idleness."""
        clock: Any = trio.lowlevel.current_clock()
        if not hasattr(clock, "autojump_threshold"):
            yield
            return
        if not self._running:
            self._threshold = clock.autojump_threshold
            clock.autojump_threshold = max(self._threshold, _SECONDS_BEFORE_JUMP)
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                clock.autojump_threshold = self._threshold

    async def _run(self, function: Callable[[], Any], claim: Claim) -> outcome.Outcome[Any]:
        watch: Any = _Watch()
        results: list[outcome.Outcome[Any]] = []
        try:
            await trio.to_thread.run_sync(
                lambda: results.append(outcome.capture(function)),
                abandon_on_cancel=True,
                limiter=watch,
            )
        except trio.Cancelled:
            if not watch.started:
                raise
            with trio.CancelScope(shield=True, deadline=self._abandon_at) as wait:
                self._waits.add(wait)
                await watch.ended.wait()
            self._waits.remove(wait)
            if not results:
                claim.abandoned = True
                raise
        return results[0]

    def abandon_after(self, seconds: float) -> None:
        self._abandon_at = trio.current_time() + seconds
        for wait in self._waits:
            wait.deadline = self._abandon_at
