"""The log of who did what on the web page."""

from datetime import datetime
from typing import NamedTuple

from actors.model.records import moment
from actors.model.validation import storable
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction

_KEPT_SECONDS = 90 * 86400
_MOST_CHARACTERS = 2000

_BEGIN = "INSERT INTO actors_actions (at, who, what) VALUES (:now, :who, :what) RETURNING id"
_EXPIRE = """
    DELETE FROM actors_actions
    WHERE id {in_begin} SELECT id FROM actors_actions ORDER BY id LIMIT 100 {in_end}
        AND at < :cutoff"""
_END = "UPDATE actors_actions SET outcome = :outcome WHERE id = :id"
_READ = """
    SELECT id, at, who, what, outcome FROM actors_actions WHERE id < :before
    ORDER BY id DESC LIMIT :limit"""


class LoggedAction(NamedTuple):
    id: int
    at: datetime
    who: str
    what: str
    outcome: str | None
    """None while it is under way, and for good if its process stopped meanwhile."""


def begin(tx: Transaction, who: str, what: str) -> Operation[int]:
    """It is logged before it is done, so that nothing is done unlogged."""
    tx.defer(_EXPIRE, {"cutoff": tx.now - _KEPT_SECONDS})
    texts = {"who": storable(who, _MOST_CHARACTERS), "what": storable(what, _MOST_CHARACTERS)}
    [(action_id,)] = yield _BEGIN, {"now": tx.now, **texts}
    return int(action_id)


@reads_clock_itself
def end(tx: Transaction, action_id: int, outcome: str) -> Operation[None]:
    yield _END, {"id": action_id, "outcome": storable(outcome, _MOST_CHARACTERS)}


@reads_clock_itself
def read(tx: Transaction, limit: int, before: int) -> Operation[list[LoggedAction]]:
    """The newest first."""
    rows = yield _READ, {"limit": limit, "before": before}
    return [LoggedAction(row[0], moment(row[1]), *row[2:]) for row in rows]
