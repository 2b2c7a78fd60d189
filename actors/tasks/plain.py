"""JSON text, and the values that need no conversion to become it."""

import json
import math
from collections.abc import Callable
from json.encoder import encode_basestring_ascii
from types import NoneType
from typing import Any

from actors.model.errors import PayloadError
from actors.model.validation import MAX_PAYLOAD_BYTES

# Values of exactly these types need no converter and no proof.
PLAIN_WRITERS: dict[type, Callable[[Any], str]] = {
    int: repr,
    str: encode_basestring_ascii,
    float: lambda value: repr(value) if math.isfinite(value) else json.dumps(value),
    bool: lambda value: "true" if value else "false",
    NoneType: lambda _: "null",
}

MARK = "$actors"
"""The key that names the type of a value with no annotation: see `hooks/untyped.py`."""
# To releases before 0.3 it was a key like any other. They stored no space after a colon, so that
# space tells a mark from their data, and no upgrade has to read every payload.
_UNSPACED, _SPACED = f'"{MARK}":"', f'"{MARK}": "'


class _Unmarked(dict[str, Any]):
    """Data that only has the shape of a marked value."""


_parse = json.JSONDecoder().decode
_parse_unmarked = json.JSONDecoder(object_hook=lambda x: _Unmarked(x) if MARK in x else x).decode


def with_marks_spaced(text: str) -> str:
    return text.replace(_UNSPACED, _SPACED)


def write_plain(value: Any, kind: Any) -> str | None:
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
        text = text if isinstance(text, str) else text.decode()
        return _parse_unmarked(text) if _UNSPACED in text else _parse(text)
    except (ValueError, RecursionError) as error:
        raise PayloadError(f"{what} is damaged in the store: {error}") from None


def check_size(text: str, what: str) -> None:
    if len(text) > MAX_PAYLOAD_BYTES:
        raise PayloadError(
            f"{what} takes {len(text):,} bytes as JSON, past the limit of {MAX_PAYLOAD_BYTES:,}; "
            "keep large data elsewhere and pass a reference to it"
        )
