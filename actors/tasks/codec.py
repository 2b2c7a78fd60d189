"""Values to JSON text and back, with proof that nothing changed on the way."""

import json
from collections.abc import Callable, Mapping
from json.encoder import encode_basestring_ascii
from types import NoneType
from typing import Any

import cattrs

from actors.rules.errors import PayloadError
from actors.rules.values import MAX_NESTING, MAX_PAYLOAD_BYTES, brief
from actors.tasks.converter import strict_converter

# Values of exactly these types need no converter and no proof.
PLAIN_WRITERS: dict[type, Callable[[Any], str]] = {
    int: repr,
    str: encode_basestring_ascii,
    float: json.dumps,
    bool: json.dumps,
    NoneType: lambda _: "null",
}

_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Codec:
    def __init__(self, converter: cattrs.Converter | None = None) -> None:
        self._converter = strict_converter(converter)

    def write(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        """The JSON text of `value`, and the equal copy that reading it gives."""
        try:
            text = _dump(self._converter.unstructure(value, kind))
        except Exception as error:
            raise _unfit(what, "cannot be stored", kind, error) from None
        check_size(text, what)
        data = json.loads(text)
        if text.count("[") + text.count("{") > MAX_NESTING and _too_deep(data):
            raise PayloadError(f"{what} is nested more than {MAX_NESTING} deep")
        copy = self.read(data, kind, what)
        if not _same(value, copy):
            advice = "annotate it with its type" if kind is Any else f"its type is {_label(kind)}"
            raise PayloadError(f"{what} is {brief(value)} but would be {brief(copy)}; {advice}")
        return text, copy

    def read(self, data: Any, kind: Any, what: str) -> Any:
        try:
            return self._converter.structure(data, kind)
        except Exception as error:
            raise _unfit(what, "cannot be read", kind, error) from None

    def write_result(self, value: Any, kind: Any, task: str) -> str:
        exact = type(value)
        if (kind is exact or kind is Any) and exact in PLAIN_WRITERS:
            try:
                if is_safe(text := PLAIN_WRITERS[exact](value)):
                    return text
            except ValueError:  # An integer with more digits than Python prints.
                pass
        return self.write(value, kind, f"task {task!r}: the result")[0]

    def read_result(self, text: str, kind: Any, what: str) -> Any:
        return self.read(load(text, what), kind, what)


def is_safe(text: str) -> bool:
    """Whether text from the plain writers needs no further check."""
    # Two lone surrogates in a row would be read back as one character.
    return len(text) <= MAX_PAYLOAD_BYTES and "\\ud" not in text


def load(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PayloadError(f"{what} is damaged in the store: {error}") from None


def check_size(text: str, what: str) -> None:
    if len(text) > MAX_PAYLOAD_BYTES:
        raise PayloadError(
            f"{what} takes {len(text):,} bytes as JSON, past the limit of {MAX_PAYLOAD_BYTES:,}; "
            "keep large data elsewhere and pass a reference to it"
        )


def _label(kind: Any) -> str:
    if kind is Any:
        return "plain JSON data"
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _unfit(what: str, problem: str, kind: Any, error: Exception) -> PayloadError:
    if isinstance(error, RecursionError):
        return PayloadError(f"{what} is nested more than {MAX_NESTING} deep, or contains itself")
    if isinstance(error, cattrs.BaseValidationError):
        cause = "; ".join(cattrs.transform_error(error, format_exception=lambda e, _: repr(e))[:3])
    else:
        cause = str(error)
    return PayloadError(f"{what} {problem} as {_label(kind)}: {cause[:500]}")


def _too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_NESTING + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        if not nested:
            return False
        level = [x for each in nested for x in (each.values() if type(each) is dict else each)]
    return True


def _same(value: Any, copy: Any) -> bool:
    """Equality that also holds for NaN, and for objects that define no comparison."""
    try:
        if value == copy:
            return True
    except (ValueError, ArithmeticError):  # Arrays and signalling NaNs refuse to say.
        return type(value) is type(copy)
    if type(value) is not type(copy):
        return False
    if isinstance(value, list | tuple):
        return len(value) == len(copy) and all(map(_same, value, copy))
    if isinstance(value, Mapping):
        return value.keys() == copy.keys() and all(_same(value[key], copy[key]) for key in value)
    if (state := value.__getstate__()) is not None:
        return _same(state, copy.__getstate__())
    return value != value or not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


# Holds nothing but caches of hooks, which cattrs is slow to build.
DEFAULT_CODEC = Codec()
