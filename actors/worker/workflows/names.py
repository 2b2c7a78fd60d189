"""The names that a run has used, which give each entry its key."""

from dataclasses import dataclass, field

from actors.model.errors import ConfigError
from actors.model.steps import FIXED_TURNS, StepKey, StepKind, StepRow, signals_of


@dataclass
class Names:
    reached: set[StepKey] = field(default_factory=set)
    turns: dict[str, int] = field(default_factory=dict)
    _in_use: set[tuple[str, object]] = field(default_factory=set)

    def copy(self) -> "Names":
        return Names(set(self.reached), dict(self.turns), set(self._in_use))

    def peek(self, phase: int, name: str) -> StepKey:
        return StepKey(phase, name, self.turns.get(name, 0))

    def next_key(self, phase: int, kind: StepKind, name: str, *, is_nested: bool) -> StepKey:
        """Each try under a name is an entry of its own, except inside a step."""
        turn = FIXED_TURNS.get(kind, 0)
        if not turn and not is_nested:
            used = self.turns.get(name, 0)
            turn, self.turns[name] = used + (kind == StepKind.RECEIVE), used + 1
        self.reached.add(key := StepKey(phase, name, turn))
        return key

    def take(self, row: StepRow) -> None:
        uses = _uses(row)
        if clashes := uses & self._in_use:
            name = min(name for name, _ in clashes)
            if row.kind == StepKind.RECEIVE:
                raise ConfigError(f"two receives are waiting for {name!r} at once")
            raise ConfigError(
                f"the name {name!r} is used twice in one run; give each step, sleep and call "
                f'its own, as in f"{name}-{{n}}" in a loop'
            )
        self._in_use |= uses

    def give_back(self, row: StepRow) -> None:
        """After an error or a cancel, or once a receive has ended."""
        self._in_use -= _uses(row)


def _uses(row: StepRow) -> set[tuple[str, object]]:
    if row.kind == StepKind.RECEIVE:
        return {(signal, row.kind) for signal in signals_of(row.name)}
    return set() if row.kind == StepKind.PATCH else {(row.name, min(row.turn, 0))}
