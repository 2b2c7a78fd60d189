"""Readers of primitives. Unlike those of cattrs, they never turn "1" into 1."""

from types import NoneType
from typing import Any

from actors.tasks.hooks.data import expect


def read_primitive(value: Any, kind: Any) -> Any:
    if type(value) is kind:
        return value
    # cattrs sends subclasses here too, such as an IntEnum.
    base = next(each for each in (bool, int, str, NoneType) if issubclass(kind, each))
    return kind(expect(value, base))


def read_whole_number(value: Any, kind: Any) -> Any:
    # From 2**53 on, a float may have lost digits.
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return read_primitive(int(value) if is_whole else value, kind)


def read_float(value: Any, kind: Any) -> Any:
    number = kind(expect(value, int | float, "float"))
    # An int passes for a float, and stays an int as it would in a direct call.
    return value if kind is float and number == value else number
