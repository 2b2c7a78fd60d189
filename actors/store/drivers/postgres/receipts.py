"""Receipts: how a client learns whether a commit happened, after its reply was lost.

Each connection has one row, which its every write updates with a new serial number. After a lost
reply the client updates that row too, from a new connection. That waits for the transaction in
doubt if it is still open, and makes it fail if it has yet to arrive. So the answer is final.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from actors.store.sql.operation import Operation, Query, reads_clock_itself, repeatable
from actors.store.transaction import Transaction

# Far longer than anyone goes on asking.
_KEPT_SECONDS = 7 * 86400

_UPSERT = """
    INSERT INTO actors_receipts AS r (writer, serial, at, ids) VALUES (:writer, :serial, {now}, %s)
    ON CONFLICT (writer) DO UPDATE SET at = excluded.at, ids = excluded.ids, """
# A serial that has been asked about is spent. The column refuses the NULL, and the commit fails.
_ISSUE = _UPSERT + "serial = CASE WHEN r.serial < excluded.serial THEN excluded.serial END"
_ISSUE_PLAIN = _ISSUE % "''"
_ALL_IDS = "(SELECT string_agg(CAST(id AS text), ' ') FROM given)"
_ISSUE_WITH_IDS = f"%s {_ISSUE % _ALL_IDS} RETURNING ids"
_SPEND = _UPSERT % "NULL" + "serial = excluded.serial WHERE r.serial < excluded.serial"
_READ = "SELECT ids, at FROM actors_receipts WHERE writer = :writer AND serial = :serial"
_DELETE_OLDER = "DELETE FROM actors_receipts WHERE at < :cutoff"


class Receipt(NamedTuple):
    writer: int
    serial: int

    def issue(self, giving_ids: Query | None) -> Query:
        """The query that writes it. That also runs the clause `giving_ids`, and keeps the ids."""
        parameters = {"writer": self.writer, "serial": self.serial, "now": None}
        if giving_ids is None:
            return _ISSUE_PLAIN, parameters
        return _ISSUE_WITH_IDS % giving_ids[0], parameters | giving_ids[1]


def ids_in(rows: Sequence[Any]) -> list[tuple[int]]:
    """The rows of the query that gave ids, from those of a receipt."""
    return [(int(each),) for each in rows[0][0].split()]


@repeatable
@reads_clock_itself
def inquire(tx: Transaction, receipt: Receipt) -> Operation[Sequence[Any] | None]:
    """The receipt's rows if its transaction committed. If not, it now never will."""
    parameters = receipt._asdict() | {"now": None}
    tx.defer(_SPEND, parameters)
    rows: Sequence[Any] = yield _READ, parameters
    return None if rows[0][0] is None else rows


@repeatable
def delete_expired(tx: Transaction) -> Operation[None]:
    yield _DELETE_OLDER, {"cutoff": tx.now - _KEPT_SECONDS}
