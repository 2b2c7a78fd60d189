"""Finding the lanes that one claim may take from: those whose gates all have room, in turn."""

import math
from collections.abc import Callable, Iterable, Mapping

from actors.model.limiter import Gate, Scope, Usage
from actors.model.policy import Limits
from actors.model.validation import MAX_COUNT
from actors.store.claim import ready_index
from actors.store.claim.fairness import Turns
from actors.store.claim.held_keys import MANY_KEYS
from actors.store.claim.ready_index import Lane, Line
from actors.store.limits import Gates
from actors.store.sql.dialects import Operation

_Sorted = tuple[list[Lane], list[Lane]]  # Those that are open, and those that are held.


class Search:
    def __init__(
        self, gates: Gates, turns: Turns, room_here: Mapping[str, int], max_rank: int
    ) -> None:
        self.holds: dict[Scope, float] = {}  # Seconds until each may open.
        self._tx = gates.tx
        self._gates = gates
        self._turns = turns
        self._max_rank = max_rank
        self._bulkheads = {
            task: Gate(("", task, ""), Limits(cap=MAX_COUNT), Usage(), 0, False, MAX_COUNT - room)
            for task, room in room_here.items()
        }
        self._spent: set[tuple[str, str, int, str]] = set()

    def gates_of(self, line: Line) -> list[Gate]:
        gates = self._gates.of_line(line.queue, line.task)
        return [*gates, self._bulkheads[line.task]] if line.task in self._bulkheads else gates

    def is_open(self, gates: list[Gate]) -> bool:
        """Whether all have room. For one that has none, note when to look again."""
        is_open = True
        for gate in gates:
            if gate.room <= 0:
                is_open = False
                if gate.until < math.inf:
                    self.holds[Scope(*gate.scope)] = gate.until - self._tx.now
        return is_open

    def pass_over(self, spent: Iterable[Lane]) -> None:
        """Count these lanes as held from now on, since any jobs left in them cannot be taken."""
        self._spent.update((x.line.queue, x.line.task, x.rank, x.key) for x in spent)

    def sort_out(self, line: Line, found: list[Lane]) -> Operation[_Sorted]:
        """Give the lanes their gates."""
        queue, task, shared = line.queue, line.task, self.gates_of(line)
        if keys := [lane.key for lane in found if lane.key]:
            yield from self._gates.open_keys(task, keys)
        admissible: list[Lane] = []
        held: list[Lane] = []
        for lane in found:
            lane.gates = shared + self._gates.of_key(queue, task, lane.key)
            spent = self._spent and (queue, task, lane.rank, lane.key) in self._spent
            (admissible if self.is_open(lane.gates) and not spent else held).append(lane)
        return admissible, held

    def open_lanes(self, line: Line, wanted: int) -> Operation[list[Lane]]:
        """The line's next `wanted` open lanes."""
        assert line.head
        tx, crowds = self._tx, self._turns.crowds
        if not line.several:
            found, _ = yield from self.sort_out(line, [Lane(line, line.rank, line.key, line.head)])
        elif crowd := (yield from crowds.recall(tx, line)):
            (found, held), _ = yield from self._go_round(line, wanted, crowd.walk)
            crowd.set_aside(held, tx.now)
            key, look_at = crowd.next_look()
            self.holds[Scope(line.queue, line.task, key)] = look_at - tx.now
        else:
            (found, held), seen_all = yield from self._go_round(line, wanted, ready_index.walk)
            if seen_all:
                crowds.remember(line, found, held, tx.now)
        return found[:wanted]

    def _go_round(
        self, line: Line, wanted: int, walk: Callable[..., Operation[list[Lane]]]
    ) -> Operation[tuple[_Sorted, bool]]:
        """Lanes in turn until enough are open, and whether that took all there are."""
        found: list[Lane] = []
        held: list[Lane] = []
        for after, end in ready_index.in_turn(self._turns.last_keys(line), self._max_rank):
            more = not ready_index.beyond(line.rank, line.key, end)
            while more and len(found) < wanted:
                steps = min(wanted - len(found) + len(held), 5000)
                walked = yield from walk(self._tx, line, after, end, steps)
                admissible, closed = yield from self.sort_out(line, walked)
                found += admissible
                held += closed
                if len(held) > MANY_KEYS:  # It is worth going on, to spare later claims the walk.
                    wanted = max(wanted, len(held) // 8)
                if more := len(walked) == steps:
                    after = walked[-1].rank, walked[-1].key
        return (found, held), len(found) < wanted
