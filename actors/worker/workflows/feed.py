"""The rules by which a handler's entries are looked up, begun, and given their outcomes.

Nothing here waits or does I/O. `run.py` calls it at each calm, and sends what it puts in the
journal. A rule that the handler has broken is raised as an `ActorsError`.
"""

import json
import math
from collections.abc import Callable, Collection
from typing import Any

from actors.model.errors import ConfigError, Suspended
from actors.model.steps import StepKey, StepKind, StepRow, StepState
from actors.worker.workflows.branches.base import Branches
from actors.worker.workflows.journal import Journal
from actors.worker.workflows.names import Names
from actors.worker.workflows.open_waits import OpenWaits
from actors.worker.workflows.order import Order, may_lead_to, write_bystanders
from actors.worker.workflows.setbacks import Setbacks
from actors.worker.workflows.tickets import Stage, Ticket


class Feed:
    def __init__(
        self,
        phase: int,
        names: Names,
        journal: Journal,
        waits: OpenWaits,
        on_caught_up: Callable[[], None],
    ) -> None:
        self.tickets: set[Ticket] = set()
        """Those whose callers have not had their outcomes."""
        self.steps_running = 0
        self.setbacks = Setbacks()
        self._phase = phase
        self._names = names
        self._journal = journal
        self._waits = waits
        self._on_caught_up = on_caught_up
        self.order: Order[Ticket] = Order(())
        self._asked: list[Ticket] = []
        self._new: list[Ticket] = []
        self._just_given: Ticket | None = None  # Since the last calm, of a run with branches.
        self._holdup: StepKey | None = None

    def load(self, rows: Collection[StepRow]) -> None:
        self._journal.take_in(rows)
        self.order = Order([row for row in rows if row.phase == self._phase])

    def add(self, ticket: Ticket) -> None:
        ticket.branch.is_in_entry = True
        self.tickets.add(ticket)
        (self._new if ticket.stage is Stage.NEW else self._asked).append(ticket)

    def advance(self, branches: Branches, *, is_sole: bool) -> bool:
        """Give one outcome, or else begin the new entries. True if the handler has been woken."""
        has_answered = self._asked and self._look_up_asked(branches, is_sole=is_sole)
        if self._just_given and (setback := self._just_given.setback):
            for branch in branches.joined:
                branch.woken_by.append(setback)
        self._just_given = None
        branches.moved.clear()
        branches.joined.clear()
        if has_answered or self._give_next(branches, is_sole=is_sole):
            return True
        if self._new:
            self._begin_new()
        return False

    # Looking up

    def _look_up_asked(self, branches: Branches, *, is_sole: bool) -> bool:
        """True if any was answered on the spot."""
        asked, self._asked = [each for each in self._asked if each.stage is Stage.ASKED], []
        bystanders = branches.at_work() - branches.moved if asked and not is_sole else set()
        for ticket in asked:
            # The last outcome led to it, unless some branch has gone on from its work since then.
            given = self._just_given
            is_straight = is_sole or (
                given and (given.branch is ticket.branch or not branches.moved)
            )
            self._look_up(ticket, None if is_straight else bystanders - ticket.branch.own_names)
        passed_over = [each for each in asked if each.is_news]
        for ticket in sorted(passed_over, key=lambda each: each.row.place or math.inf):
            ticket.row = ticket.row._replace(place=self.order.offer(ticket))
        for ticket in asked:
            if ticket.is_cancelled and ticket.stage is not Stage.CLOSED:
                self.cancel(ticket)
        return any(ticket.stage is Stage.CLOSED for ticket in asked)

    def _look_up(self, ticket: Ticket, bystanders: set[str] | None) -> None:
        row, stored = ticket.row, self._journal.stored.get(ticket.key)
        if stored and stored.kind != row.kind:
            raise ConfigError(f"{row.name!r} was stored as a {stored.kind}, not a {row.kind}")
        if not ticket.is_cancelled:
            self._names.take(row)
        ordinal = stored.ordinal if stored else self._journal.next_ordinal(row)
        if ordinal >= self._journal.last_stored:
            self._on_caught_up()

        after = self.order.last_given if ticket.has_turn else None
        names = None
        if bystanders is not None and ticket.has_turn and row.kind != StepKind.PATCH:
            names = write_bystanders(bystanders)
        if stored:
            self.order.note_asked(ticket.key)
            self._take_up_stored(ticket, stored, after, names)
            return
        ticket.row = row._replace(ordinal=ordinal, begun_after=after, bystanders=names)
        if row.kind == StepKind.PATCH:
            self._answer_patch(ticket)
        else:
            ticket.stage = Stage.NEW
            self._new.append(ticket)

    def _take_up_stored(
        self, ticket: Ticket, stored: StepRow, begun_after: int | None, bystanders: str | None
    ) -> None:
        ticket.row, ticket.was_given = stored, self.order.was_given(stored)
        is_ahead = (stored.place or 0) > self.order.last_given
        if stored.is_open:
            self.open(ticket)
        elif not ticket.has_turn or stored.kind == StepKind.PATCH:
            self.close(ticket)
        else:
            ticket.stage = Stage.BLOCKED if stored.state == StepState.CANCELLED else Stage.ENDED
            if is_ahead:
                self.order.offer(ticket, stored.place)
            elif ticket.stage is Stage.ENDED:  # Later runs are to see it where this one does.
                ticket.row = stored._replace(begun_after=begun_after, bystanders=bystanders)
                ticket.is_news = True

    def _answer_patch(self, ticket: Ticket) -> None:
        is_behind = any(
            row.phase == self._phase and row.begun_after is not None
            for key, row in self._journal.stored.items()
            if key not in self._names.reached
        )
        value = "false" if is_behind else "true"
        ticket.row = ticket.row._replace(state=StepState.DONE.value, value=value)
        self._journal.stored[ticket.key] = ticket.row  # It may be asked again.
        self._journal.keep_back(ticket.row)
        self.close(ticket)

    # Giving

    def _give_next(self, branches: Branches, *, is_sole: bool) -> bool:
        holdup = self._find_holdup(branches)
        if holdup != self._holdup:
            changes = {self._holdup: False, holdup: True}
            self._journal.next_commit().holdups |= {key: on for key, on in changes.items() if key}
            self._holdup = holdup
        if holdup:
            return False
        if not (ticket := self.order.first()):
            if not (ticket := self._waits.take_first_over()):
                return False
            if ticket.row.kind == StepKind.STEP:  # Its backoff is over.
                self.start(ticket)
                return True
            self.end(ticket, store_now=False)
        if not ticket.is_stored:
            return False
        if ticket.row.state == StepState.CANCELLED and self._repeat_timeouts(ticket, branches):
            return False
        self._give(ticket)
        self._just_given = None if is_sole else ticket
        return True

    def _find_holdup(self, branches: Branches) -> StepKey | None:
        """An entry that an earlier run had begun or cancelled by now, and this one may yet."""
        while (first := self.order.first()) and first.stage is Stage.BLOCKED:
            if branches.has_scopes() or branches.at_work():
                return first.row.key
            self.order.withdraw(first.row.place)  # Only a later outcome can lead to its cancel.
        if not first and not self._waits.has_any_over():
            return None
        overdue = list(self.order.overdue(first.row.place if first else None))
        at_work = branches.at_work() if overdue else set()
        return next((row.key for row in overdue if may_lead_to(row, at_work)), None)

    def _repeat_timeouts(self, ticket: Ticket, branches: Branches) -> bool:
        """Fire the scopes that had fired when this cancel was first given. True if any had not.

        Stored steps take no time, so an inner scope may now be due before an outer one.
        """
        timeouts, stored = branches.timeouts_round(ticket.branch), ticket.row.timeouts
        if stored is None and any(each.has_fired for each in timeouts):
            fired = json.dumps([each.has_fired for each in timeouts])
            ticket.row = ticket.row._replace(timeouts=fired)
            self._journal.keep_back(ticket.row)
        had_fired = json.loads(stored or "[]")
        if len(had_fired) != len(timeouts):  # The code has changed.
            return False
        late = [x for x, had in zip(timeouts, had_fired, strict=True) if had and not x.has_fired]
        for each in late:
            each.fire()
        return bool(late)

    def _give(self, ticket: Ticket) -> None:
        row, journal = ticket.row, self._journal
        assert row.place
        self.order.note_given(row.place)
        if ticket.is_news:
            journal.keep_back(row)
            stored = journal.stored.get(row.key)
            if row.kind != StepKind.STEP and row.error is None and (not stored or stored.is_open):
                journal.kept_back.is_progress = True
            if ticket.signal_id:
                journal.kept_back.signals.append(ticket.signal_id)
                self._waits.note_taken(ticket.signal_id)
            if row.child_ids and row.value is None:  # It has timed out, which cancels its children.
                journal.go_on()
        if row.state in (StepState.FAILED, StepState.CANCELLED):
            ticket.setback = self.setbacks.add(row, ticket.branch, is_built_on=ticket.was_given)
        if row.state == StepState.FAILED or (row.kind == StepKind.RECEIVE and row.signal):
            self._names.give_back(row)
        self.close(ticket)

    # Beginning

    def _begin_new(self) -> None:
        new, self._new = [each for each in self._new if each.stage is Stage.NEW], []
        for ticket in new if self.setbacks else ():
            is_cancel = isinstance(ticket.handling, ticket.waiter.cancel_type)
            for row in self.setbacks.act(ticket.branch, ticket.handling, is_cancel=is_cancel):
                self._journal.keep_back(row)
        if new:
            self._journal.go_on()
        for ticket in new:
            ticket.stage, row = Stage.BEGINNING, ticket.row
            if row.kind not in (StepKind.STEP, StepKind.ON_ABORT):
                self._journal.begin(ticket)
            elif value := row.value or self.setbacks.result_of_cancelled(ticket.key):
                self.end(ticket, store_now=True, state=StepState.DONE.value, value=value)
            elif not self._journal.hold_start(ticket):
                self.start(ticket)

    # A ticket's changes of stage

    def open(self, ticket: Ticket) -> None:
        ticket.stage = Stage.OPEN
        self._waits.add(ticket)

    def start(self, ticket: Ticket) -> None:
        ticket.stage, ticket.branch.is_in_step = Stage.RUNNING, True
        self.steps_running += 1
        ticket.waiter.wake()

    def end(self, ticket: Ticket, *, store_now: bool, **outcome: Any) -> None:
        """Its outcome, which is in its row unless it is given here, goes last in the order."""
        ticket.stage = Stage.ENDED
        place = self.order.offer(ticket) if ticket.has_turn else ticket.row.place
        ticket.row = ticket.row._replace(place=place, **outcome)
        self._journal.count_bytes(ticket.row)
        # The error of a step inside another is the outer one's to deal with.
        if not ticket.has_turn and ticket.row.state == StepState.FAILED:
            self._names.give_back(ticket.row)
            self.close(ticket)
            return
        if store_now:
            self._journal.store(ticket, is_progress=ticket.row.state == StepState.DONE)
        ticket.is_news = not store_now

    def note_stored(self, ticket: Ticket) -> None:
        ticket.is_stored = True
        if not ticket.has_turn and ticket.stage is Stage.ENDED:
            self._journal.stored[ticket.key] = ticket.row  # For the outer step's next try.
            self.close(ticket)

    def cancel(self, ticket: Ticket) -> None:
        """The cancel takes the place of its outcome, unless an earlier run went on from that."""
        row, stage = ticket.row, ticket.stage
        if stage is Stage.ENDED and (ticket.was_given or row.state == StepState.CANCELLED):
            return
        self._names.give_back(row)
        if not ticket.has_turn:
            self.close(ticket, Suspended())
            return
        ticket.stage = Stage.ENDED
        if stage is Stage.BLOCKED and self.order.has(row.place):
            return
        self.order.withdraw(row.place)
        self._waits.remove(ticket)
        # A step's work is not thrown away: its next try has the result. A signal stays unread.
        ticket.row = row._replace(
            state=StepState.CANCELLED.value,
            place=self.order.offer(ticket),
            signal=None,
            value=row.value if row.kind == StepKind.STEP else None,
            error=None,
        )
        ticket.is_stored, ticket.is_news, ticket.signal_id = True, False, None
        self._journal.keep_back(ticket.row)

    def close(self, ticket: Ticket, refusal: BaseException | None = None) -> None:
        ticket.stage, ticket.refusal, ticket.handling = Stage.CLOSED, refusal, None
        ticket.branch.is_in_entry = False
        self.tickets.discard(ticket)
        ticket.waiter.wake()
