"""A function's parameters: binding arguments to them, and handing stored ones back."""

import contextlib
import copy
import inspect
import json
import typing
from collections.abc import Callable
from functools import cached_property, partial
from inspect import Parameter
from types import UnionType
from typing import Any

from actors.rules.errors import ConfigError, PayloadError
from actors.rules.values import brief
from actors.tasks.codec import DEFAULT_CODEC, PLAIN_WRITERS, Codec, check_size, is_safe, load

_MOST_SHAPES = 256
_scan = json.JSONDecoder().raw_decode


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


def _is_plain(exact: type, kind: Any) -> bool:
    """Whether a value of the type `exact` passes for `kind` with no conversion."""
    union = typing.get_origin(kind) in (typing.Union, UnionType)
    members = typing.get_args(kind) if union else (kind,)
    return exact in PLAIN_WRITERS and (kind is Any or exact in members)


def _template(names: list[str], types: list[type]) -> Callable[..., str]:
    """A function from values to their JSON, compiled since a loop over them is slower."""
    scope: dict[str, Any] = {f"write{n}": PLAIN_WRITERS[kind] for n, kind in enumerate(types)}
    scope["text"] = "{" + ",".join(f"{json.dumps(name)}:%s" for name in names) + "}"
    values = ", ".join(f"value{n}" for n in range(len(names)))
    written = "".join(f"write{n}(value{n}), " for n in range(len(names)))
    fill: Callable[..., str] = eval(f"lambda {values}: text % ({written})", scope)
    return fill


class Parameters:
    """Binds by shape: the names and types of the arguments.

    The first call of each shape is checked in full. If all its values are primitives that match
    their annotations, later calls of that shape only fill in a template.
    """

    def __init__(self, function: Callable[..., Any], owner: str) -> None:
        self._function = function
        self._owner = owner
        self._signature = inspect.signature(function)
        self._templates: dict[tuple[Any, ...], Callable[..., str]] = {}
        self._plain_shapes: set[tuple[Any, ...]] = set()

    # Resolved on first use, since an annotation may name a class that is defined further down.
    @cached_property
    def types(self) -> dict[str, Any]:
        hints = annotations_of(self._function, self._owner)
        types = {"return": hints.get("return", Any)}
        for name, parameter in self._signature.parameters.items():
            kind = hints.get(name, Any)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                kind = tuple[kind, ...]  # type: ignore[valid-type]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kind = dict[str, kind]  # type: ignore[valid-type]
            types[name] = kind
        return types

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str | None, dict[str, Any] | None]:
        """The arguments as JSON, and a copy of them if a user's converter might differ.

        There is no JSON if the default converter cannot make it. Enqueueing then tries with the
        client's own, and raises if that fails too.
        """
        given = (*args, *kwargs.values()) if kwargs else args
        shape = (*map(type, given), *kwargs) if kwargs else tuple(map(type, given))
        if fill := self._templates.get(shape):
            try:
                text = fill(*given)
            except ValueError:  # An integer with more digits than Python prints.
                pass
            else:
                if is_safe(text):
                    return text, None

        bound = self._match(args, kwargs)
        if all(_is_plain(type(value), self.types[name]) for name, value in bound.items()):
            self._remember(shape, [*list(bound)[: len(args)], *kwargs], given)
        try:
            return self._write(bound, DEFAULT_CODEC)
        except PayloadError:
            if all(self.types[name] in PLAIN_WRITERS for name in bound):
                raise
        with contextlib.suppress(Exception):
            bound = copy.deepcopy(bound)
        return None, bound

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise _WrongArguments(f"{self._owner}: {error}") from None

    def _remember(self, shape: tuple[Any, ...], names: list[str], given: tuple[Any, ...]) -> None:
        if len(self._templates) < _MOST_SHAPES:
            self._templates[shape] = _template(names, list(map(type, given)))

    def write(self, bound: dict[str, Any], codec: Codec) -> str:
        return self._write(bound, codec)[0]

    def _write(self, bound: dict[str, Any], codec: Codec) -> tuple[str, dict[str, Any]]:
        parts, copies = [], {}
        for name, value in bound.items():
            text, copies[name] = codec.write(value, self.types[name], self._argument(name))
            parts.append(f"{PLAIN_WRITERS[str](name)}:{text}")
        text = "{" + ",".join(parts) + "}"
        check_size(text, f"{self._owner}: the call")
        return text, copies

    def read(self, stored: str | bytes, codec: Codec) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Stored arguments as the function takes them."""
        try:
            text = stored if isinstance(stored, str) else stored.decode()
            data, end = _scan(text)
            if (*data, *map(type, data.values())) in self._plain_shapes and end == len(text):
                return (), data
        except (ValueError, TypeError, AttributeError, RecursionError):
            pass  # The full check names the cause.
        return self.convert(load(stored, f"{self._owner}: the call"), codec)

    def convert(self, data: Any, codec: Codec) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments given by name as plain JSON data, as the function takes them."""
        if not isinstance(data, dict):
            raise PayloadError(f"{self._owner}: arguments must be an object, not {brief(data)}")
        parameters = self._signature.parameters
        for name in data:
            if name not in parameters:
                raise PayloadError(f"{self._owner} takes no argument {brief(name)}")
        for name in self._required:
            if name not in data:
                raise PayloadError(f"{self._argument(name)} is missing")
        types = self.types
        values = {name: codec.read(data[name], types[name], self._argument(name)) for name in data}
        if not self._by_name:
            bound = self._signature.bind_partial()
            bound.arguments.update(values)
            bound.apply_defaults()
            return bound.args, bound.kwargs
        plain = all(_is_plain(type(value), types[name]) for name, value in data.items())
        if plain and len(self._plain_shapes) < _MOST_SHAPES:
            self._plain_shapes.add((*data, *map(type, data.values())))
        return (), values

    @cached_property
    def _by_name(self) -> bool:
        named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        # A wrapper shows the signature of what it wraps, but may pass on only *args.
        outer = inspect.signature(self._function, follow_wrapped=False).parameters.values()
        return all(each.kind in named for each in self._signature.parameters.values()) and (
            any(each.kind is Parameter.VAR_KEYWORD for each in outer)
            or [each.name for each in outer] == list(self._signature.parameters)
        )

    @cached_property
    def _required(self) -> list[str]:
        variable = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        return [
            each.name
            for each in self._signature.parameters.values()
            if each.default is Parameter.empty and each.kind not in variable
        ]

    def _argument(self, name: str) -> str:
        return f"{self._owner}: argument {name!r}"


class _WrongArguments(PayloadError, TypeError):
    """A TypeError too, as calling the function itself would raise."""
