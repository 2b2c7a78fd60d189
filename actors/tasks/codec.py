"""Values to JSON text and back, with proof that nothing changed on the way."""

import contextlib
import functools
import json
import math
from collections.abc import Callable
from json.encoder import encode_basestring_ascii
from types import NoneType
from typing import Any

import cattrs

from actors.model.errors import PayloadError
from actors.model.validation import MAX_NESTING, MAX_PAYLOAD_BYTES, brief, refuse
from actors.tasks.comparison import MISSING, Change, find_change
from actors.tasks.converter import strict_converter
from actors.tasks.frameworks import advice_on_rows, is_lazy_text
from actors.tasks.hooks.untyped import has_marks, without_marks
from actors.tasks.models import SECRETS_REFUSED, is_secret

# Values of exactly these types need no converter and no proof.
PLAIN_WRITERS: dict[type, Callable[[Any], str]] = {
    int: repr,
    str: encode_basestring_ascii,
    float: lambda value: repr(value) if math.isfinite(value) else json.dumps(value),
    bool: lambda value: "true" if value else "false",
    NoneType: lambda _: "null",
}


def _write_object(value: Any) -> str:
    """For what the converter has left as it was."""
    if is_lazy_text(value):
        return str(value)
    if is_secret(value):
        raise TypeError(SECRETS_REFUSED)
    advice = advice_on_rows(value) or (
        "has no JSON form; convert it, or else name its class in the annotation and "
        "register hooks for that on the client's converter"
    )
    raise TypeError(f"{value.__class__.__name__} {advice}")


_parse = json.JSONDecoder().decode
_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_write_object).encode


class Codec:
    def __init__(
        self, converter: cattrs.Converter | None = None, *, whole_floats: bool = False
    ) -> None:
        self._base = converter
        self._converter = strict_converter(converter, whole_floats=whole_floats)

    @functools.cached_property
    def for_foreign_json(self) -> "Codec":
        """It also reads 20.0 as an int, since pandas and many languages write one so."""
        return Codec(self._base, whole_floats=True)

    def write(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        """The JSON text of `value`, and the equal copy that reading it gives."""
        text, data = self._write(value, kind, what)
        copy = self.read(data, kind, what)
        if change := find_change(value, copy):
            raise _changed(what, kind, change)
        return text, copy

    def _write(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        try:
            text = _dump(self._converter.unstructure(value, kind))
        except Exception as error:
            raise _unfit(what, "cannot be stored", kind, error) from None
        check_size(text, what)
        data = json.loads(text)
        if text.count("[") + text.count("{") > MAX_NESTING and _too_deep(data):
            raise PayloadError(f"{what} is nested more than {MAX_NESTING} deep")
        return text, data

    def read(self, data: Any, kind: Any, what: str) -> Any:
        try:
            return self._converter.structure(data, kind)
        except Exception as error:
            if has_marks(data):  # It was written with no type, as a signal is, and now has one.
                with contextlib.suppress(Exception):
                    return self._converter.structure(without_marks(data), kind)
            raise _unfit(what, "cannot be read", kind, error) from None

    def write_result(self, value: Any, kind: Any, task: str) -> str:
        if value is None and kind in (NoneType, Any):
            return "null"
        return _write_plain(value, kind) or self.write(value, kind, f"task {task!r}: the result")[0]

    def write_and_copy(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        """`write`, with a short cut for plain values."""
        text = _write_plain(value, kind)
        return (text, value) if text else self.write(value, kind, what)

    def write_untyped(self, value: Any, what: str) -> str:
        """For a value whose type only its reader knows, so that nothing can be proved yet."""
        return _write_plain(value, Any) or self._write(value, Any, what)[0]

    def read_result(self, text: str, kind: Any, what: str) -> Any:
        return self.read(load(text, what), kind, what)


def _write_plain(value: Any, kind: Any) -> str | None:
    exact = type(value)
    if (kind is exact or kind is Any) and exact in PLAIN_WRITERS:
        try:
            if is_safe(text := PLAIN_WRITERS[exact](value)):
                return text
        except ValueError:  # An integer with more digits than Python prints.
            pass
    return None


def is_safe(text: str) -> bool:
    """Whether text from the plain writers needs no further check."""
    # Two lone surrogates in a row would be read back as one character.
    return len(text) <= MAX_PAYLOAD_BYTES and "\\ud" not in text


def load(text: str | bytes, what: str) -> Any:
    try:
        return _parse(text if isinstance(text, str) else text.decode())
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
        return "a value with no annotation"
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _unfit(what: str, problem: str, kind: Any, error: Exception) -> PayloadError:
    if isinstance(error, RecursionError):
        return PayloadError(f"{what} is nested more than {MAX_NESTING} deep, or contains itself")
    if isinstance(error, cattrs.BaseValidationError):
        cause = "; ".join(cattrs.transform_error(error, format_exception=lambda e, _: repr(e))[:3])
    else:
        cause = str(error)
    return PayloadError(f"{what} {problem} as {_label(kind)}: {cause[:500]}")


def _changed(what: str, kind: Any, change: Change) -> PayloadError:
    path, sent, received = change
    place = f"{what}, at {path[:200].lstrip('.')}," if path else what
    if is_secret(sent):
        return PayloadError(f"{place} is refused: {SECRETS_REFUSED}")
    before, after = brief(sent), brief(received)
    if sent is MISSING or received is MISSING:
        advice = "declare it in an annotation, with its type"
    elif type(sent) is not type(received):
        before += f" ({type(sent).__name__})"
        after += f" ({type(received).__name__})"
        advice = "convert it, or annotate it with its own type"
    elif getattr(sent, "tzinfo", None):
        advice = "give its zone as a zoneinfo.ZoneInfo"
    elif kind is Any:
        advice = "annotate it with its type"
    else:
        advice = f"that is not stored for {_label(kind)}, so pass it as an argument of its own"
    return PayloadError(f"{place} is {before} but would be {after}; {advice}")


def _too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_NESTING + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        if not nested:
            return False
        level = [x for each in nested for x in (each.values() if type(each) is dict else each)]
    return True


# Holds nothing but caches of hooks, which cattrs is slow to build.
DEFAULT_CODEC = Codec()
_recent_codec = functools.lru_cache(maxsize=8)(Codec)


def codec_for(converter: cattrs.Converter | None, *, cached: bool = False) -> Codec:
    """A codec takes milliseconds to build, so whoever cannot keep one asks for it `cached`."""
    if converter is None:
        return DEFAULT_CODEC
    if not isinstance(converter, cattrs.BaseConverter):
        refuse("converter", converter, "give a cattrs.Converter")
    return _recent_codec(converter) if cached else Codec(converter)
