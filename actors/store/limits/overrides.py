"""Overrides: limits that an operator sets, which beat what the code declares."""

from actors.model.errors import ConfigError
from actors.model.limiter import Scope
from actors.model.policy import Override
from actors.spelling import suggest
from actors.store.limits import stored
from actors.store.limits.names import read_names
from actors.store.limits.stored import lock_name
from actors.store.schema.stored_json import write_override
from actors.store.sql.operation import Operation, repeatable
from actors.store.transaction import Transaction

_ANY_FOR_KEYS = """
    SELECT 1 FROM actors_limits INDEXED BY actors_limit_overrides
    WHERE override IS NOT NULL AND queue = :queue AND task = :task AND key <> '' LIMIT 1"""


@repeatable
def set_override(
    tx: Transaction, scope: Scope, given: Override, is_surely_real: bool
) -> Operation[None]:
    """Change the parts that are given, and keep the rest of any earlier override."""
    scope = yield from _resolve(tx, scope, is_surely_real)
    tx.lock([lock_name(scope)])
    old = (yield from stored.read_one(scope)).read_override()
    yield from _store(tx, scope, given.on_top_of(old))


def reset_override(tx: Transaction, scope: Scope, is_surely_real: bool) -> Operation[bool]:
    """False if there was none."""
    scope = yield from _resolve(tx, scope, is_surely_real)
    tx.lock([lock_name(scope)])
    if had_one := bool((yield from stored.read_one(scope)).override):
        yield from _store(tx, scope, Override())
    return had_one


def _store(tx: Transaction, scope: Scope, override: Override) -> Operation[None]:
    stored.save(tx, "override", [(*scope, write_override(override))])
    if scope.key:  # So that claims know to take the lock, and to count what each key runs.
        has_any = bool((yield _ANY_FOR_KEYS, {"queue": scope.queue, "task": scope.task}))
        stored.save(tx, "has_key_overrides", [(scope.queue, scope.task, "", int(has_any))])
    stored.announce(tx, scope)


def _resolve(tx: Transaction, scope: Scope, is_surely_real: bool) -> Operation[Scope]:
    """The scope under its own name. An override of a name that nothing has would do nothing."""
    known, aliases = yield from read_names(tx)
    [(kind, name)] = scope._replace(key="").parts().items()
    if not is_surely_real and name not in known[kind]:
        advice = suggest(name, known[kind]) or "; no job or worker has it"
        if not known[kind]:
            advice = f"; no job or worker has any {kind} yet"
        raise ConfigError(f"unknown {kind} {name!r}{advice}")
    return scope if scope.queue else scope._replace(task=aliases.get(scope.task, scope.task))
