"""An alias from a `type` statement is stored as the type that it stands for."""

import functools
from typing import Any, TypeVar, get_args, get_origin

import cattrs

from actors.tasks.hooks.data import Hook


def is_alias(kind: Any) -> bool:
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


def alias_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    return functools.partial(converter.unstructure, unstructure_as=_aliased(kind))


def alias_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    aliased = _aliased(kind)
    return lambda data, _: converter.structure(data, aliased)
