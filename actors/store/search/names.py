"""Which queues, tasks, limits and keys there are, to tell a mistyped name from a real one."""

import json
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.spelling import suggest
from actors.model.validation import MAX_ID
from actors.store.limits import stored
from actors.store.search.filter import Filter
from actors.store.search.ids import find_ids
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_LANES = "SELECT DISTINCT queue, task FROM actors_counts"
_PROFILES = "SELECT profile FROM actors_workers"


class Names(NamedTuple):
    by_kind: dict[str, set[str]]
    """Under "queue", "task" and "limit"."""
    aliases: dict[str, str]


def read_names(tx: Transaction) -> Operation[Names]:
    """Those that a job, a worker or a stored policy has."""
    lanes, profiles, rows = yield [(_LANES, {}), (_PROFILES, {}), stored.UNKEYED]
    queues, tasks = {queue for queue, _ in lanes}, {task for _, task in lanes}
    names = Names({"queue": queues, "task": tasks, "limit": set()}, {})
    for scope, row in stored.gather(rows).items():
        if row.has_policy:
            for kind, name in Scope(*scope).parts().items():
                names.by_kind[kind].add(name)
    for profile in (json.loads(text) for (text,) in profiles):
        tasks.update(profile["tasks"])
        queues.update(profile["queues"] or (), profile.get("task_queues", ()))
        names.aliases.update(profile.get("aliases", {}))
    return names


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
