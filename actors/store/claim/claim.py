"""Claiming: choosing which jobs start now, admitting them through their limiters, taking them."""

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
from actors.store.claim.fairness import Fairness
from actors.store.claim.ready_index import KeyGroup, Lane
from actors.store.claim.scan import Scan
from actors.store.limits import Limiters
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

# How many groups a claim looks through when their jobs turn out to be locked or expired.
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
    capacity_here: Mapping[str, int] = field(default_factory=dict)  # Tasks with max_in_flight.
    held: Collection[Scope] = ()
    min_priority: int | None = None
    takes_suspect: bool = True
    survey: "ReadyLanes | None" = None  # An earlier one, to use if it is still good.
    waits_for_locks: bool = True


class ReadyLanes(NamedTuple):
    lanes: list[Lane]
    good_until: float


@dataclass
class Claimed:
    slots: int
    survey: ReadyLanes | None = None
    claims: list[Claim] = field(default_factory=list)
    holds: dict[Scope, float] = field(default_factory=dict)  # Seconds until each may open.
    contended: bool = False
    locked_out: bool = False  # Of a limit, which another transaction holds.


def claim_on_news(tx: Transaction, request: Request, turns: Fairness) -> Operation[Claimed]:
    """Claim only if this very transaction has freed slots of the worker, or made jobs ready."""
    worker = workers.worker_of(request.token)
    freed = sum(n for token, n in tx.settled.items() if workers.worker_of(token) == worker)
    if freed or (request.slots and Topic.READY in tx.wakeups):
        return (yield from claim(tx, request, turns, freed))
    return Claimed(0)


def claim(tx: Transaction, request: Request, turns: Fairness, freed: int = 0) -> Operation[Claimed]:
    slots = request.slots + freed
    survey = request.survey
    if survey is None or tx.now >= survey.good_until or Topic.READY in tx.wakeups:
        survey = yield from _survey(tx, request)
    lanes = survey.lanes
    claiming = _Claiming(tx, request, turns, Claimed(slots, survey))
    if request.held:
        held = request.held
        lanes = [
            lane
            for lane in lanes
            if (lane.queue, "", "") not in held and ("", lane.task, "") not in held
        ]
    if lanes:
        yield from claiming.run(lanes)
    return claiming.result


def _survey(tx: Transaction, request: Request) -> Operation[ReadyLanes]:
    if Topic.READY in tx.wakeups:
        yield from tx.write_counts()  # The survey finds lanes by their counts.
    started = time.perf_counter()
    lanes = [
        lane
        for lane in (yield from ready_index.survey())
        if lane.task in request.tasks and (request.queues is None or lane.queue in request.queues)
    ]
    # With many lanes, or on PostgreSQL behind the index entries of claimed jobs, a survey is
    # slow. Using it for a while keeps it to a small share of the time.
    return ReadyLanes(lanes, tx.now + min(40 * (time.perf_counter() - started), 1.0))


class _Offer(NamedTuple):
    """A queue's share of the free slots, and its open groups in the order of their turns."""

    queue: str
    share: int
    groups: list[KeyGroup]
    depth: int  # How many jobs of each group to look at first.
    lifo: bool
    cut_short: list[Lane]  # Those that may have more open groups than these.


class _Claiming:
    def __init__(self, tx: Transaction, request: Request, turns: Fairness, result: Claimed) -> None:
        self.tx = tx
        self.request = request
        self.turns = turns
        self.result = result
        self.limiters = Limiters(tx)
        self.max_rank = MAX_COUNT if request.min_priority is None else -request.min_priority
        self.search = Scan(self.limiters, turns, request.capacity_here, self.max_rank)
        result.holds = self.search.holds
        self.reach: dict[str, int] = {}  # For a queue whose first groups had too little to give.

    def run(self, lanes: list[Lane]) -> Operation[None]:
        names = [(lane.queue, lane.task) for lane in lanes]
        if busy := (yield from self.limiters.open(names, wait=self.request.waits_for_locks)):
            self.result.locked_out = True
            lanes = [each for each in lanes if busy.isdisjoint({(each.queue, ""), ("", each.task)})]
        if self.request.takes_suspect:
            yield from self._take_suspect([lane for lane in lanes if lane.has_suspects])
        queues: dict[str, list[Lane]] = {}
        search = self.search
        for lane in lanes:
            if (
                lane.head
                and lane.rank <= self.max_rank
                and search.is_open(search.limiters_of(lane))
            ):
                queues.setdefault(lane.queue, []).append(lane)
        while queues and (wanted := self.result.slots - len(self.result.claims)):
            yield from self._share_out(wanted, queues)
        yield from self.limiters.save()

    def _share_out(self, wanted: int, queues: dict[str, list[Lane]]) -> Operation[None]:
        """Offer the slots to the queues by weight, and strike off the lanes that have no more."""
        weights = {queue: self.limiters.policy(queue).weight for queue in queues}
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
                self.search.pass_over(offer.groups)
            else:
                del queues[offer.queue]
        self.turns.charge(served, filled)
        yield from self._take([group for offer in offers for group in offer.groups if group.taken])

    def _take_suspect(self, lanes: list[Lane]) -> Operation[None]:
        for lane in lanes:
            admissible, _ = yield from self.search.sort_out(
                lane, (yield from ready_index.suspects(lane))
            )
            for group in admissible:
                yield from ready_index.peek_heads(self.tx, [group])
                if group.ahead and group.rank <= self.max_rank:
                    group.take(1)
                    yield from self._take([group])
                    return

    def _offer(self, queue: str, lanes: list[Lane], share: int) -> Operation[_Offer]:
        found: list[KeyGroup] = []
        cut_short = []
        for lane in lanes:
            if self.search.is_open(limiters := self.search.limiters_of(lane)):
                most = min([share, *[limiter.capacity for limiter in limiters]])
                most = max(most, min(most * self.reach.get(queue, 1), _FURTHEST))
                own = yield from self.search.open_groups(lane, most)
                found += own
                if lane.several and len(own) == most:
                    cut_short.append(lane)
        if len(lanes) > 1:  # Each lane's own groups come in turn already.
            self.turns.sort(queue, found)
        # To merge groups, it takes a look one job past the share of each.
        depth = math.ceil(share / (len(found) or 1)) + (len(lanes) > 1 and share > 1)
        if depth > 1:
            depth = min(depth, max((group.capacity for group in found), default=0))
        return _Offer(queue, share, found, depth, self.limiters.policy(queue).lifo, cut_short)

    def _look_ahead(self, offers: list[_Offer]) -> Operation[None]:
        alike: dict[tuple[int, bool], list[KeyGroup]] = {}
        for offer in offers:
            for group in offer.groups if offer.lifo else ():
                group.edge = MAX_ID
            if offer.groups:
                alike.setdefault((offer.depth, offer.lifo), []).extend(offer.groups)
        every = [group for offer in offers for group in offer.groups]
        if probing := [group for group in every for limiter in group.limiters if limiter.probing]:
            yield from ready_index.start_at_least_failed(probing)
        for (depth, lifo), found in alike.items():
            if depth == 1 and not lifo and all(group.lane.several for group in found):
                # The walk has just named the first job of each.
                yield from ready_index.peek_heads(self.tx, found)
                found = [group for group in found if not group.ahead]
            if found:
                self.result.contended |= yield from ready_index.peek(
                    self.tx, found, depth, lifo=lifo
                )

    def _pick(self, offer: _Offer) -> Operation[int]:
        """Admit up to a queue's share of jobs: by priority, then keys in turn, then by age."""
        queue, share, found, _, lifo, _ = offer
        wanted = share
        for _, equals in groupby(found, attrgetter("rank")):
            ring = deque([list(same_key) for _, same_key in groupby(equals, attrgetter("key"))])
            last: dict[str, KeyGroup] = {}  # By task, and for the whole queue.
            tasks: set[str] = set()
            while wanted and ring:
                same_key = ring.popleft()
                first, count = same_key[0], 1 if ring else wanted
                if (
                    count == len(same_key) == 1
                    and first.ahead
                    and self.search.is_open(first.limiters)
                ):
                    got = first.take(1)
                else:
                    got = yield from self._pick_oldest(
                        same_key, count, wanted // (len(ring) + 1), lifo
                    )
                wanted -= got
                if got == count:
                    ring.append(same_key)
                # The key has had its turn in each task, whichever of them had the oldest job.
                for group in same_key if got else ():
                    if group.lane.several:
                        last[group.lane.task] = group
                    if group.taken:
                        last[""] = group
                        tasks.add(group.lane.task)
            for task, group in last.items():
                yield from self.turns.pass_on(Scope(queue, task), group, tasks)
        return share - wanted

    def _pick_oldest(
        self, same_key: list[KeyGroup], count: int, depth: int, lifo: bool
    ) -> Operation[int]:
        """Admit up to `count` jobs of one key, in order across its tasks."""
        wanted = count
        while wanted and (
            same_key := [group for group in same_key if self.search.is_open(group.limiters)]
        ):
            if empty := [group for group in same_key if not group.ahead and not group.drained]:
                most = min(max(depth, wanted), max(group.capacity for group in empty))
                yield from ready_index.peek(self.tx, empty, most, lifo=lifo)
            if same_key := [group for group in same_key if group.ahead]:
                wanted -= ready_index.take_merged(
                    same_key, min(wanted, *[group.capacity for group in same_key]), lifo
                )
        return count - wanted

    def _take(self, picked: list[KeyGroup]) -> Operation[None]:
        tx, token = self.tx, self.request.token
        origins: dict[int, Origin] = {}
        for group in picked:
            lane = group.lane
            origin = Origin(lane.queue, lane.task, group.key, token, tx.now)
            for limiter in group.limiters:
                if limiter.limits.cap:
                    origin.limited = True
                if limiter.probing:
                    origin.probe = True
            for job in group.taken:
                origins[job] = origin
            tx.count(origin, "pending", "running", len(group.taken))
            # A survey that is used again then starts past the index entries of taken jobs.
            if not lane.several and lane.head == group.taken[0] < group.taken[-1]:
                lane.head = group.taken[-1] + 1
        if not origins:
            return
        take = {"ids": origins, "token": token, "worker": workers.worker_of(token), "now": tx.now}
        if not (rows := {row[0]: row for row in (yield _TAKE, take)}):
            raise Contended("this worker's lease has run out, and is not yet renewed")
        self.result.claims += [Claim(origin, *rows[job]) for job, origin in origins.items()]
        if EventKind.STARTED in tx.wanted:
            for job, origin in origins.items():
                tx.record(EventKind.STARTED, job, origin)
