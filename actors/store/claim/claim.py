"""Claiming: choosing which jobs start now, admitting them through their gates, taking them."""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from actors.model.errors import Contended
from actors.model.limiter import Scope
from actors.model.records import EventKind
from actors.model.validation import MAX_COUNT, MAX_ID
from actors.model.work import Claim, Origin
from actors.store import workers
from actors.store.claim import ready_index
from actors.store.claim.fairness import Turns
from actors.store.claim.ready_index import Lane, Line
from actors.store.claim.scan import Search
from actors.store.limits import Gates
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

# How many lanes a claim looks through when their jobs turn out to be locked or expired.
_FURTHEST = 512

# The lock on the lease keeps a rescuer from evicting the worker and missing these jobs.
_TAKE = """
    UPDATE actors_jobs SET state = 'running', token = :token, started_at = :now, expires_at = NULL
    WHERE id IN :ids AND 1 = (
        SELECT 1 FROM actors_workers WHERE id = :worker AND heartbeat_at + lease > :now {share})
    RETURNING id, {arguments}, run_at, failures, crashes, phase, timeout, parent_id, root_id,
        optional, coalesce(scheduled_for, created_at), headers,
        CASE WHEN phase > 0 THEN result END"""


@dataclass(slots=True)
class Request:
    token: int
    slots: int
    tasks: Collection[str]
    queues: Collection[str] | None = None
    room_here: Mapping[str, int] = field(default_factory=dict)  # Tasks with max_in_flight.
    held: Collection[Scope] = ()
    min_priority: int | None = None
    takes_suspect: bool = True
    survey: "Survey | None" = None  # An earlier one, to use if it is still good.
    waits_for_locks: bool = True


class Survey(NamedTuple):
    lines: list[Line]
    good_until: float


@dataclass
class Claimed:
    slots: int
    survey: Survey | None = None
    claims: list[Claim] = field(default_factory=list)
    holds: dict[Scope, float] = field(default_factory=dict)  # Seconds until each may open.
    contended: bool = False
    locked_out: bool = False  # Of a limit, which another transaction holds.


def claim_on_news(tx: Transaction, request: Request, turns: Turns) -> Operation[Claimed]:
    """Claim only if this very transaction has freed slots of the worker, or made jobs ready."""
    worker = workers.worker_of(request.token)
    freed = sum(n for token, n in tx.settled.items() if workers.worker_of(token) == worker)
    if freed or (request.slots and Topic.READY in tx.hints):
        return (yield from claim(tx, request, turns, freed))
    return Claimed(0)


def claim(tx: Transaction, request: Request, turns: Turns, freed: int = 0) -> Operation[Claimed]:
    slots = request.slots + freed
    survey = request.survey
    if survey is None or tx.now >= survey.good_until or Topic.READY in tx.hints:
        survey = yield from _survey(tx, request)
    lines = survey.lines
    claiming = _Claiming(tx, request, turns, Claimed(slots, survey))
    if request.held:
        held = request.held
        lines = [
            line
            for line in lines
            if (line.queue, "", "") not in held and ("", line.task, "") not in held
        ]
    if lines:
        yield from claiming.run(lines)
    return claiming.result


def _survey(tx: Transaction, request: Request) -> Operation[Survey]:
    if Topic.READY in tx.hints:
        yield from tx.write_counts()  # The survey finds lines by their counts.
    started = time.perf_counter()
    lines = [
        line
        for line in (yield from ready_index.survey())
        if line.task in request.tasks and (request.queues is None or line.queue in request.queues)
    ]
    # With many lines, or on PostgreSQL behind the index entries of claimed jobs, a survey is
    # slow. Using it for a while keeps it to a small share of the time.
    return Survey(lines, tx.now + min(40 * (time.perf_counter() - started), 1.0))


class _Offer(NamedTuple):
    """A queue's share of the free slots, and its open lanes in the order of their turns."""

    queue: str
    share: int
    lanes: list[Lane]
    depth: int  # How many jobs of each lane to look at first.
    lifo: bool
    cut_short: list[Line]  # Those that may have more open lanes than these.


class _Claiming:
    def __init__(self, tx: Transaction, request: Request, turns: Turns, result: Claimed) -> None:
        self.tx = tx
        self.request = request
        self.turns = turns
        self.result = result
        self.gates = Gates(tx)
        self.max_rank = MAX_COUNT if request.min_priority is None else -request.min_priority
        self.search = Search(self.gates, turns, request.room_here, self.max_rank)
        result.holds = self.search.holds
        self.reach: dict[str, int] = {}  # For a queue whose first lanes had too little to give.

    def run(self, lines: list[Line]) -> Operation[None]:
        names = [(line.queue, line.task) for line in lines]
        if busy := (yield from self.gates.open(names, wait=self.request.waits_for_locks)):
            self.result.locked_out = True
            lines = [each for each in lines if busy.isdisjoint({(each.queue, ""), ("", each.task)})]
        if self.request.takes_suspect:
            yield from self._take_suspect([line for line in lines if line.has_suspects])
        queues: dict[str, list[Line]] = {}
        search = self.search
        for line in lines:
            if line.head and line.rank <= self.max_rank and search.is_open(search.gates_of(line)):
                queues.setdefault(line.queue, []).append(line)
        while queues and (wanted := self.result.slots - len(self.result.claims)):
            yield from self._share_out(wanted, queues)
        yield from self.gates.save()

    def _share_out(self, wanted: int, queues: dict[str, list[Line]]) -> Operation[None]:
        """Offer the slots to the queues by weight, and strike off the lines that have no more."""
        weights = {queue: self.gates.policy(queue).weight for queue in queues}
        per_weight = wanted / sum(weights.values())
        offers: list[_Offer] = []
        for queue in self.turns.queues_in_turn(queues):
            if share := min(wanted, math.ceil(per_weight * weights[queue])):
                offers.append((yield from self._offer(queue, queues[queue], share)))
                wanted -= share
        yield from self._look_ahead(offers)
        served, filled = {}, []
        for offer in offers:
            if got := (yield from self._pick(offer)):
                served[offer.queue] = got / weights[offer.queue]
            if got == offer.share:
                filled.append(offer.queue)
            elif offer.cut_short and (reach := self.reach.get(offer.queue, 1)) < _FURTHEST:
                queues[offer.queue], self.reach[offer.queue] = offer.cut_short, 8 * reach
                self.search.pass_over(offer.lanes)
            else:
                del queues[offer.queue]
        self.turns.charge(served, filled)
        yield from self._take([lane for offer in offers for lane in offer.lanes if lane.taken])

    def _take_suspect(self, lines: list[Line]) -> Operation[None]:
        for line in lines:
            admissible, _ = yield from self.search.sort_out(
                line, (yield from ready_index.suspects(line))
            )
            for lane in admissible:
                yield from ready_index.peek_heads(self.tx, [lane])
                if lane.ahead and lane.rank <= self.max_rank:
                    lane.take(1)
                    yield from self._take([lane])
                    return

    def _offer(self, queue: str, lines: list[Line], share: int) -> Operation[_Offer]:
        found: list[Lane] = []
        cut_short = []
        for line in lines:
            if self.search.is_open(gates := self.search.gates_of(line)):
                most = min([share, *[gate.room for gate in gates]])
                most = max(most, min(most * self.reach.get(queue, 1), _FURTHEST))
                own = yield from self.search.open_lanes(line, most)
                found += own
                if line.several and len(own) == most:
                    cut_short.append(line)
        if len(lines) > 1:  # Each line's own lanes come in turn already.
            self.turns.sort(queue, found)
        # To merge lanes, it takes a look one job past the share of each.
        depth = math.ceil(share / (len(found) or 1)) + (len(lines) > 1 and share > 1)
        if depth > 1:
            depth = min(depth, max((lane.room for lane in found), default=0))
        return _Offer(queue, share, found, depth, self.gates.policy(queue).lifo, cut_short)

    def _look_ahead(self, offers: list[_Offer]) -> Operation[None]:
        alike: dict[tuple[int, bool], list[Lane]] = {}
        for offer in offers:
            for lane in offer.lanes if offer.lifo else ():
                lane.edge = MAX_ID
            if offer.lanes:
                alike.setdefault((offer.depth, offer.lifo), []).extend(offer.lanes)
        every = [lane for offer in offers for lane in offer.lanes]
        if probing := [lane for lane in every for gate in lane.gates if gate.probing]:
            yield from ready_index.start_at_least_failed(probing)
        for (depth, lifo), found in alike.items():
            if depth == 1 and not lifo and all(lane.line.several for lane in found):
                # The walk has just named the first job of each.
                yield from ready_index.peek_heads(self.tx, found)
                found = [lane for lane in found if not lane.ahead]
            if found:
                self.result.contended |= yield from ready_index.peek(
                    self.tx, found, depth, lifo=lifo
                )

    def _pick(self, offer: _Offer) -> Operation[int]:
        """Admit up to a queue's share of jobs: by priority, then keys in turn, then by age."""
        queue, share, found, _, lifo, _ = offer
        wanted = share
        for _, equals in groupby(found, attrgetter("rank")):
            ring = deque([list(group) for _, group in groupby(equals, attrgetter("key"))])
            last: dict[str, Lane] = {}  # By task, and for the whole queue.
            tasks: set[str] = set()
            while wanted and ring:
                group = ring.popleft()
                first, count = group[0], 1 if ring else wanted
                if count == len(group) == 1 and first.ahead and self.search.is_open(first.gates):
                    got = first.take(1)
                else:
                    got = yield from self._pick_oldest(
                        group, count, wanted // (len(ring) + 1), lifo
                    )
                wanted -= got
                if got == count:
                    ring.append(group)
                # The key has had its turn in each task, whichever of them had the oldest job.
                for lane in group if got else ():
                    if lane.line.several:
                        last[lane.line.task] = lane
                    if lane.taken:
                        last[""] = lane
                        tasks.add(lane.line.task)
            for task, lane in last.items():
                yield from self.turns.pass_on(Scope(queue, task), lane, tasks)
        return share - wanted

    def _pick_oldest(self, group: list[Lane], count: int, depth: int, lifo: bool) -> Operation[int]:
        """Admit up to `count` jobs of one key, in order across its tasks."""
        wanted = count
        while wanted and (group := [lane for lane in group if self.search.is_open(lane.gates)]):
            if empty := [lane for lane in group if not lane.ahead and not lane.drained]:
                most = min(max(depth, wanted), max(lane.room for lane in empty))
                yield from ready_index.peek(self.tx, empty, most, lifo=lifo)
            if group := [lane for lane in group if lane.ahead]:
                wanted -= ready_index.take_merged(
                    group, min(wanted, *[lane.room for lane in group]), lifo
                )
        return count - wanted

    def _take(self, picked: list[Lane]) -> Operation[None]:
        tx, token = self.tx, self.request.token
        origins: dict[int, Origin] = {}
        for lane in picked:
            line = lane.line
            origin = Origin(line.queue, line.task, lane.key, token, tx.now)
            for gate in lane.gates:
                if gate.limits.cap:
                    origin.limited = True
                if gate.probing:
                    origin.probe = True
            for job in lane.taken:
                origins[job] = origin
            tx.count(origin, "pending", "running", len(lane.taken))
            # A survey that is used again then starts past the index entries of taken jobs.
            if not line.several and line.head == lane.taken[0] < lane.taken[-1]:
                line.head = lane.taken[-1] + 1
        if not origins:
            return
        take = {"ids": origins, "token": token, "worker": workers.worker_of(token), "now": tx.now}
        if not (rows := {row[0]: row for row in (yield _TAKE, take)}):
            raise Contended("this worker's lease has run out, and is not yet renewed")
        self.result.claims += [Claim(origin, *rows[job]) for job, origin in origins.items()]
        if EventKind.STARTED in tx.wanted:
            for job, origin in origins.items():
                tx.record(EventKind.STARTED, job, origin)
