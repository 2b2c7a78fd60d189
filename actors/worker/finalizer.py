"""The finalizer gathers outcomes into batches, and keeps each until the store has it.

A batch is whatever arrived while the last one was being stored, so there is no timer. The scheduler
gets the first try at it, in the transaction that claims the jobs' successors. If that fails, the
finalizer tries by itself, in such a way that one job in trouble holds up no other. It also stores
a large batch by itself where a server can work on that and on the scheduler's next claim at once.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from actors.model import history
from actors.model.errors import Contended, Rejected, StoreAway, StoreError, StoreLost
from actors.model.work import BATCH_BYTES, Ending, Outcome, one_for_each_job
from actors.store.finish import finish
from actors.store.sql.operation import count_fitting
from actors.worker.lease import Lease
from actors.worker.messages import Finished
from actors.worker.stats import Stats

# Jobs that are stored together have successors that start together, and all those slots stand empty
# during each commit. For jobs shorter than this that is a real loss, so their batches stay small.
_SHORT_JOB_SECONDS, _SMALLEST_BATCH = 0.05, 10
# Beside the work on this many jobs, one more transaction costs little.
_LARGE_BATCH = 100
# The scheduler acts on these as it claims: see `claim/snoozes.py` and `preemption.py`.
_FOR_THE_SCHEDULER = Ending.SNOOZED, Ending.RELEASED, Ending.UNSTARTED


class Finalizer:
    def __init__(self, lease: Lease, stats: Stats, batch_limit: int, slots: int) -> None:
        self._lease = lease
        self._stats = stats
        self._batch_limit = batch_limit
        self._slots = slots
        self._seconds_to_store = 0.0
        self._waiting: list[Outcome] = []
        # Outcomes that keep trying must not take a connection each.
        self._connections_aside = trio.Semaphore(2)
        self.batch = 0
        """How many outcomes were in the last batch."""

    @enable_ki_protection
    async def run(
        self,
        *,
        outcomes: trio.MemoryReceiveChannel[list[Outcome]],
        answers: trio.MemoryReceiveChannel[bool],
        batches: trio.MemorySendChannel[list[Outcome]],
        finished: trio.MemorySendChannel[Finished],
    ) -> None:
        self._finished = finished
        with outcomes, answers, batches, finished:
            async with trio.open_nursery() as self._nursery:
                while await self._gather(outcomes):
                    if batch := await self._take_batch():
                        sent_at, is_stored = trio.current_time(), False
                        if not self._goes_beside_claims(batch):
                            batches.send_nowait(batch)
                            is_stored = await answers.receive()
                        if not is_stored:
                            await self._store_without_scheduler(batch)
                        self._seconds_to_store = trio.current_time() - sent_at

    async def _gather(self, outcomes: trio.MemoryReceiveChannel[list[Outcome]]) -> bool:
        """Take in what has arrived, and wait only if that is nothing. False at the end."""
        try:
            # Senders refill a bounded channel while it is drained, so only the limit ends this.
            while len(self._waiting) < self._batch_limit:
                try:
                    self._waiting += outcomes.receive_nowait()
                except trio.WouldBlock:
                    if self._waiting:
                        break
                    self._waiting += await outcomes.receive()
        except trio.EndOfChannel:
            pass
        return bool(self._waiting)

    def _most_in_batch(self) -> int:
        """The limit, or for short jobs only as many as end while one batch is being stored."""
        first = self._waiting[0]
        if not 0 < self._seconds_to_store < first.duration < _SHORT_JOB_SECONDS:
            return self._batch_limit
        ending_meanwhile = self._slots * self._seconds_to_store / first.duration
        return min(max(math.ceil(ending_meanwhile), _SMALLEST_BATCH), self._batch_limit)

    async def _take_batch(self) -> list[Outcome]:
        count = count_fitting(
            map(Outcome.size, self._waiting[: self._most_in_batch()]), BATCH_BYTES
        )
        batch, self._waiting = self._waiting[:count], self._waiting[count:]
        self.batch = count
        self._stats.add(batch)
        # Their handlers could not be stopped and may still run, so nothing is stored for them.
        if abandoned := [each.claim for each in batch if each.ending is Ending.ABANDONED]:
            await self._finished.send(Finished(abandoned, stored=False))
            return [each for each in batch if each.ending is not Ending.ABANDONED]
        return batch

    def _goes_beside_claims(self, batch: list[Outcome]) -> bool:
        """Whether it is large, and yet leaves the scheduler as many other slots to fill."""
        if not self._lease.store.driver.dialect.concurrent or 2 * len(batch) > self._slots:
            return False
        is_large = len(one_for_each_job(batch)) >= _LARGE_BATCH
        return is_large and not any(each.ending in _FOR_THE_SCHEDULER for each in batch)

    async def _store_without_scheduler(self, batch: list[Outcome]) -> None:
        error = await self._store(batch, retry_on=StoreAway)
        if isinstance(error, Contended):
            # Outcomes that need a lock wait for it aside, so the rest go on.
            needing_locks = [each for each in batch if each.needs_locks]
            rest = [each for each in batch if not each.needs_locks]
            if needing_locks:
                self._nursery.start_soon(self._store_together_or_singly, needing_locks)
            if rest:
                await self._store_together_or_singly(rest)
        elif error:
            await self._store_singly(batch)

    @enable_ki_protection
    async def _store_together_or_singly(self, batch: list[Outcome]) -> None:
        if await self._store(batch, retry_on=StoreAway):
            await self._store_singly(batch)

    async def _store_singly(self, batch: list[Outcome]) -> None:
        for outcome in batch:
            if error := await self._store([outcome], retry_on=StoreAway):
                if isinstance(error, Rejected) and outcome.others:
                    outcome = await self._single_out_rejected(outcome)
                elif isinstance(error, Rejected):
                    outcome = _failed_by(error, outcome)
                # It keeps trying by itself, so that it holds up no other job.
                self._nursery.start_soon(self._store, [outcome], StoreError)

    async def _single_out_rejected(self, outcome: Outcome) -> Outcome:
        """Try each job of a batch task's call alone. Storing one of them again changes nothing."""
        parts = list(one_for_each_job([outcome]))
        for n, part in enumerate(parts):
            try:
                store = partial(self._lease.call, finish, [part])
                await self._lease.patience.retry(store, on=StoreAway)
            except Rejected as error:
                parts[n] = _failed_by(error, part)
            except StoreAway:  # The worker is leaving, and has given up.
                break
            except StoreLost:
                raise
            except StoreError:
                continue  # It waits with the whole, for its lock or for room on the disk.
        return parts[0]._replace(others=tuple(parts[1:]))

    @enable_ki_protection
    async def _store(
        self, batch: Sequence[Outcome], retry_on: type[StoreError]
    ) -> StoreError | None:
        """Store the batch, trying again after errors of one kind, and tell the scheduler.

        Any other error is returned, and the batch is then still the caller's to see to.
        """

        async def try_once() -> None:
            async with self._connections_aside if retry_on is StoreError else nullcontext():
                await self._lease.call(finish, batch)

        stored = True
        try:
            await self._lease.patience.retry(try_once, on=retry_on)
        except StoreLost:
            raise
        except retry_on:  # The worker is leaving, and has given up.
            stored = False
        except StoreError as error:
            return error
        await self._finished.send(Finished([outcome.claim for outcome in batch], stored))
        return None


def _failed_by(error: Rejected, outcome: Outcome) -> Outcome:
    return Outcome(outcome.claim, Ending.FAILED, failure=history.describe(error))
