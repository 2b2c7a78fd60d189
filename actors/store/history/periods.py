"""The history of attempts, by the minute and by the hour.

Writers only append: each adds a row of *news*, with a tally for each task in each queue. Now and
then one worker folds the news into the rows of `actors_history`. So no writer waits for another,
and no row is updated often. Readers add the news that is not folded yet.

Beside a row for each task in each queue, a period has one for each queue and one for everything,
in which the other names are empty. The chart of all jobs then costs the same with any number of
tasks. Rows whose span is 0 cover all time, for metrics that may only rise.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from actors.model.errors import ConfigError
from actors.model.periods import Period, Tally
from actors.store.sql.operation import Operation, chunks, reads_clock_itself
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

MINUTE, HOUR, DAY = 60, 3600, 86400
_ALL_TIME = 0
# A little more than is promised, so that "two days ago" still holds once it gets here.
_KEPT = {MINUTE: 2 * DAY + HOUR, HOUR: 91 * DAY}
_MOST_PERIODS = 10_000
FOLD_SECONDS = 10.0
_MOST_NEWS, _MOST_EXPIRED = 2000, 5000  # In one transaction.

_KEY = "span, task, start, queue"
_TALLY = "succeeded, failed, dead, times"
_ADD_NEWS = "INSERT INTO actors_history_news (at, news) VALUES ({now}, :news)"
_OLDEST_NEWS = "SELECT at FROM actors_history_news ORDER BY id LIMIT 1"
_TAKE_NEWS = """
    DELETE FROM actors_history_news
    WHERE id {in_begin} SELECT id FROM actors_history_news ORDER BY id LIMIT :limit {in_end}
    RETURNING news"""
_READ_FOR_FOLD = f"""
    SELECT {_KEY}, {_TALLY} FROM actors_history INDEXED BY actors_history_by_start
    WHERE span = :span AND start IN :starts"""
_WRITE = f"""
    INSERT INTO actors_history ({{names}}) SELECT {{names}} FROM {{rows}} WHERE true
    ON CONFLICT ({_KEY}) DO UPDATE SET succeeded = excluded.succeeded, failed = excluded.failed,
        dead = excluded.dead, times = excluded.times"""
_EXPIRE = f"""
    DELETE FROM actors_history WHERE ({_KEY}) IN (
        SELECT {_KEY} FROM actors_history INDEXED BY actors_history_by_start
        WHERE span = :span AND start < :start ORDER BY start LIMIT :limit)"""
# In one statement, so that a fold cannot come between the two halves.
_READ = """
    SELECT start, queue, task, succeeded, failed, dead, %s FROM actors_history
    WHERE span = :span AND start >= :since AND start < :until AND %s
    UNION ALL SELECT NULL, NULL, NULL, 0, 0, 0, news FROM actors_history_news"""


class Place(NamedTuple):
    """What a tally is of."""

    start: int
    queue: str
    task: str


class Range(NamedTuple):
    """A timedelta is that long ago, on the store's clock."""

    since: float | timedelta
    until: float | timedelta | None
    step: int | None


def add(tx: Transaction, tallies: Mapping[Place, Tally]) -> None:
    news = [[*place, *tally.as_stored()] for place, tally in tallies.items()]
    tx.defer(_ADD_NEWS, {"now": tx.now_if_known, "news": json.dumps(news)})


@reads_clock_itself
def store(tx: Transaction, tallies: Mapping[Place, Tally]) -> Operation[None]:
    add(tx, tallies)
    yield from ()


def needs_folding(tx: Transaction) -> Operation[bool]:
    # Either way, since the clock may have stepped back.
    return any(abs(tx.now - at) >= FOLD_SECONDS for (at,) in (yield _OLDEST_NEWS, {}))


def fold(tx: Transaction) -> Operation[bool]:
    """Returns whether there may be more news."""
    tx.lock(["history"])
    taken = yield _TAKE_NEWS, {"limit": _MOST_NEWS}
    by_minute: dict[Place, Tally] = defaultdict(Tally)
    for (news,) in taken:
        for place, *tally in _entries(news):
            by_minute[place].add(Tally.from_stored(*tally))
    for span in (MINUTE, HOUR, _ALL_TIME):
        yield from _add_to_rows(tx, span, by_minute)
    for span, kept in _KEPT.items():
        tx.defer(_EXPIRE, {"span": span, "start": int(tx.now - kept), "limit": _MOST_EXPIRED})
    return len(taken) == _MOST_NEWS


def _entries(news: str) -> Iterator[tuple[Any, ...]]:
    return ((Place(*entry[:3]), *entry[3:]) for entry in json.loads(news))


def _add_to_rows(tx: Transaction, span: int, by_minute: Mapping[Place, Tally]) -> Operation[None]:
    sums: dict[Place, Tally] = defaultdict(Tally)
    for (minute, queue, task), tally in by_minute.items():
        start = minute - minute % span if span else 0
        for names in (queue, task), (queue, ""), ("", ""):
            sums[Place(start, *names)].add(tally)
    starts = {place.start for place in sums}
    for _, task, start, queue, *stored in (yield _READ_FOR_FOLD, {"span": span, "starts": starts}):
        if (place := Place(start, queue, task)) in sums:
            sums[place].add(Tally.from_stored(*stored))
    rows = [(span, *place, *tally.as_stored()) for place, tally in sums.items()]
    for some in chunks(rows, 1000):
        columns = "span start queue task succeeded failed dead times"
        tx.defer(_WRITE, {"rows": Rows.of(columns, some)})


def read(tx: Transaction, wanted: Range, queue: str, task: str) -> Operation[list[Period]]:
    tallies = yield from read_tallies(tx, wanted, queue, task)
    return [tally.as_period(start) for start, tally in tallies.items()]


def read_tallies(
    tx: Transaction, wanted: Range, queue: str, task: str
) -> Operation[dict[int, Tally]]:
    """By the start of each step, empty ones too. An empty name matches any."""
    since = _instant(tx, wanted.since)
    end = math.floor(tx.now) + 1 if wanted.until is None else _instant(tx, wanted.until)
    has_minutes = since >= tx.now - _KEPT[MINUTE]
    step = wanted.step or (MINUTE if has_minutes else HOUR)
    if step % HOUR and not has_minutes:
        raise ConfigError(
            "the history is by the minute for two days only; "
            "give a step of whole hours, or a later `since`"
        )
    starts = _starts(tx, since, math.ceil(end), step)
    span = MINUTE if step % HOUR else HOUR
    sums = {start: Tally() for start in starts}
    condition = "task = :task AND queue = :queue" if queue or not task else "task = :task"
    bounds = {"span": span, "since": starts.start, "until": starts.start + len(starts) * step}
    rows = yield _READ % ("times", condition), bounds | {"queue": queue, "task": task}
    for place, *tally in _with_news(rows):
        is_wanted = queue in ("", place.queue) and task in ("", place.task)
        if is_wanted and (start := place.start - place.start % step) in sums:
            sums[start].add(Tally.from_stored(*tally))
    return sums


def _instant(tx: Transaction, time: float | timedelta) -> float:
    return tx.now - time.total_seconds() if isinstance(time, timedelta) else time


def _starts(tx: Transaction, since: float, end: int, step: int) -> range:
    if (end - since) / step > _MOST_PERIODS:  # It may just mean "all that there is".
        since = max(since, tx.now - _KEPT[HOUR])
    starts = range(int(since // step * step), end, step) if end > since else range(0)
    if len(starts) > _MOST_PERIODS:
        raise ConfigError(
            f"that is {len(starts):,} periods, and at most {_MOST_PERIODS:,} are given at once; "
            "give a longer step, or an earlier `until`"
        )
    return starts


def _with_news(rows: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    for start, queue, task, *tally in rows:
        if start is None:
            yield from _entries(tally[-1])
        else:
            yield Place(start, queue, task), *tally


@reads_clock_itself
def read_counts(tx: Transaction, since: int, minutes: int) -> Operation[dict[Place, Tally]]:
    """Some minutes of every task in every queue, without their times."""
    bounds = {"span": MINUTE, "since": since, "until": since + minutes * MINUTE}
    sums: dict[Place, Tally] = defaultdict(Tally)
    for place, *counts, _ in _with_news((yield _READ % ("NULL", "task <> ''"), bounds)):
        if bounds["since"] <= place.start < bounds["until"]:
            sums[place].add(Tally(*counts))
    return dict(sums)


@reads_clock_itself
def read_totals(tx: Transaction) -> Operation[dict[tuple[str, str], Tally]]:
    """By queue and task, since the history began."""
    bounds = {"span": _ALL_TIME, "since": 0, "until": 1}
    sums: dict[tuple[str, str], Tally] = defaultdict(Tally)
    for place, *tally in _with_news((yield _READ % ("times", "task <> ''"), bounds)):
        sums[place.queue, place.task].add(Tally.from_stored(*tally))
    return dict(sums)
