"""The head of a stream decides which changes become items, and numbers them. It does no I/O.

A try is *open* from its first item until its result is stored. If its attempt ends first, however
that came about, a mark is due. Nothing has to write it then: a reader works it out from the head,
and the next attempt to emit stores the same mark under the same number.

    1 "Hel"  step "answer"                    open_tries = {"answer": 1}
                                              the worker is killed
    2 None   step "answer", resets_from 1     open_tries = {}
    3 "Hi"   step "answer"                    open_tries = {"answer": 3}

A workflow runs the code between its steps again, so what it emits there is told by its *turn*.
Turns up to the last entry that a run began are *settled*, and are never added again. A later one
may differ, as when the run failed there. Then it takes back the earlier values from its turn on.
"""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.model.resets import Resets
from actors.model.streams import (
    BYTES_PER_ITEM,
    MOST_BYTES,
    OUTSIDE,
    Change,
    StreamChange,
    StreamChanges,
)
from actors.model.work import Claim


class Item(NamedTuple):
    number: int
    step: str
    resets_from: int | None
    value: str | None
    turn: int | None
    bytes_so_far: int


@dataclass
class Head:
    token: int = 0
    """Of the last attempt that changed the stream."""
    changes: int = 0
    """How many of that attempt's changes are in it."""
    restarts: int = 0
    phase: int = 0
    last: int = 0
    """The last item's number."""
    bytes_so_far: int = 0
    open_tries: dict[str, int] = field(default_factory=dict)
    """For each, the number of its first item."""
    history_from: int = 1
    """The first number since the job began its present history of steps, as at a `Restart`."""
    turns: int = 0
    settled: int | None = None
    """None until the job is known to be a workflow."""

    @classmethod
    def read(cls, text: str | None) -> "Head":
        return cls(**json.loads(text)) if text else cls()

    def write(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    def close_tries(self) -> list[Item]:
        """The marks that are due once the attempt has ended."""
        if OUTSIDE in self.open_tries:
            self.turns = 0
        tries, self.open_tries = self.open_tries, {}
        return [self.mark(step, first) for step, first in tries.items()]

    def mark(self, step: str, resets_from: int) -> Item:
        self.last += 1
        self.bytes_so_far += BYTES_PER_ITEM
        return Item(self.last, step, resets_from, None, None, self.bytes_so_far)

    def turns_in_doubt(self, new: StreamChanges) -> list[int]:
        """Those whose stored items `apply` needs."""
        if self.settled is None or self.settled >= self.turns:
            return []
        turns = (each.turn + (each.kind is Change.RETURNED) for each in new.changes)
        return [turn for turn in turns if self.settled < turn <= self.turns]

    def apply(self, claim: Claim, new: StreamChanges, by_turn: dict[int, Item]) -> list[Item]:
        """The items to add. Changes that it has had before are passed over."""
        items = self._begin_attempt(claim) if claim.origin.token != self.token else []
        if (lost := new.after - self.changes) > 0:  # A flood pushed them out of the outbox.
            self.last += lost
            self.bytes_so_far += MOST_BYTES  # So what came before them goes too.
        for change in new.changes[max(-lost, 0) :]:
            if change.kind is Change.EMIT and change.step:
                items.append(self._add(change))
            elif change.kind is Change.EMIT:
                items += self._add_outside(change, by_turn)
            elif change.kind is Change.ENTRY_BEGUN:
                self.open_tries.pop(OUTSIDE, None)
                self.settled = max(self.settled or 0, change.turn)
            elif change.kind is Change.RETURNED:
                if surplus := by_turn.get(change.turn + 1):
                    items += self.take_back_turns(surplus)
            elif change.kind is Change.BEGUN_AGAIN:
                items += self.close_tries()
            elif first := self.open_tries.pop(change.step, None):
                items.append(self.mark(change.step, first))
        self.changes = max(self.changes, new.after + len(new.changes))
        for step in new.succeeded:
            self.open_tries.pop(step, None)
        return items

    def take_back_turns(self, first: Item) -> list[Item]:
        """What was emitted outside steps, from this item on."""
        assert first.turn
        if first.turn > self.turns:
            return []
        self.turns = first.turn - 1
        return [self.mark(OUTSIDE, first.number)]

    def _begin_attempt(self, claim: Claim) -> list[Item]:
        marks, restarts = self.close_tries(), Resets.read(claim.resets).restarts
        if restarts != self.restarts:
            self.history_from = self.last + 1
        if (restarts, claim.phase) != (self.restarts, self.phase):
            self.turns, self.settled = 0, None
        self.token, self.changes = claim.origin.token, 0
        self.restarts, self.phase = restarts, claim.phase
        return marks

    def _add_outside(self, change: StreamChange, by_turn: dict[int, Item]) -> list[Item]:
        marks = []
        if self.settled is not None and change.turn <= self.turns:
            earlier = by_turn.get(change.turn)
            if change.turn <= self.settled or not earlier or earlier.value == change.value:
                return []
            marks = self.take_back_turns(earlier)
        self.turns = change.turn
        by_turn[change.turn] = item = self._add(change)
        return [*marks, item]

    def _add(self, change: StreamChange) -> Item:
        _, step, value, turn = change
        self.last += 1
        self.bytes_so_far += len(value) + BYTES_PER_ITEM
        if step or self.settled is None:
            self.open_tries.setdefault(step, self.last)
        return Item(self.last, step, None, value, None if step else turn, self.bytes_so_far)
