"""Delays between tries. Every retry loop in the package uses these."""

import math
import random
from datetime import UTC, datetime

__all__ = ["full_jitter", "jitter", "parse_retry_after"]

_LONGEST_HEADER = 200


def full_jitter(attempt: int, base: float, cap: float) -> float:
    """The delay after failure n (from 1): uniform up to `base * 2**(n-1)`, or `cap`."""
    # 2.0 ** 1024 overflows.
    return random.uniform(0, min(cap, base * 2.0 ** min(attempt - 1, 1000)))


def jitter(value: float, ratio: float = 0.2) -> float:
    """`value`, moved up or down by at most `ratio` of itself."""
    return value * random.uniform(1 - ratio, 1 + ratio)


def parse_retry_after(text: str | None, now: datetime | None = None) -> float | None:
    """The seconds that a Retry-After header asks for, or None if it is unreadable.

    Both forms are read, seconds and an HTTP date. A date in the past gives 0.
    """
    if not text or len(text) > _LONGEST_HEADER:
        return None
    try:
        seconds = float(text)
    except ValueError:
        return _seconds_until(text, now or datetime.now(UTC))
    return seconds if 0 <= seconds < math.inf else None


def _seconds_until(text: str, now: datetime) -> float | None:
    import email.utils  # Late, since it is large, and few headers are dates.

    try:
        when = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError, IndexError):
        return None
    # HTTP dates are in GMT, even in the old form that names no zone.
    return max(0.0, when.replace(tzinfo=when.tzinfo or UTC).timestamp() - now.timestamp())
