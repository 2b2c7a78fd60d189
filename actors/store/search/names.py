"""Telling a mistyped queue, task or key from a real one."""

from actors.model.validation import MAX_ID
from actors.spelling import suggest
from actors.store.limits.names import read_names
from actors.store.search.filter import Filter
from actors.store.search.ids import find_ids
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction


def find_unknown(
    tx: Transaction, queue: str | None, task: str | None, key: str | None
) -> Operation[list[str]]:
    """A remark on each of these names that nothing has."""
    remarks = []
    if queue or task:
        known = (yield from read_names(tx)).by_kind
        for kind, name in (("queue", queue), ("task", task)):
            if name and name not in known[kind]:
                advice = suggest(name, known[kind])
                remarks.append(f"no job or worker has the {kind} {name!r}{advice}")
    if key and not (yield from find_ids(tx, Filter(key=key), 1, MAX_ID)):
        remarks.append(f"no job has the key {key!r}")
    return remarks
