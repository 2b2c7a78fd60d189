"""Claiming: choosing which jobs start now, admitting them through their gates, taking them."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from actors.rules.errors import Contended
from actors.rules.gate import Gate, Scope, Usage
from actors.rules.policy import Limits
from actors.rules.records import EventKind
from actors.rules.values import MAX_COUNT, MAX_ID
from actors.rules.work import Claim, Origin
from actors.store import crowds, lanes, leases
from actors.store.crowds import MANY_KEYS, Crowd
from actors.store.hints import Topic
from actors.store.lanes import Lane, Line
from actors.store.limits import Gates
from actors.store.sql import Operation
from actors.store.transaction import Transaction
from actors.store.turns import Turns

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
    worker = leases.worker_of(request.token)
    freed = sum(n for token, n in tx.settled.items() if leases.worker_of(token) == worker)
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
        for line in (yield from lanes.survey())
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


class _Claiming:
    def __init__(self, tx: Transaction, request: Request, turns: Turns, result: Claimed) -> None:
        self.tx = tx
        self.request = request
        self.turns = turns
        self.result = result
        self.gates = Gates(tx)
        self.max_rank = MAX_COUNT if request.min_priority is None else -request.min_priority
        self.bulkheads = {
            task: Gate(("", task, ""), Limits(cap=MAX_COUNT), Usage(), 0, False, MAX_COUNT - room)
            for task, room in request.room_here.items()
        }

    def run(self, lines: list[Line]) -> Operation[None]:
        names = [(line.queue, line.task) for line in lines]
        if busy := (yield from self.gates.open(names, wait=self.request.waits_for_locks)):
            self.result.locked_out = True
            lines = [each for each in lines if busy.isdisjoint({(each.queue, ""), ("", each.task)})]
        if self.request.takes_suspect:
            yield from self._take_suspect([line for line in lines if line.has_suspects])
        queues: dict[str, list[Line]] = {}
        for line in lines:
            if line.head and line.rank <= self.max_rank and self._is_open(self._gates_of(line)):
                queues.setdefault(line.queue, []).append(line)

        served = self.turns.begin(queues, self.tx.now)
        while served and (wanted := self.result.slots - len(self.result.claims)):
            weights = {queue: self.gates.policy(queue).weight for queue in served}
            per_weight = wanted / sum(weights.values())
            offers: list[_Offer] = []
            for queue in sorted(served, key=served.__getitem__):
                if share := min(wanted, math.ceil(per_weight * weights[queue])):
                    offers.append((yield from self._offer(queue, queues[queue], share)))
                    wanted -= share
            yield from self._look_ahead(offers)
            for offer in offers:
                got = yield from self._pick(offer)
                served[offer.queue] += got / weights[offer.queue]
                if got < offer.share:
                    del served[offer.queue]
            yield from self._take([lane for offer in offers for lane in offer.lanes if lane.taken])
        yield from self.gates.save()

    def _gates_of(self, line: Line) -> list[Gate]:
        gates = self.gates.of_line(line.queue, line.task)
        return [*gates, self.bulkheads[line.task]] if line.task in self.bulkheads else gates

    def _is_open(self, gates: list[Gate]) -> bool:
        """Whether all have room. For one that has none, note when to look again."""
        is_open = True
        for gate in gates:
            if gate.room <= 0:
                is_open = False
                if gate.until < math.inf:
                    self.result.holds[Scope(*gate.scope)] = gate.until - self.tx.now
        return is_open

    def _sort_out(self, line: Line, found: list[Lane]) -> Operation[tuple[list[Lane], list[Lane]]]:
        """Give the lanes their gates, and return those that are open and those that are held."""
        shared = self._gates_of(line)
        if keys := [lane.key for lane in found if lane.key]:
            yield from self.gates.open_keys(line.task, keys)
        admissible: list[Lane] = []
        held: list[Lane] = []
        for lane in found:
            lane.gates = shared + self.gates.of_key(line.queue, line.task, lane.key)
            (admissible if self._is_open(lane.gates) else held).append(lane)
        return admissible, held

    def _take_suspect(self, lines: list[Line]) -> Operation[None]:
        for line in lines:
            admissible, _ = yield from self._sort_out(line, (yield from lanes.suspects(line)))
            for lane in admissible:
                yield from lanes.peek_heads(self.tx, [lane])
                if lane.ahead and lane.rank <= self.max_rank:
                    lane.take(1)
                    yield from self._take([lane])
                    return

    def _open_lanes(self, line: Line, wanted: int) -> Operation[list[Lane]]:
        """The line's next `wanted` open lanes, in turn."""
        assert line.head
        if not line.several:
            return (yield from self._sort_out(line, [Lane(line, line.rank, line.key, line.head)]))[
                0
            ]
        tx, scope = self.tx, Scope(line.queue, line.task)
        crowd = self.turns.crowds.pop(scope, None)
        if crowd and (yield from crowd.catch_up(tx, line)):
            found, held, _ = yield from self._search(line, wanted, crowd.walk)
            crowd.set_aside(held, tx.now)
            key, look_at = crowd.next_look()
            self.result.holds[scope._replace(key=key)] = look_at - tx.now
            self.turns.crowds[scope] = crowd
        else:
            found, held, seen_all = yield from self._search(line, wanted, lanes.walk)
            if seen_all and len(held) > MANY_KEYS:
                newest = crowd.newest if crowd else (yield from crowds.newest_job())
                self.turns.crowds[scope] = Crowd(found, held, newest, tx.now)
        return found[:wanted]

    def _search(
        self, line: Line, wanted: int, walk: Callable[..., Operation[list[Lane]]]
    ) -> Operation[tuple[list[Lane], list[Lane], bool]]:
        """Open lanes in turn, the held ones among them, and whether those are all there are."""
        found: list[Lane] = []
        held: list[Lane] = []
        for after, end in lanes.in_turn(self.turns.keys_of(line.queue, line.task), self.max_rank):
            more = not lanes.beyond(line.rank, line.key, end)
            while more and len(found) < wanted:
                steps = min(wanted - len(found) + len(held), 5000)
                walked = yield from walk(self.tx, line, after, end, steps)
                admissible, closed = yield from self._sort_out(line, walked)
                found += admissible
                held += closed
                if len(held) > MANY_KEYS:  # It is worth going on, to spare later claims the walk.
                    wanted = max(wanted, len(held) // 8)
                if more := len(walked) == steps:
                    after = walked[-1].rank, walked[-1].key
        return found, held, len(found) < wanted

    def _offer(self, queue: str, lines: list[Line], share: int) -> Operation[_Offer]:
        found: list[Lane] = []
        for line in lines:
            if self._is_open(gates := self._gates_of(line)):
                most = min([share, *[gate.room for gate in gates]])
                found += yield from self._open_lanes(line, most)
        last = self.turns.keys_of(queue)
        if len(lines) > 1:  # Each line's own lanes come in turn already.
            found.sort(key=lambda x: (x.rank, x.rank in last and x.key <= last[x.rank], x.key))
        # To merge lanes, it takes a look one job past the share of each.
        depth = math.ceil(share / (len(found) or 1)) + (len(lines) > 1 and share > 1)
        if depth > 1:
            depth = min(depth, max((lane.room for lane in found), default=0))
        return _Offer(queue, share, found, depth, self.gates.policy(queue).lifo)

    def _look_ahead(self, offers: list[_Offer]) -> Operation[None]:
        alike: dict[tuple[int, bool], list[Lane]] = {}
        for offer in offers:
            for lane in offer.lanes if offer.lifo else ():
                lane.edge = MAX_ID
            if offer.lanes:
                alike.setdefault((offer.depth, offer.lifo), []).extend(offer.lanes)
        for (depth, lifo), found in alike.items():
            if depth == 1 and not lifo and all(lane.line.several for lane in found):
                # The walk has just named the first job of each.
                yield from lanes.peek_heads(self.tx, found)
                found = [lane for lane in found if not lane.ahead]
            if found:
                self.result.contended |= yield from lanes.peek(self.tx, found, depth, lifo=lifo)

    def _pick(self, offer: _Offer) -> Operation[int]:
        """Admit up to a queue's share of jobs: by priority, then keys in turn, then by age."""
        queue, share, found, _, lifo = offer
        wanted = share
        for rank, equals in groupby(found, attrgetter("rank")):
            ring = deque([list(group) for _, group in groupby(equals, attrgetter("key"))])
            last: dict[str, str] = {}
            while wanted and ring:
                group = ring.popleft()
                key, count = group[0].key, 1 if ring else wanted
                first = group[0]
                if count == len(group) == 1 and first.ahead and self._is_open(first.gates):
                    got = first.take(1)
                else:
                    got = yield from self._pick_oldest(
                        group, count, wanted // (len(ring) + 1), lifo
                    )
                wanted -= got
                if got == count:
                    ring.append(group)
                for lane in group if got else ():
                    if lane.taken:
                        last[""] = last[lane.line.task if lane.line.several else ""] = key
            for task, key in last.items():
                self.turns.remember(Scope(queue, task), rank, key)
        return share - wanted

    def _pick_oldest(self, group: list[Lane], count: int, depth: int, lifo: bool) -> Operation[int]:
        """Admit up to `count` jobs of one key, in order across its tasks."""
        wanted = count
        while wanted and (group := [lane for lane in group if self._is_open(lane.gates)]):
            if empty := [lane for lane in group if not lane.ahead and not lane.drained]:
                most = min(max(depth, wanted), max(lane.room for lane in empty))
                yield from lanes.peek(self.tx, empty, most, lifo=lifo)
            if group := [lane for lane in group if lane.ahead]:
                wanted -= lanes.take_merged(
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
        take = {"ids": origins, "token": token, "worker": leases.worker_of(token), "now": tx.now}
        if not (rows := {row[0]: row for row in (yield _TAKE, take)}):
            raise Contended("this worker's lease has run out, and is not yet renewed")
        self.result.claims += [Claim(origin, *rows[job]) for job, origin in origins.items()]
        if EventKind.STARTED in tx.wanted:
            for job, origin in origins.items():
                tx.record(EventKind.STARTED, job, origin)
