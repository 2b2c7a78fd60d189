"""What workers' code says of each task, kept for when none of them is running.

The worker that starts last wins. `actors_backlog` needs a task's queue, and every worker needs
its retention.
"""

import json
from collections.abc import Collection, Mapping

from actors.model.policy import Retention, TaskPolicy
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_DECLARE = """
    INSERT INTO actors_tasks ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT (name) DO UPDATE
    SET task = excluded.task, queue = excluded.queue, retention = excluded.retention"""
_RETENTIONS = "SELECT name, retention FROM actors_tasks WHERE retention IS NOT NULL"
_SCHEDULES_IN_CODE = "SELECT name, coded, left_code FROM actors_schedules WHERE coded IS NOT NULL"
_SET_LEFT_CODE = "UPDATE actors_schedules SET left_code = :left_code WHERE name = :name"

Declaration = tuple[str, str, str, str | None]


def declaration(name: str, policy: TaskPolicy) -> Declaration:
    """For a task's own name, or an alias."""
    own = policy.retention
    retention = own and json.dumps([own.keep, own.min_age_seconds, own.dead_max_age_seconds])
    return name, policy.name, policy.queue, retention or None


def declare(
    tx: Transaction,
    tasks: Collection[Declaration],
    queues: Collection[str] | None,
    schedules: Collection[str],
) -> Operation[None]:
    """For a worker that has these tasks and schedules in its code, and serves these queues."""
    if tasks:
        tx.defer(_DECLARE, {"rows": Rows.of("name task queue retention", sorted(tasks))})
    # A schedule that was taken out of the code stays due, and must not keep a fleet awake.
    names = {name for name, *_ in tasks}
    for name, text, had_left in sorted((yield _SCHEDULES_IN_CODE, {})):
        call = json.loads(text)["options"]
        would_run_it = call["task"] in names and (queues is None or call["queue"] in queues)
        has_left = name not in schedules and (would_run_it or had_left)
        if has_left != had_left:
            tx.defer(_SET_LEFT_CODE, {"name": name, "left_code": int(has_left)})


def read_retentions(tx: Transaction) -> Operation[Mapping[str, Retention]]:
    """Of the tasks that have their own."""
    return {name: Retention(*json.loads(text)) for name, text in (yield _RETENTIONS, {})}
