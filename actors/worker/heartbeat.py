"""The heartbeat keeps the worker's lease, whatever its handlers do to the event loop.

It beats in a thread of its own, with one transaction that waits for nothing but the database. All
that it takes from the event loop is the latest report, which also shows that the loop still turns.
A beat's reply says whether the worker is to drain, so even one whose loop is blocked hears that.

A crowd of handlers' threads can starve even that thread. So as one gathers, and before it can begin
to compute, the heartbeat starts a `Pacemaker`, which steps in whenever a beat is late.
"""

import logging
import math
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import StoreAway, StoreError, StoreLost
from actors.model.outages import OutageTracker
from actors.store import workers
from actors.store.batch import Batch, Call
from actors.store.drivers.driver import Transact
from actors.store.pacemaker import Pacemaker, Reachable
from actors.store.wakeups import Topic, Wakeup
from actors.worker.drain import Drain
from actors.worker.handlers import thread_pool
from actors.worker.lease import Lease
from actors.worker.settings import Settings

logger = logging.getLogger("actors")

LONGEST_STALL = 600.0
"""A loop that makes no turn for this long is taken for dead, and gives its jobs up."""
_SHORTEST_STALL = 0.5  # That is worth a warning.
# Long enough for any reply under load; a lease that is shorter cannot be kept anyway.
_SHORTEST_TIMEOUT = 2.0
# A beat may need this many turns at the GIL, and each may come after one of every other thread's.
_TURNS_PER_BEAT = 60
_SMALLEST_CROWD = 8
# Beats that fail for less long have only met a lock, or a connection that was dropped.
_SHORTEST_OUTAGE = 2.0


class _Report(NamedTuple):
    figures: Mapping[str, Any]
    made_at: float


class Heartbeat:
    def __init__(
        self,
        lease: Lease,
        settings: Settings,
        make_report: Callable[[], Mapping[str, Any]],
        drain: Drain,
    ) -> None:
        self.outages = OutageTracker(settings.beat)
        self._lease = lease
        self._settings = settings
        self._make_report = make_report
        self._drain = drain
        self._clock = lease.store.clock
        self._token = trio.lowlevel.current_trio_token()
        self._report = _Report(make_report(), self._clock.now())
        self._timeout = max(settings.lease / 3, _SHORTEST_TIMEOUT)
        self._beaten_at = self._clock.now()
        self._failures = 0
        self._lost_worker_id = 0
        self._lease_lost = Wakeup()

    @property
    def is_heard(self) -> bool:
        """Whether its beats reach the database. One that is only late has not failed."""
        has_failed = self._failures and self._clock.now() - self._beaten_at > _SHORTEST_OUTAGE
        return self._loop_turns() and not has_failed

    @enable_ki_protection
    async def keep_beating(self) -> None:
        driver = self._lease.store.driver
        async with (
            self._pacemaker_at_hand(driver) if isinstance(driver, Reachable) else nullcontext()
        ):
            try:
                await driver.repeat_apart(self._beat)
            finally:
                driver.lock_waits.forget(self._lease.worker_id)

    async def beat_now(self) -> None:
        """An extra beat, from the event loop. If it fails, the next usual one makes up for it."""
        self._report = _Report(self._make_report(), self._clock.now())
        with suppress(StoreError):
            renewal = await self._lease.call(workers.renew, self._lease.worker_id, self._figures())
            if renewal.is_to_drain:
                self._drain.on_request()

    @enable_ki_protection
    async def hear_drains_in_test_mode(self) -> None:
        """There nothing polls, and so no beat would bring the request."""
        if self._clock.poll_interval(self._settings.beat) == math.inf:
            with self._lease.store.wakeups.listen(Topic.DRAIN) as wakeup:
                while await wakeup.wait():
                    await self.beat_now()

    async def wait_until_lease_is_lost(self) -> None:
        while self._lost_worker_id != self._lease.worker_id:
            await self._lease_lost.wait()

    @enable_ki_protection
    async def keep_reporting(self) -> None:
        """This only ever sleeps, so it is late for no other reason than a stall."""
        while True:
            due = trio.current_time() + self._clock.poll_interval(self._settings.beat / 2)
            await trio.sleep_until(due)
            self._report = _Report(self._make_report(), self._clock.now())
            if (stall := trio.current_time() - due) > max(
                self._settings.lease / 3, _SHORTEST_STALL
            ):
                logger.warning(
                    "the event loop stalled for %.1f s, and every async job with it; "
                    "a handler that blocks should be a plain def, which runs in a thread",
                    stall,
                )

    @asynccontextmanager
    @enable_ki_protection
    async def _pacemaker_at_hand(self, driver: Reachable) -> AsyncIterator[None]:
        pacemaker = Pacemaker(driver, self._settings.beat, self._timeout, self._worker_if_late)
        starving = self._settings.lease / (_TURNS_PER_BEAT * sys.getswitchinterval())

        def start_if_crowded() -> None:
            if thread_pool.count_threads() >= max(starving, _SMALLEST_CROWD):
                pacemaker.start()

        thread_pool.growth_listeners.add(start_if_crowded)
        try:
            start_if_crowded()
            yield
        finally:
            thread_pool.growth_listeners.remove(start_if_crowded)
            if pacemaker.was_started:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(pacemaker.stop, limiter=trio.CapacityLimiter(1))
            else:
                pacemaker.stop()

    def _worker_if_late(self) -> int | None:
        """Runs in the pacemaker's threads."""
        is_late = self._clock.now() - self._beaten_at > 1.5 * self._settings.beat
        return self._lease.worker_id if is_late and self._loop_turns() else None

    def _loop_turns(self) -> bool:
        return self._clock.now() - self._report.made_at <= LONGEST_STALL

    def _figures(self) -> Mapping[str, Any]:
        return {**self._report.figures, "draining": self._drain.has_begun}

    def _beat(self, transact: Transact) -> float:
        """Runs in the heartbeat's thread. Returns the seconds until the next."""
        figures, worker_id = self._figures(), self._lease.worker_id
        rest = self._clock.poll_interval(self._settings.beat)
        began = self._clock.now()
        if not self._loop_turns():
            return rest
        lock_waits = self._lease.store.driver.lock_waits
        renew = Batch([Call(workers.renew, (worker_id, figures))])
        try:
            [renewal] = transact(renew, self._timeout).result
        except StoreLost:
            raise
        except StoreError as error:
            self._failures += 1
            if isinstance(error, StoreAway):
                lock_waits.note(worker_id)
            self._token.run_sync_soon(self._lease.patience.complain, error, self._failures)
            return self._lease.patience.delay(self._failures)
        if self._failures:
            lock_waits.forget(worker_id)
        # The renewal may be far older than the news of it.
        self._failures, self._beaten_at = 0, began
        renewal.check_schema()
        self._token.run_sync_soon(self._note_beat, self._clock.now(), worker_id, renewal.has_lease)
        if renewal.is_to_drain and self._drain.on_request():
            return 0  # To report it at once.
        return rest

    def _note_beat(self, at: float, worker_id: int, has_lease: bool) -> None:
        self.outages.beat(at)
        if not has_lease:
            self._lost_worker_id = worker_id
            self._lease_lost.notify()
