"""Operations: the store's logic, written once for every database and connection.

An operation is a generator. It yields a query and is sent the rows:

    def count_dead(tx):
        [(jobs,)] = yield "SELECT count(*) FROM actors_jobs WHERE state = 'dead'", {}
        return jobs

On PostgreSQL each `yield` is a round trip. To save trips, an operation can yield a list of
queries and be sent a list of their rows, run others in step through `together`, or hand a query
to `Transaction.defer`, which sends it with the next one or with the commit.

An operation may be run again after a rollback, so it changes nothing outside its transaction.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Query = tuple[str, dict[str, Any]]
Operation = Generator[Query | list[Query], Any, T]


def reads_clock_itself(operation: F) -> F:
    """Marks an operation that uses `tx.now` only after its first reply, and `now_if_known` before.

    Any other is started only once the time is known, which on PostgreSQL takes a round trip.
    """
    operation.reads_clock_itself = True  # type: ignore[attr-defined]
    return operation


def repeatable(operation: F) -> F:
    """Marks a write that can be committed twice, so that a lost reply needs no inquiry."""
    operation.repeatable = True  # type: ignore[attr-defined]
    return operation


def rows_of(query: Query) -> Operation[Sequence[Any]]:
    """One query as an operation, for `together`."""
    rows: Sequence[Any] = yield query
    return rows


def together(*operations: Operation[Any]) -> Operation[list[Any]]:
    """Run operations that do not depend on each other in the same round trips."""
    results: list[Any] = [None] * len(operations)
    replies: dict[int, Any] = dict.fromkeys(range(len(operations)))
    while replies:
        steps: dict[int, Query | list[Query]] = {}
        group: list[Query] = []
        for index, reply in replies.items():
            try:
                step = steps[index] = operations[index].send(reply)
            except StopIteration as stop:
                results[index] = stop.value
            else:
                group += step if isinstance(step, list) else [step]
        rows = iter((yield group) if steps else ())
        replies = {
            index: [next(rows) for _ in step] if isinstance(step, list) else next(rows)
            for index, step in steps.items()
        }
    return results


def chunks(items: Sequence[T], size: int = 5000) -> Iterator[Sequence[T]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def count_fitting(sizes: Iterable[int], limit: int) -> int:
    """How many of the first items fit in `limit` together. The very first always does."""
    totals = itertools.accumulate(sizes)
    if next(totals, None) is None:
        return 0
    return 1 + len(list(itertools.takewhile(limit.__ge__, totals)))


def chunks_by_size(items: Sequence[T], sizes: Sequence[int], limit: int) -> Iterator[Sequence[T]]:
    """`chunks`, each with as many items as fit in `limit`."""
    while count := count_fitting(sizes, limit):
        yield items[:count]
        items, sizes = items[count:], sizes[count:]
