"""The search itself: asking each source for its newest matches, and merging the answers."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.store.search import errors, sources
from actors.store.search.filter import Filter
from actors.store.search.sources import Source
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import STATES, Transaction

_FEWEST_CANDIDATES = 200  # Of a search by error, or near misses would cost a query each.
_SHALLOW = 1000
_REACH = "SELECT count(*), min(id) FROM (%s) AS candidates"


class Found(NamedTuple):
    ids: list[int]
    floor: int = 0
    """The lowest id that was looked at, if the search was cut short there."""


@reads_clock_itself
def find_ids(
    tx: Transaction, match: Filter, limit: int, before: int, among: Collection[str] = STATES
) -> Operation[list[int]]:
    """The newest matching jobs below an id, among those in certain states."""
    states = match.states(among)
    chosen = yield from sources.choose(tx, match, states, limit)
    return (yield from _search(chosen, match, states, limit, min(before, match.ceiling)))


def find_within(
    tx: Transaction, match: Filter, limit: int, effort: int, among: Collection[str] = STATES
) -> Operation[Found]:
    """`find_ids`, looking at no more than about `effort` jobs, however few of them match."""
    states = match.states(among)

    def search(chosen: list[Source], depth: int) -> Operation[Found]:
        floor = yield from _floor(chosen, match, depth)
        bounded = match._replace(floor=max(floor, match.floor))
        ids = yield from _search(chosen, bounded, states, limit, match.ceiling)
        return Found(ids, floor if len(ids) < limit else 0)

    chosen = yield from sources.choose(tx, match, states, limit)
    found = yield from search(
        chosen, min(4 * limit, _SHALLOW, effort)
    )  # Most searches need no more.
    if found.floor:
        chosen = (yield from sources.choose_by_task(tx, match, states, limit)) or chosen
        found = yield from search(chosen, max(effort // len(chosen), _SHALLOW // 10))
    return found


def _floor(chosen: list[Source], match: Filter, depth: int) -> Operation[int]:
    """The id above which no source has more than `depth` jobs. 0 if none has more at all."""
    page = match.parameters() | {"limit": depth + 1, "before": match.ceiling}
    replies = yield [(_REACH % (text % "true"), page | own) for text, own in chosen]
    return max((lowest + 1 for [(jobs, lowest)] in replies if jobs > depth), default=0)


def _search(
    chosen: list[Source], match: Filter, states: Sequence[str], limit: int, before: int
) -> Operation[list[int]]:
    if not chosen:
        return []
    condition, parameters = match.condition(states), match.parameters()

    def newest(most: int, below: int) -> Operation[list[int]]:
        page = {"limit": most, "before": below}
        replies = yield [(text % condition, parameters | own | page) for text, own in chosen]
        return sorted({job_id for rows in replies for (job_id,) in rows}, reverse=True)[:most]

    if match.error is None:
        return (yield from newest(limit, before))
    found: list[int] = []
    while len(found) < limit:
        most = max(limit - len(found), _FEWEST_CANDIDATES)
        candidates = yield from newest(most, before)
        found += yield from errors.keep_matching(candidates, match.error)
        if len(candidates) < most:
            break
        before = candidates[-1]
    return found[:limit]
