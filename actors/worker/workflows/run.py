"""One call of a workflow's handler, which is fed its history one outcome at a time.

The handler asks for an entry, and waits. At each calm, when none of its branches can run, the run

1. looks up the entries that have been asked for;
2. gives the next outcome in the order, if it can (`order.py`);
3. otherwise begins the entries that are new, once what led to them is stored (`setbacks.py`);
4. and suspends the job, if every branch waits for something that is not over.

A run lives where its handler does, and any thread may call it.
"""

import math
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from actors.model.errors import ActorsError, ConfigError, DuplicateJob, JobLost, PayloadError
from actors.model.states import Phase
from actors.model.steps import Blame, Changes, StepKey, StepKind, StepRow, StepState
from actors.store.workflows.requests import Answer, Request
from actors.store.workflows.waits import Over
from actors.worker.workflows import order, stored_errors
from actors.worker.workflows.branches.base import Branch, Branches
from actors.worker.workflows.branches.choice import follow_caller
from actors.worker.workflows.conclusion import Conclusion, conclude
from actors.worker.workflows.journal import Commit, Journal
from actors.worker.workflows.names import Names
from actors.worker.workflows.open_waits import OpenWaits
from actors.worker.workflows.order import Order
from actors.worker.workflows.setbacks import Setbacks
from actors.worker.workflows.tickets import Stage, Suspended, Ticket
from actors.worker.workflows.tries import Try
from actors.worker.workflows.waiters import Waiter, waiter_for

if TYPE_CHECKING:
    from actors.worker.handlers.attempt import Attempt

# With this many entries and branches, a replay costs more than waiting a little for a call.
_COSTLY_TO_REPLAY = 100
_NOTHING_CANCELS = (
    "an earlier run cancelled it and went on, and nothing in this run can cancel it; "
    "restore that code, or rename it"
)


class Run:
    def __init__(self, attempt: "Attempt", earlier: Conclusion) -> None:
        """`earlier` is of the attempt's runs before this one."""
        self._attempt, self._claim = attempt, attempt.claim
        self._lock = threading.RLock()
        self._names = earlier.names.copy() if earlier.names else Names()
        self._journal = Journal(attempt.claim, self._send)
        self._order: Order[Ticket] = Order(())
        self._setbacks = Setbacks()
        self._waits = OpenWaits(attempt, self._hear_of)
        self._branches: Branches = follow_caller(attempt, self._on_calm, None)
        self._tickets: set[Ticket] = set()
        self._asked: list[Ticket] = []
        self._new: list[Ticket] = []
        self._steps_running = 0
        self._is_loaded = False
        self._just_given: Branch | None = None  # Since the last calm, of a run with branches.
        self._holdup: StepKey | None = None
        self._is_job_cancelled: bool | None = None  # Asked only once the attempt is stopping.
        self._refusal: Callable[[], BaseException] | None = None  # For all entries from now on.
        self._ending = Conclusion()
        self._after_steps: Waiter | None = None

        commit = self._journal.next_commit()
        commit.records.add_changes(earlier.changes)
        # Looking costs a round trip, and few jobs that have never been put back have any wait.
        commit.loads, commit.looks = True, self._claim.run_at != self._claim.scheduled_for

    # For the handler's members

    def ask(
        self, kind: StepKind, name: str, waiter: Waiter, within: Try | None = None, **more: Any
    ) -> Ticket:
        """`more` are fields of a new entry's ticket or row."""
        with self._lock:
            self.raise_if_refusing()
            phase = self._claim.phase
            key = self._names.next_key(phase, kind, name, is_nested=within is not None)
            due_at, value = more.pop("due_at", None), more.pop("value", None)
            row = StepRow(self._claim.id, *key, 0, kind.value, due_at=due_at, value=value)
            ticket = Ticket(row, waiter)
            ticket.handling = sys.exception()
            vars(ticket).update(more)
            if within:
                ticket.branch, ticket.has_turn = Branch(name, None), False
                within.nested.append(row)
            else:
                ticket.branch = self._branch_of_caller()
            ticket.branch.is_in_entry = True
            self._tickets.add(ticket)
            self._asked.append(ticket)
            self._poke()
            return ticket

    def raise_if_refusing(self) -> None:
        if self._refusal:
            raise self._refusal()

    def finish_step(self, ticket: Ticket, value: str) -> None:
        with self._lock:
            self._leave_step(ticket)
            ticket.row = ticket.row._replace(state=StepState.DONE.value, value=value, error=None)
            self._end(ticket, store_now=True)
            self._poke()

    def fail_step(
        self, ticket: Ticket, attempted: Try, error: str, *, tries: int, delay: float | None
    ) -> None:
        """`tries` is zero unless the step has its own retry. `delay` is None if that is spent."""
        with self._lock:
            self._leave_step(ticket)
            for row in attempted.nested:
                self._names.give_back(row)
            ticket.row = ticket.row._replace(error=error, failed_tries=tries)
            if delay is not None and not self._refusal:
                ticket.stage, ticket.seconds = Stage.BEGINNING, delay
                self._journal.begin(ticket)
            else:
                ticket.row = ticket.row._replace(state=StepState.FAILED.value)
                self._end(ticket, store_now=tries > 0 and delay is None)
            self._poke()

    def abandon_step(self, ticket: Ticket) -> None:
        """Its function has raised something that is no outcome, such as `Restart`."""
        with self._lock:
            self._leave_step(ticket)
            self._names.give_back(ticket.row)
            self._close(ticket)

    def cancel(self, ticket: Ticket, attempted: Try | None = None) -> None:
        """The ticket's caller then waits for its turn, and has a cancel or else the outcome."""
        with self._lock:
            ticket.is_cancelled = True
            for row in attempted.nested if attempted else ():
                self._names.give_back(row)
            if ticket.stage is Stage.RUNNING:
                self._leave_step(ticket)
            if ticket.stage is not Stage.CLOSED and self._is_cut_short():
                self._close(ticket, Suspended())
            elif ticket.stage not in (Stage.ASKED, Stage.CLOSED):
                self._apply_cancel(ticket)
            self._poke()

    def note_raised(self, ticket: Ticket, error: BaseException) -> None:
        with self._lock:
            if ticket.setback:
                self._setbacks.note_raised(ticket.setback, error)

    def amend(self, ticket: Ticket, state: StepState) -> None:
        """Say whether a receive's signal, which it has been given, fits its type."""
        with self._lock:
            if not (state is StepState.REFUSED and ticket.was_given):
                self._journal.keep_back(ticket.row._replace(state=state.value))

    def receive_again(self, ticket: Ticket) -> None:
        """Drop the signal that it has been given."""
        with self._lock:
            self._names.take(ticket.row)
            row = ticket.row._replace(signal=None, value=None, ended_at=None, place=None)
            ticket.row, ticket.was_given = row._replace(state=StepState.OPEN.value), False
            ticket.stage, ticket.branch.is_in_entry = Stage.NEW, True
            self._tickets.add(ticket)
            self._journal.keep_back(ticket.row)
            self._new.append(ticket)
            self._poke()

    def fault(self, error: ActorsError, row: StepRow | None = None) -> ActorsError:
        """End the job with this error, even if the handler catches it."""
        error = type(error)(f"{row.label}: {error}") if row else error
        with self._lock:
            if not self._refusal:
                self._ending = self._ending._replace(fault=error)
                self._refuse(lambda: type(error)(*error.args))
        return error

    def has_stored(self, name: str) -> bool:
        """Whether the next entry of this name is known to be stored."""
        return self._names.peek(self._claim.phase, name) in self._journal.stored

    def unstored(self) -> Changes:
        with self._lock:
            records = self._journal.unstored()
            records.add(self._journal.kept_back)
            return records.as_changes()

    def look_for_stop(self) -> None:
        if self._attempt.is_ending:
            self._on_calm()

    # For the handler's end

    async def wind_down(self, library: str | None) -> None:
        """Cancel the steps that the handler has left running, and wait for them."""
        if not self._tickets:
            return
        waiter = self._after_steps = waiter_for(library, self.look_for_stop)
        with self._lock:
            if not self._refusal:
                self._refuse(Suspended)
            has_cancelled = self._branches.cancel_steps()
        # Nothing cancels a thread, so one is left behind once the attempt has to end.
        while self._steps_running and (has_cancelled or not self._attempt.is_ending):
            try:
                await waiter.wait()
            except waiter.cancel_type:
                if not (has_cancelled := self._branches.cancel_steps()):
                    raise

    def conclude(self, error: BaseException | None) -> Conclusion:
        with self._lock:
            if not self._refusal:
                self._refuse(Suspended)
            self._branches.close()
            ending = self._ending._replace(names=self._names)
            return conclude(ending, self._journal, self._setbacks, error)

    # At each calm

    def _poke(self) -> None:
        if self._branches.is_sole() and len(self._tickets) <= 1:
            self._advance(is_sole=True)
        else:
            self._journal.send()
            self._branches.look_soon()

    def _on_calm(self) -> None:
        with self._lock:
            self._advance(is_sole=self._branches.is_sole() and len(self._tickets) <= 1)

    def _advance(self, *, is_sole: bool) -> None:
        if self._refusal:
            return
        if self._attempt.is_ending:
            self._stop()
        elif self._is_loaded:
            has_given = self._look_up_asked(is_sole=is_sole)
            self._just_given = None
            self._branches.moved.clear()
            if has_given or self._give_next(is_sole=is_sole):
                if not is_sole:
                    self._branches.look_soon()
            else:
                self._begin_new()
                self._rest()
        self._journal.send()

    def _look_up_asked(self, *, is_sole: bool) -> bool:
        """True if any was answered on the spot."""
        asked, self._asked = self._asked, []
        others: set[str] | None = None
        if asked and not is_sole:
            others = self._branches.at_work() - self._branches.moved
        late = []
        for ticket in asked:
            try:
                self._look_up(ticket, others)
            except (ConfigError, PayloadError) as error:
                self.fault(error, ticket.row if isinstance(error, PayloadError) else None)
                return True
            if ticket.stage is Stage.ENDED and ticket.is_news:
                late.append(ticket)
        for ticket in sorted(late, key=lambda each: each.row.place or math.inf):
            ticket.row = ticket.row._replace(place=self._order.offer(ticket))
        for ticket in asked:
            if ticket.is_cancelled and ticket.stage is not Stage.CLOSED:
                self._apply_cancel(ticket)
        return any(ticket.stage is Stage.CLOSED for ticket in asked)

    def _look_up(self, ticket: Ticket, others: set[str] | None) -> None:
        """`others` are the branches that have been at work all along, if there are branches."""
        row, stored = ticket.row, self._journal.stored.get(ticket.row.key)
        if not ticket.is_cancelled:
            self._names.take(row)
        if stored and stored.kind != row.kind:
            raise ConfigError(f"{row.name!r} was stored as a {stored.kind}, not a {row.kind}")
        if not stored or stored.ordinal == self._journal.last_stored:
            self._attempt.open_workflow().note_caught_up()
        self._order.note_asked(row.key)

        begun: dict[str, Any] = {"begun_after": self._order.last_given if ticket.has_turn else None}
        is_straight = self._just_given and (
            self._just_given is ticket.branch or not self._branches.moved
        )
        begun["bystanders"] = None
        if others is not None and ticket.has_turn and not is_straight:
            begun["bystanders"] = order.write_bystanders(others - ticket.branch.own_names)

        if not stored:
            ticket.row = row._replace(ordinal=self._journal.next_ordinal(), **begun)
            if row.kind == StepKind.PATCH:
                self._answer_patch(ticket)
            else:
                ticket.stage = Stage.NEW
                self._new.append(ticket)
            return
        ticket.row, ticket.was_given = stored, self._order.was_given(stored)
        if stored.is_open:
            self._open(ticket)
        elif not ticket.has_turn or row.kind == StepKind.PATCH:
            self._close(ticket)
        elif stored.state == StepState.CANCELLED:
            ticket.stage = Stage.BLOCKED
            if (stored.place or 0) > self._order.last_given:
                self._order.offer(ticket, stored.place)
        elif (stored.place or 0) > self._order.last_given:
            ticket.stage = Stage.ENDED
            self._order.offer(ticket, stored.place)
        else:  # It was passed over. Later runs are to see it where this one does.
            ticket.row, ticket.stage, ticket.is_news = stored._replace(**begun), Stage.ENDED, True

    def _answer_patch(self, ticket: Ticket) -> None:
        phase, reached = self._claim.phase, self._names.reached
        is_behind = any(
            row.phase == phase and row.begun_after is not None and key not in reached
            for key, row in self._journal.stored.items()
        )
        value = "false" if is_behind else "true"
        ticket.row = ticket.row._replace(state=StepState.DONE.value, value=value, bystanders=None)
        self._journal.keep_back(ticket.row)
        self._close(ticket)

    def _apply_cancel(self, ticket: Ticket) -> None:
        row, stage = ticket.row, ticket.stage
        if row.state == StepState.CANCELLED and stage is Stage.ENDED:
            return
        if ticket.was_given and stage is Stage.ENDED:
            return
        self._names.give_back(row)
        if not ticket.has_turn:
            self._close(ticket, Suspended())
            return
        ticket.stage = Stage.ENDED
        if stage is Stage.BLOCKED and self._order.has(row.place):
            return
        self._order.withdraw(row.place)
        self._waits.remove(ticket)
        # A step's work is not thrown away: its next try has the result. A signal stays unread.
        value = row.value if row.kind == StepKind.STEP else None
        ticket.row = row._replace(
            state=StepState.CANCELLED.value,
            place=self._order.offer(ticket),
            signal=None,
            value=value,
            error=None,
        )
        ticket.is_stored, ticket.is_news, ticket.signal_id = True, False, None
        self._journal.keep_back(ticket.row)

    def _give_next(self, *, is_sole: bool) -> bool:
        while (ticket := self._order.first()) and ticket.stage is Stage.BLOCKED:
            if self._branches.has_scopes() or self._branches.at_work():
                return self._hold_up(ticket.row.key)
            self._order.withdraw(ticket.row.place)  # Only a later outcome can lead to its cancel.
        if not ticket and not self._waits.has_any_over():
            return self._hold_up(None)
        if overdue := list(self._order.overdue(ticket.row.place if ticket else None)):
            at_work = self._branches.at_work()
            for row in overdue:
                if order.may_lead_to(row, at_work):
                    return self._hold_up(row.key)
        self._hold_up(None)
        if not ticket:
            ticket = self._waits.take_first_over()
            if ticket.row.kind == StepKind.STEP:  # Its backoff is over.
                self._start(ticket)
                return True
            self._end(ticket, store_now=False)
        if not ticket.is_stored or ticket.stage is not Stage.ENDED:
            return False
        self._give(ticket)
        self._just_given = None if is_sole else ticket.branch
        return True

    def _hold_up(self, key: StepKey | None) -> bool:
        if key != self._holdup:
            changes = {self._holdup: False, key: True}
            self._journal.next_commit().holdups |= {x: on for x, on in changes.items() if x}
            self._holdup = key
        return False

    def _give(self, ticket: Ticket) -> None:
        row, kept_back = ticket.row, self._journal.kept_back
        assert row.place
        self._order.note_given(row.place)
        if ticket.is_news:
            self._journal.keep_back(row)
            stored = self._journal.stored.get(row.key)
            if row.kind != StepKind.STEP and (not stored or stored.is_open):
                kept_back.is_progress |= row.error is None
            if ticket.signal_id:
                kept_back.signals.append(ticket.signal_id)
                self._waits.note_taken(ticket.signal_id)
            if row.child_ids and row.value is None:  # It has timed out, which cancels its children.
                self._journal.go_on()
        if row.state in (StepState.FAILED, StepState.CANCELLED):
            ticket.setback = self._setbacks.add(row, ticket.branch)
        if row.state == StepState.FAILED or (row.kind == StepKind.RECEIVE and row.signal):
            self._names.give_back(row)
        self._close(ticket)

    def _begin_new(self) -> None:
        new, self._new = [x for x in self._new if x.stage is Stage.NEW], []
        for ticket in new:
            handling = ticket.handling
            is_cancel = isinstance(handling, ticket.waiter.cancel_type)
            for row in self._setbacks.act(ticket.branch, handling, is_cancel=is_cancel):
                self._journal.keep_back(row)
        if new:
            self._journal.go_on()
        for ticket in new:
            ticket.stage, row = Stage.BEGINNING, ticket.row
            if row.kind == StepKind.ON_ABORT:
                ticket.row = row._replace(state=StepState.DONE.value)
                self._end(ticket, store_now=True)
            elif row.kind != StepKind.STEP:
                self._journal.begin(ticket)
            elif value := self._setbacks.result_of_cancelled(row.key):
                ticket.row = row._replace(state=StepState.DONE.value, value=value)
                self._end(ticket, store_now=True)
            elif not self._journal.hold_start(ticket):
                self._start(ticket)

    def _rest(self) -> None:
        """No outcome can be given for now."""
        if not self._tickets or self._refusal or self._journal.is_busy:
            return
        can_suspend = self._claim.phase == Phase.RUN
        if self._steps_running or self._order.first() or not self._branches.is_idle():
            self._waits.watch()
        elif not self._waits:
            blocked = min((ticket.row for ticket in self._tickets), key=lambda row: row.ordinal)
            self.fault(ConfigError(_NOTHING_CANCELS), blocked)
        elif not can_suspend:
            self._waits.watch()
        elif (
            len(self._names.reached) + self._branches.count() < _COSTLY_TO_REPLAY
            or not self._waits.stay_for_calls()
        ):
            self._suspend()

    def _suspend(self) -> None:
        self._ending = self._ending._replace(waits=self._waits.keys())
        self._refuse(Suspended)
        self._branches.unwind()

    def _stop(self) -> None:
        """No step begins in a run that is to be repeated. A cancelled job may still clean up."""
        may_clean_up = self._attempt.stopped and self._is_job_cancelled is not False
        for ticket in [each for each in self._tickets if each.is_parked]:
            can_be_cancelled = bool(ticket.waiter.cancel_type)  # A thread is stopped here instead.
            is_step = ticket.row.kind == StepKind.STEP and not ticket.is_cancelled
            is_new = ticket.stage is Stage.ASKED and ticket.row.key not in self._journal.stored
            if ticket.row.blame and not ticket.is_cancelled:
                continue
            if not (may_clean_up and can_be_cancelled and is_step and is_new):
                self._ending = self._ending._replace(was_cut_short=True)
                self._close(ticket, Suspended())
            elif self._is_job_cancelled is None:
                self._journal.next_commit().looks = True
            else:
                ordinal, ticket.has_turn = self._journal.next_ordinal(), False
                ticket.row = ticket.row._replace(ordinal=ordinal, blame=Blame.ACTED_ON.value)
                self._start(ticket)
        self._waits.stop_watching()

    def _is_cut_short(self) -> bool:
        """Whether a cancel is the worker's doing, and so no part of the history."""
        if not self._refusal and self._attempt.is_ending:
            self._ending = self._ending._replace(was_cut_short=True)
        return bool(self._refusal) or self._ending.was_cut_short

    # Tickets

    def _branch_of_caller(self) -> Branch:
        if branch := self._branches.of_caller():
            return branch
        if not self._tickets:
            self._branches = follow_caller(self._attempt, self._on_calm, self._branches)
            if branch := self._branches.of_caller():
                return branch
        branch = Branch("", self._branches.root)
        branch.inherit_from(self._branches.root)
        return branch

    def _open(self, ticket: Ticket) -> None:
        ticket.stage = Stage.OPEN
        self._waits.add(ticket)

    def _start(self, ticket: Ticket) -> None:
        ticket.stage, ticket.branch.is_in_step = Stage.RUNNING, True
        self._steps_running += 1
        ticket.waiter.wake()

    def _leave_step(self, ticket: Ticket) -> None:
        ticket.stage, ticket.branch.is_in_step = Stage.BEGINNING, False
        self._branches.note_parked(ticket.branch)
        self._steps_running -= 1
        if self._after_steps:
            self._after_steps.wake()

    def _end(self, ticket: Ticket, *, store_now: bool) -> None:
        ticket.stage = Stage.ENDED
        try:
            self._journal.count_bytes(ticket.row)
        except PayloadError as error:
            self.fault(error, ticket.row)
            store_now = False
        if ticket.has_turn:
            ticket.row = ticket.row._replace(place=self._order.offer(ticket))
        elif ticket.row.state == StepState.FAILED:  # The error is the outer step's to deal with.
            self._names.give_back(ticket.row)
            self._close(ticket)
            return
        if store_now:
            self._journal.store(ticket, is_progress=ticket.row.state == StepState.DONE)
        ticket.is_news = not store_now
        if self._refusal:
            self._close(ticket, self._refusal())

    def _close(self, ticket: Ticket, refusal: BaseException | None = None) -> None:
        ticket.stage, ticket.refusal, ticket.handling = Stage.CLOSED, refusal, None
        ticket.branch.is_in_entry = False
        self._tickets.discard(ticket)
        ticket.waiter.wake()

    def _refuse(self, make_error: Callable[[], BaseException]) -> None:
        self._refusal = make_error
        self._waits.stop_watching()
        for ticket in [each for each in self._tickets if each.is_parked]:
            self._close(ticket, make_error())

    # The store's answers

    def _send(self, request: Request) -> None:
        self._attempt.context.send_for_run(self._attempt, request, self._take_answer)

    def _take_answer(self, answer: Answer | Exception | None) -> None:
        with self._lock:
            if self._refusal:
                return
            if isinstance(answer, Answer):
                self._take_in(self._journal.take_answered(), answer)
            elif isinstance(answer, ConfigError | DuplicateJob):
                self._take_refused(self._journal.take_answered(), answer)
            else:
                self._take_trouble(answer)
            self._poke()

    def _take_in(self, commit: Commit, answer: Answer) -> None:
        if commit.loads:
            self._journal.take_in(answer.rows)
            self._order = Order([row for row in answer.rows if row.phase == self._claim.phase])
            self._is_loaded = True
            if not answer.rows:
                self._attempt.open_workflow().note_caught_up(began_afresh=True)
            elif not commit.looks and any(row.is_open for row in answer.rows):
                self._journal.next_commit().looks = True
        if commit.looks:
            self._waits.take_in(answer.over)
            if self._attempt.stopped and not (commit.loads or commit.begins):
                self._is_job_cancelled = answer.is_cancelled
        for (ticket, _), row in zip(commit.begins, answer.rows, strict=False):
            if ticket.stage is Stage.BEGINNING:
                ticket.row = row
                self._open(ticket)
        for ticket in commit.results:
            ticket.is_stored = True
            if not ticket.has_turn and ticket.stage is Stage.ENDED:
                self._close(ticket)
        for ticket in commit.starts:
            if ticket.stage is Stage.BEGINNING and not self._attempt.is_ending:
                self._start(ticket)

    def _take_refused(self, commit: Commit, error: Exception) -> None:
        """A call whose children cannot be stored fails as a step does."""
        for ticket, _ in commit.begins:
            if ticket.stage is Stage.BEGINNING:
                text = stored_errors.write(error)
                ticket.row = ticket.row._replace(state=StepState.FAILED.value, error=text)
                self._end(ticket, store_now=False)

    def _take_trouble(self, error: Exception | None) -> None:
        if error is None:
            self.fault(JobLost(f"job {self._claim.id} no longer belongs to this attempt"))
        elif isinstance(error, PayloadError):
            self.fault(error)
        else:
            self._ending = self._ending._replace(trouble=error)
            self._refuse(Suspended)

    def _hear_of(self, over: list[Over] | Exception) -> None:
        with self._lock:
            if self._refusal:
                return
            if isinstance(over, Exception):
                self._take_trouble(over)
            else:
                self._waits.take_in(over, from_watch=True)
            self._poke()
