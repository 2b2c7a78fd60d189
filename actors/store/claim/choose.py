"""Choosing: which jobs of the outlook get the free slots. It does no I/O, and changes no outlook.

Suspects come first. After them, a slot goes to the queue with the fewest running for its weight.
Within that it goes to the highest priority, then to the key with the fewest running, and then to
the oldest job. Equals take turns.

That is the order. Whether a job may start is for a gate to say (`gates.py`), which also keeps the
list of those that it has let through.
"""

import bisect
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from operator import attrgetter

from actors.model.validation import MAX_COUNT
from actors.store.claim.gates import Gate
from actors.store.claim.groups import Group, Lane
from actors.store.claim.outlook import Ring
from actors.store.claim.request import ClaimRequest
from actors.store.claim.turns import QueueTurns

# Under ageing, how many keys of each rank compete for the slots, beyond one for each slot.
_MORE_KEYS = 32

_Admit = Callable[[Group, int], int]
Running = Counter[tuple[str, str]]  # By queue and key.

_queue_and_key = attrgetter("origin.queue", "origin.key")


def count_running(request: ClaimRequest) -> Running:
    """The jobs on this worker and all others, if there is anything to decide by them."""
    if request.outlook.in_turn <= 1:
        return Counter()
    running = Counter(map(_queue_and_key, request.running))
    running.update(request.outlook.running_elsewhere)
    return running


def choose(request: ClaimRequest, gate: Gate, slots: int, running: Running) -> QueueTurns:
    """Put jobs through the gate until so many slots are used. Returns the queues' next turns."""
    chooser = _Chooser(request, gate, running)
    chooser.serve_queues(chooser.serve_suspects(slots))
    return chooser.turns


class _Chooser:
    def __init__(self, request: ClaimRequest, gate: Gate, running: Running) -> None:
        self.turns = request.outlook.turns
        self._request = request
        self._outlook = request.outlook
        self._gate = gate
        self._running: dict[str, dict[str, int]] = {}  # By queue and key.
        for (queue, key), jobs in running.items():
            self._running.setdefault(queue, {})[key] = jobs

    def serve_suspects(self, slots: int) -> int:
        """Returns the slots that are left for other jobs. `jobs/crashes.py` has the reasons."""
        request, gate = self._request, self._gate
        watched = list(request.trials.watched)
        if 1 in watched:
            return 0
        suspects = [group for lane in gate.lanes for group in lane.named.values()]
        suspects.sort(key=lambda group: (group.company is None, group.watch, group.head))
        for group in suspects:
            if not slots or group.held_until is not None or group.rank > request.max_rank:
                continue
            company = None if group.company is None else max(group.company, 1)
            if company and len(watched) >= min([company, *watched]):
                continue
            has_neighbours = request.running and not request.trials.has_waited
            if company == 1 and has_neighbours and gate.waits_to_be_alone(group):
                return 0
            if gate.admit(group, 1):
                slots = 0 if company == 1 else slots - 1
                watched += [company] if company else []
        return slots

    def serve_queues(self, slots: int) -> None:
        lanes: dict[str, list[Lane]] = {}
        for lane in self._gate.lanes:
            if lane.in_turn:
                lanes.setdefault(lane.queue, []).append(lane)
        if len(lanes) == 1 and slots:
            [(queue, of_queue)] = lanes.items()
            self._serve_queue(queue, of_queue, slots)
            return
        self.turns = self.turns.copy()
        weights = {queue: self._outlook.policies.of(queue).weight for queue in lanes}
        while weights and slots:
            running = {queue: sum(self._running.get(queue, {}).values()) for queue in weights}
            served, filled = {}, []
            for queue, share in self.turns.share(slots, weights, running).items():
                if jobs := self._serve_queue(queue, lanes[queue], share):
                    slots -= jobs
                    served[queue] = jobs / weights[queue]
                if jobs == share:
                    filled.append(queue)
                else:
                    del weights[queue]
            self.turns.charge(served, filled)

    def _serve_queue(self, queue: str, lanes: list[Lane], slots: int) -> int:
        gate, rings = self._gate, self._outlook.rings[queue]
        running = self._running.setdefault(queue, {})
        ranks = [rank for rank in sorted(rings) if rank <= self._request.max_rank]
        if (period := lanes[0].rules.ageing) and len(ranks) > 1:
            return self._serve_by_age([rings[rank] for rank in ranks], running, slots, period)
        wanted = slots
        for rank in ranks:
            windows = [x for lane in lanes if (x := lane.windows.get(rank)) and x.in_turn]
            if not any(gate.capacity(window.lane) for window in windows):
                continue
            jobs = self._serve_ring(rings[rank], running, wanted, gate.admit)
            if not (wanted := wanted - jobs):
                break
            now = self._outlook.now
            if jobs and any(each.has_more(now) and gate.capacity(each.lane) for each in windows):
                break  # No lower priority may go before the keys that are next to be seen.
        return slots - wanted

    def _serve_ring(self, ring: Ring, running: dict[str, int], slots: int, admit: _Admit) -> int:
        """Give slots to the key with the fewest running, and among equals to the first in turn."""
        wanted, keys, closed = slots, [], self._gate.closed
        for turn, (key, groups) in enumerate(ring.items()):
            if len(groups) == 1 and groups[0].lane in closed:
                continue
            if not (jobs := running.get(key, 0)) and len(ring) > 1:
                if not (
                    admit(groups[0], 1) if len(groups) == 1 else self._oldest(groups, 1, admit)
                ):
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
            more = admit(groups[0], most) if len(groups) == 1 else self._oldest(groups, most, admit)
            wanted, running[key], turn = wanted - more, jobs + more, turn + 1
            if more == most:
                heapq.heapreplace(keys, (jobs + more, turn, key))
            else:
                heapq.heappop(keys)
        return slots - wanted

    def _room(self, groups: Iterable[Group], most: int) -> int:
        """How many jobs can be admitted in any order, since no lane will run out meanwhile."""
        for group in groups:
            rules = group.lane.rules
            if rules.has_costs or rules.batching:
                return 1
            most = min(most, self._gate.capacity(group.lane) or most)
        return most

    def _oldest(self, groups: list[Group], slots: int, admit: _Admit) -> int:
        """Admit the next jobs of one key, in order across its tasks."""
        if slots == 1:
            for group in sorted(groups, key=self._place):
                if admit(group, 1):
                    return 1
            return 0
        wanted = slots
        while wanted and groups:
            most = self._room(groups, wanted)
            places = [(self._places(group, most), group) for group in groups]
            last = sorted([place for own, _ in places for place in own])[most - 1]
            for own, group in sorted(places, key=lambda each: each[0][0]):
                if share := min(bisect.bisect_right(own, last), wanted):
                    wanted -= (jobs := admit(group, share))
                    if jobs < share:
                        groups = [each for each in groups if each is not group]
        return slots - wanted

    def _place(self, group: Group) -> int:
        if group.jobs and group not in self._gate.used and not group.lane.rules.lifo:
            return group.jobs[0]
        return self._places(group, 1)[0]

    def _places(self, group: Group, most: int) -> Sequence[int]:
        """Numbers that put the group's next jobs in order. Those of unseen jobs are guessed."""
        used, lifo = self._gate.used.get(group, 0), group.lane.rules.lifo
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
        gate, now = self._gate, self._outlook.now + self._outlook.store_clock_ahead
        by_level: dict[int, Ring] = {}

        def level_of(group: Group, place: int) -> int:
            if not group.details:
                return group.rank
            ready_since = group.details[min(place, len(group.details) - 1)].ready_since
            return group.rank - int(max(0.0, now - ready_since) / period)

        def admit(group: Group, most: int) -> int:
            used = gate.used.get(group, 0)
            for ahead in range(min(most, max(1, len(group.details) - used))):
                if level_of(group, used + ahead) > level:
                    return ahead and gate.admit(group, ahead)
            return gate.admit(group, most)

        groups: list[Group] = []
        has_left_some_out = False
        for ring in rings:
            in_turn = (x for same_key in ring.values() for x in same_key if gate.capacity(x.lane))
            groups += islice(in_turn, 2 * slots + _MORE_KEYS)
            has_left_some_out |= any(in_turn)
        wanted, level = slots, -math.inf
        while wanted:
            for group in groups:
                own = level_of(group, gate.used.get(group, 0))
                if own > level:
                    by_level.setdefault(own, {}).setdefault(group.key, []).append(group)
            if not by_level:
                break
            ring = by_level.pop(level := min(by_level))
            wanted -= self._serve_ring(ring, running, wanted, admit)
            groups = [group for same_key in ring.values() for group in same_key]
        gate.has_more |= wanted > 0 and has_left_some_out
        return slots - wanted
