"""Whose turn it is among queues and keys. A worker keeps this from one claim to the next."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from actors.rules.gate import Scope
from actors.store.crowds import Crowd

_SCOPES_REMEMBERED, _RANKS_REMEMBERED = 2000, 8
_CROWD_KEPT_SECONDS = 2.0  # Past its use, for the next to take over from.


@dataclass
class Turns:
    served: dict[str, float] = field(default_factory=dict)  # Jobs by weight, of busy queues.
    # The key that was served last at each rank: of a whole queue, and of each task in it.
    last_keys: dict[Scope, dict[int, str]] = field(default_factory=dict)
    crowds: dict[Scope, Crowd] = field(default_factory=dict)

    def begin(self, queues: Collection[str], now: float) -> dict[str, float]:
        """`served` for these queues. One that was idle joins the busy ones with no credit saved."""
        self.crowds = {
            line: crowd
            for line, crowd in self.crowds.items()
            if now < crowd.good_until + _CROWD_KEPT_SECONDS
        }
        level = min((self.served[queue] for queue in queues if queue in self.served), default=0.0)
        self.served = {queue: n - level for queue, n in self.served.items() if queue in queues}
        for queue in queues:
            self.served.setdefault(queue, 0.0)
        return self.served

    def keys_of(self, queue: str, task: str = "") -> Mapping[int, str]:
        return self.last_keys.get(Scope(queue, task), {})

    def remember(self, scope: Scope, rank: int, key: str) -> None:
        _put_last(self.last_keys, scope, self.last_keys.get(scope, {}), _SCOPES_REMEMBERED)
        _put_last(self.last_keys[scope], rank, key, _RANKS_REMEMBERED)


def _put_last(recent: dict[Any, Any], key: object, value: object, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
