"""A cattrs converter that never coerces: stored data fits the annotation or is refused."""

import base64
import collections
import collections.abc as abc
import contextlib
import dataclasses
import enum
import functools
import ipaddress
import json
import operator
import typing
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal
from fractions import Fraction
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import cattrs
from cattrs.disambiguators import create_default_dis_func

from actors.model.validation import brief
from actors.tasks import models
from actors.tasks.comparison import find_change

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
_PRIMITIVES = (bool, int, float, str, NoneType)
_FOLD = "[fold]"

# An annotation may admit other classes than the one that it is read as: a tuple is a Sequence, and
# a Counter is a dict. These are stored with their names. A collection is then an object and a
# mapping an array, the reverse of their plain forms, so neither can be mistaken for data.
_NAMED_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)
}
_NAMED_MAPPINGS: dict[str, Hook] = {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    **{
        f"defaultdict({kind.__name__})": functools.partial(collections.defaultdict, kind)
        for kind in (int, float, str, list, set, dict)
    },
}


def _expect(value: Any, kind: Any, name: str = "") -> Any:
    if not isinstance(value, kind) or (type(value) is bool and kind is not bool):
        raise TypeError(f"expected {name or kind.__name__}, got {brief(value)}")
    return value


def _write_clock(value: datetime | time) -> str:
    """ISO 8601, followed by what that cannot say: the zone, and which pass of a repeated hour."""
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    text = value.isoformat() + (f"[{zone}]" if zone else "")
    if value.fold and value.utcoffset() == value.replace(fold=0).utcoffset():
        return text + _FOLD
    return text


def _read_clock(text: str, kind: type[datetime] | type[time]) -> datetime | time:
    stamp, _, zone = text.removesuffix(_FOLD).partition("[")
    value = kind.fromisoformat(stamp)
    if text.endswith(_FOLD):
        value = value.replace(fold=1)
    if not zone:
        return value
    rules = ZoneInfo(zone[:-1])
    if isinstance(value, time):
        return value.replace(tzinfo=rules)
    for local in (value.replace(tzinfo=rules), value.replace(tzinfo=rules, fold=1)):
        if local.utcoffset() == value.utcoffset():
            return local
    return value.astimezone(rules)  # The zone's rules have changed since. The instant holds.


def _write_timedelta(value: timedelta) -> str:
    # Text, because a float loses the microseconds of a long duration.
    return str(_EXACT.divide(value // timedelta(microseconds=1), 10**6))


def _read_timedelta(text: str, kind: type[timedelta]) -> timedelta:
    return kind(microseconds=int(_EXACT.multiply(Decimal(text), 10**6)))


# Types that are stored as text, with how each is written and read.
_TEXTS: dict[type, tuple[Hook, Hook]] = {
    date: (lambda value: value.isoformat(), lambda text, kind: kind.fromisoformat(text)),
    time: (_write_clock, _read_clock),
    datetime: (_write_clock, _read_clock),
    timedelta: (_write_timedelta, _read_timedelta),
    **dict.fromkeys(
        (
            UUID,
            Decimal,
            Fraction,
            PurePath,
            ZoneInfo,
            ipaddress.IPv4Address,
            ipaddress.IPv6Address,
            ipaddress.IPv4Network,
            ipaddress.IPv6Network,
        ),
        (lambda value: str(value), lambda text, kind: kind(text)),
    ),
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
    converter.register_structure_hook(float, _read_float)
    for kind, (write, read) in _TEXTS.items():
        if base is None or not _has_own_hook(base, kind):
            _register_text(converter, kind, write, read)

    def unless_hooked(matches: Callable[[Any], bool]) -> Callable[[Any], bool]:
        return lambda kind: matches(kind) and (base is None or not _has_own_hook(base, kind))

    for matches, make_writer, make_reader in (
        (_is_collection, _collection_writer, _collection_reader),
        (_is_mapping, _mapping_writer, _mapping_reader),
        (unless_hooked(_is_alias), _alias_writer, _alias_reader),
        (unless_hooked(_is_enum_of_objects), _enum_writer, _enum_reader),
        (unless_hooked(models.is_field_class), _field_writer, _field_reader),
    ):
        converter.register_unstructure_hook_factory(matches, make_writer)
        converter.register_structure_hook_factory(matches, make_reader)
    # Converter.copy leaves these out.
    own_unions = getattr(base, "_union_struct_registry", {})

    def is_our_union(kind: Any) -> bool:
        return _is_mixed_union(kind, converter) and kind not in own_unions

    converter.register_unstructure_hook_factory(is_our_union, _union_writer)
    converter.register_structure_hook_factory(is_our_union, _union_reader)
    converter.register_unstructure_hook_func(models.is_model_class, models.write_model)
    converter.register_structure_hook_func(models.is_model_class, models.read_model)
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


def _read_float(value: Any, kind: Any) -> Any:
    number = kind(_expect(value, int | float, "float"))
    # An int passes for a float, and stays an int as it would in a direct call.
    return value if kind is float and number == value else number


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


def _field_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    if hasattr(kind, "get_secret_value"):
        raise TypeError(models.SECRETS_REFUSED)
    adapter = models.field_adapter(kind)
    if adapter.core_schema["type"] == "datetime":  # Such as AwareDatetime. Ours keeps the zone.
        return converter.get_unstructure_hook(datetime)
    return functools.partial(adapter.dump_python, mode="json", warnings="error")


def _field_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    adapter = models.field_adapter(kind)
    if adapter.core_schema["type"] == "datetime":
        return lambda data, _: adapter.validate_python(converter.structure(data, datetime))
    return lambda data, _: adapter.validate_json(json.dumps(data), strict=True)


def _is_alias(kind: Any) -> bool:
    """Whether a `type` statement made this, or typing_extensions' stand-in for one."""
    return type(get_origin(kind) or kind).__name__ == "TypeAliasType"


def _aliased(kind: Any) -> Any:
    """What an alias stands for, with its arguments filled in."""
    alias = get_origin(kind) or kind
    arguments = dict(zip(alias.__type_params__, get_args(kind), strict=False))
    value = alias.__value__
    if isinstance(value, TypeVar):
        return arguments.get(value, Any)
    if arguments and (variables := getattr(value, "__parameters__", ())):
        return value[tuple(arguments.get(each, Any) for each in variables)]
    return value


def _alias_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    return functools.partial(converter.unstructure, unstructure_as=_aliased(kind))


def _alias_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    aliased = _aliased(kind)
    return lambda data, _: converter.structure(data, aliased)


def _is_enum_of_objects(kind: Any) -> bool:
    """Whether this is an enum with values that JSON would change, such as tuples."""
    if not isinstance(kind, type) or not issubclass(kind, enum.Enum):
        return False
    return any(type(member.value) not in _PRIMITIVES for member in kind)


def _enum_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    return lambda member: converter.unstructure(_expect(member, kind).value)


def _enum_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    def read(data: Any, _: Any) -> Any:
        for member in kind:
            if _as_json(converter.unstructure(member.value)) == data:
                return member
        return kind(data)

    return read


def _as_json(data: Any) -> Any:
    """Data as it comes out of the store, where a tuple is a list."""
    return json.loads(json.dumps(data))


def _is_collection(kind: Any) -> bool:
    return (get_origin(kind) or kind) in _COLLECTIONS


def _is_mapping(kind: Any) -> bool:
    return (get_origin(kind) or kind) in _MAPPINGS


def _is_mixed_union(kind: Any, converter: cattrs.Converter) -> bool:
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


def _item_types(kind: Any) -> tuple[Any, ...] | None:
    """The type of each place in a tuple of fixed length; None for any other collection."""
    if kind is typing.Tuple:  # noqa: UP006 - Bare, it has no arguments, just like tuple[()].
        return None
    arguments = get_args(kind)
    return arguments if get_origin(kind) is tuple and ... not in arguments else None


# These look hooks up as they go, since a type may contain itself.


def _collection_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    fixed, item = _item_types(kind), (*get_args(kind), Any)[0]
    origin = get_origin(kind) or kind
    others = {x for x in _NAMED_COLLECTIONS.values() if issubclass(x, origin)} - {
        _COLLECTIONS[origin]
    }

    def write(value: Any) -> Any:
        _expect(value, list | tuple | abc.Set | collections.deque, "a collection")
        if fixed is not None:
            return [converter.unstructure(*pair) for pair in zip(value, fixed, strict=True)]
        items = list(map(converter.get_unstructure_hook(item), value))
        return {_MEMBER: type(value).__name__, "value": items} if type(value) in others else items

    return write


def _collection_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    fixed, item = _item_types(kind), (*get_args(kind), Any)[0]
    origin = get_origin(kind) or kind
    admitted = {name: x for name, x in _NAMED_COLLECTIONS.items() if issubclass(x, origin)}

    def read(data: Any, _: Any) -> Any:
        collect = _COLLECTIONS[origin]
        if _is_tagged(data):
            # If the annotation has been narrowed since, it decides.
            collect, data = admitted.get(data[_MEMBER], collect), data["value"]
        _expect(data, list)
        if fixed is not None:
            return tuple(converter.structure(*pair) for pair in zip(data, fixed, strict=True))
        hook = converter.get_structure_hook(item)
        return collect([hook(each, item) for each in data])

    return read


def _mapping_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    key_type, value_type = get_args(kind) or (Any, Any)

    def write(mapping: Any) -> Any:
        write_key, write_value = map(converter.get_unstructure_hook, (key_type, value_type))
        keys = map(write_key, _expect(mapping, abc.Mapping))
        texts = (key if isinstance(key, str) else json.dumps(key) for key in keys)
        data = dict(zip(texts, map(write_value, mapping.values()), strict=True))
        if type(mapping) is not dict and (name := _mapping_name(mapping)) in _NAMED_MAPPINGS:
            return [name, data]
        return data

    return write


def _mapping_name(mapping: Any) -> str:
    if type(mapping) is collections.defaultdict:
        return f"defaultdict({getattr(mapping.default_factory, '__name__', None)})"
    return type(mapping).__name__


def _mapping_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    key_type, value_type = get_args(kind) or (Any, Any)

    def read_key(text: str) -> Any:
        try:
            return converter.structure(text, key_type)
        except Exception:
            # JSON keys are strings, so a key of another type was stored as its JSON text.
            return converter.structure(json.loads(text), key_type)

    def read(data: Any, _: Any) -> Any:
        if type(data) is list and len(data) == 2 and str(data[0]) in _NAMED_MAPPINGS:
            return _NAMED_MAPPINGS[data[0]](read(data[1], kind))
        hook = converter.get_structure_hook(value_type)
        return {read_key(key): hook(each, value_type) for key, each in _expect(data, dict).items()}

    return read


def _is_tagged(data: Any) -> bool:
    return type(data) is dict and data.keys() == {_MEMBER, "value"}


def _member_name(member: Any) -> str:
    return member.__name__ if isinstance(member, type) else str(member)


def _union_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    members = get_args(kind)

    def forms(value: Any) -> abc.Iterator[Any]:
        """The ways to store a value, plainest first."""
        with contextlib.suppress(Exception):
            data = converter.unstructure(value)
            yield {_MEMBER: None, "value": data} if _is_tagged(data) else data
        # Name the member only where it would be taken for another, as a Path for a str.
        for member in sorted(members, key=lambda each: each is not type(value)):
            with contextlib.suppress(Exception):
                yield {_MEMBER: _member_name(member), "value": converter.unstructure(value, member)}

    def write(value: Any) -> Any:
        if type(value) in _PRIMITIVES and type(value) in members:
            return value
        # Keep the value's own class if a member allows it, as `str | Colour` does for a Colour.
        for exact in (True, False):
            for data in forms(value):
                with contextlib.suppress(Exception):
                    copy = converter.structure(_as_json(data), kind)
                    if find_change(value, copy, exact=exact) is None:
                        return data
        return converter.unstructure(value)  # The codec says what is wrong with it.

    return write


def _union_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    members = get_args(kind)
    by_name = {_member_name(member): member for member in members}

    def read(data: Any, _: Any) -> Any:
        if type(data) in members and type(data) in _PRIMITIVES:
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
