"""A function's parameters: binding arguments to them, and handing stored ones back.

Arguments are stored as a JSON object, by name. A wrapper shows the signature of what it wraps, but
may add or take away arguments, so it has to be called just as `bind` was. For a wrapper, spaces
after the object record that: one, and one more for each argument that was given by position.
Every JSON reader skips them.
"""

import contextlib
import copy
import inspect
import json
import json.scanner
import operator
import typing
from collections.abc import Callable
from functools import cached_property
from inspect import Parameter
from types import UnionType
from typing import Any

from actors.model.errors import PayloadError
from actors.model.validation import brief
from actors.tasks.annotations import annotations_of, signature_of
from actors.tasks.codec import DEFAULT_CODEC, Codec
from actors.tasks.plain import PLAIN_WRITERS, check_size, is_safe, load
from actors.tasks.unknown import UnknownName

_MOST_SHAPES = 256
_scan = json.scanner.make_scanner(json.JSONDecoder())  # type: ignore[arg-type]


class _Bound(dict[str, Any]):
    """Arguments by name, and the spaces that go after their JSON."""

    def __init__(self, arguments: dict[str, Any], spaces: str) -> None:
        super().__init__(arguments)
        self.spaces = spaces


def _is_plain(exact: type, kind: Any) -> bool:
    """Whether a value of the type `exact` passes for `kind` with no conversion."""
    union = typing.get_origin(kind) in (typing.Union, UnionType)
    members = typing.get_args(kind) if union else (kind,)
    return exact in PLAIN_WRITERS and (kind is Any or exact in members)


_Template = Callable[[tuple[Any, ...]], str]


def _template(names: list[str], types: list[type], spaces: str) -> _Template:
    """A function from values of these types to their JSON."""
    text = "{" + ",".join(f"{json.dumps(name)}:%s" for name in names) + "}" + spaces
    writers = [PLAIN_WRITERS[kind] for kind in types]
    # The commonest shapes are spared the loop, which costs more than writing their values does.
    if all(kind is int for kind in types):
        return text.__mod__
    if len(writers) == 1:
        [only] = writers
        return lambda values: text % only(values[0])
    if len(writers) == 2:
        first, second = writers
        return lambda values: text % (first(values[0]), second(values[1]))
    return lambda values: text % (*map(operator.call, writers, values),)


class Parameters:
    """Binds by shape: the names and types of the arguments.

    The first call of each shape is checked in full. If all its values are primitives that match
    their annotations, later calls of that shape only fill in a template.
    """

    def __init__(self, function: Callable[..., Any], owner: str) -> None:
        self._function = function
        self._owner = owner
        self._signature = signature_of(function)
        self._wrapped = hasattr(function, "__wrapped__")
        self._templates: dict[tuple[Any, ...], _Template] = {}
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
                text = fill(given)
            except ValueError:  # An integer with more digits than Python prints.
                pass
            else:
                if is_safe(text):
                    return text, None

        bound = self._match(args, kwargs)
        if all(_is_plain(type(value), self.types[name]) for name, value in bound.items()):
            self._remember(shape, [*list(bound)[: len(args)], *kwargs], given, bound.spaces)
        try:
            return self._write(bound, DEFAULT_CODEC)
        except PayloadError:
            if all(self.types[name] in PLAIN_WRITERS for name in bound):
                raise
        with contextlib.suppress(Exception):
            bound = _Bound(copy.deepcopy(dict(bound)), bound.spaces)
        return None, bound

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Bound:
        try:
            arguments = self._signature.bind(*args, **kwargs).arguments
            if self._wrapped:
                self._outer_signature.bind(*args, **kwargs)
        except TypeError as error:
            raise _WrongArguments(f"{self._owner}: {error}{self._wrapper_advice}") from None
        return _Bound(arguments, " " * (len(args) + 1) if self._wrapped else "")

    def _remember(
        self, shape: tuple[Any, ...], names: list[str], given: tuple[Any, ...], spaces: str
    ) -> None:
        if len(self._templates) < _MOST_SHAPES:
            self._templates[shape] = _template(names, list(map(type, given)), spaces)

    def write(self, bound: dict[str, Any], codec: Codec) -> str:
        return self._write(bound, codec)[0]

    def _write(self, bound: dict[str, Any], codec: Codec) -> tuple[str, dict[str, Any]]:
        parts, copies = [], {}
        for name, value in bound.items():
            try:
                text, copies[name] = codec.write(value, self.types[name], self._argument(name))
            except PayloadError as error:
                raise PayloadError(f"{error}{self._wrapper_advice}") from None
            parts.append(f"{PLAIN_WRITERS[str](name)}:{text}")
        spaces = bound.spaces if isinstance(bound, _Bound) else ""
        text = "{" + ",".join(parts) + "}" + spaces
        check_size(text, f"{self._owner}: the call")
        return text, _Bound(copies, spaces)

    def read(self, stored: str | bytes, codec: Codec) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Stored arguments as the function takes them."""
        try:
            text = stored if isinstance(stored, str) else stored.decode()
            data, end = _scan(text, 0)
            if (*data, *map(type, data.values())) in self._plain_shapes:
                if end == len(text):
                    return (), data
                if not text[end:].strip(" "):
                    return self._as_bound(data, len(text) - end - 1)
        except (StopIteration, ValueError, TypeError, AttributeError, RecursionError):
            pass  # The full check names the cause.
        data = load(stored, f"{self._owner}: the call")
        if self._wrapped and (spaces := len(stored) - len(stored.rstrip())):
            return self._as_bound(self._values(data, codec), spaces - 1)
        return self.convert(data, codec)

    def convert(self, data: Any, codec: Codec) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments given by name as plain JSON data, as the function takes them."""
        if type(data) is dict and (*data, *map(type, data.values())) in self._plain_shapes:
            return (), data
        values = self._values(data, codec)
        return ((), values) if self._by_name else self._by_position(values)

    def _by_position(self, values: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = self._signature.bind_partial()
        bound.arguments.update(values)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def _as_bound(
        self, values: dict[str, Any], positional: int
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with as many by position as `bind` was given, and the rest by keyword."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        skipped = False  # A parameter has been added since, so the later ones have moved.
        for name, parameter in self._signature.parameters.items():
            if name not in values:
                skipped = True
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kwargs |= values[name]
            elif parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY):
                if skipped or kwargs:
                    return self._by_position(values)
                variable = parameter.kind is Parameter.VAR_POSITIONAL
                args += values[name] if variable else [values[name]]
            elif (
                len(args) < positional
                and not skipped
                and parameter.kind is not Parameter.KEYWORD_ONLY
            ):
                args.append(values[name])
            else:
                kwargs[name] = values[name]
        return tuple(args), kwargs

    def _values(self, data: Any, codec: Codec) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise PayloadError(f"{self._owner}: arguments must be an object, not {brief(data)}")
        parameters = self._signature.parameters
        for name in data:
            if name not in parameters:
                message = f"{self._owner} takes no argument {brief(name)}"
                raise PayloadError(message) from UnknownName(name)
        for name in self._required:
            if name not in data:
                raise PayloadError(f"{self._argument(name)} is missing{self._wrapper_advice}")
        types = self.types
        values = {name: codec.read(data[name], types[name], self._argument(name)) for name in data}
        plain = all(_is_plain(type(value), types[name]) for name, value in data.items())
        if plain and self._by_name and len(self._plain_shapes) < _MOST_SHAPES:
            self._plain_shapes.add((*data, *map(type, data.values())))
        return values

    @cached_property
    def _outer_signature(self) -> inspect.Signature:
        """The signature of the wrapper itself."""
        try:
            return signature_of(self._function, follow_wrapped=False)
        except ValueError:  # It is written in C, as that of `functools.cache` is.
            return self._signature

    @cached_property
    def _wrapper_advice(self) -> str:
        if not self._wrapped:
            return ""
        # `functools.wraps` has replaced every other name that it had.
        code = getattr(self._function, "__code__", None)
        wrapper = code.co_qualname if code else type(self._function).__name__
        return (
            f". Arguments must suit both the function and its wrapper, {wrapper}; if that supplies "
            "or changes any, make a task of a plain function that calls this one"
        )

    @cached_property
    def _by_name(self) -> bool:
        named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        # A wrapper shows the signature of what it wraps, but may pass on only *args.
        outer = self._outer_signature.parameters.values()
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
