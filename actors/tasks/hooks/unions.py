"""A union's value is stored plainly if it reads back right, or else with its member's name."""

import collections.abc as abc
import contextlib
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import cattrs
from cattrs.disambiguators import create_default_dis_func

from actors.model.validation import brief
from actors.tasks.comparison import find_change
from actors.tasks.hooks.data import PRIMITIVES, TAG, Hook, as_json, is_tagged
from actors.tasks.hooks.untyped import without_marks


def is_mixed_union(kind: Any, converter: cattrs.Converter) -> bool:
    """Whether this is a union that cattrs cannot read: any but of records whose fields differ."""
    if get_origin(kind) not in (Union, UnionType):
        return False
    members = [member for member in get_args(kind) if member is not NoneType]
    if len(members) < 2:
        return False
    if all(hasattr(x, "__dataclass_fields__") or hasattr(x, "__attrs_attrs__") for x in members):
        with contextlib.suppress(TypeError, ValueError):
            create_default_dis_func(converter, *members)
            return False
    return True


def _member_name(member: Any) -> str:
    return member.__name__ if isinstance(member, type) else str(member)


def union_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    members = get_args(kind)

    def forms(value: Any) -> abc.Iterator[Any]:
        """The ways to store a value, plainest first."""
        with contextlib.suppress(Exception):
            data = without_marks(converter.unstructure(value))
            yield {TAG: None, "value": data} if is_tagged(data) else data
        # Name the member only where it would be taken for another, as a Path for a str.
        for member in sorted(members, key=lambda each: each is not type(value)):
            with contextlib.suppress(Exception):
                yield {TAG: _member_name(member), "value": converter.unstructure(value, member)}

    def write(value: Any) -> Any:
        if type(value) in PRIMITIVES and type(value) in members:
            return value
        # Keep the value's own class if a member allows it, as `str | Colour` does for a Colour.
        for exact in (True, False):
            for data in forms(value):
                with contextlib.suppress(Exception):
                    copy = converter.structure(as_json(data), kind)
                    if find_change(value, copy, exact=exact) is None:
                        return data
        return converter.unstructure(value)  # The codec says what is wrong with it.

    return write


def union_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    members = get_args(kind)
    by_name = {_member_name(member): member for member in members}

    def read(data: Any, _: Any) -> Any:
        if type(data) in members and type(data) in PRIMITIVES:
            return data
        if is_tagged(data):
            name, data = data[TAG], data["value"]
            if name is not None:
                return converter.structure(data, by_name[name])
        for member in members:
            try:
                return converter.structure(data, member)
            except Exception:
                continue
        raise TypeError(f"expected {kind}, got {brief(data)}")

    return read
