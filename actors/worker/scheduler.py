"""The scheduler owns the free slots, and claims as many jobs as can start now."""

import math
from collections import Counter
from collections.abc import Mapping

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import Contended, StoreError
from actors.model.states import CRASH_LIMIT, SUSPECT_CRASHES
from actors.model.work import Claim
from actors.store import workers
from actors.store.claim.claim import Claimed, ReadyLanes, Request, claim, claim_on_news
from actors.store.claim.fairness import Fairness
from actors.store.store import Store
from actors.store.wakeups import Topic, Wakeup
from actors.tasks.task import AnyTask
from actors.worker.lease import Lease
from actors.worker.messages import Allowance, Holds
from actors.worker.settings import Settings

_POLL_SECONDS = 0.5
_CONTENDED_SECONDS = 0.05
# On a server, one batch can be claimed while the last runs and the one before is settled.
_MOST_AT_ONCE = 500
# Among this many jobs claimed at once, being a moment late for a new priority means nothing.
# On a test's clock, though, a moment never passes.
_BULK = 32


class Scheduler:
    def __init__(
        self,
        store: Store,
        lease: Lease,
        tasks: Mapping[str, AnyTask],
        settings: Settings,
        allowance: Allowance,
    ) -> None:
        self._store = store
        self._lease = lease
        self._tasks = tasks
        self._settings = settings
        self._allowance = allowance
        self._bulkheads = {
            name: most for name, task in tasks.items() if (most := task.policy.max_in_flight)
        }
        self._in_flight: Counter[str] = Counter()
        self._suspect: tuple[Claim, float] | None = None  # With when it stops being watched.
        self._turns = Fairness()
        self._waits_for_locks = True
        self._wake = Wakeup()
        self._claiming = trio.CancelScope()
        self.batch = 0

    def stop(self) -> None:
        self._claiming.cancel()

    @enable_ki_protection
    async def run(
        self,
        allowances: trio.MemoryReceiveChannel[Allowance],
        freed: trio.MemoryReceiveChannel[list[Claim]],
        holds: trio.MemorySendChannel[Holds],
        claimed: trio.MemorySendChannel[list[Claim]],
    ) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hear_allowances, allowances)
            nursery.start_soon(self._hear_freed, freed)
            with holds, claimed, self._claiming, self._store.wakeups.listen(Topic.READY) as wakeup:
                self._wake = wakeup
                await self._keep_claiming(holds, claimed)

    @enable_ki_protection
    async def _hear_allowances(self, allowances: trio.MemoryReceiveChannel[Allowance]) -> None:
        with allowances:
            async for allowance in allowances:
                self._allowance = allowance
                if allowance.widened:
                    self._wake.ring()

    @enable_ki_protection
    async def _hear_freed(self, freed: trio.MemoryReceiveChannel[list[Claim]]) -> None:
        with freed:
            async for claims in freed:
                self._lease.held.difference_update(claims)
                if self._bulkheads:
                    self._in_flight.subtract(each.origin.task for each in claims)
                self._wake.nudge()

    async def _keep_claiming(
        self, holds: trio.MemorySendChannel[Holds], claimed: trio.MemorySendChannel[list[Claim]]
    ) -> None:
        survey: ReadyLanes | None = None
        failures, idle_until = 0, -math.inf
        while True:
            idle = trio.current_time() < idle_until
            if not idle and self._wake.heard() and (self.batch < _BULK or self._store.solitary):
                survey = None
            request = self._request(survey)
            try:
                if idle or not request.slots:
                    result = await self._stand_by(request, idle_until if idle else math.inf)
                else:
                    result = await self._lease.call(claim, request, self._turns)
            except StoreError as error:
                survey, failures, idle_until = None, failures + 1, -math.inf
                await self._recover(error, request, failures)
                continue
            if result is None:
                idle_until = -math.inf
            elif result.slots:
                await self._pass_on(result, holds, claimed)
                survey, failures, idle_until = result.survey, 0, -math.inf
                if len(result.claims) < result.slots:
                    if survey is not request.survey:  # Only a new one shows that no more is ready.
                        busy = result.contended or result.locked_out
                        poll = self._store.every(_CONTENDED_SECONDS if busy else _POLL_SECONDS)
                        idle_until = trio.current_time() + poll
                    survey = None

    async def _stand_by(self, request: Request, deadline: float) -> Claimed | None:
        """Wait for a slot or a job. None if there is news that the request does not reflect."""
        with self._wake.interrupting(deadline):
            # Inside the commit that brings one, so that one sync does both. What that commit
            # frees of a bulkhead cannot be told beforehand.
            if self._store.shares_commits and not self._bulkheads:
                return await self._store.ride(claim_on_news, request, self._turns)
            await trio.sleep_forever()
        return None

    async def _pass_on(
        self,
        result: Claimed,
        holds: trio.MemorySendChannel[Holds],
        claimed: trio.MemorySendChannel[list[Claim]],
    ) -> None:
        self.batch = len(result.claims)
        self._waits_for_locks |= not result.locked_out
        # Claimed jobs must reach the dispatcher even if the worker is stopping.
        with trio.CancelScope(shield=True):
            if result.claims:
                self._hold(result.claims)
                await claimed.send(result.claims)
            if result.holds:
                await holds.send(result.holds)

    async def _recover(self, error: StoreError, request: Request, failures: int) -> None:
        # A frozen worker may hold a limit's lock. That must not stop other tasks.
        self._waits_for_locks = not isinstance(error, Contended)
        if error.in_doubt:
            await self._lease.insist(lambda: self._lease.call(workers.undo_claim, request.token))
        await self._lease.back_off(error, failures)

    def _request(self, survey: ReadyLanes | None) -> Request:
        free = self._settings.concurrency - len(self._lease.held)
        return Request(
            self._lease.next_token(),
            max(0, min(free, _MOST_AT_ONCE)),
            self._tasks,
            self._settings.queues,
            {task: most - self._in_flight[task] for task, most in self._bulkheads.items()},
            self._allowance.held,
            self._allowance.min_priority,
            self._takes_suspect(),
            survey,
            self._waits_for_locks,
        )

    def _hold(self, claims: list[Claim]) -> None:
        self._lease.held.update(claims)
        if self._bulkheads:
            self._in_flight.update(each.origin.task for each in claims)
        first = claims[0]
        if first.crashes >= SUSPECT_CRASHES:
            # One that is a crash away from death is watched to its end, so that it is sure.
            watch = math.inf if first.crashes >= CRASH_LIMIT - 1 else self._settings.lease
            self._suspect = first, trio.current_time() + watch

    def _takes_suspect(self) -> bool:
        if self._suspect:
            suspect, until = self._suspect
            if trio.current_time() > until or suspect not in self._lease.held:
                self._suspect = None
        return self._suspect is None
