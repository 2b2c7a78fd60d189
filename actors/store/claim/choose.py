"""Choosing: which jobs of the outlook get the free slots. It does no I/O, and changes no outlook.

Suspects come first. After them, a slot goes to the queue with the fewest running for its weight.
Within that it goes to the highest priority, then to the key with the fewest running, and then to
the oldest job. Equals take turns. Each worker counts only its own running jobs.
"""

import bisect
import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from operator import attrgetter

from actors.model.validation import MAX_COUNT
from actors.store.claim.groups import Group, Lane
from actors.store.claim.offer import Offer
from actors.store.claim.outlook import Ring
from actors.store.claim.request import ClaimRequest

# Under ageing, how many keys of each rank compete for the slots, beyond one for each slot.
_MORE_KEYS = 32

_Add = Callable[[Group, int], int]

_queue_and_key = attrgetter("origin.queue", "origin.key")


def choose(request: ClaimRequest, lanes: Collection[Lane], spare: int = 0) -> Offer:
    """Jobs for the request's slots, followed by stand-ins for those that may not start.

    There are `spare` stand-ins, and one more for each job of a lane that was held last time.
    """
    offer = Offer(request, lanes)
    for lane in lanes:
        if lane.named:
            open_ones = [x for x in lane.named.values() if x.held_until is None]
            wanted = [x for x in open_ones if x.rank <= request.max_rank]
            offer.suspects += sorted(wanted, key=_order_of_trials)[: request.slots]
        if lane.held_by and lane.in_turn:
            spare += offer.room[lane]
    offer.suspects.sort(key=_order_of_trials)
    chooser = _Chooser(request, offer)
    if chooser.serve_queues(request.slots) and spare:
        chooser.serve_queues(spare)
    offer.jobs.update(dict.fromkeys(offer.suspects, 1))
    return offer


def _order_of_trials(suspect: Group) -> tuple[bool, float, int]:
    return suspect.company is None, suspect.watch, suspect.head


class _Chooser:
    def __init__(self, request: ClaimRequest, offer: Offer) -> None:
        self._request = request
        self._outlook = outlook = request.outlook
        self._offer = offer
        self._lanes: dict[str, list[Lane]] = {}  # By queue.
        for lane in offer.lanes:
            if lane.in_turn:
                self._lanes.setdefault(lane.queue, []).append(lane)
        self._running: dict[str, dict[str, int]] = {queue: {} for queue in self._lanes}  # By key.
        if outlook.in_turn > 1:
            for (queue, key), jobs in Counter(map(_queue_and_key, request.running)).items():
                self._running.setdefault(queue, {})[key] = jobs

    def serve_queues(self, slots: int) -> bool:
        """Whether there were jobs for all the slots."""
        weights = {queue: self._outlook.policies.of(queue).weight for queue in self._lanes}
        while weights and slots:
            running = {queue: sum(self._running[queue].values()) for queue in weights}
            for queue, share in self._outlook.turns.share(slots, weights, running).items():
                slots -= (jobs := self._serve_queue(queue, self._lanes[queue], share))
                if jobs < share:
                    del weights[queue]
        return not slots

    def _serve_queue(self, queue: str, lanes: list[Lane], slots: int) -> int:
        offer, rings, running = self._offer, self._outlook.rings, self._running[queue]
        ranks = sorted([x for own, x in rings if own == queue and x <= self._request.max_rank])
        if (period := lanes[0].rules.ageing) and len(ranks) > 1:
            return self._serve_by_age([rings[queue, x] for x in ranks], running, slots, period)
        wanted = slots
        for rank in ranks:
            windows = [x for lane in lanes if (x := lane.windows.get(rank)) and x.in_turn]
            if not (windows := [window for window in windows if offer.capacity(window.lane)]):
                continue
            wanted -= self._serve_ring(rings[queue, rank], running, wanted, offer.add)
            partial = [x.lane for x in windows if x.has_more(self._outlook.now)]
            if not wanted or any(offer.capacity(x) and not x.saved_for for x in partial):
                break  # No lower priority may go before the keys that are next to be seen.
        return slots - wanted

    def _serve_ring(self, ring: Ring, running: dict[str, int], slots: int, add: _Add) -> int:
        """Give slots to the key with the fewest running, and among equals to the first in turn."""
        wanted, keys, room = slots, [], self._offer.room
        for turn, (key, groups) in enumerate(ring.items()):
            if len(groups) == 1 and not room.get(groups[0].lane):
                continue
            if not (jobs := running.get(key, 0)) and len(ring) > 1:
                if not (add(groups[0], 1) if len(groups) == 1 else self._oldest(groups, 1, add)):
                    continue
                running[key] = jobs = 1
                if not (wanted := wanted - 1):
                    return slots
            keys.append((jobs, turn, key))

        heapq.heapify(keys)
        turn = len(ring)
        while keys and wanted:
            jobs, _, key = keys[0]
            groups = ring[key]
            # The key with the fewest is sure of an equal share of what is left.
            most = wanted if len(keys) == 1 else max(1, self._room(groups, wanted) // len(keys))
            more = add(groups[0], most) if len(groups) == 1 else self._oldest(groups, most, add)
            wanted, running[key], turn = wanted - more, jobs + more, turn + 1
            if more == most:
                heapq.heapreplace(keys, (jobs + more, turn, key))
            else:
                heapq.heappop(keys)
        return slots - wanted

    def _room(self, groups: Iterable[Group], most: int) -> int:
        """How many jobs can be offered in any order, since no lane will run out meanwhile."""
        for group in groups:
            rules = group.lane.rules
            if rules.has_costs or rules.batching:
                return 1
            most = min(most, self._offer.capacity(group.lane) or most)
        return most

    def _oldest(self, groups: list[Group], slots: int, add: _Add) -> int:
        """Offer the next jobs of one key, in order across its tasks."""
        if slots == 1:
            for group in sorted(groups, key=self._place):
                if add(group, 1):
                    return 1
            return 0
        wanted = slots
        while wanted and groups:
            most = self._room(groups, wanted)
            places = [(self._places(group, most), group) for group in groups]
            last = sorted([place for own, _ in places for place in own])[most - 1]
            for own, group in sorted(places, key=lambda each: each[0][0]):
                if share := min(bisect.bisect_right(own, last), wanted):
                    wanted -= (jobs := add(group, share))
                    if jobs < share:
                        groups = [each for each in groups if each is not group]
        return slots - wanted

    def _place(self, group: Group) -> int:
        if group.jobs and group not in self._offer.jobs and not group.lane.rules.lifo:
            return group.jobs[0]
        return self._places(group, 1)[0]

    def _places(self, group: Group, most: int) -> Sequence[int]:
        """Numbers that put the group's next jobs in order. Those of unseen jobs are guessed."""
        used, lifo = self._offer.jobs.get(group, 0), group.lane.rules.lifo
        if jobs := group.jobs[used : used + most]:
            places = [-job for job in jobs] if lifo else jobs
            return places + [places[-1] + MAX_COUNT] * (most - len(jobs))
        first = (-1 if lifo else 1) * (group.jobs[-1] if group.jobs else group.head)
        return range(first + used - len(group.jobs), first + used - len(group.jobs) + most)

    # Ageing: a job gains a level of priority for each period that it has been ready. Nothing is
    # rewritten as time passes. The keys that are next in each ring are sorted into new rings.

    def _serve_by_age(
        self, rings: list[Ring], running: dict[str, int], slots: int, period: float
    ) -> int:
        offer, now = self._offer, self._outlook.now + self._outlook.store_clock_ahead
        by_level: dict[int, Ring] = {}

        def level_of(group: Group, place: int) -> int:
            if not group.details:
                return group.rank
            ready_since = group.details[min(place, len(group.details) - 1)].ready_since
            return group.rank - int(max(0.0, now - ready_since) / period)

        def add(group: Group, most: int) -> int:
            used = offer.jobs.get(group, 0)
            for ahead in range(min(most, max(1, len(group.details) - used))):
                if level_of(group, used + ahead) > level:
                    return ahead and offer.add(group, ahead)
            return offer.add(group, most)

        groups: list[Group] = []
        for ring in rings:
            in_turn = (x for same_key in ring.values() for x in same_key if offer.capacity(x.lane))
            groups += islice(in_turn, 2 * slots + _MORE_KEYS)
        wanted, level = slots, -math.inf
        while wanted:
            for group in groups:
                own = level_of(group, offer.jobs.get(group, 0))
                if own > level:
                    by_level.setdefault(own, {}).setdefault(group.key, []).append(group)
            if not by_level:
                break
            ring = by_level.pop(level := min(by_level))
            wanted -= self._serve_ring(ring, running, wanted, add)
            groups = [group for same_key in ring.values() for group in same_key]
        return slots - wanted
