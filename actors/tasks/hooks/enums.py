"""Enums whose values are not JSON data. cattrs itself handles the others."""

import enum
from typing import Any

import cattrs

from actors.tasks.hooks.data import PRIMITIVES, Hook, as_json, expect
from actors.tasks.hooks.untyped import without_marks


def is_enum_of_objects(kind: Any) -> bool:
    """Whether this is an enum with values that JSON would change, such as tuples."""
    if not isinstance(kind, type) or not issubclass(kind, enum.Enum):
        return False
    return any(type(member.value) not in PRIMITIVES for member in kind)


def enum_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    return lambda member: without_marks(converter.unstructure(expect(member, kind).value))


def enum_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    def read(data: Any, _: Any) -> Any:
        for member in kind:
            if as_json(without_marks(converter.unstructure(member.value))) == data:
                return member
        return kind(data)

    return read
