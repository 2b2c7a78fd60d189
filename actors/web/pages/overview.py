"""The first page, and those of queues and tasks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import actors
from actors.ops import holds
from actors.ops.history import Tally, read_last_hour
from actors.ops.limits import LimitRef
from actors.ops.targets import Scope
from actors.web import charts
from actors.web.pages.paging import page_of
from actors.web.visit import Page, Visit

_MOST_HOLDS, _MOST_GROUPS, _MOST_QUEUES = 10, 5, 10
_MINUTES_IN_A_BAR = 3


class Row(NamedTuple):
    """A queue or a task."""

    name: str
    counts: Mapping[actors.State, int]
    oldest_pending: datetime | None
    hold: actors.Hold | None
    succeeded: int
    """This, `failed` and the paths of their small chart are of the last hour."""
    failed: int
    paths: tuple[str, str]


async def overview(visit: Visit) -> Page:
    given = visit.given("range")
    snapshot = await visit.client.snapshot()
    values = await _summary(visit, snapshot, Scope(), given)
    queues = await _rows(visit, snapshot, "queue", Scope())
    return Page("overview.html", values | {"rows": page_of(queues, 0, _MOST_QUEUES)})


async def lanes(visit: Visit, kind: str) -> Page:
    visit.given("skip")
    rows = await _rows(visit, await visit.client.snapshot(), kind, Scope())
    return Page("lanes.html", {"kind": kind, "rows": page_of(rows, visit.number("skip"))})


async def lane(visit: Visit, kind: str) -> Page:
    given, name = visit.given("name", "range", "skip"), visit.required("name")
    scope = Scope(queue=name) if kind == "queue" else Scope(task=name)
    snapshot = await visit.client.snapshot()
    values = await _summary(visit, snapshot, scope, given)
    rows = await _rows(visit, snapshot, "task" if kind == "queue" else "queue", scope)
    own_limits = [
        info
        for info in await visit.client.limits()
        if LimitRef.of(info)._replace(key=None) == scope.own_limit or scope.task in info.tasks
    ]
    pauses = [Scope.of(hold) for hold in snapshot.holds if hold.reason is actors.HoldReason.PAUSE]
    values |= {
        "kind": kind,
        "name": name,
        "rows": page_of(rows, visit.number("skip"), 25),
        "limits": own_limits[:_MOST_HOLDS],
        "is_paused": any(pause.parts == scope.parts for pause in pauses),
    }
    return Page("lane.html", values)


async def _summary(
    visit: Visit, snapshot: actors.Snapshot, scope: Scope, given: Mapping[str, str]
) -> dict[str, Any]:
    members = _members(snapshot.lanes, scope)
    sharers = await holds.read_sharers(visit.client, snapshot.holds)

    def is_about_scope(hold: actors.Hold) -> bool:
        held = holds.by_scope([hold], sharers)
        names = [scope, *(Scope(lane.queue, lane.task) for lane in members)]
        return not scope.filters or any(each.covers(name) for each in held for name in names)

    held = holds.by_urgency(filter(is_about_scope, snapshot.holds))
    groups = await visit.client.error_groups(scope.task, scope.queue)
    return {
        "snapshot": snapshot,
        "filters": scope.filters,
        "counts": _total(members),
        "history": await charts.read(visit.client, given.get("range"), **scope.filters),
        "holds": page_of(held, 0, _MOST_HOLDS),
        "old_transaction": holds.old_transaction(snapshot),
        "groups": page_of(groups, 0, _MOST_GROUPS),
    }


def _members(lanes: Iterable[actors.LaneCounts], scope: Scope) -> list[actors.LaneCounts]:
    return [lane for lane in lanes if scope.covers(Scope(lane.queue, lane.task))]


def _total(lanes: Iterable[actors.LaneCounts]) -> Counter[actors.State]:
    return sum((Counter(lane.counts) for lane in lanes), Counter())


async def _rows(visit: Visit, snapshot: actors.Snapshot, kind: str, within: Scope) -> list[Row]:
    """Also those that ran in the last hour, and whose jobs have all been pruned."""
    minutes = await read_last_hour(visit.client, snapshot.at)
    sharers = await holds.read_sharers(visit.client, snapshot.holds)
    held = holds.by_scope(snapshot.holds, sharers)
    known = {name: actors.LaneCounts(*name, {}, None) for name in minutes}
    known |= {(lane.queue, lane.task): lane for lane in snapshot.lanes}
    by_name = defaultdict(list)
    for each in _members(known.values(), within):
        by_name[getattr(each, kind)].append(each)

    rows = []
    for name, members in sorted(by_name.items()):
        scopes = [Scope(each.queue, each.task) for each in members]
        hours = [minutes.get((each.queue, each.task), ()) for each in members]
        succeeded, failed = _bars(hours, "succeeded"), _bars(hours, "failed")
        top = max(*succeeded, *failed)
        row = Row(
            name=name,
            counts=_total(members),
            oldest_pending=min(filter(None, (x.oldest_pending for x in members)), default=None),
            hold=next((held[x] for x in held if any(map(x.covers, scopes))), None),
            succeeded=sum(succeeded),
            failed=sum(failed),
            paths=(charts.bars(succeeded, top), charts.bars(failed, top)),
        )
        rows.append(row)
    return rows


def _bars(hours: Iterable[Sequence[Tally]], count: str) -> list[int]:
    sums = [0] * (60 // _MINUTES_IN_A_BAR)
    for hour in hours:
        for minute, tally in enumerate(hour):
            sums[minute // _MINUTES_IN_A_BAR] += getattr(tally, count)
    return sums
