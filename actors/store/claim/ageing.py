"""Ageing: a pending job gains a level of priority for each period that it has been ready.

Nothing is rewritten as time passes. A claim looks at the first job of each priority, and works out
which have risen the highest.
"""

from collections.abc import Mapping

from actors.store.claim import ready_index
from actors.store.claim.groups import Details, KeyGroup, Lane
from actors.store.sql.operation import Operation

_MOST_RANKS = 8


def most_risen_ranks(lane: Lane, after: int, max_rank: int, period: float) -> Operation[list[int]]:
    """Those of the lane's ranks past `after` whose first jobs now stand the highest."""
    heads = [x for x in (yield from ready_index.heads_of_ranks(lane, after)) if x.rank <= max_rank]
    heads.sort(key=lambda head: head.rank + head.ready_since / period)
    return [head.rank for head in heads[:_MOST_RANKS]]


def levels(group: KeyGroup, details: Mapping[int, Details], now: float) -> dict[int, int]:
    """The rank that each of the group's locked jobs has reached."""
    assert group.ageing
    period, rank = group.ageing, group.rank
    ages = [now - details[job].ready_since for job in group.locked]
    gains = [int(age / period) if age > 0 else 0 for age in ages]
    return {job: rank - gain for job, gain in zip(group.locked, gains, strict=True)}
