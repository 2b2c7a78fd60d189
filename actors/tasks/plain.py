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


_parse = json.JSONDecoder().decode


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
        return _parse(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError) as error:
        raise PayloadError(f"{what} is damaged in the store: {error}") from None


def check_size(text: str, what: str) -> None:
    if len(text) > MAX_PAYLOAD_BYTES:
        raise PayloadError(
            f"{what} takes {len(text):,} bytes as JSON, past the limit of {MAX_PAYLOAD_BYTES:,}; "
            "keep large data elsewhere and pass a reference to it"
        )
