"""Choosing the jobs of one claim: queues by weight, then priority, then keys in turn, then age.

Each pass offers the free slots to the queues, locks the next jobs of their open key groups, and
admits them through their limiters. A queue that cannot fill its share drops out, and the next pass
offers the rest to the others.
"""

import math
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.model.validation import MAX_ID
from actors.store.claim import ready_index
from actors.store.claim.ready_index import KeyGroup, Lane
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.scan import Scan
from actors.store.claim.take import take_chosen
from actors.store.limits import Limiters
from actors.store.sql.operation import Operation, together
from actors.store.transaction import Transaction

# How many groups a claim looks through when their jobs turn out to be locked or expired.
_FURTHEST = 512


class _Offer(NamedTuple):
    """A queue's share of the free slots, and its open groups in the order of their turns."""

    queue: str
    share: int
    groups: list[KeyGroup]
    depth: int  # How many jobs of each group to lock at first.
    lifo: bool
    cut_short: list[Lane]  # Those that may have more open groups than these.


class Chooser:
    """Serves one claim. Begin at `claim_from`, which puts what it takes in `result`."""

    def __init__(
        self,
        tx: Transaction,
        request: ClaimRequest,
        limiters: Limiters,
        locked_in_advance: Iterable[KeyGroup],
        result: Claimed,
    ) -> None:
        self._tx = tx
        self._request = request
        self._limiters = limiters
        self._locked_in_advance = {group.name: group for group in locked_in_advance}
        self._result = result
        self._fairness = result.fairness = request.fairness.copy()
        self._scan = Scan(limiters, request, self._fairness)
        self._free_slots = request.slots
        # For a queue whose first groups had too little to give, how many times more to look at.
        self._reach: dict[str, int] = {}
        self._next_heads: dict[Lane, int] = {}

    def claim_from(self, lanes: list[Lane]) -> Operation[None]:
        scan, result = self._scan, self._result
        if self._request.takes_suspect:
            yield from self._take_one_suspect([lane for lane in lanes if lane.has_suspects])
        by_queue: dict[str, list[Lane]] = {}
        for lane in lanes:
            is_wanted = lane.head and lane.rank <= self._request.max_rank
            if is_wanted and scan.is_open(scan.limiters_of(lane)):
                by_queue.setdefault(lane.queue, []).append(lane)
        while by_queue and self._free_slots:
            yield from self._share_out(by_queue)
        result.holds = scan.holds
        if heads := self._next_heads:
            moved = [x._replace(head=heads[x]) if x in heads else x for x in result.plan.lanes]
            result.plan = result.plan._replace(lanes=tuple(moved))

    def _take_one_suspect(self, lanes: list[Lane]) -> Operation[None]:
        """Jobs that may have crashed a worker go one to a claim, and first: see `Slots.add`."""
        for lane in lanes:
            suspects = yield from ready_index.suspects(lane)
            for group in (yield from self._scan.sort_out(lane, suspects)).open:
                yield from ready_index.lock_heads(self._tx, [group])
                if group.locked and group.rank <= self._request.max_rank:
                    self._free_slots -= group.take(1)
                    yield from take_chosen(self._tx, self._request, [group], self._result)
                    return

    def _share_out(self, by_queue: dict[str, list[Lane]]) -> Operation[None]:
        """One pass. It strikes the queues that have no more to give off `by_queue`."""
        weights = {queue: self._limiters.policy(queue).weight for queue in by_queue}
        slots_per_weight = self._free_slots / sum(weights.values())
        offers: list[_Offer] = []
        unoffered = self._free_slots
        for queue in self._fairness.queues_in_turn(by_queue):
            if share := min(unoffered, math.ceil(slots_per_weight * weights[queue])):
                offers.append((yield from self._offer(queue, by_queue[queue], share)))
                unoffered -= share
        yield from self._lock_first_jobs(offers)

        served, filled = {}, []
        for offer in offers:
            if admitted := (yield from self._admit(offer)):
                self._free_slots -= admitted
                served[offer.queue] = admitted / weights[offer.queue]
            reach = self._reach.get(offer.queue, 1)
            if admitted == offer.share:
                filled.append(offer.queue)
            elif offer.cut_short and reach < _FURTHEST:
                # Its jobs were locked by others or expired, so look further in the next pass.
                by_queue[offer.queue], self._reach[offer.queue] = offer.cut_short, 8 * reach
                self._scan.pass_over(offer.groups)
            else:
                del by_queue[offer.queue]
        self._fairness.charge(served, filled)

        chosen = [group for offer in offers for group in offer.groups if group.taken]
        for group in chosen:
            if not group.lane.has_more_groups:
                self._note_next_head(group)
        yield from take_chosen(self._tx, self._request, chosen, self._result)

    def _note_next_head(self, group: KeyGroup) -> None:
        """The next claim can start past the index entries that taken jobs leave behind."""
        in_order = not self._limiters.policy(group.lane.queue).lifo
        if in_order and not any(limiter.probing for limiter in group.limiters):
            self._next_heads[group.lane] = group.taken[-1] + 1

    def _offer(self, queue: str, lanes: list[Lane], share: int) -> Operation[_Offer]:
        groups: list[KeyGroup] = []
        cut_short = []
        for lane in lanes:
            if self._scan.is_open(limiters := self._scan.limiters_of(lane)):
                most = min([share, *[limiter.capacity for limiter in limiters]])
                most = max(most, min(most * self._reach.get(queue, 1), _FURTHEST))
                own = yield from self._scan.open_groups(lane, most)
                groups += own
                if lane.has_more_groups and len(own) == most:
                    cut_short.append(lane)
        if len(lanes) > 1:  # Each lane's own groups come in turn already.
            self._fairness.sort(queue, groups)
        # One job past each lane's share shows which lane has the next oldest.
        depth = math.ceil(share / (len(groups) or 1)) + (len(lanes) > 1 and share > 1)
        if depth > 1:
            depth = min(depth, max((group.capacity for group in groups), default=0))
        return _Offer(queue, share, groups, depth, self._limiters.policy(queue).lifo, cut_short)

    def _lock_first_jobs(self, offers: list[_Offer]) -> Operation[None]:
        """One statement serves all the groups that are read alike."""
        alike: dict[tuple[int, bool], list[KeyGroup]] = {}
        probing = []
        for offer in offers:
            for group in offer.groups:
                if offer.lifo:
                    group.cursor = MAX_ID
                if group.limiters and any(limiter.probing for limiter in group.limiters):
                    probing.append(group)
                elif self._locked_in_advance and not offer.lifo and self._adopt_locked(group):
                    continue
                alike.setdefault((offer.depth, offer.lifo), []).append(group)
        if probing:
            yield from ready_index.start_at_least_failed(probing)
        yield from together(*[self._lock_alike(same, *how) for how, same in alike.items()])

    def _adopt_locked(self, group: KeyGroup) -> bool:
        """Use the jobs that were locked in advance, unless an older one has since become ready."""
        early = self._locked_in_advance.pop(group.name, None)
        if not early or early.head > group.head or not early.locked:
            return False
        group.locked, group.cursor, group.exhausted = early.locked, early.cursor, early.exhausted
        self._result.contended |= early.locked[-1] != group.head
        return True

    def _lock_alike(self, groups: list[KeyGroup], depth: int, lifo: bool) -> Operation[None]:
        if depth == 1 and not lifo and all(group.lane.has_more_groups for group in groups):
            yield from ready_index.lock_heads(self._tx, groups)  # The walk has just named them.
            groups = [group for group in groups if not group.locked]
        if groups and (yield from ready_index.lock_next(self._tx, groups, depth, lifo=lifo)):
            self._result.contended = True

    def _admit(self, offer: _Offer) -> Operation[int]:
        """Admit up to a queue's share of jobs, from its highest priority down."""
        admitted = 0
        for _, equals in groupby(offer.groups, attrgetter("rank")):
            admitted += yield from self._admit_by_key(offer, equals, offer.share - admitted)
        return admitted

    def _admit_by_key(self, offer: _Offer, groups: Iterable[KeyGroup], most: int) -> Operation[int]:
        """Go round the keys of one priority, a job at a time. A key has a group in each task."""
        keys = deque([list(same_key) for _, same_key in groupby(groups, attrgetter("key"))])
        last_served: dict[str, KeyGroup] = {}  # By task, and under "" for the whole queue.
        tasks_served: set[str] = set()
        wanted = most
        while wanted and keys:
            same_key = keys.popleft()
            first, turn = same_key[0], 1 if keys else wanted  # The last key may have the rest.
            if turn == len(same_key) == 1 and first.locked and self._scan.is_open(first.limiters):
                admitted = first.take(1)
            else:
                depth = wanted // (len(keys) + 1)
                admitted = yield from self._admit_oldest(same_key, turn, depth, offer.lifo)
            wanted -= admitted
            if admitted == turn:
                keys.append(same_key)
            # The key has had its turn in each task, whichever of them had the oldest job.
            for group in same_key if admitted else ():
                if group.lane.has_more_groups:
                    last_served[group.lane.task] = group
                if group.taken:
                    last_served[""] = group
                    tasks_served.add(group.lane.task)
        for task, group in last_served.items():
            yield from self._fairness.pass_turn(Scope(offer.queue, task), group, tasks_served)
        return most - wanted

    def _admit_oldest(
        self, groups: list[KeyGroup], most: int, depth: int, lifo: bool
    ) -> Operation[int]:
        """Admit up to `most` jobs of one key, in order across its tasks."""
        wanted = most
        while wanted and (groups := [each for each in groups if self._scan.is_open(each.limiters)]):
            if empty := [each for each in groups if not each.locked and not each.exhausted]:
                more = min(max(depth, wanted), max(each.capacity for each in empty))
                yield from ready_index.lock_next(self._tx, empty, more, lifo=lifo)
            if groups := [each for each in groups if each.locked]:
                allowed = min(wanted, *[each.capacity for each in groups])
                wanted -= ready_index.take_in_order(groups, allowed, lifo)
        return most - wanted
