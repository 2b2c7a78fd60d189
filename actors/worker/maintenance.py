"""Small loops that every worker runs. Each is safe beside its twins, so there is no leader."""

import functools
import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import Contended
from actors.model.outages import OutageTracker
from actors.model.validation import printable
from actors.model.work import Claim, NewJob
from actors.store import limits, workers
from actors.store.jobs import progress, prune, timers
from actors.store.sql.dialects import Operation
from actors.store.store import Store
from actors.store.wakeups import Topic
from actors.tasks.schedule import Schedule
from actors.worker.handlers.context import WorkerContext
from actors.worker.lease import Lease
from actors.worker.settings import Settings

T = TypeVar("T")

logger = logging.getLogger("actors")

_POLL_SECONDS = 1.0
_PACE_SECONDS = 0.05
_CANCEL_SECONDS = 0.005
_PROGRESS_SECONDS = 0.2
_TIDY_SECONDS = 5.0
_LONGEST_SEARCH = 0.05  # Of one page of jobs to prune. Any more was a stall or an outage.
_SHORTEST_STALL = 0.5
# Long enough for any reply under load; a lease that is shorter cannot be kept anyway.
_SHORTEST_TIMEOUT = 2.0


@dataclass
class Maintenance:
    store: Store
    lease: Lease
    settings: Settings
    stop_attempts: Callable[[Iterable[Claim]], None]
    # Chores take turns on one connection. Heartbeats and rescues wait for none of them.
    _turn: trio.Lock = field(default_factory=trio.Lock)

    def __post_init__(self) -> None:
        self._pulse = OutageTracker(self.settings.beat)

    async def _read(self, operation: Callable[..., Operation[T]], *args: Any) -> T:
        return await self.lease.insist(lambda: self._try(operation, *args, write=False))

    async def _write(self, operation: Callable[..., Operation[T]], *args: Any) -> T:
        return await self.lease.insist(lambda: self._try(operation, *args, write=True))

    async def _unless_locked(self, call: Callable[[], Awaitable[T]]) -> T | None:
        """Leave work for the next round if another transaction has its rows, and go on."""

        async def attempt() -> T | None:
            with suppress(Contended):
                return await call()
            return None

        return await self.lease.insist(attempt)

    async def _try(self, operation: Callable[..., Operation[T]], *args: Any, write: bool) -> T:
        async with self._turn:
            return await self.lease.call(operation, *args, write=write)

    @enable_ki_protection
    async def heartbeat(
        self, report: Callable[[], dict[str, Any]], register: Callable[[], Awaitable[int]]
    ) -> None:
        lease, beat = self.settings.lease, self.settings.beat
        timeout = max(lease / 3, _SHORTEST_TIMEOUT)
        while True:
            renewed = await self.lease.insist(
                lambda: self.store.try_once(
                    workers.renew, self.lease.worker_id, report(), timeout=timeout
                )
            )
            self._pulse.beat(trio.current_time())
            if not renewed:
                logger.warning(
                    "the lease ran out, and other workers took %d jobs", len(self.lease.held)
                )
                self.stop_attempts(self.lease.held)
                self.lease.begin(await self.lease.insist(register))
                self.store.wakeups.ring([Topic.READY])
            await trio.sleep(self.store.every(beat))

    @enable_ki_protection
    async def report_stalls(self) -> None:
        """This only ever sleeps, so it is late for no other reason than a stall."""
        lease = self.settings.lease
        while True:
            due = trio.current_time() + self.store.every(min(self.settings.beat, _POLL_SECONDS))
            await trio.sleep_until(due)
            if (stall := trio.current_time() - due) > max(lease / 3, _SHORTEST_STALL):
                logger.warning(
                    "the event loop stalled for %.1f s, against a lease of %g s; "
                    "a handler that blocks should be a plain def, which runs in a thread",
                    stall,
                    lease,
                )

    @enable_ki_protection
    async def rescue(self) -> None:
        while True:
            await trio.sleep(self.store.every(self.settings.beat))
            for silent in (await self._read(workers.find_silent)).items():
                if lost := await self._unless_locked(functools.partial(self._rescue, *silent)):
                    name, jobs = lost
                    logger.warning("worker %s went silent; rescued %d jobs", printable(name), jobs)

    async def _rescue(self, worker_id: int, lease: float) -> tuple[str, int] | None:
        # Asked afresh at each try, since the store may go away in between.
        healthy_for = self._pulse.unbroken_for(lease, trio.current_time())
        return await self.lease.call(workers.rescue, worker_id, healthy_for)

    @enable_ki_protection
    async def deliver_cancels(self) -> None:
        with self.store.wakeups.listen(Topic.CANCEL) as wakeup:
            while True:
                # A claim may be on its way to `held`, so a wakeup counts even if that is empty.
                if await wakeup.wait(self.store.every(_POLL_SECONDS)) or self.lease.held:
                    await self.store.pace(_CANCEL_SECONDS)
                    if cancelled := await self._read(workers.find_cancelled):
                        held = self.lease.held
                        self.stop_attempts(c for c in held if (c.id, c.origin.token) in cancelled)
                    await self.store.pace(_PACE_SECONDS)

    @enable_ki_protection
    async def fire_timers(self) -> None:
        with self.store.wakeups.listen(Topic.TIMER) as wakeup:
            while True:
                wakeup.heard()
                waits = await self._read(timers.time_to_next)
                done = [
                    await self._unless_locked(functools.partial(self._try, chore, write=True))
                    for chore, wait in zip(timers.CHORES, waits, strict=True)
                    if wait <= 0
                ]
                if any(done):
                    continue
                # Rounding can leave a wait too short to move the clock.
                wait = min(max(each, 1e-6) if each > 0 else _PACE_SECONDS for each in waits)
                due = trio.current_time() + min(wait, self.store.every(_POLL_SECONDS))
                await self.store.pace(min(max(wait, 0.002), _PACE_SECONDS))
                await wakeup.wait(due - trio.current_time())

    @enable_ki_protection
    async def tick(self, schedule: Schedule, job: NewJob) -> None:
        while True:
            wait = await self._write(timers.tick, schedule.name, schedule.ticks, job)
            # The store's clock may be set, or another worker may change the schedule.
            await trio.sleep(min(max(wait, 1e-6), self.store.every(30.0)))

    @enable_ki_protection
    async def store_progress(self, around: WorkerContext) -> None:
        while True:
            await around.reported.wait(math.inf)
            jobs = [around.reporting.pop() for _ in range(len(around.reporting))]
            # The outcome of an attempt that has returned carries its last report.
            if reports := [
                (j._claim, j._progress) for j in jobs if j._progress and not j._returned
            ]:
                await self._write(progress.store, reports)
            await trio.sleep(_PROGRESS_SECONDS)

    @enable_ki_protection
    async def prune(self) -> None:
        retention = self.settings.retention
        assert isinstance(retention.min_age, timedelta)
        min_age = retention.min_age.total_seconds()
        while True:
            sweep: prune.Sweep | None = prune.Sweep()
            searching = 0.0
            while sweep:
                started = trio.current_time()
                doomed = await self._read(prune.find_prunable, sweep, retention.keep, min_age)
                if doomed.resume and not doomed.jobs:
                    searching += min(trio.current_time() - started, _LONGEST_SEARCH)
                for batch in prune.batches(doomed):
                    await self._write(prune.delete, batch)
                sweep = doomed.resume
            # Passing over many old jobs that must stay takes a small share of the time at most.
            await trio.sleep(max(min(max(min_age / 10, 0.5), self._longest_rest), 50 * searching))

    @property
    def _longest_rest(self) -> float:
        return 3600.0 if self.store.solitary else 60.0

    @enable_ki_protection
    async def tidy(self) -> None:
        while True:
            await trio.sleep(self._longest_rest if self.store.solitary else _TIDY_SECONDS)
            while await self._read(limits.any_idle) and await self._write(limits.forget_idle, 2000):
                pass
            if await self._read(prune.counts_need_tidying):
                await self._write(prune.tidy_counts)
