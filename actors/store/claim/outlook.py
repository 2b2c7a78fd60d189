"""The outlook: what a worker knows of the jobs that are next. Nothing here does any I/O.

It is only a hint. A job that it has wrong fails to lock, and one that it has missed is found when
the lanes are next counted, or at the next refresh. So a claim may change it in place: if that claim
does not commit, the next one doubts all of it.

Most groups are *in turn*: in the ring of their queue and rank, whose keys are served from the front
and go to the back. One that is *held* waits aside for its time, or for news of its key.

Times are on the worker's clock.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Set

from actors.model.limiter import Scope
from actors.model.validation import MAX_ID
from actors.model.work import Ready
from actors.store.claim.groups import BEFORE_ANY_RANK, MANY, Group, Lane, LaneName, Window
from actors.store.claim.ready_index import Found, Order
from actors.store.claim.snoozes import Snoozes
from actors.store.claim.turns import QueueTurns
from actors.store.limits.policies import Policies
from actors.store.news import KEPT_SECONDS, Bookmark, News

MOST_RANKS = 1000  # Of one lane.
_MOST_GROUPS, _MOST_HELD = 16_000, 50_000
_FEWEST_PER_WINDOW = 64
# Where other workers take jobs too, what is remembered soon goes stale.
_MOST_PER_SHARED_WINDOW = 64
_MOST_SPARE = 2000
_CLAIMS_TO_TRUST_AGAIN = 20
# A refresh reads from the front of the index, and so comes seldom enough to cost little.
_REFRESH_SECONDS, _LONGEST_REFRESH = 10.0, 600.0
_REST_PER_HELD, _REST_PER_SLOWEST_CLAIM = 0.005, 100
_SHORTEST_REST = 0.05  # Before looking again for jobs that were held, or were locked.
_ROUNDING = 1e-6

Ring = dict[str, list[Group]]
"""The keys of one queue and rank, in the order of their turns. A key has a group in each task."""


class Outlook:
    def __init__(self, policies: Policies | None = None) -> None:
        self.now = -math.inf
        self.store_clock_ahead = 0.0
        self.lanes: dict[LaneName, Lane] = {}
        self.rings: dict[tuple[str, int], Ring] = {}  # By queue and rank.
        self.in_turn = 0
        self.short_of_jobs: dict[Group, int] = {}
        """Groups whose next jobs need a look, each with about how many a claim takes."""
        self.turns = QueueTurns()
        self.snoozes = Snoozes()
        self.room = _MOST_GROUPS
        """How many groups one window may remember."""
        self.spare = 0
        """How many more jobs to offer than there are slots, since some will not start."""
        self.was_short = False
        """Whether the last claim found too few jobs."""
        self.was_patient = False
        """Whether the last claim started nothing, since it had just heard of an urgent job."""

        self.policies = policies or Policies()
        """As last read. This serves to tell what to lock and read, and never what may start."""
        self.running_since: dict[str, float] = {}
        """By task, a time on the store's clock before which none of its running jobs started."""
        self.bookmark: Bookmark | None = None
        self.heard_at = self.counted_at = self.looked_for_waits_at = -math.inf

        self._held: dict[Group, None] = {}
        self._has_forgotten_held = False
        self._openings: list[tuple[float, int, Group]] = []  # A heap.
        self._serial = 0
        self._claims_since_miss = _CLAIMS_TO_TRUST_AGAIN
        self._refreshed_at, self._slowest_claim = -math.inf, 0.0
        self._is_uncommitted = False

    # From claim to claim

    def begin(self, now: float) -> None:
        self.now = now = max(now, self.now)
        if self._is_uncommitted or now > self.heard_at + 0.8 * KEPT_SECONDS:
            self.doubt()
        self._is_uncommitted = True
        self._claims_since_miss += 1
        if now > self._refreshed_at + _REFRESH_SECONDS:
            held = len(self._held) + sum([lane.too_costly for lane in self.lanes.values()])
            slow = min(_REST_PER_SLOWEST_CLAIM * self._slowest_claim, _LONGEST_REFRESH)
            if now > self._refreshed_at + max(_REST_PER_HELD * held, slow):
                self._refresh(even_timed_holds=False)
        while self._openings and self._openings[0][0] <= now + _ROUNDING:
            until, _, group = heapq.heappop(self._openings)
            if group.held_until == until:
                self._reopen(group)

    def commit(self, seconds: float) -> None:
        """The transaction that last changed it has committed, and took this long."""
        self._is_uncommitted, self._slowest_claim = False, max(self._slowest_claim, seconds)

    def doubt(self) -> None:
        """Anything may have changed. Keys keep their turns."""
        self.bookmark = None
        self._refresh(even_timed_holds=True)

    def _refresh(self, *, even_timed_holds: bool) -> None:
        self._refreshed_at, self._slowest_claim = self.now, 0.0
        self.counted_at, self.running_since = -math.inf, {}
        self._has_forgotten_held &= bool(self._held)
        for group in list(self._held):
            if even_timed_holds or group.held_until == math.inf:
                self._reopen(group)
        for lane in self.lanes.values():
            if self.snoozes.is_keeping_out(lane.name):
                continue
            lane.ranks_after, lane.too_costly = BEFORE_ANY_RANK, 0
            for window in lane.windows.values():
                window.forget(0, self.now)
                for group in window.groups.values():
                    group.head = 0
                    group.go_back_to(0, MANY)
                    self.short_of_jobs[group] = 1

    def adopt(self, policies: Policies) -> None:
        if policies is self.policies:
            return
        if policies.in_force != self.policies.in_force:
            self.running_since = {}
        self.policies, has_turned = policies, False
        for lane in self.lanes.values():
            old, lane.rules = lane.rules, policies.rules(*lane.name)
            has_turned |= old.lifo != lane.rules.lifo
            lane.held_by = lane.saved_for = None
            lane.is_probing &= lane.rules.is_limited
        if has_turned:
            self.snoozes = Snoozes()
            self._refresh(even_timed_holds=True)

    @property
    def is_shared(self) -> bool:
        """Whether jobs in view have lately turned out to be gone."""
        return self._claims_since_miss < _CLAIMS_TO_TRUST_AGAIN

    def note_miss(self) -> None:
        self._claims_since_miss = 0

    @property
    def has_just_missed(self) -> bool:
        return not self._claims_since_miss

    @property
    def is_to_be_counted(self) -> bool:
        return self.counted_at == -math.inf

    def note_opening(self, holds: dict[Scope, float]) -> None:
        """Add the seconds until the next group opens, and until forgotten ones do."""
        for lane in self.lanes.values() if self._has_forgotten_held else ():
            due = min([x.next_round_at for x in lane.windows.values()], default=math.inf)
            if self.now < due < math.inf:
                holds.setdefault(Scope(*lane.name), due - self.now)
        while self._openings:
            until, _, group = self._openings[0]
            if group.held_until == until:
                scope = Scope(*group.lane.name, group.key)
                holds[scope] = min(until - self.now, holds.get(scope, math.inf))
                return
            heapq.heappop(self._openings)

    # What looks and news bring

    def lane(self, name: LaneName) -> Lane:
        if (lane := self.lanes.get(name)) is None:
            lane = self.lanes[name] = Lane(*name, self.policies.rules(*name))
            if self.bookmark is None:
                lane.ranks_after = BEFORE_ANY_RANK
        return lane

    def window(self, lane: Lane, rank: int) -> Window | None:
        """None if the rank is too low to be in view."""
        if rank not in lane.windows:
            lane.windows[rank] = Window(lane, rank)
            if min(len(lane.windows), lane.in_turn) > MOST_RANKS:
                self._drop_window(lowest := lane.windows[max(lane.windows)])
                if lane.ranks_after is None or lane.ranks_after >= lowest.rank:
                    lane.ranks_after = lowest.rank - 1
        return lane.windows.get(rank)

    def add(self, window: Window, key: str, head: int, unseen: int) -> Group:
        head = MAX_ID if window.lane.rules.lifo else head
        group = window.groups[key] = Group(window.lane, window, window.rank, key, head, unseen)
        self._put_in_turn(group)
        return group

    def hear(self, news: News, serves: Callable[[str, str], bool]) -> None:
        for ready in news.ready:
            if ready.is_suspect:
                self.counted_at = -math.inf
            elif serves(ready.queue, ready.task) and not self.snoozes.keeps_out(ready):
                self._hear_of_jobs(ready)
        if "" in news.freed:
            self._refresh(even_timed_holds=True)
        elif self._held:  # A large job of the key may have to keep a new one back.
            costed = {x.key for x in news.ready if self.policies.named_limits_of(x.task)}
            self._hear_of_keys(costed.union(news.freed))

    def _hear_of_jobs(self, ready: Ready) -> None:
        queue, task, rank, key, first, jobs, _ = ready
        lane = self.lane((queue, task))
        if (window := lane.windows.get(rank)) is None:
            if lane.ranks_after is not None and rank > lane.ranks_after:
                return  # It is found with the ranks before it.
            if (window := self.window(lane, rank)) is None:
                return
        if group := window.groups.get(key):
            group.go_back_to(first, jobs)
            self._reopen(group)
        elif window.in_turn >= self.room:
            window.forget(first, self.now)
            return
        elif window.is_whole:
            group = self.add(window, key, first, jobs)
        else:  # The key may have older jobs, out of view.
            group = self.add(window, key, min(first, window.oldest, window.oldest_forgotten), MANY)
        if not group.jobs:
            self.short_of_jobs[group] = jobs

    def _hear_of_keys(self, keys: Set[str]) -> None:
        for lane in self.lanes.values() if keys else ():
            groups = [group for group in lane.named.values() if group.key in keys]
            for window in lane.windows.values():
                groups += [window.groups[key] for key in sorted(window.groups.keys() & keys)]
                may_be_forgotten = self._has_forgotten_held and not window.is_whole
                for key in sorted(keys - window.groups.keys()) if may_be_forgotten else ():
                    self.add(window, key, min(window.oldest, window.oldest_forgotten), MANY)
            for group in groups:
                self._reopen(group)

    def end_round(self, window: Window) -> None:
        window.next_key = None
        self._drop_if_empty(window)

    def drop_lane(self, lane: Lane) -> None:
        for window in list(lane.windows.values()):
            self._drop_window(window)
        for group in list(lane.named.values()):
            self.drop(group)
        del self.lanes[lane.name]

    def share_out_room(self) -> None:
        windows = sum([len(lane.windows) for lane in self.lanes.values()])
        self.room = max(_FEWEST_PER_WINDOW, _MOST_GROUPS // max(windows, 1))
        if self.is_shared:
            self.room = min(self.room, _MOST_PER_SHARED_WINDOW)

    # What a claim has done

    def confirm(self, found: Mapping[Group, Found]) -> int:
        """Put the jobs that it has locked first in their groups. Returns how many were gone."""
        missed = 0
        for group, (jobs, details, (asked, order, _, _, _)) in found.items():
            if len(jobs) < asked:
                missed += max(0, min(asked, len(group.jobs) + group.unseen) - len(jobs))
            if group.picked or (order is Order.LEAST_FAILED and jobs):
                group.pick(jobs, details)
                if not jobs and group.window:  # It would be picked again at once.
                    self.hold(group, self.now + _SHORTEST_REST, Scope(*group.lane.name, group.key))
            elif not group.confirm(jobs, details, asked):
                self.note_miss()
            if not (group.jobs or group.unseen):
                self.drop(group)
        return missed

    def move_on(self, served: Iterable[tuple[Group, int]], used: Mapping[Group, int]) -> None:
        """These groups have had so many slots, and so many of their jobs are gone."""
        slots_of: dict[str, int] = {}
        for group, slots in served:
            queue = group.lane.queue
            slots_of[queue] = slots_of.get(queue, 0) + slots
            if group.is_in_turn:  # The key has had its turn in each task.
                ring = self.rings[queue, group.rank]
                ring[group.key] = ring.pop(group.key)
        if len(self.lanes) > 1:
            self.turns.charge({x: n / self.policies.of(x).weight for x, n in slots_of.items()})
        for group, jobs in used.items():
            group.move_on(jobs)
            if not ((window := group.window) and (group.jobs or group.unseen)):
                self.drop(group)
            elif window.in_turn > self.room and window.has_more(self.now):
                self._forget(group, window, self.now)  # It makes room for a key that has waited.
            elif group.unseen and len(group.jobs) <= 2 * jobs:
                self.short_of_jobs[group] = jobs

    def note_waste(self, slots: int, wasted: int) -> None:
        """So many of the last offer came to nothing."""
        offered = slots + self.spare
        needed = 1.5 * slots * wasted / max(offered - wasted, 0.01)
        lately = 0.9 * min(self.spare, 4 * slots)  # Waste varies, and a short claim costs far more.
        self.spare = int(min(max(needed, lately), 4 * offered, _MOST_SPARE))

    def hold(self, group: Group, until: float, scope: Scope) -> None:
        """Until then, or until there is news of its key."""
        window = group.window
        if group.held_until is not None or not (group.is_in_turn or self.has(group)):
            return
        if window and group.is_in_turn:
            self._take_out_of_turn(group, window)
        if window and len(self._held) >= _MOST_HELD:
            self._forget(group, window, max(until, self.now + _SHORTEST_REST))
            self._has_forgotten_held = True
            return
        group.held_until, group.held_by, self._held[group] = until, scope, None
        if until < math.inf:
            self._serial += 1
            heapq.heappush(self._openings, (until, self._serial, group))

    def let_snoozers_in(self) -> None:
        holding = {lane.held_by for lane in self.lanes.values() if lane.in_turn}
        for ready in self.snoozes.take_due(holding | {group.held_by for group in self._held}):
            self._hear_of_jobs(ready)

    def has(self, group: Group) -> bool:
        if group.window:
            return group.window.groups.get(group.key) is group
        return group.lane.named.get(group.head) is group

    def drop(self, group: Group) -> None:
        if not self.has(group):
            return
        self._held.pop(group, None)
        group.held_until = None
        self.short_of_jobs.pop(group, None)
        if group.lane.saved_for is group:
            group.lane.saved_for = None
        if window := group.window:
            if group.is_in_turn:
                self._take_out_of_turn(group, window)
            del window.groups[group.key]
            if not window.groups:
                self._drop_if_empty(window)
        else:
            del group.lane.named[group.head]

    # In turn, held and forgotten

    def _put_in_turn(self, group: Group) -> None:
        lane, window = group.lane, group.window
        assert window
        ring = self.rings.setdefault((lane.queue, group.rank), {})
        ring.setdefault(group.key, []).append(group)
        group.is_in_turn = True
        if not lane.in_turn:  # No claim has had cause to ask its limiters since.
            lane.held_by = None
        window.in_turn += 1
        lane.in_turn += 1
        self.in_turn += 1

    def _take_out_of_turn(self, group: Group, window: Window) -> None:
        lane = group.lane
        ring = self.rings[lane.queue, group.rank]
        ring[group.key].remove(group)
        if not ring[group.key]:
            del ring[group.key]
        if not ring:
            del self.rings[lane.queue, group.rank]
        group.is_in_turn = False
        window.in_turn -= 1
        lane.in_turn -= 1
        self.in_turn -= 1

    def _reopen(self, group: Group) -> None:
        if group in self._held:
            del self._held[group]
            group.held_until = None
            if group.window:
                self._put_in_turn(group)

    def _forget(self, group: Group, window: Window, until: float) -> None:
        window.forget(group.head, until)
        self.drop(group)

    def _drop_if_empty(self, window: Window) -> None:
        if not window.groups and window.is_whole and window.lane.windows.get(window.rank) is window:
            del window.lane.windows[window.rank]

    def _drop_window(self, window: Window) -> None:
        del window.lane.windows[window.rank]
        window.next_key = None
        for group in list(window.groups.values()):
            self.drop(group)
