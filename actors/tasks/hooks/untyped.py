"""Values with no annotation. What JSON has no form for is stored with the name of its type:

    {"$actors": "date", "value": "2030-01-31"}
    {"$actors": "dict", "value": [[1, "a"]]}      # Its keys are not all text, or one is "$actors".

The names are a fixed list, so stored text never chooses what is imported or called.
"""

import json
import marshal
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

import cattrs

from actors.tasks.hooks.data import PRIMITIVES, Hook, expect
from actors.tasks.plain import MARK

# A datetime is a date too, so it comes first.
_TEXTS = {x.__name__: x for x in (datetime, date, time, timedelta, UUID, Decimal, bytes)}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "set": set}
_NAMES = (*_TEXTS, *_COLLECTIONS, "dict")


def is_untyped(kind: Any) -> bool:
    return kind is Any or kind is object or isinstance(kind, TypeVar)


def name_in(data: Any) -> str | None:
    """The name of the type that this data is marked with, if it is."""
    is_marked = type(data) is dict and len(data) == 2 and "value" in data
    return data[MARK] if is_marked and data.get(MARK) in _NAMES else None


def has_marks(data: Any) -> bool:
    """Never wrongly false. Most data has none, and is passed over at the speed of C."""
    try:
        return isinstance(data, dict | list) and MARK.encode() in marshal.dumps(data)
    except ValueError:  # It has parts that are not JSON data.
        return True


def mapping_of(keys: Iterable[Any], values: Iterable[Any]) -> Any:
    """The stored form of a mapping whose keys may be of any type."""
    keys = list(keys)
    if all(isinstance(key, str) for key in keys) and MARK not in keys:
        return dict(zip(keys, values, strict=True))
    return {MARK: "dict", "value": [list(pair) for pair in zip(keys, values, strict=True)]}


def untyped_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    def write(value: Any) -> Any:
        if type(value) in PRIMITIVES or type(value) is object:
            return value
        if isinstance(value, list):
            return list(map(write, value))
        if isinstance(value, Mapping):
            return mapping_of(map(write, value), map(write, value.values()))
        for name, each in _COLLECTIONS.items():
            if isinstance(value, each):
                return {MARK: name, "value": list(map(write, value))}
        for name, each in _TEXTS.items():
            if isinstance(value, each):
                return {MARK: name, "value": converter.unstructure(value, each)}
        return converter.unstructure(value)

    return write


def untyped_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    def read(data: Any) -> Any:
        if type(data) is list:
            return list(map(read, data))
        if not isinstance(data, dict):
            return data
        if (name := name_in(data)) is None:
            return {key: read(each) for key, each in data.items()}
        if name in _TEXTS:
            return converter.structure(data["value"], _TEXTS[name])
        items = read(expect(data["value"], list))
        return dict(items) if name == "dict" else _COLLECTIONS[name](items)

    return lambda data, _: read(data) if has_marks(data) else data


def without_marks(data: Any) -> Any:
    """The data as it is stored where an annotation gives its types."""
    if type(data) is list:
        return list(map(without_marks, data))
    if type(data) is not dict:
        return data
    if (name := name_in(data)) is None:
        return {key: without_marks(each) for key, each in data.items()}
    value = without_marks(data["value"])
    if name == "dict":
        return {key if isinstance(key, str) else json.dumps(key): each for key, each in value}
    return value
