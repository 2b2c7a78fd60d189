"""Finding what storing a value would change.

`==` is not enough. It takes one time zone for another, and it skips the fields that a class leaves
out of its comparison. So values are compared part by part.

A part may arrive as an equal one of another class, as a `StrEnum` member arrives as a `str`. That
is no loss: it is read as the class that its annotation promises, and code can rely on no more.
"""

import dataclasses
import marshal
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any, NamedTuple

import attrs

_PRIMITIVES = frozenset({int, str, bool, bytes, NoneType})
# What typing and attrs keep on an instance for themselves.
_BOOKKEEPING = ("__orig_class__", "_attrs_cached_hash")


class Change(NamedTuple):
    """A part of a value, and what it would become. `path` leads to it, as in `.items[0]`."""

    path: str
    sent: Any
    received: Any


class _Missing:
    def __repr__(self) -> str:
        return "missing"


MISSING = _Missing()


def find_change(sent: Any, received: Any, *, exact: bool = False) -> Change | None:
    """The first part that loses data, if any does. With `exact`, a change of class counts too."""
    return _compare(sent, received, exact, set())


def is_model(value: Any) -> bool:
    """Whether this is an instance of a pydantic model."""
    kind: type = type(value)
    return _is_model_class(kind)


@lru_cache(maxsize=1024)
def _is_model_class(kind: type) -> bool:
    return hasattr(kind, "__pydantic_fields_set__")


@lru_cache(maxsize=1024)
def _keeps_fields_in_dict(kind: type) -> bool:
    """Whether this is a dataclass or an attrs class whose whole state is its `__dict__`."""
    slotted = any(vars(each).get("__slots__") is not None for each in kind.__mro__)
    return not slotted and (dataclasses.is_dataclass(kind) or attrs.has(kind))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a dataclass, an attrs class or a model. None for any other value."""
    kind = type(value)
    if is_model(value):
        declared = (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    elif dataclasses.is_dataclass(kind):
        declared = {x.name: getattr(value, x.name, MISSING) for x in dataclasses.fields(kind)}
    elif attrs.has(kind):
        declared = {x.name: getattr(value, x.name, MISSING) for x in attrs.fields(kind)}
    else:
        return None
    for name, each in getattr(value, "__dict__", {}).items():
        if name in declared or name in _BOOKKEEPING:
            continue
        if not isinstance(getattr(kind, name, None), cached_property):
            declared[name] = each
    return declared


def _compare(sent: Any, received: Any, exact: bool, seen: set[tuple[int, int]]) -> Change | None:
    if sent is received:
        return None
    kind: type = type(sent)
    their_kind: type = type(received)
    if kind is not their_kind:
        if exact or not _equal(sent, received):
            return Change("", sent, received)
        return _compare_parts(sent, received, exact, seen)
    if kind in _PRIMITIVES:
        return None if sent == received else Change("", sent, received)
    if kind in (list, dict, tuple) and _same_plain_data(sent, received):
        return None
    if isinstance(sent, list) and _same_plain_records(sent, received):
        return None
    if _keeps_fields_in_dict(kind) and _same_plain_data(vars(sent), vars(received)):
        return None
    return _compare_parts(sent, received, exact, seen)


def _equal(sent: Any, received: Any) -> bool:
    try:
        return bool(sent == received)
    except (ValueError, ArithmeticError):  # Arrays and signalling NaNs refuse to say.
        return False


def _compare_parts(
    sent: Any, received: Any, exact: bool, seen: set[tuple[int, int]]
) -> Change | None:
    parts = _parts(sent, received)
    if parts is None:
        return None if _same_whole(sent, received) else Change("", sent, received)
    # A field may lead back to its owner, as a child's `parent` does.
    pair = id(sent), id(received)
    if pair in seen:
        return None
    seen.add(pair)
    for step, key, ours, theirs in parts:
        if change := _compare(ours, theirs, exact, seen):
            return change._replace(path=step.format(key) + change.path)
    seen.remove(pair)
    return None


def _same_plain_data(sent: Any, received: Any) -> bool:
    """A shortcut at C speed: marshal takes only exact built-in types, and records each one."""
    try:
        # Later versions of the format also record which objects are shared.
        return marshal.dumps(sent, 2) == marshal.dumps(received, 2)
    except ValueError:
        return False


def _same_plain_records(sent: list[Any], received: list[Any]) -> bool:
    """The same shortcut for rows of one class, which is what most long lists are."""
    kinds: set[type] = {*map(type, sent), *map(type, received)}
    return (
        len(kinds) == 1
        and _keeps_fields_in_dict(kinds.pop())
        and _same_plain_data(list(map(vars, sent)), list(map(vars, received)))
    )


# The template of a step in a path, the key to fill it with, and the part of each value.
_Parts = Iterator[tuple[str, Any, Any, Any]]


def _parts(sent: Any, received: Any) -> _Parts | None:
    """The matching parts of two values. None if they are compared whole."""
    if (fields := fields_of(sent)) is not None:
        return _record_parts(sent, received, fields)
    if isinstance(received, list | tuple | deque | set | frozenset | Mapping):
        return _collection_parts(sent, received)
    return None


def _record_parts(sent: Any, received: Any, ours: dict[str, Any]) -> _Parts:
    theirs = fields_of(received) or {}
    for name in ours | theirs:
        yield ".{}", name, ours.get(name, MISSING), theirs.get(name, MISSING)
    if is_model(sent) and sent.model_fields_set != received.model_fields_set:
        yield ".{}", "model_fields_set", sent.model_fields_set, received.model_fields_set


def _collection_parts(sent: Any, received: Any) -> _Parts:
    yield ".{}", "__len__()", len(sent), len(received)
    if isinstance(sent, deque) and isinstance(received, deque):
        yield ".{}", "maxlen", sent.maxlen, received.maxlen
    if isinstance(sent, defaultdict) and isinstance(received, defaultdict):
        yield ".{}", "default_factory", sent.default_factory, received.default_factory
    if isinstance(received, list | tuple | deque):
        for index, pair in enumerate(zip(sent, received, strict=True)):
            yield "[{}]", index, *pair
        return
    # Looking a key up gives the equal one of the other side, which may yet be of another type.
    their_keys = {key: key for key in received}
    for key in sent:
        yield "{{{!r}}}", key, key, their_keys.get(key, MISSING)
        if isinstance(sent, Mapping):
            yield "[{!r}]", key, sent[key], received[key]


def _same_whole(sent: Any, received: Any) -> bool:
    if isinstance(sent, datetime | time):
        return _clock_reading(sent) == _clock_reading(received)
    if isinstance(sent, float | Decimal) and type(sent) is type(received):
        return str(sent) == str(received)  # Covers NaN, the sign of zero and trailing zeros.
    try:
        if sent == received:
            return True
    except ValueError:  # An array refuses to say.
        return True
    if callable(sent):
        return False
    if (state := sent.__getstate__()) is not None:
        return find_change(state, received.__getstate__()) is None
    return not any("__eq__" in vars(kind) for kind in type(sent).__mro__[:-1])


def _clock_reading(value: datetime | time) -> tuple[Any, ...]:
    zone = value.tzinfo
    # Libraries have their own classes for a fixed offset, which all tell the same time.
    has_rules = zone is not None and (hasattr(zone, "key") or zone.utcoffset(None) is None)
    return value.isoformat(), value.fold, str(zone) if has_rules else None
