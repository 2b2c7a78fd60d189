"""Six-field cron on the days when Helsinki skips 03:00 to 03:59, and has it twice."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from actors.model.recurrence import Cron

HELSINKI = ZoneInfo("Europe/Helsinki")
FORWARD, BACK = "2030-03-31", "2030-10-27"


def ticks_on(day, expression):
    cron, ticks = Cron(expression, HELSINKI), []
    now = datetime.fromisoformat(day).replace(tzinfo=HELSINKI).timestamp()
    while True:
        now = cron.first_after(now)
        date, _, time = datetime.fromtimestamp(now, HELSINKI).isoformat().partition("T")
        if date != day:
            return ticks
        ticks.append(time)


@pytest.mark.parametrize(
    ("expression", "day", "expected"),
    [
        ("0 30 3 * * *", FORWARD, ["04:00:00+03:00"]),
        ("*/20 30 3 * * *", FORWARD, ["04:00:00+03:00"]),
        ("15 0 3,4 * * *", FORWARD, ["04:00:00+03:00", "04:00:15+03:00"]),
        ("0 */30 3 * * *", FORWARD, []),
        ("0 30 3 * * *", BACK, ["03:30:00+03:00"]),
        ("*/30 30 3 * * *", BACK, ["03:30:00+03:00", "03:30:30+03:00"]),
        ("5 */60 3 * * *", BACK, ["03:00:05+03:00", "03:00:05+02:00"]),
    ],
)
def test_only_a_fixed_time_runs_once_whatever_the_clocks_do(expression, day, expected):
    assert ticks_on(day, expression) == expected


def test_a_search_from_the_second_pass_does_not_find_the_fixed_time_again():
    now = datetime(2030, 10, 27, 3, 10, fold=1, tzinfo=HELSINKI).timestamp()
    tomorrow = datetime(2030, 10, 28, 3, 30, tzinfo=HELSINKI).timestamp()
    assert Cron("0 30 3 * * *", HELSINKI).first_after(now) == tomorrow
