"""Checks for what a client, or `enqueue_on`, is given."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import cattrs

from actors.rules import values
from actors.rules.errors import ConfigError
from actors.tasks.call import Call
from actors.tasks.codec import DEFAULT_CODEC, Codec

R = TypeVar("R")
Headers = Callable[[], Mapping[str, str]]


def list_calls(calls: Iterable[Call[R]]) -> list[Call[R]]:
    if isinstance(calls, Call):
        raise ConfigError("give a list of calls, as in [resize.bind(path)]")
    return list(calls)


def codec_for(converter: cattrs.Converter | None) -> Codec:
    if converter is not None and not isinstance(converter, cattrs.BaseConverter):
        values.refuse("converter", converter, "give a cattrs.Converter")
    return DEFAULT_CODEC if converter is None else Codec(converter)


def check_headers(headers: Headers | None) -> Headers | None:
    if headers is not None and not callable(headers):
        values.refuse("headers", headers, "give a function that returns a mapping")
    return headers


def check_options(
    converter: cattrs.Converter | None, max_pending: Mapping[str, int] | None
) -> tuple[Codec, Mapping[str, int] | None]:
    if max_pending is not None and not isinstance(max_pending, Mapping):
        values.refuse("max_pending", max_pending, 'give limits by queue, as in {"mail": 100_000}')
    return codec_for(converter), max_pending and {
        values.name("max_pending", queue): values.integer(f"max_pending[{queue!r}]", most)
        for queue, most in max_pending.items()
    }
