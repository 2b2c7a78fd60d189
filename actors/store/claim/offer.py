"""An offer: the jobs that a claim will try to start, in the order of their right to a slot.

It goes by the most that the policies could ever allow, and not by what the limiters have left.
So with no limits it is exact. Under limits, `admission.py` has the last word on each job.
"""

from collections.abc import Collection

from actors.store.claim.groups import Group, Lane
from actors.store.claim.request import ClaimRequest


def gives_way(group: Group, large: Group) -> bool:
    """Whether it must let the large job of another of its lane's groups go first."""
    return large is not group and large.is_in_turn and group.rank >= large.rank


class Offer:
    def __init__(self, request: ClaimRequest, lanes: Collection[Lane]) -> None:
        self.lanes = lanes
        self.suspects: list[Group] = []
        """These go before all others, as far as their trials allow."""
        self.served: list[tuple[Group, int]] = []
        """A group and its slots, for each time that it was given any."""
        self.jobs: dict[Group, int] = {}
        """How many of each group's jobs are on offer."""
        self.room = {lane: lane.rules.most_at_once for lane in lanes}
        """The slots that the policies leave each lane."""
        self._local = dict(request.local_capacity)
        for lane in lanes:
            if lane.held_by:  # It has seldom much more room than the last time.
                self.room[lane] = min(self.room[lane], 2 * lane.last_started + 2, request.slots)

    def capacity(self, lane: Lane) -> int:
        """The most slots that the lane can still use."""
        room = self.room.get(lane, 0)
        for cap, capacity in self._local.items():
            if lane.task in cap.tasks:
                room = min(room, max(capacity, 0))
        return room

    def add(self, group: Group, most: int) -> int:
        """Give up to `most` slots to the group's next jobs or batches, and return how many."""
        lane, offered = group.lane, self.jobs.get(group, 0)
        room = self.capacity(lane) if self._local else self.room.get(lane, 0)
        if not room or (lane.saved_for and gives_way(group, lane.saved_for)):
            return 0
        rules, left = lane.rules, len(group.jobs) + group.unseen - offered
        size = rules.batching.size if rules.batching else 1
        slots = min(most, room, -(-left // size), rules.most_per_key - offered // size)
        if slots <= 0:
            return 0
        self.room[lane] -= slots
        for cap in self._local:
            if lane.task in cap.tasks and not lane.held_by:
                self._local[cap] -= slots
        self.jobs[group] = offered + slots * size
        self.served.append((group, slots))
        return slots
