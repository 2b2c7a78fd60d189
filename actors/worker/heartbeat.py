"""The heartbeat keeps the worker's lease, whatever its handlers do to the event loop.

It beats in a thread of its own, with one transaction that waits for nothing but the database. All
that it takes from the event loop is the latest report, which also shows that the loop still turns.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import StoreError, StoreLost
from actors.model.outages import OutageTracker
from actors.store import workers
from actors.store.batch import Batch, Call
from actors.store.drivers.driver import Transact
from actors.store.wakeups import Wakeup
from actors.worker.lease import Lease
from actors.worker.settings import Settings

logger = logging.getLogger("actors")

LONGEST_STALL = 600.0
"""A loop that makes no turn for this long is taken for dead, and gives its jobs up."""
_SHORTEST_STALL = 0.5  # That is worth a warning.
# Long enough for any reply under load; a lease that is shorter cannot be kept anyway.
_SHORTEST_TIMEOUT = 2.0


class _Report(NamedTuple):
    figures: Mapping[str, Any]
    made_at: float


class Heartbeat:
    def __init__(
        self, lease: Lease, settings: Settings, make_report: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.outages = OutageTracker(settings.beat)
        self._lease = lease
        self._settings = settings
        self._make_report = make_report
        self._clock = lease.store.clock
        self._token = trio.lowlevel.current_trio_token()
        self._report = _Report(make_report(), self._clock.now())
        self._failures = 0
        self._lost_worker_id = 0
        self._lease_lost = Wakeup()

    @enable_ki_protection
    async def keep_beating(self) -> None:
        await self._lease.store.driver.repeat_apart(self._beat)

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

    def _beat(self, transact: Transact) -> float:
        """Runs in the heartbeat's thread. Returns the seconds until the next."""
        report, worker_id = self._report, self._lease.worker_id
        rest = self._clock.poll_interval(self._settings.beat)
        if self._clock.now() - report.made_at > LONGEST_STALL:
            return rest
        renew = Batch([Call(workers.renew, (worker_id, report.figures))])
        try:
            [renewal] = transact(renew, max(self._settings.lease / 3, _SHORTEST_TIMEOUT)).result
        except StoreLost:
            raise
        except StoreError as error:
            self._failures += 1
            self._token.run_sync_soon(self._lease.patience.complain, error, self._failures)
            return self._lease.patience.delay(self._failures)
        self._failures = 0
        renewal.check_schema()
        self._token.run_sync_soon(self._note_beat, self._clock.now(), worker_id, renewal.has_lease)
        return rest

    def _note_beat(self, at: float, worker_id: int, has_lease: bool) -> None:
        self.outages.beat(at)
        if not has_lease:
            self._lost_worker_id = worker_id
            self._lease_lost.notify()
