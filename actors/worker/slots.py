"""The scheduler's record of which jobs the worker has, and so of how many more it may claim."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from actors.model.work import Claim
from actors.store.claim.awaited import Loan
from actors.store.claim.request import LocalCap
from actors.store.workers import Waits
from actors.worker.messages import Awaiting

_MOST_WAITS_PER_LENDER = 50


class Slots:
    """A job has a slot from its claim until its outcome is stored.

    A handler that awaits another job lends its slot to that job, the borrower, which then takes
    none of its own. If the handler stops waiting first, the borrower counts like any other job,
    and the handler lends nothing more while that one works.
    """

    def __init__(self, concurrency: int, caps: Sequence[LocalCap], tasks: Collection[str]) -> None:
        self.claims: set[Claim] = set()
        self._concurrency = concurrency
        self._caps = caps
        self._caps_of = {task: [x for x in caps if task in x.tasks] for task in tasks}
        self._caps_on_all = [cap for cap in caps if len(cap.tasks) == len(tasks)]
        self._in_flight: Counter[LocalCap] = Counter()
        self._waits: dict[Claim, dict[Awaiting, None]] = {}  # By lender, oldest first.
        self._lender_of: dict[Claim, Claim] = {}  # By borrower.
        self._last_borrower: dict[Claim, int] = {}  # By lender.
        self._former_lender_of: dict[Claim, Claim] = {}  # By a borrower that outlasts its loan.
        self._left_behind: set[Claim] = set()  # They have given up their slots.

    @property
    def in_use(self) -> int:
        return len(self.claims) - len(self._lender_of) - len(self._left_behind)

    @property
    def all_are_waiting(self) -> bool:
        return len(self._waits) == len(self.claims)

    def free(self, finishing: Collection[Claim]) -> int:
        """How many jobs may be claimed in the transaction that finishes these."""
        freed = len(finishing)
        if self._lender_of:  # The slot of a loan stays with the other party.
            lent = {*self._lender_of, *self._lender_of.values()}
            freed -= sum(claim in lent for claim in finishing)
        if self._left_behind:
            freed -= len(self._left_behind.intersection(finishing))
        free = self._concurrency - self.in_use + freed
        for cap in self._caps_on_all:
            free = min(free, cap.most - len(self.claims) + len(finishing))
        return max(0, free)

    def sole_holders(self) -> set[Claim]:
        """The jobs whose end would leave a slot free."""
        if self.in_use > self._concurrency:
            return set()
        return self.claims.difference(self._lender_of, self._lender_of.values(), self._left_behind)

    def local_capacity(self, finishing: Iterable[Claim]) -> dict[LocalCap, int]:
        """How many more jobs each of this worker's own caps allows, once these have ended."""
        if not self._caps:
            return {}
        leaving = self._count_by_cap(finishing)
        return {cap: cap.most - self._in_flight[cap] + leaving[cap] for cap in self._caps}

    def local_capacity_on_loan(self) -> dict[LocalCap, int]:
        waiting = self._count_by_cap(self._waits)
        own = self.local_capacity(())
        return {cap: capacity + waiting[cap] * cap.is_lent for cap, capacity in own.items()}

    def _count_by_cap(self, claims: Iterable[Claim]) -> Counter[LocalCap]:
        return Counter(cap for claim in claims for cap in self._caps_of[claim.origin.task])

    def is_limited_here(self, claim: Claim) -> bool:
        """Whether it counts against one of this worker's own caps."""
        return bool(self._caps_of[claim.origin.task])

    def add(self, claims: Sequence[Claim]) -> None:
        self.claims.update(claims)
        if self._caps:
            self._in_flight.update(self._count_by_cap(claims))

    def remove(self, claims: Collection[Claim]) -> None:
        self.claims.difference_update(claims)
        if self._left_behind:
            self._left_behind.difference_update(claims)
        if self._caps:
            self._in_flight.subtract(self._count_by_cap(claims))
        for claim in claims if self._waits or self._former_lender_of else ():
            self._lender_of.pop(claim, None)
            self._former_lender_of.pop(claim, None)
            self._end_loans_of(claim)

    def leave_behind(self, claim: Claim) -> None:
        """Free the slot of a job that has yet to end."""
        if claim in self.claims:
            self._lender_of.pop(claim, None)
            self._end_loans_of(claim)
            self._left_behind.add(claim)

    def substitute(self, old: Claim, new: Claim) -> None:
        """Put a claim that has been given its payload in the place of the one without."""
        self.claims.remove(old)
        self.claims.add(new)
        for lender_of in (self._lender_of, self._former_lender_of):
            if old in lender_of:
                lender_of[new] = lender_of.pop(old)

    # Loans

    def begin_wait(self, wait: Awaiting) -> None:
        if wait.lender in self.claims:
            self._waits.setdefault(wait.lender, {})[wait] = None

    def end_wait(self, wait: Awaiting) -> None:
        waits = self._waits.get(wait.lender, {})
        waits.pop(wait, None)
        if not waits:
            self._end_loans_of(wait.lender)

    def loans_on_offer(self) -> dict[Claim, Loan]:
        """The slots of the waiting handlers that no borrower has."""
        lending = set(self._lender_of.values())
        lending |= {x for job, x in self._former_lender_of.items() if job not in self._waits}
        return {
            lender: Loan(lender.id, _oldest(waits), self._last_borrower.get(lender, 0))
            for lender, waits in self._waits.items()
            if lender not in lending
        }

    def lend(self, lender: Claim, borrower: Claim) -> None:
        if lender in self._waits:
            self._lender_of[borrower], self._last_borrower[lender] = lender, borrower.id
        else:  # It stopped waiting during the claim.
            self._former_lender_of[borrower] = lender

    def waits_of(self, lender_id: int, job_id: int) -> list[Awaiting]:
        lenders = [each for each in self._waits if each.id == lender_id]
        return [wait for each in lenders for wait in self._waits[each] if wait.job_id == job_id]

    def waits(self) -> Waits:
        awaited = {lender.id: _oldest(waits) for lender, waits in self._waits.items()}
        not_lent = {task: x.most for x in self._caps if not x.is_lent for task in x.tasks}
        return Waits(awaited, not_lent)

    @property
    def has_waits(self) -> bool:
        return bool(self._waits)

    def _end_loans_of(self, lender: Claim) -> None:
        self._waits.pop(lender, None)
        if self._last_borrower.pop(lender, 0):
            for borrower in [job for job, each in self._lender_of.items() if each is lender]:
                self._former_lender_of[borrower] = self._lender_of.pop(borrower)


def _oldest(waits: Iterable[Awaiting]) -> list[int]:
    return [wait.job_id for wait in itertools.islice(waits, _MOST_WAITS_PER_LENDER)]
