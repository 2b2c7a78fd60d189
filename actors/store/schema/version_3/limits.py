"""A scope has one row, with one text for its policy and one for its usage."""

import json

from actors.store.schema.changes import Change
from actors.store.sql.operation import Operation, chunks
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_DETAILS = """
    SELECT d.queue, d.task, d.key, d.has_key_overrides, d.override, d.idle_at, l.idle_at,
        d.policy, l.policy, d.usage, l.usage
    FROM actors_limit_details d
    LEFT JOIN actors_limits l ON l.key = d.key AND l.task = d.task AND l.queue = d.queue"""
_COLUMNS = "queue task key has_key_overrides override idle_at policy usage"
_SAVE = """
    INSERT INTO actors_limits ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT (key, task, queue) DO UPDATE SET has_key_overrides = excluded.has_key_overrides,
        override = excluded.override, idle_at = excluded.idle_at, policy = excluded.policy,
        usage = excluded.usage"""

_NO_LIMITS = {"rate": None, "cap": 0, "budget": None, "breaker": None}
_NO_POLICY = {"limits": _NO_LIMITS, "per_key": _NO_LIMITS, "lifo": False, "weight": 1}
_NO_USAGE = "[0.0, 0.0, 0.0, 0.0, [], 0.0, []]"


def _joined_policy(details: str | None, basics: str | None) -> str | None:
    if not details:
        return basics
    more = {("named" if x == "limits" else x): value for x, value in json.loads(details).items()}
    return json.dumps((json.loads(basics) if basics else _NO_POLICY) | more)


def _joined_usage(details: str | None, basics: str | None) -> str | None:
    if not details:
        return basics
    more = json.loads(details)
    first = json.loads(basics or _NO_USAGE)
    return json.dumps([*first, more["window"], more["interval"], more["line"]])


def _fold_details_in(tx: Transaction) -> Operation[None]:
    rows = []
    for *same, idle_at, other_idle_at, policy, basic_policy, usage, basic_usage in (
        yield (
            _DETAILS,
            {},
        )
    ):
        texts = _joined_policy(policy, basic_policy), _joined_usage(usage, basic_usage)
        rows.append((*same, max(idle_at, other_idle_at or 0.0), *texts))
    for some in chunks(rows):
        yield _SAVE, {"rows": Rows.of(_COLUMNS, some)}


CHANGES: list[Change] = [
    "ALTER TABLE actors_limits ADD COLUMN has_key_overrides smallint NOT NULL DEFAULT 0",
    "ALTER TABLE actors_limits ADD COLUMN override text",
    _fold_details_in,
    "DROP TABLE actors_limit_details",
    "CREATE INDEX actors_limit_overrides ON actors_limits (queue, task) WHERE override IS NOT NULL",
]
