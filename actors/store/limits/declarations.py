"""Whose code says what the limits are: the newest live worker's that declares them.

Each worker's row lists what it declares. Whenever a worker comes or goes, the stored policies are
brought in line with those lists. A policy that no live worker declares stays as it is.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from actors.model.limiter import Scope
from actors.model.policy import SharedPolicy
from actors.store.limits import stored
from actors.store.limits.stored import NOTHING, ScopeKey, Stored, lock_name
from actors.store.schema.stored_json import write_policy
from actors.store.sql.operation import Operation, repeatable
from actors.store.transaction import Transaction

# Until it is evicted, and not merely silent: after an outage, every worker seems silent.
_WORKERS = "SELECT id FROM actors_workers WHERE lease > 0"
_PROFILES = "SELECT id, profile FROM actors_workers WHERE id IN :ids"
_ORDER_STORED_JOBS = """
    UPDATE actors_jobs SET ordered = 1
    WHERE task = :task AND key <> '' AND finished_at IS NULL AND ordered IS NULL"""
_ANY_UNFINISHED = """
    SELECT sum(scheduled + blocked + pending + running + waiting) FROM actors_counts
    WHERE task = :task"""


class Declaration(NamedTuple):
    first_id: int  # A worker that loses its lease gets a new id, but is no newer for that.
    policies: Mapping[Scope, str | None]


class Survey(NamedTuple):
    declarations: Mapping[int, Declaration]  # By worker.
    rows: Mapping[ScopeKey, Stored]  # Of the wide scopes, and of the keys with overrides.

    def out_of_line(self) -> dict[Scope, str | None]:
        """The policies that are declared, but not stored."""
        wanted: dict[Scope, str | None] = {}
        for each in sorted(self.declarations.values(), key=lambda each: each.first_id):
            wanted |= each.policies
        return {x: new for x, new in wanted.items() if new != self.rows.get(x, NOTHING).policy}


def as_profile(policies: Mapping[Scope, SharedPolicy]) -> dict[str, Any]:
    return {"limits": [[*x[:2], write_policy(policy)] for x, policy in policies.items()]}


def survey(tx: Transaction, known: Mapping[int, Declaration] = {}) -> Operation[Survey]:
    """What is declared and what is stored. Declarations that are `known` are not read again."""
    workers, wide, overridden = yield [(_WORKERS, {}), stored.UNKEYED, stored.OVERRIDDEN]
    declarations = {each: known[each] for (each,) in workers if each in known}
    if new := [each for (each,) in workers if each not in known]:
        for worker_id, text in (yield _PROFILES, {"ids": new}):
            declarations[worker_id] = _read_declaration(worker_id, json.loads(text))
    return Survey(declarations, stored.gather(overridden) | stored.gather(wide))


def _read_declaration(worker_id: int, profile: Mapping[str, Any]) -> Declaration:
    policies = {Scope(queue, task): text for queue, task, text in profile["limits"]}
    return Declaration(profile.get("first_id") or worker_id, policies)


@repeatable
def bring_in_line(tx: Transaction) -> Operation[Survey]:
    """Store what is declared, and return how things then stand."""
    before = yield from survey(tx)
    if not (changed := before.out_of_line()):
        return before
    tx.lock(map(lock_name, changed))
    stored.save(tx, "policy", [(*scope, text) for scope, text in changed.items()])
    rows = dict(before.rows)
    for scope, text in changed.items():
        old = rows.get(scope, NOTHING)
        new = rows[scope] = old._replace(policy=text)
        stored.announce(tx, scope)
        if new.policy_in_force(scope).ordered and not old.policy_in_force(scope).ordered:
            [(unfinished,)] = yield _ANY_UNFINISHED, {"task": scope.task}
            if unfinished:  # They may have been enqueued before the task was ordered.
                tx.defer(_ORDER_STORED_JOBS, {"task": scope.task})
    return before._replace(rows=rows)
