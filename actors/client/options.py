"""Checks for what a client, or `enqueue_on`, is given."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from actors.client import sentry
from actors.model import overrides, validation
from actors.tasks.codec import DEFAULT_CODEC, Codec, Converter, codec_for

Headers = Callable[[], Mapping[str, str]]


class Options(NamedTuple):
    codec: Codec = DEFAULT_CODEC
    max_pending: Mapping[str, int] | None = None
    headers: Headers | None = None


def check_headers(headers: Headers | None) -> Headers:
    """What gives each new job's headers."""
    if headers is not None and not callable(headers):
        validation.refuse("headers", headers, "give a function that returns a mapping")
    return functools.partial(sentry.with_trace, headers) if headers else sentry.with_trace


def check_options(
    converter: Converter | None,
    max_pending: Mapping[str, int] | None,
    headers: Headers | None,
    url: object = None,
) -> Options:
    if max_pending is not None and not isinstance(max_pending, Mapping):
        validation.refuse(
            "max_pending", max_pending, 'give limits by queue, as in {"mail": 100_000}'
        )
    limits = max_pending and {
        validation.name("max_pending", queue): validation.integer(f"max_pending[{queue!r}]", most)
        for queue, most in max_pending.items()
    }
    usual = overrides.client_options_for(url)
    codec = codec_for(usual.get("converter") if converter is None else converter)
    return Options(
        codec, limits, check_headers(usual.get("headers") if headers is None else headers)
    )
