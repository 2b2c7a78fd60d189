"""Numbers, durations and values, in few characters."""

import json
from contextlib import suppress
from datetime import datetime


def number(value: float) -> str:
    """At most five characters."""
    if value < 9999.5:
        return f"{value:,.0f}"
    for unit in "kMGT":
        value /= 1000
        if value < 999.5:
            return f"{value:.1f}{unit}" if value < 99.95 else f"{value:.0f}{unit}"
    return "huge"


def span(seconds: float) -> str:
    """At most five characters."""
    seconds = max(seconds, 0.0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.1f}ms" if seconds < 0.00995 else f"{seconds * 1000:.0f}ms"
    for unit, size, limit in (("s", 1, 100), ("m", 60, 100), ("h", 3600, 48), ("d", 86400, 999)):
        if (value := seconds / size) < limit:
            return f"{value:.1f}{unit}" if value < 9.95 else f"{value:.0f}{unit}"
    return "years"


def age(then: datetime | None, now: datetime) -> str:
    return span((now - then).total_seconds()) if then else ""


def relative(then: datetime, now: datetime) -> str:
    return f"in {age(now, then)}" if then > now else f"{age(then, now)} ago"


def one_line(value: object) -> str:
    """As JSON, or as Python writes it if it holds dates, sets or the like."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        return repr(value)


def json_text(value: object, most: int) -> str:
    """On one line if it is short, and cut after about `most` characters."""
    text = one_line(value)
    if len(text) > most:
        return f"{text[:most]}\n… {len(text) - most:,} more characters"
    if len(text) > 60:
        with suppress(TypeError):
            spread = json.dumps(value, ensure_ascii=False, indent=2)
            return spread if len(spread) < 2 * most else text
    return text
