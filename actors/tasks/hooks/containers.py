"""Collections, which are stored as JSON arrays, and mappings, which are stored as objects."""

import collections
import collections.abc as abc
import functools
import json
import typing
from typing import Any, get_args, get_origin

import cattrs

from actors.tasks.frameworks import is_lazy_text
from actors.tasks.hooks import untyped
from actors.tasks.hooks.data import TAG, Hook, expect, is_tagged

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
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)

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


def is_collection(kind: Any) -> bool:
    return (get_origin(kind) or kind) in _COLLECTIONS


def is_mapping(kind: Any) -> bool:
    return (get_origin(kind) or kind) in _MAPPINGS


def _item_types(kind: Any) -> tuple[Any, ...] | None:
    """The type of each place in a tuple of fixed length; None for any other collection."""
    if kind is typing.Tuple:  # noqa: UP006 - Bare, it has no arguments, just like tuple[()].
        return None
    arguments = get_args(kind)
    return arguments if get_origin(kind) is tuple and ... not in arguments else None


# These look hooks up as they go, since a type may contain itself.


def collection_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    fixed, item = _item_types(kind), (*get_args(kind), Any)[0]
    origin = get_origin(kind) or kind
    others = {x for x in _NAMED_COLLECTIONS.values() if issubclass(x, origin)} - {
        _COLLECTIONS[origin]
    }

    def write(value: Any) -> Any:
        expect(value, list | tuple | abc.Set | collections.deque, "a collection")
        if fixed is not None:
            return [converter.unstructure(*pair) for pair in zip(value, fixed, strict=True)]
        items = list(map(converter.get_unstructure_hook(item), value))
        return {TAG: type(value).__name__, "value": items} if type(value) in others else items

    return write


def collection_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    fixed, item = _item_types(kind), (*get_args(kind), Any)[0]
    origin = get_origin(kind) or kind
    admitted = {name: x for name, x in _NAMED_COLLECTIONS.items() if issubclass(x, origin)}

    def read(data: Any, _: Any) -> Any:
        collect = _COLLECTIONS[origin]
        if is_tagged(data):
            # If the annotation has been narrowed since, it decides.
            collect, data = admitted.get(data[TAG], collect), data["value"]
        expect(data, list)
        if fixed is not None:
            return tuple(converter.structure(*pair) for pair in zip(data, fixed, strict=True))
        hook = converter.get_structure_hook(item)
        return collect([hook(each, item) for each in data])

    return read


def mapping_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    key_type, value_type = get_args(kind) or (Any, Any)

    def write(mapping: Any) -> Any:
        write_key, write_value = map(converter.get_unstructure_hook, (key_type, value_type))
        keys = map(write_key, expect(mapping, abc.Mapping))
        values = map(write_value, mapping.values())
        if untyped.is_untyped(key_type):
            data = untyped.mapping_of(keys, values)
        else:
            data = dict(zip(map(_key_text, keys), values, strict=True))
        if type(mapping) is not dict and (name := _mapping_name(mapping)) in _NAMED_MAPPINGS:
            return [name, data]
        return data

    return write


def _key_text(key: Any) -> str:
    if isinstance(key, str):
        return key
    return str(key) if is_lazy_text(key) else json.dumps(key)


def _mapping_name(mapping: Any) -> str:
    if type(mapping) is collections.defaultdict:
        return f"defaultdict({getattr(mapping.default_factory, '__name__', None)})"
    return type(mapping).__name__


def mapping_reader(kind: Any, converter: cattrs.Converter) -> Hook:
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
        pairs = expect(data, dict).items()
        if untyped.name_in(data) == "dict" and key_type is not str:
            pairs = data["value"]
        return {read_key(key): hook(each, value_type) for key, each in pairs}

    return read
