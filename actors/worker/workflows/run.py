"""One call of a workflow's handler, which is fed its history one outcome at a time.

The handler asks for an entry, and waits. At each calm, when none of its branches can run, the run

1. looks up the entries that have been asked for;
2. gives the next outcome in the order, if it can;
3. otherwise begins the entries that are new, once what led to them is stored;
4. and suspends the job, if every branch waits for something that is not over.

The first three are `feed.py`, and `opening.py` is a short cut for the simplest runs.
A run lives where its handler does, and any thread may call it.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from actors.model.errors import (
    ActorsError,
    ConfigError,
    DuplicateJob,
    JobLost,
    PayloadError,
    Suspended,
)
from actors.model.states import Phase
from actors.model.steps import Blame, Changes, StepKind, StepRow, StepState
from actors.model.work import Pause
from actors.store.workflows.requests import Answer, Request
from actors.store.workflows.waits import Over
from actors.worker.attempts.state import AttemptState
from actors.worker.workflows import recorder, stored_errors
from actors.worker.workflows.branches.base import Branch, Branches
from actors.worker.workflows.branches.choice import follow_caller, unfollowed
from actors.worker.workflows.conclusion import Conclusion, conclude
from actors.worker.workflows.feed import Feed
from actors.worker.workflows.journal import Commit, Journal
from actors.worker.workflows.names import Names
from actors.worker.workflows.open_waits import OpenWaits
from actors.worker.workflows.opening import Opening
from actors.worker.workflows.tickets import Stage, Ticket
from actors.worker.workflows.tries import Try
from actors.worker.workflows.waiters import ThreadWaiter, TrioWaiter, Waiter

# With this many entries and branches, a replay costs more than waiting a little for a call.
_COSTLY_TO_REPLAY = 100
_DONE = StepState.DONE.value
_NOTHING_CANCELS = (
    "an earlier run cancelled it and went on, and nothing in this run can cancel it; "
    "restore that code, or rename it"
)


def _weakly(method: Any) -> Callable[..., None]:
    """A cycle would leave each run that has ended to the garbage collector, which is slow."""
    run, function = weakref.ref(method.__self__), method.__func__

    def call(*arguments: Any) -> None:
        if owner := run():
            function(owner, *arguments)

    return call


class Run:
    # These three are made by `_leave_opening`, which whatever uses them calls first.
    _journal: Journal
    _waits: OpenWaits
    _feed: Feed

    # Defaults stand on the class, since most runs never change them.
    _is_loaded = False
    _is_job_cancelled: bool | None = None  # Asked only once the attempt is stopping.
    _refusal: Callable[[], BaseException] | None = None  # For all entries from now on.
    _ending = Conclusion()
    _winding_down: Waiter | None = None

    def __init__(self, attempt: AttemptState, earlier: Conclusion) -> None:
        """`earlier` is of the attempt's runs before this one."""
        self._attempt, claim = attempt, attempt.claim
        self._lock = threading.RLock()
        self._names = earlier.names.copy() if earlier.names else Names()
        self._opening: Opening | None = Opening(claim, self._names)
        self._branches: Branches = follow_caller(attempt, _weakly(self._on_calm), None)

        # Looking costs a round trip, and few jobs that have never been put back have any wait.
        was_put_back = claim.run_at != claim.scheduled_for
        if was_put_back or earlier.names or earlier.changes:
            self._leave_opening()
            commit = self._journal.next_commit()
            commit.records.add_changes(earlier.changes)
            commit.looks = was_put_back

    def _leave_opening(self) -> None:
        if not (opening := self._opening):
            return
        attempt = self._attempt
        self._journal = Journal(attempt.claim)
        self._waits = OpenWaits(attempt, _weakly(self._take_news))
        self._feed = Feed(
            attempt.claim.phase, self._names, self._journal, self._waits, attempt.note_caught_up
        )
        opening.hand_over(self._feed, self._journal)
        self._opening, self._is_loaded = None, opening.has_loaded

    # For the code that asks for entries: see calling.py

    def ask(
        self,
        kind: StepKind,
        name: str,
        waiter: Waiter,
        within: Try | None = None,
        *,
        due_at: float | None = None,
        value: str | None = None,
        **of_ticket: Any,
    ) -> Ticket:
        claim = self._attempt.claim
        with self._lock:
            is_plain_step = kind is StepKind.STEP and not (within or of_ticket)
            if self._opening and is_plain_step and (ticket := self._ask_in_opening(name, waiter)):
                return ticket
            self._leave_opening()
            self.raise_if_refusing()
            key = self._names.next_key(claim.phase, kind, name, is_nested=within is not None)
            row = StepRow(claim.id, *key, 0, str(kind), due_at=due_at, value=value)
            ticket = Ticket(key, row, waiter)
            ticket.handling = sys.exception()
            if of_ticket:
                vars(ticket).update(of_ticket)
            if within:
                ticket.branch, ticket.has_turn = Branch(name, None), False
                within.nested.append(ticket.row)
            else:
                ticket.branch = self._branch_of_caller()
            self._feed.add(ticket)
            self._poke()
            return ticket

    def new_waiter(self, library: str | None) -> Waiter:
        if library == "asyncio":
            from actors.worker.workflows.asyncio_waiter import AsyncioWaiter

            return AsyncioWaiter()
        return TrioWaiter() if library == "trio" else ThreadWaiter(self.look_for_stop)

    def raise_if_refusing(self) -> None:
        if self._refusal:
            raise self._refusal()

    def has_stored(self, name: str) -> bool:
        """Whether the next entry of this name is known to be stored."""
        key = self._names.peek(self._attempt.claim.phase, name)
        return not self._opening and key in self._journal.stored

    def finish_step(self, ticket: Ticket, value: str) -> None:
        with self._lock:
            if self._opening and (request := self._opening.finish(ticket, value)):
                self._send_request(request)
                return
            self._leave_step(ticket)
            self._end(ticket, store_now=True, state=_DONE, value=value, error=None)

    def fail_step(
        self,
        ticket: Ticket,
        attempted: Try,
        error: str,
        tries: int,
        delay: float | None,
        pause: Pause | None,
    ) -> None:
        """`tries` is zero unless the step has its own retry. `delay` is None if that is spent."""
        with self._lock:
            self._leave_step(ticket, attempted)
            ticket.row = ticket.row._replace(error=error, failed_tries=tries)
            if pause:
                self._journal.next_commit().pauses.append(pause)
            if delay is None or self._refusal:
                ticket.row = ticket.row._replace(state=StepState.FAILED.value)
                self._end(ticket, store_now=tries > 0 and delay is None)
            else:
                ticket.seconds = delay
                self._journal.begin(ticket)
                self._poke()

    def abandon_step(self, ticket: Ticket) -> None:
        """Its function has raised something that is no outcome, such as `Restart`."""
        with self._lock:
            self._leave_step(ticket)
            self._names.give_back(ticket.row)
            self._feed.close(ticket)

    def cancel(self, ticket: Ticket, attempted: Try | None = None) -> None:
        """The ticket's caller then waits for its turn, and has a cancel or else the outcome."""
        with self._lock:
            self._leave_opening()
            ticket.is_cancelled = True
            if ticket.stage is Stage.RUNNING:
                self._leave_step(ticket, attempted)
            if ticket.stage is Stage.CLOSED:
                return
            if self._refusal:
                self._feed.close(ticket, Suspended())
            elif self._attempt.is_ending:  # The worker's doing, and so no part of the history.
                self._cut_short(ticket)
            elif ticket.stage is not Stage.ASKED:
                self._feed.cancel(ticket)
            self._poke()

    def note_raised(self, ticket: Ticket, error: BaseException) -> None:
        with self._lock:
            if ticket.setback:
                self._feed.setbacks.note_raised(ticket.setback, error)

    def amend(self, ticket: Ticket, state: StepState) -> None:
        """Say whether a receive's signal, which it has been given, fits its type."""
        with self._lock:
            if not (state is StepState.REFUSED and ticket.was_given):
                self._journal.keep_back(ticket.row._replace(state=state.value))

    def receive_again(self, ticket: Ticket) -> None:
        """Drop the signal that it has been given."""
        with self._lock:
            row = ticket.row._replace(signal=None, value=None, ended_at=None, place=None)
            ticket.row, ticket.was_given = row._replace(state=StepState.OPEN.value), False
            ticket.stage = Stage.NEW
            self._names.take(ticket.row)
            self._journal.keep_back(ticket.row)
            self._feed.add(ticket)
            self._poke()

    def fault(self, error: ActorsError, row: StepRow | None = None) -> ActorsError:
        """End the job with this error, even if the handler catches it."""
        error = type(error)(f"{row.label}: {error}") if row else error
        with self._lock:
            if not self._refusal:
                self._ending = self._ending._replace(fault=error)
                self._refuse(lambda: type(error)(*error.args))
        return error

    def look_for_stop(self) -> None:
        if self._attempt.is_ending:
            self._on_calm()

    # For the handler's end

    def unstored(self) -> Changes:
        with self._lock:
            self._leave_opening()
            records = self._journal.unstored()
            records.add(self._journal.kept_back)
            return records.as_changes()

    async def wind_down(self, library: str | None) -> None:
        """Cancel the steps that the handler has left running, and wait for them."""
        if not (opening.ticket if (opening := self._opening) else self._feed.tickets):
            return
        waiter = self._winding_down = self.new_waiter(library)
        with self._lock:
            self._refuse(self._refusal or Suspended)
            has_cancelled = self._branches.cancel_steps()
        # Nothing cancels a thread, so one is left behind once the attempt has to end.
        while self._feed.steps_running and (has_cancelled or not self._attempt.is_ending):
            try:
                await waiter.wait()
            except waiter.cancel_type:
                if not (has_cancelled := self._branches.cancel_steps()):
                    raise

    def conclude(self, error: BaseException | None) -> Conclusion:
        with self._lock:
            if self._opening and not self._opening.ticket:  # All is stored, and none has failed.
                self._refusal = Suspended
                self._branches.close()
                return Conclusion(self._names)
            self._refuse(self._refusal or Suspended)
            self._branches.close()
            ending = self._ending._replace(names=self._names)
            return conclude(ending, self._journal, self._feed.setbacks, error)

    # In the opening

    def _ask_in_opening(self, name: str, waiter: Waiter) -> Ticket | None:
        opening, branches = self._opening, self._branches
        if branches.of_caller() is not branches.root or not self._may_stay_in_opening():
            return None
        assert opening
        if (ticket := opening.ask(name, branches.root, waiter)) and not opening.has_loaded:
            ticket.handling = sys.exception()
            self._send_request(opening.request_to_load())
        return ticket

    def _may_stay_in_opening(self) -> bool:
        return not (self._refusal or self._attempt.is_ending) and self._branches.is_sole()

    # At each calm

    def _is_sole(self) -> bool:
        return len(self._feed.tickets) <= 1 and self._branches.is_sole()

    def _poke(self) -> None:
        if self._is_sole():
            self._advance(is_sole=True)
        elif not self._refusal:
            self._send()
            self._branches.look_soon()

    def _on_calm(self) -> None:
        with self._lock:
            self._leave_opening()
            self._advance(is_sole=self._is_sole())

    def _advance(self, *, is_sole: bool) -> None:
        if self._refusal:
            return
        try:
            if self._attempt.is_ending:
                self._stop()
            elif self._is_loaded and not self._feed.advance(self._branches, is_sole=is_sole):
                self._rest()
            elif self._is_loaded and not is_sole:
                self._branches.look_soon()
        except ActorsError as misuse:
            self.fault(misuse)
        self._send()

    def _rest(self) -> None:
        """No outcome can be given for now."""
        feed = self._feed
        if not feed.tickets or self._journal.is_busy:
            return
        if feed.steps_running or feed.order.first():
            self._waits.watch()
        elif self._is_costly() and self._waits.stay_for_calls():
            return  # Before the look at every branch, which would make many calls quadratic.
        elif not self._branches.is_idle():
            self._waits.watch()
        elif not self._waits:
            blocked = min((ticket.row for ticket in feed.tickets), key=lambda row: row.ordinal)
            self.fault(ConfigError(_NOTHING_CANCELS), blocked)
        elif self._attempt.claim.phase != Phase.RUN:  # Only a step's backoff can be open.
            self._waits.watch()
        else:
            self._ending = self._ending._replace(waits=self._waits.keys())
            self._refuse(Suspended)
            self._branches.unwind()

    def _is_costly(self) -> bool:
        return len(self._names.reached) + self._branches.count() >= _COSTLY_TO_REPLAY

    def _stop(self) -> None:
        """No step begins in a run that is to be repeated. A cancelled job may still clean up."""
        may_be_cancelled = self._attempt.stopped and self._is_job_cancelled is not False
        self._waits.stop_watching()
        for ticket in [
            each for each in self._feed.tickets if each.is_parked and not each.row.blame
        ]:
            row, is_async = ticket.row, bool(ticket.waiter.cancel_type)  # A thread stops here.
            is_new = ticket.stage is Stage.ASKED and row.key not in self._journal.stored
            cleans_up = is_new and row.kind == StepKind.STEP and not ticket.is_cancelled
            if not (may_be_cancelled and is_async and cleans_up):
                self._cut_short(ticket)
            elif self._is_job_cancelled is None or not self._is_loaded:
                commit = self._journal.next_commit()
                commit.looks = commit.asks_if_cancelled = True
            else:
                ordinal, ticket.has_turn = self._journal.next_ordinal(row), False
                ticket.row = row._replace(ordinal=ordinal, blame=Blame.ACTED_ON.value)
                self._feed.start(ticket)

    def _cut_short(self, ticket: Ticket) -> None:
        self._ending = self._ending._replace(was_cut_short=True)
        self._feed.close(ticket, Suspended())

    def _refuse(self, make_error: Callable[[], BaseException]) -> None:
        self._leave_opening()
        self._refusal = make_error
        self._waits.stop_watching()
        for ticket in [each for each in self._feed.tickets if each.is_parked]:
            self._feed.close(ticket, make_error())

    def _branch_of_caller(self) -> Branch:
        if not (branch := self._branches.of_caller()) and not self._feed.tickets:
            self._branches = follow_caller(self._attempt, _weakly(self._on_calm), self._branches)
            branch = self._branches.of_caller()
        return branch or unfollowed(self._branches.root)

    def _leave_step(self, ticket: Ticket, failed: Try | None = None) -> None:
        self._leave_opening()
        ticket.stage, ticket.branch.is_in_step = Stage.BEGINNING, False
        self._feed.steps_running -= 1
        self._branches.note_parked(ticket.branch)
        for row in failed.nested if failed else ():
            self._names.give_back(row)
        if self._winding_down:
            self._winding_down.wake()

    def _end(self, ticket: Ticket, *, store_now: bool, **outcome: Any) -> None:
        try:
            self._feed.end(ticket, store_now=store_now, **outcome)
        except ActorsError as misuse:
            self.fault(misuse)
        if self._refusal:
            self._refuse(self._refusal)
        elif store_now and self._is_sole():  # Nothing more can happen until that is stored.
            self._send()
            return
        self._poke()

    # The store's answers

    def _send(self) -> None:
        if request := self._journal.take_request():
            self._send_request(request)

    def _send_request(self, request: Request) -> None:
        recorder.send(self._attempt, request, self._take_answer)

    def _take_answer(self, answer: Answer | Exception | None) -> None:
        with self._lock:
            if self._refusal:
                return
            if opening := self._opening:
                if isinstance(answer, Answer) and not answer.rows and self._may_stay_in_opening():
                    if not opening.has_loaded:
                        self._attempt.note_caught_up(began_afresh=True)
                    opening.note_answered()
                    return
                self._leave_opening()
            if isinstance(answer, Answer):
                self._take_in(self._journal.take_answered(), answer)
            elif isinstance(answer, ConfigError | DuplicateJob):
                self._take_refusal(self._journal.take_answered(), answer)
            else:
                self._take_trouble(answer)
            self._poke()

    def _take_news(self, over: list[Over] | Exception) -> None:
        with self._lock:
            if self._refusal:
                return
            if isinstance(over, Exception):
                self._take_trouble(over)
            else:
                self._waits.take_in(over, from_watch=True)
            self._poke()

    def _take_in(self, commit: Commit, answer: Answer) -> None:
        if commit.loads:
            self._feed.load(answer.rows)
            self._is_loaded = True
            if not answer.rows:
                self._attempt.note_caught_up(began_afresh=True)
            elif not commit.looks and any(row.is_open for row in answer.rows):
                self._journal.next_commit().looks = True
        if commit.looks:
            self._waits.take_in(answer.over)
            if commit.asks_if_cancelled:
                self._is_job_cancelled = answer.is_cancelled
        for (ticket, _), row in zip(commit.begins, answer.rows, strict=False):
            if ticket.stage is Stage.BEGINNING:
                ticket.row = row
                self._feed.open(ticket)
        for ticket in commit.results:
            self._feed.note_stored(ticket)
        for ticket in commit.starts:
            if ticket.stage is Stage.BEGINNING and not self._attempt.is_ending:
                self._feed.start(ticket)

    def _take_refusal(self, commit: Commit, error: Exception) -> None:
        """A call whose children cannot be stored fails as a step does."""
        for ticket, _ in commit.begins:
            if ticket.stage is Stage.BEGINNING:
                text = stored_errors.write(error)
                ticket.row = ticket.row._replace(state=StepState.FAILED.value, error=text)
                self._end(ticket, store_now=False)

    def _take_trouble(self, error: Exception | None) -> None:
        if error is None:
            self.fault(JobLost(f"job {self._attempt.claim.id} no longer belongs to this attempt"))
        elif isinstance(error, PayloadError):
            self.fault(error)
        else:
            self._ending = self._ending._replace(trouble=error)
            self._refuse(Suspended)
