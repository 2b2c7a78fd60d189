"""The heartbeat keeps the worker's lease, whatever its handlers do to the event loop.

It beats in a thread of its own, with one transaction that waits for nothing but the database. All
that it takes from the event loop is the latest report, which also shows that the loop still turns.
A beat's reply says whether the worker is to drain, so even one whose loop is blocked hears that.

On SQLite a beat first touches the worker's file, which renews the lease by itself. So an idle
worker commits nothing, and one that others keep from the write lock loses nothing. On PostgreSQL
the thread has a connection of its own. While it cannot get one, the event loop beats in its place.
"""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import StoreError, StoreLost
from actors.model.outages import OutageTracker
from actors.store import workers
from actors.store.calls import Call, Calls
from actors.store.concurrency import unwrapped_nursery
from actors.store.drivers.driver import Transact
from actors.store.wakeups import Topic, Wakeup
from actors.store.workers import Identity, Renewal
from actors.worker.drain import Drain
from actors.worker.lease import Lease
from actors.worker.pulses import Pulses
from actors.worker.settings import Settings

logger = logging.getLogger("actors")

LONGEST_STALL = 600.0
"""A loop that makes no turn for this long is taken for dead, and gives its jobs up."""
_SHORTEST_STALL = 0.5  # That is worth a warning.
# Long enough for any reply under load; a lease that is shorter cannot be kept anyway.
_SHORTEST_TIMEOUT = 2.0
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
        self._beaten_at = self._beaten_apart_at = self._clock.now()
        self._failures = 0
        self._lost: Identity | None = None
        self._lease_lost = Wakeup()

    @property
    def is_heard(self) -> bool:
        """Whether its beats reach the database. One that is only late has not failed."""
        has_failed = self._failures and self._clock.now() - self._beaten_at > _SHORTEST_OUTAGE
        return self._loop_turns() and not has_failed

    @enable_ki_protection
    async def keep_beating(self) -> None:
        pulses = Pulses(self._lease, self._settings, self._timeout, self._needs_pulses)
        async with unwrapped_nursery() as nursery:
            nursery.start_soon(pulses.stand_by)
            nursery.start_soon(self._beat_in_its_place)
            await self._lease.store.driver.repeat_apart(self._beat)

    async def _beat_now(self) -> bool:
        """An extra beat, from the event loop. Returns whether it got through."""
        self._report = _Report(self._make_report(), began := self._clock.now())
        worker = self._lease.identity
        self._lease.touch()
        try:
            renewal = await self._lease.call(workers.renew, worker, self._figures())
        except StoreError:
            return False
        self._take_renewal(renewal, worker, began)
        return True

    @enable_ki_protection
    async def _beat_in_its_place(self) -> None:
        while True:
            await trio.sleep(self._clock.poll_interval(self._settings.beat))
            is_needed = self._is_late() and not self._lease.touch()
            if is_needed and not await self._beat_now() and self._is_late():
                self._lease.is_kept = False

    @enable_ki_protection
    async def beat_on_request(self, request: Wakeup) -> None:
        """For news that others should not have to wait for."""
        # In a test nothing polls, and so no beat would bring a request to drain.
        polls = self._clock.poll_interval(self._settings.beat) < math.inf
        with nullcontext() if polls else self._lease.store.wakeups.listen(Topic.DRAIN, request):
            while await request.wait():
                await self._beat_now()

    async def wait_until_lease_is_lost(self) -> None:
        while self._lost != self._lease.identity:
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

    def _is_late(self) -> bool:
        return self._clock.now() - self._beaten_apart_at > 1.5 * self._settings.beat

    def _needs_pulses(self) -> bool:
        return self._is_late() and self._loop_turns()

    def _loop_turns(self) -> bool:
        return self._clock.now() - self._report.made_at <= LONGEST_STALL

    def _figures(self) -> Mapping[str, Any]:
        drain = self._drain
        return {**self._report.figures, "draining": drain.has_begun, "stopping": drain.is_stop}

    def _beat(self, transact: Transact) -> float:
        """Runs in the heartbeat's thread. Returns the seconds until the next."""
        figures, worker = self._figures(), self._lease.identity
        rest = self._clock.poll_interval(self._settings.beat)
        began = self._clock.now()
        if not self._loop_turns():
            self._drain.replace(f"its event loop has been blocked for {LONGEST_STALL:g} s")
            return rest
        # Readers from outside see only the row, and judge a worker's running jobs by it.
        only_with_news = self._lease.touch() and not figures.get("running")
        renew = Calls([Call(workers.renew, (worker, figures, only_with_news))])
        try:
            [renewal] = transact(renew, self._timeout).result
        except StoreLost:
            raise
        except StoreError as error:
            self._failures += 1
            self._token.run_sync_soon(self._lease.patience.complain, error, self._failures)
            return self._lease.patience.delay(self._failures)
        self._failures, self._beaten_apart_at = 0, began
        is_to_report_drain = self._take_renewal(renewal, worker, began)
        return 0 if is_to_report_drain else rest

    def _take_renewal(self, renewal: Renewal, worker: Identity, began: float) -> bool:
        """For any thread. Returns whether it brought a new request to drain."""
        self._beaten_at = began  # The renewal may be far older than the news of it.
        renewal.check_schema()
        self._token.run_sync_soon(self._note_beat, self._clock.now(), worker, renewal.has_lease)
        return renewal.is_to_drain and self._drain.on_request()

    def _note_beat(self, at: float, worker: Identity, has_lease: bool) -> None:
        self.outages.beat(at)
        if worker != self._lease.identity:
            return
        was_kept, self._lease.is_kept = self._lease.is_kept, has_lease
        if not has_lease:
            self._lost = worker
            self._lease_lost.notify()
        elif not was_kept:
            self._lease.store.wakeups.notify([Topic.READY])
