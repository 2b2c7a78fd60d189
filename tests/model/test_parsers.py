"""Rates, durations, Retry-After and cron: what is read, and that the rest is refused cleanly."""

import math
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from email.utils import format_datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.backoff import full_jitter, jitter, parse_retry_after
from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.rates import Rate
from actors.model.recurrence import Cron, Interval
from actors.tasks.steering import RetryAfter

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

NOW = datetime(2030, 1, 1, tzinfo=UTC)
anything = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.timedeltas(), st.binary(), st.text()
)


def jumbles(pieces):
    """Text made of the grammar's own pieces, which gets further than random characters."""
    return st.lists(st.sampled_from(pieces.split("|")), max_size=9).map("".join)


@pytest.mark.parametrize(
    ("text", "count", "period"),
    [
        ("100/m", 100, 60),
        ("0.5/s", 0.5, 1),
        ("10/5s", 10, 5),
        ("1000 / Day", 1000, 86400),
        (" 3/2 HOURS ", 3, 7200),
        ("1_000/minute", 1000, 60),
    ],
)
def test_a_rate_is_read(text, count, period):
    assert (Rate(text).count, Rate(text).period) == (count, period)


@pytest.mark.parametrize(
    "text", ["", "10", "/s", "0/s", "-1/s", "1/0s", "1/ms", "1/week", "nan/s", "1/s/s", 10]
)
def test_a_bad_rate_is_refused_with_the_right_spelling(text):
    with pytest.raises(ConfigError, match='"100/m"'):
        Rate(text)


@seeded
@given(anything | jumbles("0|1|.|_|/|/| |s|m|Day|e9|-|\n|٣|999999999999|0.000000000001"))
def test_any_rate_is_usable_or_refused(text):
    try:
        rate = Rate(text)
    except ConfigError as error:
        assert len(str(error)) < 300
    else:
        for bucket in rate.as_limit(), rate.as_budget():
            assert 0 < bucket.interval < math.inf
            assert bucket.capacity(0, NOW.timestamp()) >= 1


@seeded
@given(anything)
def test_any_duration_is_usable_or_refused(value):
    try:
        seconds = validation.seconds("delay", value)
    except ConfigError as error:
        assert str(error).startswith("delay=")
    else:
        assert NOW + timedelta(seconds=seconds) >= NOW


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("120", 120),
        (" 1.5 ", 1.5),
        ("0", 0),
        ("-5", None),
        ("nan", None),
        ("inf", None),
        ("", None),
        ("soon", None),
        ("Tue, 01 Jan 2030 00:02:00 GMT", 120),
        ("Tuesday, 01-Jan-30 00:02:00 GMT", 120),
        ("Tue Jan  1 00:02:00 2030", 120),
        ("Mon, 01 Jan 2001 00:00:00 GMT", 0),
        ("Tue, 32 Jan 2030 00:02:00 GMT", None),
    ],
)
def test_retry_after_is_read(text, seconds):
    assert parse_retry_after(text, NOW) == seconds


@seeded
@given(
    anything
    | jumbles("Tue, |01 |0 |Jan |2030 |0001 |99999999999 |00:02:00 |1.2.3 |GMT|+9999|-0000|,|:|-")
)
def test_retry_after_never_raises(value):
    seconds = RetryAfter(value).seconds(NOW)
    assert seconds is None or 0 <= seconds < math.inf


@seeded
@given(st.integers(-(10**8), 10**9))
def test_a_date_gives_the_time_until_it(ahead):
    text = format_datetime(NOW + timedelta(seconds=ahead), usegmt=True)
    assert parse_retry_after(text, NOW) == max(0, ahead)


@pytest.mark.parametrize(("attempt", "top"), [(1, 2), (2, 4), (5, 32), (9, 300), (10**6, 300)])
def test_full_jitter_fills_its_range(attempt, top):
    delays = [full_jitter(attempt, 2, 300) for _ in range(500)]
    assert 0 <= min(delays) < 0.1 * top
    assert 0.9 * top < max(delays) <= top


def test_jitter_moves_a_value_both_ways():
    moved = [jitter(10) for _ in range(500)]
    assert 8 <= min(moved) < 8.5
    assert 11.5 < max(moved) <= 12


# An hour at 02:00, 03:00 and midnight, half an hour, and two hours; forward and back.
CHANGES = [
    ("America/New_York", date(2027, 3, 14)),
    ("America/New_York", date(2027, 11, 7)),
    ("Europe/Berlin", date(2027, 3, 28)),
    ("Europe/Berlin", date(2027, 10, 31)),
    ("America/Havana", date(2027, 3, 14)),
    ("America/Havana", date(2027, 11, 7)),
    ("Australia/Lord_Howe", date(2027, 4, 4)),
    ("Australia/Lord_Howe", date(2027, 10, 3)),
    ("Antarctica/Troll", date(2027, 3, 28)),
    ("Antarctica/Troll", date(2027, 10, 31)),
]


def ticks_around(expression, zone, day):
    """The cron and its ticks from the start of the day before `day` to the end of the next."""
    cron = Cron(expression, ZoneInfo(zone))
    midnight = datetime(day.year, day.month, day.day, tzinfo=cron.zone)
    at, ticks = (midnight - timedelta(days=1)).timestamp() - 1, []
    while (at := cron.first_after(at)) < (midnight + timedelta(days=2)).timestamp():
        assert not ticks or at > ticks[-1]
        ticks.append(at)
    return cron, ticks


@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_a_clock_change_loses_and_doubles_no_day(zone, day):
    for expression in "0 0 * * *", "30 0 * * *", "30 1 * * *", "0 2 * * *", "15 2 * * *":
        cron, ticks = ticks_around(expression, zone, day)
        days = Counter(datetime.fromtimestamp(tick, cron.zone).date() for tick in ticks)
        assert list(days.values()) == [1, 1, 1], expression


@pytest.mark.parametrize(("zone", "day"), [each for each in CHANGES if "Howe" not in each[0]])
def test_an_hourly_cron_ticks_every_real_hour_across_a_clock_change(zone, day):
    _, ticks = ticks_around("30 * * * *", zone, day)
    assert {later - earlier for earlier, later in pairwise(ticks)} == {3600}


@seeded
@given(
    st.sampled_from(CHANGES),
    st.sampled_from(["30 * * * *", "0 2 * * *", "*/20 1-3 * * *", "10,40 0-3 * * *"]),
    st.integers(-6 * 60, 6 * 60),
    st.sampled_from([0, 0.5, 59.999]),
)
def test_ticks_do_not_depend_on_when_a_worker_looks(change, expression, minutes, seconds):
    cron, ticks = ticks_around(expression, *change)
    now = datetime(*change[1].timetuple()[:3], tzinfo=cron.zone).timestamp()
    now += minutes * 60 + seconds
    following = min(tick for tick in ticks if tick > now)
    assert cron.first_after(now) == following
    assert cron.advance(ticks[0], now) == (max(t for t in ticks if t <= now), following)


@seeded
@given(st.floats(0.001, 86400), st.floats(0, 1e7))
def test_an_interval_catches_up_in_one_step(seconds, outage):
    due = NOW.timestamp()
    latest, following = Interval(seconds).advance(due, due + outage)
    assert due <= latest <= due + outage <= following
    assert following - latest == pytest.approx(seconds, abs=1e-6)


@seeded
@given(
    st.lists(
        st.sampled_from(["*"] * 4) | jumbles("*|/|0|1|31|60|-|,|L|W|#|MON|FEB|²|٣"),
        min_size=4,
        max_size=7,
    ).map(" ".join)
)
def test_any_cron_is_usable_or_refused(expression):
    try:
        cron = Cron(expression, ZoneInfo("UTC"))
    except ConfigError as error:
        assert "0 2 * * *" in str(error)
    else:
        assert cron.first_after(NOW.timestamp()) > NOW.timestamp()
