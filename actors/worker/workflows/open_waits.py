"""The waits that a run has asked for and that are not over, and the news of their ends."""

import functools
import math
from collections.abc import Callable, Sequence

from actors.model.steps import StepKey, StepKind
from actors.store.wakeups import Topic
from actors.store.workflows.waits import Over
from actors.worker.attempts.state import AttemptState
from actors.worker.workflows import recorder
from actors.worker.workflows.tickets import Ticket

_TOPICS: dict[str, Topic] = {StepKind.CALL: Topic.ENDED, StepKind.RECEIVE: Topic.SIGNAL}
# Either way the outcome is the same. This only keeps a slot from going to calls that take days.
_SECONDS_TO_STAY = 5.0


class OpenWaits:
    def __init__(
        self, attempt: AttemptState, on_news: Callable[[list[Over] | Exception], None]
    ) -> None:
        self._attempt = attempt
        self._on_news = on_news
        self._tickets: dict[StepKey, Ticket] = {}
        self._over: dict[StepKey, Over] = {}  # Perhaps not yet asked for. The earliest is first.
        self._signals_taken: set[int] = set()
        self._watched: tuple[frozenset[StepKey], bool] | None = None
        self._cancel_watch: Callable[[], None] | None = None
        self._has_stayed_enough = False

    def __len__(self) -> int:
        return len(self._tickets)

    def keys(self) -> list[StepKey]:
        return sorted(self._tickets)

    def add(self, ticket: Ticket) -> None:
        self._tickets[ticket.key] = ticket

    def remove(self, ticket: Ticket) -> None:
        self._tickets.pop(ticket.key, None)

    def note_taken(self, signal_id: int) -> None:
        self._signals_taken.add(signal_id)

    def take_in(self, over: Sequence[Over], *, from_watch: bool = False) -> None:
        if from_watch:
            self._watched, self._has_stayed_enough = None, not over
        known = self._over | {each.row.key: each for each in over}
        by_time = sorted(known.values(), key=lambda each: (each.since, each.row.ordinal))
        self._over = {each.row.key: each for each in by_time}

    def has_any_over(self) -> bool:
        return self._first_over() is not None

    def take_first_over(self) -> Ticket | None:
        if not (over := self._first_over()):
            return None
        del self._over[over.row.key]
        ticket = self._tickets.pop(over.row.key)
        if ticket.row.kind != StepKind.STEP:
            ticket.row, ticket.signal_id = over.row, over.signal_id
        self._has_stayed_enough = False
        return ticket

    def _first_over(self) -> Over | None:
        return next((over for key, over in self._over.items() if self._is_over(key)), None)

    def _is_over(self, key: StepKey) -> bool:
        if not (ticket := self._tickets.get(key)) or not (over := self._over.get(key)):
            return False
        # It may be old news: of an earlier backoff, or of a signal that another has had.
        is_same_try = ticket.row.failed_tries == over.row.failed_tries
        return is_same_try and over.signal_id not in self._signals_taken

    # While the run stays in memory

    def stay_for_calls(self) -> bool:
        """Watch them for a while, if all are calls. False if the run had better suspend."""
        attempt = self._attempt
        # A task's timeout bounds each run, and must not come to bound its waits.
        seconds_left = attempt.started_at + (attempt.claim.timeout or math.inf) / 2
        seconds_left -= attempt.context.now()
        are_calls = all(ticket.row.kind == StepKind.CALL for ticket in self._tickets.values())
        if stays := bool(self) and are_calls and seconds_left > 0 and not self._has_stayed_enough:
            self.watch(min(seconds_left, _SECONDS_TO_STAY))
        return stays

    def watch(self, patience: float = math.inf) -> None:
        keys = frozenset(key for key in self._tickets if not self._is_over(key))
        wanted = keys, patience < math.inf
        if wanted == self._watched:
            return
        self.stop_watching()
        if not keys:
            return
        rows = [self._tickets[key].row for key in keys]
        watch = recorder.Watch(
            keys=keys,
            topics={_TOPICS[row.kind] for row in rows if row.kind in _TOPICS},
            due_at=min((row.due_at for row in rows if row.due_at is not None), default=math.inf),
            first_child=min((row.first_child for row in rows if row.first_child), default=None),
            patience=patience,
        )

        def on_answer(over: list[Over] | Exception) -> None:
            if self._watched is wanted:
                self._on_news(over)

        self._watched = wanted
        function = functools.partial(recorder.watch, self._attempt, watch)
        self._cancel_watch = self._attempt.context.start_call(function, on_answer)

    def stop_watching(self) -> None:
        was_watching, self._watched = self._watched, None
        if was_watching and self._cancel_watch:
            self._cancel_watch()
