"""A cattrs converter that never coerces: stored data fits the annotation or is refused."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from types import NoneType
from typing import Any, NewType, get_type_hints

import attrs
import cattrs

from actors.tasks import models
from actors.tasks.annotations import is_alias
from actors.tasks.hooks import (
    aliases,
    containers,
    enums,
    primitives,
    pydantic_fields,
    texts,
    unions,
    untyped,
)


def strict_converter(base: cattrs.Converter | None, *, whole_floats: bool) -> cattrs.Converter:
    """A copy of the user's converter, or a new one, with strict hooks for the common types."""
    converter = cattrs.Converter(forbid_extra_keys=True) if base is None else base.copy()
    for kind in (bool, int, str, NoneType):
        converter.register_structure_hook(kind, primitives.read_primitive)
    if whole_floats:
        converter.register_structure_hook(int, primitives.read_whole_number)
    # Never matches. It is only the one place through which every nested type passes.
    converter.register_structure_hook_func(_resolve_fields, primitives.read_primitive)
    converter.register_unstructure_hook_func(_resolve_fields, repr)
    converter.register_structure_hook(float, primitives.read_float)
    for kind, (write, read) in texts.FORMS.items():
        if base is None or not _has_own_hook(base, kind):
            texts.register(converter, kind, write, read)

    def unless_hooked(matches: Callable[[Any], bool]) -> Callable[[Any], bool]:
        return lambda kind: matches(kind) and (base is None or not _has_own_hook(base, kind))

    for matches, make_writer, make_reader in (
        (untyped.is_untyped, untyped.untyped_writer, untyped.untyped_reader),
        (containers.is_collection, containers.collection_writer, containers.collection_reader),
        (containers.is_mapping, containers.mapping_writer, containers.mapping_reader),
        (unless_hooked(is_alias), aliases.alias_writer, aliases.alias_reader),
        (unless_hooked(enums.is_enum_of_objects), enums.enum_writer, enums.enum_reader),
        (
            unless_hooked(models.is_field_class),
            pydantic_fields.field_writer,
            pydantic_fields.field_reader,
        ),
    ):
        converter.register_unstructure_hook_factory(matches, make_writer)
        converter.register_structure_hook_factory(matches, make_reader)
    # cattrs would write it by its value's class, which says nothing of a list's items.
    converter.register_unstructure_hook_factory(
        unless_hooked(lambda kind: isinstance(kind, NewType)),
        lambda kind: converter.get_unstructure_hook(kind.__supertype__),
    )
    # Converter.copy leaves these out.
    own_unions = getattr(base, "_union_struct_registry", {})

    def is_our_union(kind: Any) -> bool:
        return unions.is_mixed_union(kind, converter) and kind not in own_unions

    converter.register_unstructure_hook_factory(is_our_union, unions.union_writer)
    converter.register_structure_hook_factory(is_our_union, unions.union_reader)
    converter.register_unstructure_hook_func(models.is_model_class, models.write_model)
    converter.register_structure_hook_func(models.is_model_class, models.read_model)
    for union, hook in own_unions.items():
        converter.register_structure_hook_func(functools.partial(operator.eq, union), hook)
    return converter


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
