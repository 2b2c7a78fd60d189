"""Types that are stored as text: dates, times, exact numbers, paths, addresses and bytes."""

import base64
import ipaddress
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal
from fractions import Fraction
from pathlib import PurePath
from uuid import UUID
from zoneinfo import ZoneInfo

import cattrs

from actors.tasks.hooks.data import Hook, expect

_EXACT = Context(prec=40)  # The program's own context may round.
_FOLD = "[fold]"


def _write_clock(value: datetime | time) -> str:
    """ISO 8601, followed by what that cannot say: the zone, and which pass of a repeated hour."""
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    text = value.isoformat() + (f"[{zone}]" if zone else "")
    if value.fold and value.utcoffset() == value.replace(fold=0).utcoffset():
        return text + _FOLD
    return text


def _read_clock(text: str, kind: type[datetime] | type[time]) -> datetime | time:
    stamp, _, zone = text.removesuffix(_FOLD).partition("[")
    value = kind.fromisoformat(stamp)
    if text.endswith(_FOLD):
        value = value.replace(fold=1)
    if not zone:
        return value
    rules = ZoneInfo(zone[:-1])
    if isinstance(value, time):
        return value.replace(tzinfo=rules)
    for local in (value.replace(tzinfo=rules), value.replace(tzinfo=rules, fold=1)):
        if local.utcoffset() == value.utcoffset():
            return local
    return value.astimezone(rules)  # The zone's rules have changed since. The instant holds.


def _write_timedelta(value: timedelta) -> str:
    # Text, because a float loses the microseconds of a long duration.
    return str(_EXACT.divide(value // timedelta(microseconds=1), 10**6))


def _read_timedelta(text: str, kind: type[timedelta]) -> timedelta:
    return kind(microseconds=int(_EXACT.multiply(Decimal(text), 10**6)))


# Types that are stored as text, with how each is written and read.
FORMS: dict[type, tuple[Hook, Hook]] = {
    date: (lambda value: value.isoformat(), lambda text, kind: kind.fromisoformat(text)),
    time: (_write_clock, _read_clock),
    datetime: (_write_clock, _read_clock),
    timedelta: (_write_timedelta, _read_timedelta),
    **dict.fromkeys(
        (
            UUID,
            Decimal,
            Fraction,
            PurePath,
            ZoneInfo,
            ipaddress.IPv4Address,
            ipaddress.IPv6Address,
            ipaddress.IPv4Network,
            ipaddress.IPv6Network,
        ),
        (lambda value: str(value), lambda text, kind: kind(text)),
    ),
    bytes: (
        lambda value: base64.b64encode(value).decode(),
        lambda text, kind: kind(base64.b64decode(text, validate=True)),
    ),
}


def register(converter: cattrs.Converter, kind: type, write: Hook, read: Hook) -> None:
    converter.register_unstructure_hook(kind, lambda value: write(expect(value, kind)))
    converter.register_structure_hook(kind, lambda text, exact: read(expect(text, str), exact))
