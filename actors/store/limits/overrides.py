"""Overrides: limits that an operator sets, which beat what the code declares."""

import json

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.limiter import Scope
from actors.model.policy import Override
from actors.store.limits import stored
from actors.store.limits.stored import lock_name
from actors.store.sql.operation import Operation, repeatable
from actors.store.transaction import Transaction

_LANES = "SELECT DISTINCT queue, task FROM actors_counts"
_PROFILES = "SELECT profile FROM actors_workers"
_ANY_FOR_KEYS = """
    SELECT 1 FROM actors_limit_details INDEXED BY actors_limit_overrides
    WHERE override IS NOT NULL AND queue = :queue AND task = :task AND key <> '' LIMIT 1"""


@repeatable
def set_override(
    tx: Transaction, scope: Scope, given: Override, is_surely_real: bool
) -> Operation[None]:
    """Change the parts that are given, and keep the rest of any earlier override."""
    scope = yield from _resolve(scope, is_surely_real)
    tx.lock([lock_name(scope)])
    old = (yield from stored.read_one(scope)).read_override()
    yield from _store(tx, scope, given.on_top_of(old))


def reset_override(tx: Transaction, scope: Scope, is_surely_real: bool) -> Operation[bool]:
    """False if there was none."""
    scope = yield from _resolve(scope, is_surely_real)
    tx.lock([lock_name(scope)])
    if had_one := bool((yield from stored.read_one(scope)).override):
        yield from _store(tx, scope, Override())
    return had_one


def _store(tx: Transaction, scope: Scope, override: Override) -> Operation[None]:
    stored.save_override(tx, scope, override)
    if scope.key:  # So that claims know to take the lock, and to count what each key runs.
        has_any = bool((yield _ANY_FOR_KEYS, {"queue": scope.queue, "task": scope.task}))
        stored.save_has_key_overrides(tx, scope._replace(key=""), has_any)
    stored.announce(tx, scope)


def _resolve(scope: Scope, is_surely_real: bool) -> Operation[Scope]:
    """The scope under its own name. An override of a name that nothing has would do nothing."""
    lanes, profiles, rows = yield [(_LANES, {}), (_PROFILES, {}), stored.UNKEYED]
    known = {Scope(*each) for each, row in stored.gather(rows).items() if row.has_policy}
    known |= {each for queue, task in lanes for each in (Scope(queue), Scope("", task))}
    aliases: dict[str, str] = {}
    for profile in (json.loads(text) for (text,) in profiles):
        known |= {Scope("", task) for task in profile["tasks"]}
        known |= set(map(Scope, [*(profile["queues"] or ()), *profile.get("task_queues", ())]))
        aliases |= profile.get("aliases", {})
    if not is_surely_real and scope._replace(key="") not in known:
        [(kind, name)] = scope._replace(key="").parts().items()
        names = sorted(each.parts()[kind] for each in known if kind in each.parts())
        if not names:
            raise ConfigError(f"unknown {kind} {name!r}; no job or worker has any {kind} yet")
        validation.refuse_unknown([name], names, kind)
    return scope if scope.queue else scope._replace(task=aliases.get(scope.task, scope.task))
