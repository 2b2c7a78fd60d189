"""Choosing the jobs of one claim.

A free slot goes to the queue with the fewest running for its weight. Within that it goes to the
highest priority, then to the key with the fewest running, and then to the oldest job. Ties among
queues and among keys are settled by turns (`fairness.py`).

Each pass offers the free slots to the queues, finds their open key groups (`scan.py`), locks the
next jobs of those (`locking.py`), and admits them through their limiters. A queue that cannot fill
its share drops out, and the next pass offers the rest to the others.
"""

import bisect
import heapq
import math
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.store.claim import awaited, ready_index
from actors.store.claim.by_id import ById
from actors.store.claim.groups import KeyGroup, Lane, take_in_order
from actors.store.claim.lines import Lines
from actors.store.claim.locking import Locker
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.scan import Scan
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation

# How many groups a claim looks through when their jobs turn out to be locked or expired.
_FURTHEST = 512
_SECONDS_BETWEEN_LOOKS_FOR_WAITS = 1.0

_level, _batches = attrgetter("level"), attrgetter("batches")


class _Offer(NamedTuple):
    """A queue's share of the free slots, and its open groups in the order of their turns."""

    queue: str
    share: int
    groups: list[KeyGroup]
    depth: int  # How many jobs of each group to lock at first.
    cut_short: list[Lane]  # Those that may have more open groups than these.


class Chooser:
    """Serves one claim. Begin at `claim`, which puts what it takes in `result`."""

    def __init__(
        self,
        limiters: Limiters,
        request: ClaimRequest,
        lanes: list[Lane],
        locker: Locker,
        result: Claimed,
    ) -> None:
        self._tx = limiters.tx
        self._request = request
        self._limiters = limiters
        self._lanes = lanes
        self._result = result
        self._fairness = result.fairness
        self._lines = Lines(limiters, request, lanes)
        self._scan = Scan(limiters, request, self._fairness, self._lines)
        self._locker = locker
        self._free_slots = request.slots
        self._running: Counter[tuple[str, str]] = Counter()  # By queue and key.
        # For a queue whose first groups had too little to give, how many times more to look at.
        self._reach: dict[str, int] = {}
        self._taken: Counter[tuple[str, str]] = Counter()  # These two are by lane.
        self._next_heads: dict[tuple[str, str], int] = {}

    def claim(self) -> Operation[None]:
        scan, request, result = self._scan, self._request, self._result
        is_behind_waits = False
        if self._tx.now >= self._fairness.looked_for_waits_at + _SECONDS_BETWEEN_LOOKS_FOR_WAITS:
            self._fairness.looked_for_waits_at = self._tx.now
            is_behind_waits = yield from self._lines.suspend_behind_waiting_handlers()
        if request.takes_suspect:
            yield from self._take_one_suspect([lane for lane in self._lanes if lane.has_suspects])
        if is_behind_waits:
            yield from self._take_stranded()
        lanes = [lane for lane in self._lanes if lane.head and lane.rank <= request.max_rank]
        by_queue: dict[str, list[Lane]] = {}
        for lane in lanes:
            if scan.is_open(lane, scan.limiters_of(lane)):
                by_queue.setdefault(lane.queue, []).append(lane)
        if len(by_queue) > 1 or (by_queue and any(x.key or x.has_more_groups for x in lanes)):
            self._running = yield from self._fairness.count_running(
                self._tx, request.token, request.running
            )
        while by_queue and self._free_slots:
            yield from self._share_out(by_queue)

        result.has_more |= self._lines.update(self._taken, has_free_slots=self._free_slots > 0)
        for lane in lanes if self._free_slots else ():
            scan.is_open(lane, scan.limiters_of(lane))  # Notes how long it is now held for.
        result.holds = scan.holds
        result.plan = result.plan._replace(lanes=tuple(map(self._move_on, result.plan.lanes)))

    def _move_on(self, lane: Lane) -> Lane:
        if not (taken := self._taken.get(name := lane[:2])):
            return lane
        return lane.moved_on(self._next_heads.get(name, lane.head), taken)

    def _take_one_suspect(self, lanes: list[Lane]) -> Operation[None]:
        """Jobs that may have crashed a worker go one to a claim, and first: see `Slots.add`."""
        for lane in lanes:
            suspects = yield from ready_index.suspects(lane)
            for group in (yield from self._scan.sort_out(lane, suspects)).open:
                if group.rank <= self._request.max_rank:
                    yield from self._locker.lock_first([(group, 1)])
                    if group.locked and self._scan.admits(group) and group.take(1):
                        self._free_slots -= 1
                        yield from self._take([group])
                        return

    def _take_stranded(self) -> Operation[None]:
        """Jobs that handlers on other workers await go ahead of any large job that is before them.

        That job may be waiting for the room which those very handlers have.
        """
        lanes = {(lane.queue, lane.task): lane for lane in self._lanes}
        jobs = [
            job
            for job in (yield from awaited.find_stranded(self._tx, self._request))
            if (job.queue, job.task) in lanes and job.is_wanted_by(self._request)
            if not job.is_suspect
        ]
        by_id = ById(self._limiters, self._scan, self._locker)
        yield from by_id.lock(jobs, lanes, next_batch=True)
        for job in jobs:
            if self._free_slots and by_id.admit(job):
                self._free_slots -= 1
        yield from self._take(by_id.admitted)

    # One pass

    def _share_out(self, by_queue: dict[str, list[Lane]]) -> Operation[None]:
        """It strikes the queues that have no more to give off `by_queue`."""
        weights = {queue: self._limiters.policy(queue).weight for queue in by_queue}
        offers: list[_Offer] = []
        for queue, share in self._fairness.share(self._free_slots, weights, self._running).items():
            offers.append((yield from self._offer(queue, by_queue[queue], share)))
        depths = [(group, offer.depth) for offer in offers for group in offer.groups]
        yield from self._locker.lock_first(depths)

        served, filled = {}, []
        for offer in offers:
            if admitted := (yield from self._admit(offer)):
                self._free_slots -= admitted
                served[offer.queue] = admitted / weights[offer.queue]
            reach = self._reach.get(offer.queue, 1)
            if admitted == offer.share:
                filled.append(offer.queue)
                continue
            # Its jobs did not fit, were locked by others or had expired, so the next pass looks
            # further. Keys that did not fit are set aside, and so any number can be passed.
            has_found_held = self._scan.set_aside_newly_held(offer.groups)
            if offer.cut_short and (has_found_held or reach < _FURTHEST):
                by_queue[offer.queue], self._reach[offer.queue] = offer.cut_short, 8 * reach
                self._scan.pass_over(offer.groups)
            else:
                del by_queue[offer.queue]
        self._fairness.charge(served, filled)
        yield from self._take([group for offer in offers for group in offer.groups if group.taken])

    def _offer(self, queue: str, lanes: list[Lane], share: int) -> Operation[_Offer]:
        groups: list[KeyGroup] = []
        cut_short = []
        ageing = self._limiters.policy(queue).ageing
        for lane in lanes:
            if self._scan.is_open(lane, limiters := self._scan.limiters_of(lane)):
                most = min([share, *[limiter.capacity_for(lane) for limiter in limiters]])
                reach = self._reach.get(queue, 1)
                most = max(most, reach, min(most * reach, _FURTHEST))
                own = yield from self._scan.open_groups(lane, most, self._running, ageing)
                groups += own
                if lane.has_more_groups and len(own) >= most:
                    cut_short.append(lane)
        if len(lanes) > 1:  # Each lane's own groups come in turn already.
            self._fairness.sort(queue, groups)
        for group in groups if ageing and len(groups) > 1 else ():
            group.ageing = ageing
        # One job past each lane's share shows which lane has the next oldest.
        depth = math.ceil(share / (len(groups) or 1)) + (len(lanes) > 1 and share > 1)
        if depth > 1:
            depth = min(depth, max((group.capacity for group in groups), default=0))
        return _Offer(queue, share, groups, depth, cut_short)

    def _take(self, groups: list[KeyGroup]) -> Operation[None]:
        for group in groups:
            if not group.lane.has_more_groups and group.is_in_order:
                # The next claim can start past the index entries that taken jobs leave behind.
                self._next_heads[group.lane[:2]] = group.taken[-1] + 1
        if groups and (self._scan.has_looked_at_part or any(map(_batches, groups))):
            self._result.has_more = True
        self._taken += yield from self._locker.take(groups)

    # Admitting the jobs of one queue

    def _admit(self, offer: _Offer) -> Operation[int]:
        """Admit up to a queue's share of jobs, from its highest priority down."""
        offer.groups.sort(key=_level)
        groups, wanted = offer.groups, offer.share
        while groups and wanted:
            count = bisect.bisect_right(groups, groups[0].level, key=_level)
            equals, groups = groups[:count], groups[count:]
            wanted -= yield from self._admit_by_key(offer.queue, equals, wanted)
            for group in equals:
                if group.ageing and group.drop_to_level_of_next_job():
                    bisect.insort(groups, group, key=_level)
        return offer.share - wanted

    def _admit_by_key(self, queue: str, groups: list[KeyGroup], most: int) -> Operation[int]:
        """Give slots, one at a time, to the key with the fewest running."""
        by_key: dict[str, list[KeyGroup]] = {}  # A key has a group in each task.
        for group in groups:
            by_key.setdefault(group.key, []).append(group)
        running = self._running
        keys = [(running.get((queue, key), 0), turn, key) for turn, key in enumerate(by_key)]
        heapq.heapify(keys)
        served: list[str] = []
        wanted = most
        while wanted and keys:
            count, _, key = keys[0]
            same_key = by_key[key]
            first = same_key[0]
            turn = 1 if len(keys) > 1 else wanted  # The last key may have the rest.
            if turn == len(same_key) == 1 and first.locked and self._scan.admits(first):
                admitted = first.take(1)
            else:
                admitted = yield from self._admit_oldest(same_key, turn, wanted // len(keys))
            if admitted:
                wanted -= admitted
                running[queue, key] = count + admitted
                served.append(key)
            if admitted == turn:
                heapq.heapreplace(keys, (count + admitted, len(by_key) + len(served), key))
            else:
                heapq.heappop(keys)
        yield from self._pass_turns(queue, [group for key in served for group in by_key[key]])
        return most - wanted

    def _admit_oldest(self, groups: list[KeyGroup], most: int, depth: int) -> Operation[int]:
        """Admit up to `most` jobs of one key, in order across its tasks."""
        wanted = most
        while wanted and (groups := list(filter(self._scan.admits, groups))):
            if empty := [each for each in groups if not each.locked]:
                more = min(max(depth, wanted), max(each.capacity for each in empty))
                yield from self._locker.lock_more(empty, more)
            else:
                wanted -= take_in_order(groups, min(wanted, *[each.capacity for each in groups]))
        return most - wanted

    def _pass_turns(self, queue: str, served: list[KeyGroup]) -> Operation[None]:
        """A key has had its turn in each task, whichever of them had the oldest job."""
        # By task and rank, and under "" for the whole queue.
        last: dict[tuple[str, int], KeyGroup] = {}
        tasks = set()
        for group in served:
            if group.lane.has_more_groups:
                last[group.lane.task, group.rank] = group
            if group.taken:
                last["", group.rank] = group
                tasks.add(group.lane.task)
        for (task, _), group in last.items():
            yield from self._fairness.pass_turn(Scope(queue, task), group, tasks)
