"""The rows that hold each scope's pause, declared policy, override and usage."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from actors.model.limiter import Limiter, Scope, Usage
from actors.model.policy import Override, SharedPolicy
from actors.model.records import EventKind
from actors.store.schema import stored_json
from actors.store.sql.operation import Operation, Query
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

ScopeKey = tuple[str, str, str]  # Equal to a `Scope`, and cheaper to make for each of many keys.

_ALL = """
    SELECT queue, task, key, is_paused, policy, usage, has_key_overrides, override FROM"""
UNKEYED: Query = f"{_ALL} actors_limits WHERE key = ''", {}
UNKEYED_AND_ONE_MORE: Query = (
    f"""{UNKEYED[0]} UNION ALL
    SELECT * FROM ({_ALL} actors_limits WHERE key > '' ORDER BY key LIMIT 1) AS first""",
    {},
)
"""The one more shows whether any key has a row."""
OVERRIDDEN: Query = f"{_ALL} actors_limits WHERE override IS NOT NULL", {}
# Caps keep no rows, and one look at the range shows that for any number of keys.
_KEYED = f"""{_ALL} (
        SELECT 1 FROM actors_limits WHERE key BETWEEN :low AND :high ORDER BY key LIMIT 1
    ) AS any_in_range CROSS JOIN actors_limits WHERE key IN :keys"""
_ONE = f"{_ALL} actors_limits WHERE key = :key AND task = :task AND queue = :queue"
_UPSERT = """
    INSERT INTO actors_limits ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT (key, task, queue) DO UPDATE SET %s"""

_SAYS_NOTHING = "is_paused = 0 AND has_key_overrides = 0 AND policy IS NULL AND override IS NULL"
_FIRST_IDLE = f"SELECT min(idle_at) FROM actors_limits WHERE {_SAYS_NOTHING}"
_FORGET = f"""
    DELETE FROM actors_limits WHERE (key, task, queue) IN (
        SELECT key, task, queue FROM actors_limits
        WHERE idle_at < :now AND {_SAYS_NOTHING} LIMIT :limit {{skip}}
    ) RETURNING 1"""


class Stored(NamedTuple):
    paused: bool = False
    policy: str | None = None
    usage: str | None = None
    has_key_overrides: bool = False
    override: str | None = None

    @property
    def has_policy(self) -> bool:
        return bool(self.policy or self.override or self.has_key_overrides)

    @property
    def may_have_probes(self) -> bool:
        return self.usage is not None and stored_json.may_have_probes(self.usage)

    def policy_in_force(self, scope: ScopeKey) -> SharedPolicy:
        """For a scope without a key."""
        return stored_json.read_policy_in_force(
            self.policy, self.override, self.has_key_overrides, Scope(*scope).is_named
        )

    def read_override(self) -> Override:
        return stored_json.read_override(self.override)

    def read_usage(self) -> Usage:
        return stored_json.read_usage(self.usage)


NOTHING = Stored()


def of_keys(keys: Collection[str]) -> Query:
    return _KEYED, {"keys": keys, "low": min(keys), "high": max(keys)}


def gather(rows: Iterable[Sequence[Any]]) -> dict[ScopeKey, Stored]:
    """What the rows of one of this module's queries say of each scope."""
    return {
        (queue, task, key): Stored(paused > 0, policy, usage, has_key_overrides > 0, override)
        for queue, task, key, paused, policy, usage, has_key_overrides, override in rows
    }


def read_one(scope: Scope) -> Operation[Stored]:
    return gather((yield _ONE, scope._asdict())).get(scope, NOTHING)


def lock_name(scope: Scope) -> str:
    """The lock of a scope's limits, and its keys'. Every release must spell it the same."""
    return f"({scope.queue!r}, {scope.task!r})"


def save(tx: Transaction, columns: str, rows: list[tuple[Any, ...]]) -> None:
    """Each row is a scope, followed by its values for these columns."""
    if rows:
        assignments = ", ".join(f"{name} = excluded.{name}" for name in columns.split())
        parameters = {"rows": Rows.of(f"queue task key {columns}", sorted(rows))}
        tx.defer(_UPSERT % assignments, parameters)


def save_usage(tx: Transaction, changed: Sequence[Limiter]) -> None:
    rows = [(*x.scope, stored_json.write_usage(x.usage), x.idle_at()) for x in changed]
    save(tx, "usage idle_at", rows)


def announce(tx: Transaction, scope: Scope) -> None:
    """Tell workers that jobs which this scope has held may now start."""
    tx.freed_keys.add(scope.key)
    tx.wakeups.add(Topic.READY)


def set_paused(tx: Transaction, scope: Scope, paused: bool) -> Operation[bool]:
    """False if the scope was so already."""
    if paused == (yield from read_one(scope)).paused:
        return False
    save(tx, "is_paused", [(*scope, int(paused))])
    tx.record(EventKind.PAUSED if paused else EventKind.RESUMED, None, scope)
    if scope.key and not paused:
        announce(tx, scope)
    tx.wakeups.add(Topic.READY)
    return True


def any_idle(tx: Transaction) -> Operation[bool]:
    [(idle_at,)] = yield _FIRST_IDLE, {}
    return idle_at is not None and idle_at < tx.now


def forget_idle(tx: Transaction, limit: int) -> Operation[bool]:
    """Delete usage that has run out, so that keys which come and go leave nothing behind."""
    return bool((yield _FORGET, {"now": tx.now, "limit": limit}))
