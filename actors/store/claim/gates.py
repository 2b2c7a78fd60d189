"""A gate says how many of a group's next jobs may start, and keeps count of those it lets through.

The chooser runs twice in a claim under limits. The first time its gate is an `Offer`, which goes by
the most that the policies could ever allow, and so tells which jobs to lock. The second time it is
an `Admission` (`admission.py`), which goes by the limiters. With no limits, the offer is exact.
"""

from collections.abc import Collection

from actors.store.claim.groups import Group, Lane
from actors.store.claim.request import ClaimRequest


class Gate:
    def __init__(self, lanes: Collection[Lane]) -> None:
        self.lanes = lanes
        self.closed: set[Lane] = set()
        """Lanes that are known to admit no more."""
        self.used: dict[Group, int] = {}
        """How far it has come in each group's jobs."""
        self.served: list[Group] = []
        """A group for each time that it was given slots."""
        self.has_more = False
        """Whether jobs that might have started were not to hand."""

    def capacity(self, lane: Lane) -> int:
        """The most slots that the lane can still use."""
        raise NotImplementedError

    def admit(self, group: Group, most: int) -> int:
        """Give up to `most` slots to the group's next jobs or batches, and return how many."""
        raise NotImplementedError

    def waits_to_be_alone(self, suspect: Group) -> bool:
        """Whether the worker is to start nothing, until it can run this suspect by itself."""
        return False


def gives_way(group: Group, large: Group) -> bool:
    """Whether it must let the large job of another of its lane's groups go first."""
    return large is not group and large.is_in_turn and group.rank >= large.rank


class Offer(Gate):
    def __init__(self, request: ClaimRequest, lanes: Collection[Lane]) -> None:
        super().__init__(lanes)
        self._local = dict(request.local_capacity)
        self._room = {lane: lane.rules.most_at_once for lane in lanes}
        for lane in lanes:
            if lane.held_by:  # It has seldom much more room than the last time.
                self._room[lane] = min(self._room[lane], 2 * lane.last_started + 2)

    def capacity(self, lane: Lane) -> int:
        room = self._room.get(lane, 0)
        for cap, capacity in self._local.items():
            if lane.task in cap.tasks:
                room = min(room, max(capacity, 0))
        return room

    def admit(self, group: Group, most: int) -> int:
        lane, used = group.lane, self.used.get(group, 0)
        if not (room := self.capacity(lane) if self._local else self._room.get(lane, 0)):
            self.closed.add(lane)
            return 0
        if lane.saved_for and gives_way(group, lane.saved_for):
            return 0
        rules, left = lane.rules, len(group.jobs) + group.unseen - used
        if rules.batching and group.window:
            size = rules.batching.size
            slots = min(most, room, -(-left // size), rules.most_per_key - used // size)
        else:
            size, slots = 1, min(most, room, left, rules.most_per_key - used)
        if slots <= 0:
            return 0
        self._room[lane] -= slots
        for cap in self._local or ():
            if lane.task in cap.tasks:
                self._local[cap] -= slots
        self.used[group] = used + slots * size
        self.served.append(group)
        return slots
