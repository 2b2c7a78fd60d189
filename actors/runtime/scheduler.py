"""The scheduler owns the free slots, and claims as many jobs as can start now."""

import math
from collections import Counter
from collections.abc import Mapping

import trio
from trio.lowlevel import enable_ki_protection

from actors.rules.errors import StoreError
from actors.rules.states import CRASH_LIMIT, SUSPECT_CRASHES
from actors.rules.work import Claim
from actors.runtime.lease import Lease
from actors.runtime.messages import Allowance, Holds
from actors.runtime.settings import Settings
from actors.store import leases
from actors.store.claim import Claimed, Request, Turns, claim
from actors.store.hints import Bell, Topic
from actors.store.lanes import Line
from actors.store.store import Store
from actors.tasks.task import AnyTask

_POLL_SECONDS = 0.5
_CONTENDED_SECONDS = 0.05
# On a server, one batch can be claimed while the last runs and the one before is settled.
_MOST_AT_ONCE = 500
# Among this many jobs claimed at once, being a moment late for a new priority means nothing.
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
        self._turns = Turns()
        self._survey: list[Line] | None = None
        self._survey_until = 0.0
        self._wake = Bell()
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
            with holds, claimed, self._claiming, self._store.hints.listen(Topic.READY) as hint:
                self._wake = hint
                await self._keep_claiming(holds, claimed)

    @enable_ki_protection
    async def _hear_allowances(self, allowances: trio.MemoryReceiveChannel[Allowance]) -> None:
        with allowances:
            async for allowance in allowances:
                before, self._allowance = self._allowance, allowance
                if not allowance.held > before.held:
                    self._wake.ring()

    @enable_ki_protection
    async def _hear_freed(self, freed: trio.MemoryReceiveChannel[list[Claim]]) -> None:
        with freed:
            async for claims in freed:
                held = self._lease.held
                for each in claims:
                    del held[each.id, each.origin.token]
                if self._bulkheads:
                    self._in_flight.subtract(each.origin.task for each in claims)
                self._wake.nudge()

    async def _keep_claiming(
        self, holds: trio.MemorySendChannel[Holds], claimed: trio.MemorySendChannel[list[Claim]]
    ) -> None:
        held, hinted = self._lease.held, True
        while True:
            slots = min(self._settings.concurrency - len(held), _MOST_AT_ONCE)
            if not slots:
                hinted |= await self._wake.wait(math.inf)
                continue
            hinted |= self._wake.heard()
            if trio.current_time() >= self._survey_until or (hinted and self.batch < _BULK):
                self._survey = None
            reused = self._survey is not None
            result, hinted = await self._claim(slots), False
            # Claimed jobs must reach the dispatcher even if the worker is stopping.
            with trio.CancelScope(shield=True):
                if result.claims:
                    self._hold(result.claims)
                    await claimed.send(result.claims)
                if result.holds:
                    await holds.send(result.holds)
            if len(result.claims) < slots:
                self._survey = None
                if not reused:
                    poll = _CONTENDED_SECONDS if result.contended else _POLL_SECONDS
                    hinted = await self._wake.wait(self._store.every(poll))

    async def _claim(self, slots: int) -> Claimed:
        failures = 0
        while True:
            request = Request(
                self._lease.next_token(),
                slots,
                self._tasks,
                self._settings.queues,
                {task: most - self._in_flight[task] for task, most in self._bulkheads.items()},
                self._allowance.held,
                self._allowance.min_priority,
                self._takes_suspect(),
                self._survey,
            )
            started = trio.current_time()
            try:
                result = await self._store.try_once(claim, request, self._turns)
            except StoreError as error:
                self._survey, failures = None, failures + 1
                if error.in_doubt:
                    await self._undo(request.token)
                await self._lease.back_off(error, failures)
                continue
            if self._survey is None:
                # Finding the head of each line can be slow on PostgreSQL, behind the index
                # entries of claimed jobs. Reusing it keeps that to a small share of the time.
                now = trio.current_time()
                self._survey, self._survey_until = (
                    result.lines,
                    now + min(10 * (now - started), 1.0),
                )
            self.batch = len(result.claims)
            return result

    async def _undo(self, token: int) -> None:
        await self._lease.insist(lambda: self._store.try_once(leases.undo_claim, token))

    def _hold(self, claims: list[Claim]) -> None:
        self._lease.held.update({(each.id, each.origin.token): each for each in claims})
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
            if (
                trio.current_time() > until
                or (suspect.id, suspect.origin.token) not in self._lease.held
            ):
                self._suspect = None
        return self._suspect is None
