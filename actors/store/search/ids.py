"""The search itself: asking each source for its newest matches, and merging the answers."""

from collections.abc import Collection

from actors.store.search import errors, sources
from actors.store.search.filter import Filter
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import STATES, Transaction

_FEWEST_CANDIDATES = 200  # Of a search by error, or near misses would cost a query each.


@reads_clock_itself
def find_ids(
    tx: Transaction, match: Filter, limit: int, before: int, among: Collection[str] = STATES
) -> Operation[list[int]]:
    """The newest matching jobs below an id, among those in certain states."""
    states = [state for state in STATES if state in among and match.state in (None, state)]
    if not (chosen := (yield from sources.choose(tx, match, states, limit))):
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
