"""The scheduler's part in lending the slots of handlers that await other jobs.

The jobs are chosen in `store/claim/awaited.py`. Lending goes on after `StopClaiming`, or those
handlers could not end.
"""

import math

from actors.store.claim.awaited import claim_awaited
from actors.store.claim.deadlocks import find_deadlocks
from actors.store.claim.request import Claimed, ClaimRequest
from actors.worker.lease import Lease
from actors.worker.slots import Slots

_POLL_SECONDS = 0.5
# While handlers await jobs, news leads to a claim for their slots at most this often.
_PACE_SECONDS = 0.05


class Lending:
    def __init__(self, lease: Lease, slots: Slots) -> None:
        self.try_at = math.inf
        """When `prepare` and `claim` are next to be called."""
        self._lease = lease
        self._clock = lease.store.clock
        self._slots = slots
        self._tried_at = -math.inf

    def try_now(self) -> None:
        self.try_at = -math.inf

    def try_soon(self) -> None:
        if self._slots.has_waits:
            self.try_at = min(self.try_at, self._tried_at + _PACE_SECONDS)

    def prepare(self, request: ClaimRequest) -> ClaimRequest:
        """An ordinary request, changed to have only the slots that are on offer."""
        self.try_at = math.inf
        slots, capacity = len(self._slots.loans_on_offer()), self._slots.local_capacity_on_loan()
        return request._replace(slots=slots, local_capacity=capacity)

    async def claim(self, request: ClaimRequest) -> Claimed:
        loans, self._tried_at = self._slots.loans_on_offer(), self._clock.now()
        self.try_at = self._tried_at + self._clock.poll_interval(_POLL_SECONDS)
        lent = await self._lease.call(claim_awaited, request, list(loans.values()))
        lenders = {lender.id: lender for lender in loans}
        for claim in lent.claimed.claims:
            self._slots.lend(lenders[lent.lender_of[claim.id]], claim)
        return lent.claimed

    async def break_deadlocks(self, request: ClaimRequest) -> None:
        worker_id, waits = self._lease.worker_id, self._slots.waits()
        known = request.outlook.policies
        find = self._lease.call(find_deadlocks, worker_id, waits, known, write=False)
        for found in await find:
            for wait in self._slots.waits_of(found.waiter, found.awaited):
                wait.on_deadlock(found.cause)
