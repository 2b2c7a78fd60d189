"""Reading TOML tables into dataclasses, with errors that name the key and the nearest right one."""

import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, field, fields
from typing import Any, NoReturn

from actors import ConfigError, spelling

# Takes a key's full name and its value, and returns the value to keep.
Check = Callable[[str, Any], Any]


def setting(check: Check, default: Any = MISSING) -> Any:
    """A dataclass field that a table may set."""
    if isinstance(default, dict):
        return field(default_factory=dict, metadata={"check": check})
    return field(default=default, metadata={"check": check})


def checks_of(kind: Any) -> dict[str, Check]:
    return {each.name: each.metadata["check"] for each in fields(kind) if each.metadata}


def refuse(key: str, value: object, rule: str) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 256  # repr itself refuses these
    try:
        shown = "a huge integer" if huge else reprlib.repr(value)
    except ValueError:
        shown = "..."
    raise ConfigError(f"{key} = {shown} is not valid: {rule}")


def nearest(word: object, known: Collection[str]) -> str:
    typed = word[:100].lower() if isinstance(word, str) else ""
    if close := spelling.nearest(typed, known):
        return f"did you mean {close!r}?"
    return f"use one of {', '.join(known)}"


def number(least: float, most: float, what: str = "a number") -> Check:
    def check(key: str, value: object) -> float:
        if type(value) not in (int, float) or not least <= value <= most:  # type: ignore[operator]
            refuse(key, value, f"give {what} from {least:g} to {most:,.0f}, without quotes")
        return float(value)  # type: ignore[arg-type]

    return check


def whole(least: int, most: int) -> Check:
    def check(key: str, value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            refuse(key, value, f"give a whole number from {least:,} to {most:,}, without quotes")
        return value

    return check


def one_of(known: Collection[str]) -> Check:
    def check(key: str, value: object) -> str:
        if not isinstance(value, str) or value not in known:
            refuse(key, value, nearest(value, known))
        return value

    return check


def text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or not 0 < len(value.encode()) < 256:
        refuse(key, value, "give printable text of 1 to 255 bytes, in quotes")
    return value


def flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(key, value, "give true or false, without quotes")
    return value


def mapping(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        refuse(key, value, "give a table")
    return value


def unchecked(key: str, value: object) -> object:
    return value


seconds = number(0, 1e6, "seconds as a number")
interval = number(0.001, 1e6, "seconds as a number")
share = number(0, 1, "a fraction")


def several(check: Check) -> Check:
    """One value or an array of them, so that [workers] and [[workers]] both work."""

    def each(key: str, value: object) -> tuple[Any, ...]:
        if not isinstance(value, list):
            return (check(key, value),)
        if not value:
            refuse(key, value, "give at least one")
        return tuple(check(f"{key}[{n}]", item) for n, item in enumerate(value))

    return each


def named(check: Check) -> Check:
    """A table whose keys are names that the user chooses."""
    return lambda key, value: {
        text(f"a name in {key}", name): check(f"{key}.{name}", item)
        for name, item in mapping(key, value).items()
    }


def read_table(key: str, value: object, checks: Mapping[str, Check]) -> dict[str, Any]:
    prefix = f"{key}." if key else ""
    table = mapping(key, value)
    for name in table:
        if name not in checks:
            raise ConfigError(f"unknown key {prefix}{name[:100]}; {nearest(name, checks)}")
    return {name: checks[name](prefix + name, item) for name, item in table.items()}


def build(key: str, kind: Any, values: Mapping[str, Any]) -> Any:
    """`kind(**values)`, with the table's name on whatever it objects to."""
    try:
        for each in fields(kind):
            required = each.init and each.default is each.default_factory is MISSING
            if required and each.name not in values:
                raise ConfigError(f"the key {each.name!r} is missing")
        return kind(**values)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}" if key else str(error)) from None


def table_of(kind: Any, checks: Mapping[str, Check] | None = None) -> Check:
    return lambda key, value: build(key, kind, read_table(key, value, checks or checks_of(kind)))
