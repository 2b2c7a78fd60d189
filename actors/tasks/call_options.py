"""The options of one call: how each is checked, and where in a `Placement` it goes."""

import json
from collections.abc import Mapping

from actors.model import validation
from actors.model.limit import write_costs
from actors.model.tags import write_tags
from actors.model.validation import Check, optional, positive_seconds
from actors.model.work import Placement

_MAX_HEADERS_BYTES = 16_384


def _key(name: str, value: object) -> str | None:
    return None if value is None else validation.name(name, value, validation.MAX_KEY_BYTES)


def _replaces(name: str, value: object) -> bool:
    return validation.either(name, value, "keep", "replace") == "replace"


def write_headers(name: str, value: object) -> str | None:
    if not isinstance(value, Mapping) or not all(
        isinstance(part, str) for pair in value.items() for part in pair
    ):
        validation.refuse(name, value, "give a mapping of strings to strings")
    text = json.dumps(dict(value))
    if len(text) > _MAX_HEADERS_BYTES:
        validation.refuse(name, value, f"they must take at most {_MAX_HEADERS_BYTES} bytes as JSON")
    return text if value else None


# Each gives the form that a `Placement` holds. Defaults come from the task.
_CHECKS: dict[str, Check] = {
    "queue": validation.name,
    "priority": lambda name, value: -validation.priority(name, value),
    "timeout": optional(positive_seconds),
    "fail_fast": lambda name, value: int(validation.flag(name, value)),
    "delay": optional(validation.seconds),
    "run_at": optional(validation.instant),
    "expires_in": optional(positive_seconds),
    "key": lambda name, value: _key(name, value) or "",
    "unique_key": _key,
    "unique_for": optional(positive_seconds),
    "on_duplicate": _replaces,
    "max_delay": optional(validation.seconds),
    "headers": write_headers,
    "tags": write_tags,
    "cost": write_costs,
}
_STORED_AS = {"priority": "rank", "on_duplicate": "replace", "cost": "costs"}

# Each option's index in a Placement, and its check. `Call.options` may run once for every job, so
# it checks only the options that it is given.
INDEX_AND_CHECK: dict[str, tuple[int, Check]] = {
    name: (Placement._fields.index(_STORED_AS.get(name, name)), check)
    for name, check in _CHECKS.items()
}
