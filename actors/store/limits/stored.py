"""The rows that hold each scope's pause, declared policy, override and usage.

A scope has a row in `actors_limits`, in `actors_limit_details`, or in both. The first holds only
what 0.1.0 can read. This module hides the seam.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from actors.model.limiter import Limiter, Scope, Usage
from actors.model.policy import Override, SharedPolicy
from actors.model.records import EventKind
from actors.store.schema import stored_json
from actors.store.schema.stored_json import PolicyTexts
from actors.store.sql.operation import Operation, Query
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

ScopeKey = tuple[str, str, str]  # Equal to a `Scope`, and cheaper to make for each of many keys.

_TABLES = "actors_limits", "actors_limit_details"
_BASICS = "SELECT queue, task, key, 0, paused, policy, usage, NULL FROM"
_DETAILS = "SELECT queue, task, key, 1, has_key_overrides, policy, usage, override FROM"
_ALL_BASICS, _ALL_DETAILS = f"{_BASICS} {_TABLES[0]}", f"{_DETAILS} {_TABLES[1]}"
UNKEYED: Query = f"{_ALL_BASICS} WHERE key = '' UNION ALL {_ALL_DETAILS} WHERE key = ''", {}
OVERRIDDEN: Query = f"{_ALL_DETAILS} WHERE override IS NOT NULL", {}
# Caps keep no rows, and one look at the range shows that for any number of keys.
_OF_KEYS = """
    (SELECT 1 FROM {0} WHERE key BETWEEN :low AND :high ORDER BY key LIMIT 1) AS any_in_range
    CROSS JOIN {0} WHERE key IN :keys AND task IN :tasks"""
_KEYED = f"""
    {_BASICS} {_OF_KEYS.format(_TABLES[0])} UNION ALL {_DETAILS} {_OF_KEYS.format(_TABLES[1])}"""
_UPSERT = """
    INSERT INTO %s ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT (key, task, queue) DO UPDATE SET %s"""

_SAYS_NOTHING = {
    "actors_limits": "paused = 0 AND policy IS NULL",
    "actors_limit_details": "has_key_overrides = 0 AND policy IS NULL AND override IS NULL",
}
_FORGET = """
    DELETE FROM %s WHERE (key, task, queue) IN (
        SELECT key, task, queue FROM %s WHERE idle_at < :now AND %s LIMIT :limit {skip}
    ) RETURNING 1"""


class Stored(NamedTuple):
    paused: bool = False
    policy: str | None = None
    usage: str | None = None
    has_key_overrides: bool = False
    more_policy: str | None = None
    more_usage: str | None = None
    override: str | None = None

    @property
    def declared(self) -> PolicyTexts:
        return PolicyTexts(self.policy, self.more_policy)

    @property
    def has_policy(self) -> bool:
        return bool(self.policy or self.more_policy or self.override or self.has_key_overrides)

    def policy_in_force(self, scope: ScopeKey) -> SharedPolicy:
        """For a scope without a key."""
        return stored_json.read_policy_in_force(
            self.declared, self.override, self.has_key_overrides, Scope(*scope).is_named
        )

    def read_override(self) -> Override:
        return stored_json.read_override(self.override)

    def read_usage(self) -> Usage:
        return stored_json.read_usage(self.usage, self.more_usage)


NOTHING = Stored()


def of_keys(tasks: Collection[str], keys: Collection[str]) -> Query:
    """The query for the scopes that have one of these tasks and one of these keys."""
    return _KEYED, {"tasks": tasks, "keys": keys, "low": min(keys), "high": max(keys)}


def gather(rows: Iterable[Sequence[Any]]) -> dict[ScopeKey, Stored]:
    """What the rows of one of this module's queries say of each scope."""
    found: dict[ScopeKey, Stored] = {}
    details = []
    for queue, task, key, is_details, flag, policy, usage, override in rows:
        if is_details:
            details.append(((queue, task, key), (flag > 0, policy, usage, override)))
        else:
            found[queue, task, key] = Stored(flag > 0, policy, usage)
    for scope, rest in details:
        found[scope] = Stored(*found.get(scope, NOTHING)[:3], *rest)
    return found


def read_one(scope: Scope) -> Operation[Stored]:
    return gather((yield of_keys([scope.task], [scope.key]))).get(scope, NOTHING)


def lock_name(scope: Scope) -> str:
    """The lock of a scope's limits, and its keys'. Every release must spell it the same."""
    return f"({scope.queue!r}, {scope.task!r})"


def _save(tx: Transaction, table: str, columns: str, rows: list[tuple[Any, ...]]) -> None:
    if rows:
        assignments = ", ".join(f"{name} = excluded.{name}" for name in columns.split())
        parameters = {"rows": Rows.of(f"queue task key {columns}", sorted(rows))}
        tx.defer(_UPSERT % (table, assignments), parameters)


def save_usage(tx: Transaction, changed: Sequence[Limiter], lined_up: Sequence[Limiter]) -> None:
    """`lined_up` are those whose lines have changed."""
    basics = [(*x.scope, stored_json.write_usage(x.usage), x.idle_at()) for x in changed]
    _save(tx, "actors_limits", "usage idle_at", basics)
    details = [
        (*each.scope, stored_json.write_more_usage(each.usage), _details_idle_at(each))
        for each in {*lined_up, *(each for each in changed if each.name)}
    ]
    _save(tx, "actors_limit_details", "usage idle_at", details)


def _details_idle_at(limiter: Limiter) -> float:
    # A place in line outlasts its reservation, since its worker may have no slot for a while.
    return max(limiter.idle_at(), limiter.now + 86400 if limiter.usage.line else 0.0)


def save_declared(
    tx: Transaction, new: Mapping[Scope, PolicyTexts], old: Mapping[ScopeKey, Stored]
) -> None:
    for part, table in enumerate(_TABLES):
        rows = [
            (*scope, texts[part])
            for scope, texts in new.items()
            if texts[part] != old.get(scope, NOTHING).declared[part]
        ]
        _save(tx, table, "policy", rows)


def save_override(tx: Transaction, scope: Scope, override: Override) -> None:
    _save(tx, _TABLES[1], "override", [(*scope, stored_json.write_override(override))])


def save_has_key_overrides(tx: Transaction, scope: Scope, has_any: bool) -> None:
    _save(tx, _TABLES[1], "has_key_overrides", [(*scope, int(has_any))])


def announce(tx: Transaction, scope: Scope) -> None:
    """Tell workers that jobs which this scope has held may now start."""
    tx.key_news.add(("", scope.key, 0))
    tx.wakeups.add(Topic.READY)


def set_paused(tx: Transaction, scope: Scope, paused: bool) -> Operation[bool]:
    """False if the scope was so already."""
    if paused == (yield from read_one(scope)).paused:
        return False
    _save(tx, "actors_limits", "paused", [(*scope, int(paused))])
    tx.record(EventKind.PAUSED if paused else EventKind.RESUMED, None, scope)
    if scope.key and not paused:
        announce(tx, scope)
    tx.wakeups.add(Topic.READY)
    return True


def any_idle(tx: Transaction) -> Operation[bool]:
    queries: list[Query] = [
        (f"SELECT min(idle_at) FROM {table} WHERE {_SAYS_NOTHING[table]}", {}) for table in _TABLES
    ]
    return any(at is not None and at < tx.now for [(at,)] in (yield queries))


def forget_idle(tx: Transaction, limit: int) -> Operation[bool]:
    """Delete usage that has run out, so that keys which come and go leave nothing behind."""
    parameters = {"now": tx.now, "limit": limit}
    return any((yield [(_FORGET % (x, x, _SAYS_NOTHING[x]), parameters) for x in _TABLES]))
