"""The finalizer writes outcomes in batches, and keeps each until the store has it."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import trio
from trio.lowlevel import enable_ki_protection

from actors.model import history
from actors.model.errors import Contended, InDoubt, Rejected, StoreAway, StoreError
from actors.model.work import Claim, Ending, Outcome
from actors.store.jobs.finish import finish
from actors.store.store import Store
from actors.worker.lease import Lease
from actors.worker.stats import Stats

_GATHER_SECONDS = 0.01


class Finalizer:
    def __init__(self, store: Store, lease: Lease, stats: Stats, batch_limit: int) -> None:
        self._store = store
        self._lease = lease
        self._stats = stats
        self._batch_limit = batch_limit
        self._give_up_at = math.inf
        # Outcomes that keep trying must not take a connection each.
        self._aside = trio.Semaphore(2)
        self.batch = 0

    def give_up_after(self, seconds: float) -> None:
        """A worker that is leaving cannot wait for the store for ever."""
        self._give_up_at = trio.current_time() + seconds

    @enable_ki_protection
    async def run(
        self,
        outcomes: trio.MemoryReceiveChannel[Outcome],
        freed: trio.MemorySendChannel[list[Claim]],
    ) -> None:
        self._freed = freed
        with outcomes, freed:
            async with trio.open_nursery() as self._nursery:
                async for first in outcomes:
                    if not self._store.shares_commits:
                        await self._let_gather(outcomes)
                    batch = self._drain(first, outcomes)
                    self._stats.add(batch)
                    try:
                        await self._write(batch, retry_on=StoreAway)
                    except Contended:
                        await self._write_apart(batch)
                    except StoreError:
                        await self._write_singly(batch)

    async def _let_gather(self, outcomes: trio.MemoryReceiveChannel[Outcome]) -> None:
        """Yield for as long as each turn of the loop brings more. An idle loop ends it at once."""
        before, deadline = -1, trio.current_time() + _GATHER_SECONDS
        while (
            before < (before := outcomes.statistics().current_buffer_used) < self._batch_limit - 1
        ):
            if trio.current_time() > deadline:
                return
            # Two turns, since trio runs the tasks of one in any order.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()

    def _drain(self, first: Outcome, outcomes: trio.MemoryReceiveChannel[Outcome]) -> list[Outcome]:
        batch = [first]
        try:
            # Senders refill a bounded channel while it is drained, so only the limit ends this.
            for _ in range(self._batch_limit - 1):
                batch.append(outcomes.receive_nowait())
        except (trio.WouldBlock, trio.EndOfChannel):
            pass
        self.batch = len(batch)
        return batch

    async def _write_apart(self, batch: list[Outcome]) -> None:
        """Outcomes that need a tree's or a limit's lock wait for it aside, so the rest go on."""
        free: list[Outcome] = []
        waiting: list[Outcome] = []
        for each in batch:
            locks = each.failure or each.claim.root_id or each.claim.origin.probe
            (waiting if locks else free).append(each)
        if waiting:
            self._nursery.start_soon(self._write_again, waiting)
        if free:
            await self._write_again(free)

    @enable_ki_protection
    async def _write_again(self, batch: list[Outcome]) -> None:
        try:
            await self._write(batch, retry_on=StoreAway)
        except StoreError:
            await self._write_singly(batch)

    async def _write_singly(self, batch: list[Outcome]) -> None:
        for outcome in batch:
            try:
                await self._write([outcome], retry_on=StoreAway)
            except StoreError as error:
                if isinstance(error, Rejected):
                    outcome = Outcome(outcome.claim, Ending.FAILED, failure=history.describe(error))
                # It keeps trying by itself, so that it holds up no other job.
                self._nursery.start_soon(self._write, [outcome], StoreError)

    @enable_ki_protection
    async def _write(
        self,
        batch: Sequence[Outcome],
        retry_on: type[StoreError],
    ) -> None:
        failures, doubts = 0, []
        while True:
            try:
                async with self._aside if retry_on is StoreError else nullcontext():
                    applied = await self._lease.call(finish, batch)
                break
            except retry_on as error:
                if trio.current_time() > self._give_up_at:
                    return
                if isinstance(error, InDoubt) and error.transaction:
                    doubts.append(error.transaction)
                failures += 1
                await self._lease.back_off(error, failures)
        if doubts and not applied:
            # Nothing was left to write, so a commit whose reply was lost did happen.
            self._store.publish(max(doubts, key=lambda tx: len(tx.events) + len(tx.ended)))
        await self._freed.send([outcome.claim for outcome in batch])
