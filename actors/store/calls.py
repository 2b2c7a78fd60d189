"""The calls of operations that share one transaction."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from actors.model.records import EventKind
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction


@dataclass(slots=True, eq=False)
class Call:
    operation: Callable[..., Operation[Any]]
    arguments: tuple[Any, ...]
    items: Sequence[Any] | None = None
    """A first argument that can be joined with those of like calls, to make one call of them."""
    size: int = 0  # Of the items' payloads, in bytes.
    keywords: dict[str, Any] | None = None
    withdrawn: bool = False  # Its caller was cancelled after its transaction began.


class TryAlone(Exception):
    """A shared transaction failed, and it is not known for whose sake."""


@dataclass(slots=True)
class Calls:
    calls: list[Call]
    wanted_events: Collection[EventKind] = ()
    distrusted: Collection[str] = ()
    _grouped: list[list[Call]] = field(default_factory=list)

    @property
    def repeatable(self) -> bool:
        return all(hasattr(call.operation, "repeatable") for call in self.calls)

    def __call__(self, tx: Transaction) -> Operation[list[Any]]:
        """Run the calls in order. `results_by_call` takes the result apart."""
        tx.wanted_events, tx.distrusted = self.wanted_events, self.distrusted
        results = []
        for first, *joined in self._runs():
            arguments = first.arguments
            if first.items is not None:
                items = list(first.items)
                for call in joined:
                    items += call.items or ()
                arguments = (items, *arguments)
            if tx.pipelined and not hasattr(first.operation, "reads_clock_itself"):
                yield from tx.read_clock()
            results.append((yield from first.operation(tx, *arguments, **first.keywords or {})))
        if tx.pipelined and len(results) > 1:
            # Should the reply to the commit be lost, a receipt has the answer to one call only.
            yield []
        tx.write_counts()
        if any(call.withdrawn for call in self.calls):
            raise TryAlone
        return results

    def results_by_call(self, results: list[Any]) -> list[Any]:
        """Only after the commit, since the reply to it may fill in a result."""
        if len(self.calls) == 1:
            return results
        by_call = []
        for run, result in zip(self._runs(), results, strict=True):
            if run[0].items is None:
                by_call.append(result)
            else:
                ends = itertools.accumulate([len(call.items or ()) for call in run], initial=0)
                by_call += [result[start:end] for start, end in itertools.pairwise(ends)]
        return by_call

    def _runs(self) -> list[list[Call]]:
        """The calls, with neighbours that can be joined in one list."""
        if len(self.calls) == 1:
            return [self.calls]
        if not self._grouped:
            self._grouped = [list(run) for _, run in itertools.groupby(self.calls, _joining_key)]
        return self._grouped


def _joining_key(call: Call) -> object:
    return call if call.items is None else (call.operation, call.arguments)
