"""Looking: topping up the outlook. It takes no locks, and one round trip whatever is wanted.

    the counts   say which lanes have jobs, and come twice a second
    the ranks    of a lane that is new, or is being refreshed
    a page       of keys, for each window that is running low
    the jobs     that are next, for each group that is running low
    the news     since the last look (`store/news.py`)

As a rule a look travels with a claim's commit, and serves the claims that follow.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from actors.model.validation import MAX_ID
from actors.store import news
from actors.store.claim import ready_index
from actors.store.claim.groups import BEFORE_ANY_RANK, MANY, Group, Lane, Window
from actors.store.claim.outlook import MOST_RANKS
from actors.store.claim.ready_index import Reading, order_of
from actors.store.claim.request import ClaimRequest
from actors.store.jobs.crashes import TRIAL_CRASHES
from actors.store.limits.reading import read_policies
from actors.store.news import Bookmark, News
from actors.store.schema.indexes import SUSPECT
from actors.store.sql.operation import Operation, together
from actors.store.transaction import Transaction
from actors.store.workers import worker_of

# Wakeups can be lost, so a busy worker also reads the news this often.
_NEWS_SECONDS = 0.05
COUNT_SECONDS = 0.5
_SHORTEST_PAGE, _SHALLOWEST = 32, 8
_MOST_GROUPS_READ, _DEEPEST = 1000, 512
_MOST_TRIPS = 5

_PENDING = """
    SELECT queue, task, CAST(sum(pending) AS bigint) FROM actors_counts
    GROUP BY queue, task HAVING sum(pending) > 0"""
SUSPECTS = f"""
    SELECT id, queue, task, rank, key,
        CASE WHEN crashes >= {TRIAL_CRASHES} THEN company END, coalesce(watch, 0)
    FROM actors_jobs INDEXED BY actors_suspects WHERE {SUSPECT}"""
_NEWEST = "SELECT max(id) FROM actors_jobs"


def is_blind(request: ClaimRequest, lanes: Iterable[Lane]) -> bool:
    """Whether a job that should go first may be out of view."""
    outlook = request.outlook
    if outlook.bookmark is None or outlook.is_to_be_counted:
        return True
    for lane in lanes:
        if lane.ranks_after is not None and not lane.in_turn:
            return True
        for window in lane.windows.values():
            if not window.in_turn and window.has_more(outlook.now):
                return True
    return False


def is_news_due(request: ClaimRequest) -> bool:
    return request.has_news or request.outlook.now > request.outlook.heard_at + _NEWS_SECONDS


def has_more_to_see(request: ClaimRequest) -> bool:
    lanes = request.lanes()
    return bool(_short_of_keys(request, lanes) or _short_of_ranks(request, lanes))


def look_first(tx: Transaction, request: ClaimRequest) -> Operation[None]:
    """Look in trips of their own, until there is enough in view to choose from."""
    outlook = request.outlook
    can_take_time = not (tx.pipelined and outlook.in_turn)
    yield from look(tx, request, with_news=True)
    for _ in range(_MOST_TRIPS):
        if not (is_blind(request, request.lanes()) or (can_take_time and _lacks_order(request))):
            return
        yield from look(tx, request, with_news=False)


def look_with_commit(tx: Transaction, request: ClaimRequest, *, with_news: bool) -> None:
    operation = look(tx, request, with_news=with_news)

    def take_replies(replies: list[Sequence[Any]]) -> None:
        with suppress(StopIteration):
            operation.send(replies)

    if isinstance(queries := next(operation, None), list):
        tx.read_with_commit(queries, take_replies)


def look(tx: Transaction, request: ClaimRequest, *, with_news: bool) -> Operation[None]:
    outlook, lanes = request.outlook, request.lanes()
    parts: list[Operation[object]] = []
    if short_of_ranks := _short_of_ranks(request, lanes):
        parts.append(_find_ranks(request, short_of_ranks))
    if windows := _short_of_keys(request, lanes):
        parts.append(_find_keys(tx, request, windows))
    if outlook.short_of_jobs and outlook.in_turn > 1:
        parts.append(_find_jobs(tx, request))
    is_to_count = outlook.now >= outlook.counted_at + COUNT_SECONDS
    if not (with_news or is_to_count):
        yield from together(*parts)
        return

    # A job that the counts include is in the news that is read after them, if it is new.
    mark, pending, heard, policies, *_ = yield from together(
        news.bookmark(tx),
        _count_pending(request) if is_to_count else together(),
        read_news(tx, request),
        read_policies(outlook.policies),
        *parts,
    )
    outlook.adopt(policies)
    if is_to_count:
        outlook.counted_at = outlook.now
        for lane in [lane for name, lane in outlook.lanes.items() if name not in pending]:
            outlook.drop_lane(lane)
    hear(tx, request, mark, heard)
    for name, jobs in pending.items() if is_to_count else ():
        lane = outlook.lane(name)
        is_accounted_for = lane.windows or lane.too_costly or outlook.snoozes.is_keeping_out(name)
        if jobs > len(lane.named) and not is_accounted_for:
            lane.ranks_after, lane.pending = BEFORE_ANY_RANK, jobs
    outlook.share_out_room()


# The news and the counts


def read_news(tx: Transaction, request: ClaimRequest) -> Operation[News | None]:
    if (last := request.outlook.bookmark) is None:
        return News()
    return (yield from news.read_since(tx, last, worker_of(request.token)))


def hear(tx: Transaction, request: ClaimRequest, mark: Bookmark, heard: News | None) -> None:
    outlook = request.outlook
    outlook.heard_at, outlook.store_clock_ahead = outlook.now, tx.now - outlook.now
    if heard is None or (outlook.bookmark and not news.follows(mark, outlook.bookmark, tx)):
        outlook.doubt()
    else:
        outlook.bookmark = mark
        outlook.hear(heard, request.serves)


def _count_pending(request: ClaimRequest) -> Operation[dict[tuple[str, str], int]]:
    """The jobs of each lane that the worker serves. This also brings the suspects into view."""
    outlook = request.outlook
    lanes, suspects = yield [(_PENDING, {}), (SUSPECTS, {})]
    gone = {(*x.name, job): y for x in outlook.lanes.values() for job, y in x.named.items()}
    for job, queue, task, rank, key, company, watch in suspects:
        if request.serves(queue, task):
            lane = outlook.lane((queue, task))
            if not gone.pop((queue, task, job), None):
                lane.named[job] = Group.of_job(lane, rank, key, job, is_suspect=True)
            lane.named[job].company, lane.named[job].watch = company, watch
    for group in gone.values():
        outlook.drop(group)
    return {(queue, task): jobs for queue, task, jobs in lanes if request.serves(queue, task)}


# Ranks


def _short_of_ranks(request: ClaimRequest, lanes: Iterable[Lane]) -> list[Lane]:
    return [
        lane
        for lane in lanes
        if lane.ranks_after is not None
        if lane.in_turn < (MOST_RANKS if lane.rules.ageing else request.slots + _SHORTEST_PAGE)
        or lane.ranks_after < max(lane.windows)
    ]


def _find_ranks(request: ClaimRequest, lanes: list[Lane]) -> Operation[None]:
    outlook = request.outlook
    pages = [
        (*x.name, x.ranks_after or 0, min(max(len(x.windows), _SHORTEST_PAGE), MOST_RANKS))
        for x in lanes
    ]
    found = yield from ready_index.read_ranks(pages)
    for lane, (*_, steps), ranks in zip(lanes, pages, found, strict=True):
        lane.ranks_after = max(ranks) if len(ranks) == steps else None
        for rank in ranks:
            if rank not in lane.windows and (window := outlook.window(lane, rank)):
                window.forget(0, outlook.now)
                window.most_jobs = lane.pending
        lane.pending = MANY


# Keys


def _short_of_keys(request: ClaimRequest, lanes: Sequence[Lane]) -> list[Window]:
    outlook = request.outlook
    windows = [x for lane in lanes for x in lane.windows.values() if x.has_more(outlook.now)]
    return [window for window in windows if window.in_turn <= outlook.room]


def _find_keys(tx: Transaction, request: ClaimRequest, windows: list[Window]) -> Operation[None]:
    outlook = request.outlook
    alike: dict[Reading, list[Window]] = {}
    for window in windows:
        if window.next_key is None:
            window.begin_round()
        alike.setdefault(_reading(window.lane, _SHALLOWEST), []).append(window)
    steps = max(_SHORTEST_PAGE, 2 * (request.slots + outlook.spare) // len(windows))
    walks = [ready_index.walk(tx, how, some, steps) for how, some in alike.items()]
    *pages, newest = yield from together(*walks, _find_newest())

    found = dict.fromkeys(windows, 0)
    for window, key, (jobs, details, _) in (row for page in pages for row in page):
        if window.next_key is None:  # It has been dropped meanwhile.
            continue
        found[window], window.next_key = found[window] + 1, key + "\x01"
        if jobs and key not in window.groups:
            group = outlook.add(window, key, jobs[0], 0)
            group.see(jobs, details, _SHALLOWEST)
    for window, groups in found.items():
        if groups < steps or groups >= window.most_jobs:
            outlook.end_round(window)
        window.newest, window.most_jobs = min(window.newest, newest), MANY


def _reading(lane: Lane, depth: int) -> Reading:
    return Reading(depth, order_of(lane), has_details=bool(lane.rules.ageing))


def _find_newest() -> Operation[int]:
    [(newest,)] = yield _NEWEST, {}
    return newest or MAX_ID


# Jobs. A group's ids serve only to put it in order, and to tell where it ends. So with a single
# group in view, as when one task is drained, none are read: the claim just takes its next jobs.


def _lacks_order(request: ClaimRequest) -> bool:
    """Whether there is a choice to make, which one more look would make better."""
    outlook = request.outlook
    return outlook.in_turn > 1 and sum([x.unseen for x in outlook.short_of_jobs]) > request.slots


def _find_jobs(tx: Transaction, request: ClaimRequest) -> Operation[None]:
    outlook = request.outlook
    alike: dict[Reading, list[Group]] = {}
    for group, share in islice(outlook.short_of_jobs.items(), _MOST_GROUPS_READ):
        if group.picked:
            group.pick([])
        depth = min(max(_SHALLOWEST, 4 << share.bit_length()), _DEEPEST)
        alike.setdefault(_reading(group.lane, depth), []).append(group)
    for group, (jobs, details, how) in (yield from ready_index.read_jobs(tx, alike)).items():
        outlook.short_of_jobs.pop(group, None)
        if jobs:
            group.see(jobs, details, how.depth)
        else:
            outlook.drop(group)
