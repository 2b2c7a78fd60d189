"""The outlook: what a worker knows of the jobs that are next. Nothing here does any I/O.

It is only a hint. A job that it has wrong fails to lock, and one that it has missed is found when
the lanes are next counted, or at the next refresh. So a claim may change it in place: if that claim
does not commit, the next one doubts all of it.

A group is in one of three places. Most are *in turn*: in the ring of their queue and rank, whose
keys are served from the front and go to the back. One that is *held* waits for its time, or for
news of its key. One that has been *served* waits while its window's round goes on.

Times are on the worker's clock.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Protocol

from actors.model.limiter import Scope
from actors.model.validation import MAX_ID
from actors.model.work import Ready
from actors.store.claim.groups import BEFORE_ANY_RANK, MANY, Group, Lane, LaneName, Rules, Window
from actors.store.claim.snoozes import Snoozes
from actors.store.claim.turns import QueueTurns
from actors.store.limits.policies import Policies
from actors.store.news import KEPT_SECONDS, Bookmark, News

MOST_RANKS = 1000  # Of one lane.
_MOST_GROUPS, _MOST_HELD = 16_000, 50_000
_FEWEST_PER_WINDOW = 64
# Where other workers take jobs too, what is remembered soon goes stale.
_MOST_PER_SHARED_WINDOW = 256
SHORTEST_PAGE, _LONGEST_PAGE = 16, 2000
_CLAIMS_TO_TRUST_AGAIN = 20
# A refresh reads from the front of the index, and so comes seldom enough to cost little.
_REFRESH_SECONDS, _LONGEST_REFRESH = 10.0, 600.0
_REST_PER_HELD, _REST_PER_SLOWEST_CLAIM = 0.005, 100
_SHORTEST_REST = 0.05  # Before a round that is only for keys which were held.
_ROUNDING = 1e-6

Ring = dict[str, list[Group]]
"""The keys of one queue and rank, in the order of their turns. A key has a group in each task."""


class Served(Protocol):
    """Whose outlook it is."""

    @property
    def batch_sizes(self) -> Mapping[str, int]: ...
    def serves(self, queue: str, task: str) -> bool: ...


class Outlook:
    def __init__(self, aliases: Mapping[str, str] = {}) -> None:
        self.now = -math.inf
        self.store_clock_ahead = 0.0
        self.lanes: dict[LaneName, Lane] = {}
        self.rings: dict[str, dict[int, Ring]] = {}  # By queue and rank.
        self.in_turn = 0
        self.short_of_jobs: dict[Group, None] = {}
        """Groups that have changed, and whose next jobs may need a look."""
        self.turns = QueueTurns()
        self.snoozes = Snoozes()
        self.room = _MOST_GROUPS
        """How many groups one window may remember."""
        self.spare = 0
        """How many more jobs to offer than there are slots, since some will not start."""
        self.was_patient = False
        """Whether the last claim left slots free for jobs that it had only just heard of."""

        self.policies = Policies(aliases=aliases)
        """As last read. This serves to tell what to lock and read, and never what may start."""
        self.running_since: dict[str, float] = {}
        """By task, a time on the store's clock before which none of its running jobs started."""
        self.running_elsewhere: Mapping[tuple[str, str], int] = {}  # By queue and key.
        self.bookmark: Bookmark | None = None
        self.heard_at = self.counted_at = self.counted_running_at = -math.inf
        self.looked_for_waits_at = -math.inf
        self.has_grown = False
        """Whether jobs have come into view since the last choice."""

        self._rules: dict[LaneName, Rules] = {}
        self._held: dict[str, tuple[Group, ...]] = {}  # By key.
        self._number_held = 0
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
            held = self._number_held + sum([lane.too_costly for lane in self.lanes.values()])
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
        self.counted_at, self.running_since, self.has_grown = -math.inf, {}, True
        self._has_forgotten_held &= self._number_held > 0
        held, self._held = self._held, {}
        for key, groups in held.items():
            for group in groups:
                if even_timed_holds or group.held_until == math.inf:
                    self._reopen(group)
            if staying := tuple(group for group in groups if group.held_until is not None):
                self._held[key] = staying
        for lane in self.lanes.values():
            if self.snoozes.is_keeping_out(lane.name):
                continue
            lane.ranks_after, lane.too_costly = BEFORE_ANY_RANK, 0
            for window in lane.windows.values():
                window.forget(0, self.now)
                for group in window.groups.values():
                    group.head = 0
                    group.go_back_to(0, MANY)
                    self.short_of_jobs[group] = None

    def adopt(self, policies: Policies, served: Served) -> None:
        if policies is self.policies:
            return
        if policies.in_force != self.policies.in_force:
            self.running_since = {}
        self.policies, self._rules, self.has_grown = policies, {}, True
        has_turned = False
        for lane in self.lanes.values():
            old, lane.rules = lane.rules, self._rules_of(lane.name, served)
            has_turned |= old.lifo != lane.rules.lifo
            if not lane.rules.is_limited:
                lane.held_by = lane.saved_for = None
                lane.is_probing = False
        if has_turned:
            self.snoozes = Snoozes()
            self._refresh(even_timed_holds=True)

    def _rules_of(self, name: LaneName, served: Served) -> Rules:
        if (rules := self._rules.get(name)) is None:
            rules = Rules.of(self.policies, *name, served.batch_sizes.get(name[1]))
            self._rules[name] = rules
        return rules

    @property
    def is_shared(self) -> bool:
        """Whether jobs in view have lately turned out to be gone."""
        return self._claims_since_miss < _CLAIMS_TO_TRUST_AGAIN

    @property
    def has_just_missed(self) -> bool:
        return not self._claims_since_miss

    @property
    def is_to_be_counted(self) -> bool:
        return self.counted_at == -math.inf

    def note_miss(self) -> None:
        self._claims_since_miss = 0

    def can_fill(self, slots: int, lanes: Collection[Lane]) -> bool:
        for lane in lanes:
            for window in lane.windows.values():
                slots -= window.in_turn
        for lane in lanes if slots > 0 else ():
            for window in lane.windows.values():
                in_turn = [each for each in window.groups.values() if each.is_in_turn]
                slots -= sum([len(each.jobs) + each.unseen - 1 for each in in_turn])
        return slots <= 0

    def note_opening(self, holds: dict[Scope, float]) -> None:
        """Add the seconds until the next group opens, and until forgotten ones do."""
        for lane in self.lanes.values() if self._has_forgotten_held else ():
            due = min([x.next_round_at for x in lane.windows.values()], default=math.inf)
            if self.now < due < math.inf:
                holds[Scope(*lane.name)] = min(
                    due - self.now, holds.get(Scope(*lane.name), math.inf)
                )
        while self._openings:
            until, _, group = self._openings[0]
            if group.held_until == until:
                scope = Scope(*group.lane.name, group.key)
                holds[scope] = min(until - self.now, holds.get(scope, math.inf))
                return
            heapq.heappop(self._openings)

    # What looks and news bring

    def lane(self, name: LaneName, served: Served) -> Lane:
        if (lane := self.lanes.get(name)) is None:
            lane = self.lanes[name] = Lane(*name, self._rules_of(name, served))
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

    def hear(self, news: News, served: Served) -> None:
        for ready in news.ready:
            if ready.is_suspect:
                self.counted_at = -math.inf
            elif served.serves(ready.queue, ready.task) and not self.snoozes.keeps_out(ready):
                self._hear_of_jobs(ready, served)
        if "" in news.freed:
            self._refresh(even_timed_holds=True)
        elif news.freed:
            self._hear_of_keys(news.freed)

    def _hear_of_jobs(self, ready: Ready, served: Served) -> None:
        queue, task, rank, key, first, jobs, _ = ready
        lane = self.lane((queue, task), served)
        if (window := lane.windows.get(rank)) is None:
            if lane.ranks_after is not None and rank > lane.ranks_after:
                return  # It is found with the ranks before it.
            if (window := self.window(lane, rank)) is None:
                return
        if lane.rules.has_costs:  # A large job of the key may have to keep this one back.
            self._hear_of_keys({key})
        if group := window.groups.get(key):
            group.go_back_to(first, jobs)
            self.has_grown = True
            if group.held_until is not None:
                self._reopen(group)
        elif window.in_turn >= self.room:
            window.forget(first, self.now)
            return
        elif window.is_whole:
            group = self.add(window, key, first, jobs)
        else:  # The key may have older jobs, out of view.
            group = self.add(window, key, min(first, window.oldest, window.oldest_forgotten), MANY)
        self.short_of_jobs[group] = None

    def _hear_of_keys(self, keys: Set[str]) -> None:
        for key in sorted(self._held.keys() & keys):
            for group in self._held.pop(key):
                self._reopen(group)
        for lane in self.lanes.values() if self._has_forgotten_held else ():
            for window in lane.windows.values():
                for key in sorted(keys - window.groups.keys()) if not window.is_whole else ():
                    self.add(window, key, min(window.oldest, window.oldest_forgotten), MANY)

    def end_round(self, window: Window) -> None:
        served, window.served, window.next_key = window.served, [], None
        window.most_jobs = MANY
        for group in served:
            is_in_view = window.groups.get(group.key) is group
            if is_in_view and not group.is_in_turn and group.held_until is None:
                self._put_in_turn(group)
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

    def pass_turns(self, served: Iterable[Group]) -> None:
        """A key has had its turn in each task, whichever of them had the oldest job."""
        rings = self.rings
        for group in served:
            if group.is_in_turn:
                ring = rings[group.lane.queue][group.rank]
                ring[group.key] = ring.pop(group.key)

    def move_on(self, used: Mapping[Group, int]) -> None:
        """So many jobs of each group are gone. Any that is left empty is dropped."""
        by_window: dict[Window, int] = {}
        now = self.now
        for group, jobs in used.items():
            group.move_on(jobs)
            window = group.window
            if window:
                by_window[window] = by_window.get(window, 0) + 1
            if not (window and (group.jobs or group.unseen)):
                self.drop(group)
                continue
            if group.unseen and len(group.jobs) <= 2 * jobs:
                self.short_of_jobs[group] = None
            if group.is_in_turn and (window.next_key is not None or window.next_round_at <= now):
                self._take_out_of_turn(group, window)
                if len(window.served) < self.room:
                    window.served.append(group)
                else:
                    self._forget(group, window, self.now)
        for window, groups in by_window.items():
            window.page = min(max(2 * groups, window.page // 2, SHORTEST_PAGE), _LONGEST_PAGE)

    def hold(self, group: Group, until: float, scope: Scope) -> None:
        """Until then, or until there is news of its key."""
        window = group.window
        if group.held_until is not None or not (group.is_in_turn or self.has(group)):
            return
        if window and group.is_in_turn:
            self._take_out_of_turn(group, window)
            window.page = min(window.page + 4, _LONGEST_PAGE)
        if window and self._number_held >= _MOST_HELD:
            self._forget(group, window, max(until, self.now + _SHORTEST_REST))
            self._has_forgotten_held = True
            return
        group.held_until, group.held_by = until, scope
        self._held[group.key] = (*self._held.get(group.key, ()), group)
        self._number_held += 1
        if until < math.inf:
            self._serial += 1
            heapq.heappush(self._openings, (until, self._serial, group))

    def let_snoozers_in(self, served: Served) -> None:
        def holds_jobs(scope: Scope) -> bool:
            if scope.key:
                return any(group.held_by == scope for group in self._held.get(scope.key, ()))
            return any(lane.held_by == scope and lane.in_turn for lane in self.lanes.values())

        for ready in self.snoozes.take_due(holds_jobs):
            self._hear_of_jobs(ready, served)

    def has(self, group: Group) -> bool:
        if group.window:
            return group.window.groups.get(group.key) is group
        return group.lane.named.get(group.head) is group

    def drop(self, group: Group) -> None:
        if not self.has(group):
            return
        self._unhold(group)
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

    # The three places

    def _put_in_turn(self, group: Group) -> None:
        lane, window = group.lane, group.window
        assert window
        try:
            ring = self.rings[lane.queue][group.rank]
        except KeyError:
            ring = self.rings.setdefault(lane.queue, {})[group.rank] = {}
        ring[group.key] = [*ring[group.key], group] if group.key in ring else [group]
        group.is_in_turn = self.has_grown = True
        window.in_turn += 1
        lane.in_turn += 1
        self.in_turn += 1

    def _take_out_of_turn(self, group: Group, window: Window) -> None:
        lane = group.lane
        rings = self.rings[lane.queue]
        ring = rings[group.rank]
        if len(same_key := ring[group.key]) > 1:
            same_key.remove(group)
        elif len(ring) > 1:
            del ring[group.key]
        elif len(rings) > 1:
            del rings[group.rank]
        else:
            del self.rings[lane.queue]
        group.is_in_turn = False
        window.in_turn -= 1
        lane.in_turn -= 1
        self.in_turn -= 1

    def _unhold(self, group: Group) -> None:
        if group.held_until is not None:
            group.held_until = None
            self._number_held -= 1
            if len(same_key := self._held.pop(group.key, ())) > 1:
                self._held[group.key] = tuple(each for each in same_key if each is not group)

    def _reopen(self, group: Group) -> None:
        self._unhold(group)
        self.has_grown = True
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
        window.next_key, window.served = None, []
        for group in list(window.groups.values()):
            self.drop(group)
