"""A cattrs converter that never coerces: stored data fits the annotation or is refused."""

import base64
import collections
import collections.abc as abc
import contextlib
import dataclasses
import functools
import json
import operator
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import cattrs

from actors.rules.values import brief

Hook = Callable[..., Any]

_COLLECTIONS: dict[Any, Any] = {
    list: list,
    set: set,
    frozenset: frozenset,
    tuple: tuple,
    collections.deque: collections.deque,
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Collection: list,
    abc.Iterable: list,
    abc.Set: frozenset,
    abc.MutableSet: set,
}
_EXACT = Context(prec=40)  # The program's own context may round.
_MEMBER = "$type"
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


def _expect(value: Any, kind: Any, name: str = "") -> Any:
    if not isinstance(value, kind) or (type(value) is bool and kind is not bool):
        raise TypeError(f"expected {name or kind.__name__}, got {brief(value)}")
    return value


def _write_datetime(value: datetime) -> str:
    zone = f"[{value.tzinfo.key}]" if isinstance(value.tzinfo, ZoneInfo) else ""
    return value.isoformat() + zone


def _read_datetime(text: str, kind: type[datetime]) -> datetime:
    stamp, _, zone = text.partition("[")
    value = kind.fromisoformat(stamp)
    return value.astimezone(ZoneInfo(zone[:-1])) if zone else value


def _write_timedelta(value: timedelta) -> str:
    # Text, because a float loses the microseconds of a long duration.
    return str(_EXACT.divide(value // timedelta(microseconds=1), 10**6))


def _read_timedelta(text: str, kind: type[timedelta]) -> timedelta:
    return kind(microseconds=int(_EXACT.multiply(Decimal(text), 10**6)))


# Types that are stored as text, with how each is written and read.
_TEXTS: dict[type, tuple[Hook, Hook]] = {
    date: (lambda value: value.isoformat(), lambda text, kind: kind.fromisoformat(text)),
    time: (lambda value: value.isoformat(), lambda text, kind: kind.fromisoformat(text)),
    datetime: (_write_datetime, _read_datetime),
    timedelta: (_write_timedelta, _read_timedelta),
    UUID: (str, lambda text, kind: kind(text)),
    Decimal: (str, lambda text, kind: kind(text)),
    PurePath: (str, lambda text, kind: kind(text)),
    bytes: (
        lambda value: base64.b64encode(value).decode(),
        lambda text, kind: kind(base64.b64decode(text, validate=True)),
    ),
}


def strict_converter(base: cattrs.Converter | None) -> cattrs.Converter:
    """A copy of the user's converter, or a new one, with strict hooks for the common types."""
    converter = cattrs.Converter(forbid_extra_keys=True) if base is None else base.copy()
    for kind in (bool, int, str, NoneType):
        converter.register_structure_hook(kind, _read_primitive)
    # Never matches. It is only the one place through which every nested type passes.
    converter.register_structure_hook_func(_resolve_fields, _read_primitive)
    converter.register_unstructure_hook_func(_resolve_fields, repr)
    converter.register_structure_hook(
        float, lambda value, kind: kind(_expect(value, int | float, "float"))
    )
    for kind, (write, read) in _TEXTS.items():
        if base is None or not _has_own_hook(base, kind):
            _register_text(converter, kind, write, read)
    for matches, make_writer, make_reader in (
        (_is_collection, _collection_writer, _collection_reader),
        (_is_mapping, _mapping_writer, _mapping_reader),
    ):
        converter.register_unstructure_hook_factory(matches, make_writer)
        converter.register_structure_hook_factory(matches, make_reader)
    # Converter.copy leaves these out.
    own_unions = getattr(base, "_union_struct_registry", {})
    converter.register_unstructure_hook_factory(
        lambda kind: _is_mixed_union(kind) and kind not in own_unions, _union_writer
    )
    converter.register_structure_hook_factory(_is_mixed_union, _union_reader)
    converter.register_unstructure_hook_func(_is_pydantic, _write_model)
    converter.register_structure_hook_func(_is_pydantic, _read_model)
    converter.register_structure_hook_func(_is_anything, lambda data, _: data)
    for union, hook in own_unions.items():
        converter.register_structure_hook_func(functools.partial(operator.eq, union), hook)
    return converter


def _is_anything(kind: Any) -> bool:
    return kind is object or isinstance(kind, TypeVar)


def _read_primitive(value: Any, kind: Any) -> Any:
    if type(value) is kind:
        return value
    # cattrs sends subclasses here too, such as an IntEnum.
    base = next(each for each in (bool, int, str, NoneType) if issubclass(kind, each))
    return kind(_expect(value, base))


def _resolve_fields(kind: Any) -> bool:
    """Resolve a quoted name inside a field's type, as in `list["Tree"]`, which cattrs does not."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        with contextlib.suppress(NameError):
            hints = get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
            for field in dataclasses.fields(kind):
                field.type = hints[field.name]
    elif isinstance(kind, type) and attrs.has(kind):
        with contextlib.suppress(NameError):
            attrs.resolve_types(kind, localns={kind.__name__: kind})
    return False


def _has_own_hook(converter: cattrs.Converter, kind: type) -> bool:
    theirs, stock = (each.get_unstructure_hook(kind) for each in (converter, cattrs.Converter()))
    return getattr(theirs, "__qualname__", None) != getattr(stock, "__qualname__", None)


def _register_text(converter: cattrs.Converter, kind: type, write: Hook, read: Hook) -> None:
    converter.register_unstructure_hook(kind, lambda value: write(_expect(value, kind)))
    converter.register_structure_hook(kind, lambda text, exact: read(_expect(text, str), exact))


def _is_pydantic(kind: Any) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and pydantic.BaseModel in getattr(kind, "__mro__", ())


def _write_model(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, round_trip=True)


def _read_model(data: Any, kind: Any) -> Any:
    text = json.dumps(data)
    try:
        return kind.model_validate_json(text, strict=True)
    except ValueError:
        # After a "before" validator, strict mode refuses even a date that pydantic wrote itself.
        if _write_model(model := kind.model_validate_json(text)) == data:
            return model
        raise


def _is_collection(kind: Any) -> bool:
    return (get_origin(kind) or kind) in _COLLECTIONS


def _is_mapping(kind: Any) -> bool:
    return (get_origin(kind) or kind) in _MAPPINGS


def _is_mixed_union(kind: Any) -> bool:
    """cattrs tells record classes apart by their fields, but not other members of a union."""
    if get_origin(kind) not in (Union, UnionType):
        return False
    members = [member for member in get_args(kind) if member is not NoneType]
    return len(members) > 1 and not all(
        hasattr(member, "__dataclass_fields__") or hasattr(member, "__attrs_attrs__")
        for member in members
    )


def _item_types(kind: Any) -> tuple[Any, ...] | None:
    """The type of each place in a tuple of fixed length; None for any other collection."""
    arguments = get_args(kind)
    return arguments if get_origin(kind) is tuple and ... not in arguments else None


# These look hooks up as they go, since a type may contain itself.


def _collection_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    fixed, item = _item_types(kind), (*get_args(kind), Any)[0]

    def write(value: Any) -> list[Any]:
        _expect(value, list | tuple | abc.Set | collections.deque, "a collection")
        if fixed is not None:
            return [converter.unstructure(*pair) for pair in zip(value, fixed, strict=True)]
        return list(map(converter.get_unstructure_hook(item), value))

    return write


def _collection_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    fixed, item = _item_types(kind), (*get_args(kind), Any)[0]
    collect = _COLLECTIONS[get_origin(kind) or kind]

    def read(data: Any, _: Any) -> Any:
        _expect(data, list)
        if fixed is not None:
            return tuple(converter.structure(*pair) for pair in zip(data, fixed, strict=True))
        hook = converter.get_structure_hook(item)
        return collect([hook(each, item) for each in data])

    return read


def _mapping_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    key_type, value_type = get_args(kind) or (Any, Any)

    def write(mapping: Any) -> dict[str, Any]:
        write_key, write_value = map(converter.get_unstructure_hook, (key_type, value_type))
        keys = map(write_key, _expect(mapping, abc.Mapping))
        texts = (key if isinstance(key, str) else json.dumps(key) for key in keys)
        return dict(zip(texts, map(write_value, mapping.values()), strict=True))

    return write


def _mapping_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    key_type, value_type = get_args(kind) or (Any, Any)

    def read_key(text: str) -> Any:
        try:
            return converter.structure(text, key_type)
        except Exception:
            # JSON keys are strings, so a key of another type was stored as its JSON text.
            return converter.structure(json.loads(text), key_type)

    def read(data: Any, _: Any) -> dict[Any, Any]:
        hook = converter.get_structure_hook(value_type)
        return {read_key(key): hook(each, value_type) for key, each in _expect(data, dict).items()}

    return read


def _is_tagged(data: Any) -> bool:
    return type(data) is dict and data.keys() == {_MEMBER, "value"}


def _union_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    members = get_args(kind)

    def write(value: Any) -> Any:
        data = converter.unstructure(value)
        if _is_tagged(data):
            return {_MEMBER: None, "value": data}
        own = next((each for each in type(value).__mro__ if each in members), None)
        # Name the member only where it would be taken for another, as a Path for a str.
        if own and data is not value and type(converter.structure(data, kind)) is not type(value):
            return {_MEMBER: own.__name__, "value": data}
        return data

    return write


def _union_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    members = get_args(kind)
    by_name = {member.__name__: member for member in members if isinstance(member, type)}

    def read(data: Any, _: Any) -> Any:
        if type(data) in members and type(data) in (bool, int, float, str, NoneType):
            return data
        if _is_tagged(data):
            name, data = data[_MEMBER], data["value"]
            if name is not None:
                return converter.structure(data, by_name[name])
        for member in members:
            try:
                return converter.structure(data, member)
            except Exception:
                continue
        raise TypeError(f"expected {kind}, got {brief(data)}")

    return read
