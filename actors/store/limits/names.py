"""Which queues, tasks and limits there are."""

import json
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.store.limits import stored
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
