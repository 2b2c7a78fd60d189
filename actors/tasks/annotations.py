"""Reading a function's signature and annotations."""

import inspect
import sys
import types
import typing
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from actors.model.errors import ConfigError

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default this evaluates the annotations, which may name a class defined further down.
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature

_return_types: weakref.WeakKeyDictionary[types.FunctionType, Any] = weakref.WeakKeyDictionary()


def return_type_of(function: Callable[..., Any]) -> Any:
    """The type of what calling it gives, once that is awaited. `Any` if it does not say."""
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        return function if isinstance(function, type) else _read_return_type(function)
    try:
        return _return_types[function]
    except KeyError:
        pass
    return _return_types.setdefault(function, _read_return_type(function))


def _read_return_type(function: Callable[..., Any]) -> Any:
    try:
        written = signature_of(function).return_annotation
    except ValueError:  # Some built-in functions have no signature.
        return Any
    if written is inspect.Signature.empty:
        return Any
    # Those of its parameters do not matter, and may name types that only a type checker sees.
    module = sys.modules.get(getattr(function, "__module__", ""))
    only_return: Any = types.SimpleNamespace(
        __annotations__={"return": written}, __globals__=vars(module) if module else {}
    )
    try:
        kind = typing.get_type_hints(only_return)["return"]
    except NameError:  # A library's own may do that too, and its user cannot help it.
        return Any
    return typing.get_args(kind)[-1] if typing.get_origin(kind) in (Awaitable, Coroutine) else kind


def annotations_of(function: Callable[..., Any], owner: str) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    try:
        return typing.get_type_hints(function)
    except Exception as error:
        raise ConfigError(
            f"{owner}: its annotations cannot be resolved ({error}); "
            "define or import their types at the top of the module"
        ) from None


def is_alias(kind: Any) -> bool:
    """Whether a `type` statement made this, or typing_extensions' stand-in for one."""
    return type(typing.get_origin(kind) or kind).__name__ == "TypeAliasType"


def unaliased(kind: Any) -> Any:
    """What an alias stands for, with its arguments filled in. Any other type stands for itself."""
    if not is_alias(kind):
        return kind
    alias = typing.get_origin(kind) or kind
    arguments = dict(zip(alias.__type_params__, typing.get_args(kind), strict=False))
    value = alias.__value__
    if isinstance(value, typing.TypeVar):
        value = arguments.get(value, Any)
    elif arguments and (variables := getattr(value, "__parameters__", ())):
        value = value[tuple(arguments.get(each, Any) for each in variables)]
    return unaliased(value)
