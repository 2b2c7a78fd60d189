"""The options of one call: how each is checked, and where in a `Placement` it goes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from actors.model import validation
from actors.model.limit import write_costs
from actors.model.tags import write_tags
from actors.model.validation import Check, option, optional, positive_seconds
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


@dataclass(frozen=True)
class _Options:
    """Each check gives the form that a `Placement` holds. Defaults come from the task."""

    queue: str | None = option(None, validation.name)
    priority: int | None = option(None, lambda name, value: -validation.priority(name, value))
    timeout: float | None = option(None, optional(positive_seconds))
    fail_fast: int | None = option(None, lambda name, value: int(validation.flag(name, value)))
    delay: float | None = option(None, optional(validation.seconds))
    run_at: float | None = option(None, optional(validation.instant))
    expires_in: float | None = option(None, optional(positive_seconds))
    key: str | None = option(None, lambda name, value: _key(name, value) or "")
    unique_key: str | None = option(None, _key)
    unique_for: float | None = option(None, optional(positive_seconds))
    on_duplicate: bool | None = option(None, _replaces)
    max_delay: float | None = option(None, optional(validation.seconds))
    headers: str | None = option(None, write_headers)
    tags: str | None = option(None, write_tags)
    cost: str | None = option(None, write_costs)


_STORED_AS = {"priority": "rank", "on_duplicate": "replace", "cost": "costs"}

# Each option's index in a Placement, and its check. `Call.options` may run once for every job, so
# it checks only the options that it is given, and builds no dataclass.
INDEX_AND_CHECK: dict[str, tuple[int, Check]] = {
    name: (Placement._fields.index(_STORED_AS.get(name, name)), check)
    for name, check in validation.checks_of(_Options).items()
}
