"""The opening of a job's first run, while a sole branch takes new steps one after another.

Many runs are nothing else. There is then no order to decide and nothing to keep back, so the feed
and its journal are not made: they would halve the speed. At the first thing of any other kind,
such as a wait, a second branch, an error or a cancel, `hand_over` brings them to this point.
"""

from actors.model.steps import (
    MAX_STEPS,
    MAX_STEPS_BYTES,
    Changes,
    StepKind,
    StepRow,
    StepState,
)
from actors.model.work import Claim
from actors.store.workflows.requests import Request
from actors.worker.workflows.branches.base import Branch
from actors.worker.workflows.feed import Feed
from actors.worker.workflows.journal import Journal
from actors.worker.workflows.names import Names
from actors.worker.workflows.tickets import Stage, Ticket
from actors.worker.workflows.waiters import Waiter

_STEP, _DONE = StepKind.STEP.value, StepState.DONE.value


class Opening:
    ticket: Ticket | None = None
    """Of the step under way."""
    has_loaded = False
    """Whether the store has said that the job has no history."""
    _steps = _bytes = 0  # Of those that have been given their results.

    def __init__(self, claim: Claim, names: Names) -> None:
        self._claim = claim
        self._names = names

    def ask(self, name: str, branch: Branch, waiter: Waiter) -> Ticket | None:
        """None if the step cannot be part of the opening."""
        claim, before = self._claim, self._steps
        if self.ticket or before >= MAX_STEPS or self._names.turns.get(name):
            return None
        key = self._names.next_key(claim.phase, StepKind.STEP, name, is_nested=False)
        row = StepRow(claim.id, *key, before + 1, _STEP)
        ticket = self.ticket = Ticket(key, row, waiter)
        ticket.branch, branch.is_in_entry = branch, True
        if self.has_loaded:
            self._start(ticket)
        return ticket

    def request_to_load(self) -> Request:
        return Request(self._claim.id, self._claim.origin.token, loads=True)

    def finish(self, ticket: Ticket, value: str) -> Request | None:
        """None if the result does not fit."""
        if self._bytes + len(value) > MAX_STEPS_BYTES:
            return None
        ticket.stage, ticket.branch.is_in_step = Stage.ENDED, False
        row = ticket.row = StepRow(
            *ticket.row[:6], _DONE, value=value, place=self._steps + 1, begun_after=self._steps
        )
        changes = Changes((row,), is_progress=True)
        return Request(row.job_id, self._claim.origin.token, changes)

    def note_answered(self) -> None:
        ticket = self.ticket
        assert ticket
        if self.has_loaded:
            self._steps, self._bytes = self._steps + 1, self._bytes + ticket.row.size()
            ticket.stage, ticket.branch.is_in_entry, self.ticket = Stage.CLOSED, False, None
        else:
            self.has_loaded = True
            self._start(ticket)
        ticket.waiter.wake()

    def hand_over(self, feed: Feed, journal: Journal) -> None:
        """As if they had dealt with every step so far. A request on its way becomes theirs."""
        ticket = self.ticket
        journal.skip(self._steps, self._bytes)
        feed.order.skip(self._steps)
        if not self.has_loaded:
            journal.next_commit().loads = True
        if not ticket:
            return
        if ticket.stage is Stage.ASKED:
            ticket.row = ticket.row._replace(ordinal=0)
            feed.add(ticket)
        else:
            ticket.row = ticket.row._replace(begun_after=self._steps)
            journal.next_ordinal(ticket.row)
            feed.tickets.add(ticket)
        if ticket.stage is Stage.RUNNING:
            feed.steps_running += 1
        elif ticket.stage is Stage.ENDED:
            feed.end(ticket, store_now=True)
        journal.take_request()

    def _start(self, ticket: Ticket) -> None:
        self._names.take(ticket.row)
        ticket.stage, ticket.branch.is_in_step = Stage.RUNNING, True
