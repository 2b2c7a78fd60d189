"""What operators type. Each function raises `ValueError` with a message for them."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from actors.model.strict_json import parse_json as parse_json
from actors.spelling import nearest

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d{1,10}(?:\.\d*)?|\.\d+) ?(ms|s|m|h|d|)", str(text).strip())
    if not match:
        raise ValueError(f"{text!r} is not a duration; write it as 90, 1.5s, 10m, 2h or 7d")
    return float(match[1]) * _UNITS[match[2]]


def time_or_age(text: str) -> datetime:
    """A time with no zone is local, as are those that the commands print."""
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone()
    # A bare number could be meant as a year, or as an hour.
    if text.endswith(("s", "m", "h", "d")):
        with suppress(ValueError, OverflowError):
            return datetime.now(UTC) - timedelta(seconds=duration(text))
    raise ValueError(
        f"{text!r} is neither an age, such as 30m, 2h or 7d, nor a time, such as 2030-01-31T09:00"
    )


def settings(text: str, names: Sequence[str]) -> dict[str, str]:
    """Words of the form name=value, quoted as in a shell."""
    found = {}
    for word in shlex.split(text):
        name, _, value = word.partition("=")
        if name not in names:
            near = [meant] if (meant := nearest(name, names)) else names
            raise ValueError(f"{word!r} is not understood; use {', '.join(f'{x}=' for x in near)}")
        if not value or name in found:
            raise ValueError(f"Give {name}= one value.")
        found[name] = value
    return found
