"""How options are checked, and the stated size limits.

A check is a function of an option's name and value. It returns the value to keep, or raises
`ConfigError`. A set of options is a dataclass whose fields name their checks:

    @dataclass(frozen=True)
    class Breaker(Checked):
        probes: int = option(1, at_least_one)
"""

import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields
from datetime import datetime, timedelta
from typing import Any, NoReturn

from actors.model.errors import ConfigError
from actors.spelling import nearest

Duration = float | timedelta
Check = Callable[[str, Any], Any]

MAX_PAYLOAD_BYTES = 8 * 2**20
MAX_NESTING = 100
# Together these fit in one PostgreSQL index entry.
MAX_NAME_BYTES = 255
MAX_KEY_BYTES = 1000
MAX_SECONDS = 100 * 366 * 86400.0
MAX_COUNT = 2**31 - 1
MAX_ID = 2**63 - 1

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def option(default: Any, check: Check) -> Any:
    """A dataclass field that names its check."""
    return field(default=default, metadata={"check": check})


def checks_of(kind: Any) -> dict[str, Check]:
    """The check of each option that a dataclass declares."""
    return {each.name: each.metadata["check"] for each in fields(kind)}


def check_fields(options: object) -> dict[str, Any]:
    """The value to keep for each field of a dataclass."""
    return {key: check(key, getattr(options, key)) for key, check in checks_of(options).items()}


class Checked:
    """A frozen dataclass of options that are checked as it is made."""

    def __post_init__(self) -> None:
        for key, value in check_fields(self).items():
            object.__setattr__(self, key, value)


def build(kind: Any, options: Mapping[str, Any]) -> Any:
    """`kind(**options)`, with the nearest right name for a misspelt one."""
    refuse_unknown(options, checks_of(kind))
    return kind(**options)


def blame(owner: str, error: ConfigError) -> NoReturn:
    """Raise `error` again, saying whose option it was."""
    raise ConfigError(f"{owner}: {error}") from None


def brief(value: object) -> str:
    """`repr`, cut to a length that suits an error message."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    return _short.repr(value)


def refuse(option: str, value: object, rule: str) -> NoReturn:
    raise ConfigError(f"{option}={brief(value)} is not valid: {rule}")


def refuse_unknown(given: Iterable[str], known: Iterable[str], what: str = "option") -> None:
    names = list(known)
    for name in given:
        if name not in names:
            near = nearest(str(name), names)
            advice = f"did you mean {near!r}?" if near else f"use one of {names}"
            raise ConfigError(f"unknown {what} {brief(name)}; {advice}")


def optional(check: Check) -> Check:
    return lambda option, value: None if value is None else check(option, value)


def instance_of(kind: type) -> Check:
    def check(option: str, value: object) -> object:
        if not isinstance(value, kind):
            refuse(option, value, f"give an actors.{kind.__name__}(...)")
        return value

    return check


def either(option: str, value: object, first: str, second: str) -> object:
    if value not in (first, second):
        refuse(option, value, f'it must be "{first}" or "{second}"')
    return value


def function(option: str, value: object) -> object:
    if not callable(value):
        refuse(option, value, "give a function")
    return value


def exception_types(option: str, value: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        refuse(option, value, "give a tuple of exception classes")
    return kinds


def seconds(option: str, value: object, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        refuse(option, value, "give seconds as a number, or a timedelta")
    if not 0 <= number <= MAX_SECONDS or (positive and not number):
        least = "more than zero" if positive else "zero or more"
        refuse(option, value, f"it must be {least}, and at most 100 years")
    return float(number)


def positive_seconds(option: str, value: object) -> float:
    return seconds(option, value, positive=True)


def patience(option: str, value: object) -> float:
    """A duration that may be endless."""
    return math.inf if value == math.inf else seconds(option, value)


def instant(option: str, value: object) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        refuse(option, value, "give an aware datetime, such as datetime.now(UTC)")
    if not 1 < value.year < 9999:
        refuse(option, value, "the year must be from 2 to 9998")
    return value.timestamp()


def integer(option: str, value: object, least: int = 0, most: int = MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        refuse(option, value, f"it must be a whole number from {least} to {most}")
    return int(value)


def at_least_one(option: str, value: object) -> int:
    return integer(option, value, least=1)


def priority(option: str, value: object) -> int:
    return integer(option, value, least=-MAX_COUNT)


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(option, value, "it must be True or False")
    return value


def name(option: str, value: object, limit: int = MAX_NAME_BYTES) -> str:
    if type(value) is str and 0 < len(value) <= limit and value.isascii() and "\0" not in value:
        return value
    if not isinstance(value, str) or not value:
        refuse(option, value, "it must be a string, and not empty")
    if len(value) > limit or len(value.encode(errors="replace")) > limit:
        refuse(option, value, f"it must be at most {limit} bytes in UTF-8")
    if _UNSTORABLE.search(value):
        refuse(option, value, "it must hold no NUL and no lone surrogate")
    return str.__str__(value)


def storable(text: str, limit: int) -> str:
    """`text` with its middle cut out past `limit`, and what no database holds escaped."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [{len(text) - 2 * half} characters cut] {text[-half:]}"
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """`text` on one line, with control characters escaped so that a terminal shows them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
