"""The scheduler owns the worker's slots, and claims as many jobs as can start now.

Its loop waits until there is something to do, and then makes one transaction. The finalizer hands
it each batch of outcomes, so that finishing jobs and claiming their successors share that
transaction. When a claim has found too few jobs, it claims no more until there is news or it is
time to poll.

Begin at `_keep_slots_busy`. The transaction itself is in `store/claim/claim.py`. Two other ways
to find a job a slot are in `lending.py` and `preemption.py`.
"""

import contextlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import Contended, StoreAway, StoreError, StoreLost
from actors.model.validation import MAX_COUNT
from actors.model.work import BATCH_BYTES, Claim, Ending, Outcome
from actors.store import rescue
from actors.store.claim.claim import CONTENDED_SECONDS, conclude, finish_and_claim
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.take import load_payloads
from actors.store.commit_queue import Request
from actors.store.concurrency import send_promptly
from actors.store.limits.policies import Policies
from actors.store.preemption.hand_over import finish_and_hand_over
from actors.store.sql.operation import count_fitting
from actors.store.wakeups import Topic, Wakeup
from actors.store.workers import AttemptId
from actors.tasks.task import AnyTask
from actors.worker import messages
from actors.worker.lease import Lease
from actors.worker.lending import Lending
from actors.worker.lifespan import WorkerLifespan
from actors.worker.messages import SHORTEST_HOLD, Allowance, Command, Finished, Holds, Notice
from actors.worker.settings import Settings, local_caps
from actors.worker.slots import Slots
from actors.worker.trials import Watch

if TYPE_CHECKING:
    from actors.worker.preemption import Preemption

_POLL_SECONDS = 0.5
# Jobs in one claim. With a bound, a server can work on one claim while the last one's jobs run.
_MOST_AT_ONCE = 500


async def _let_jobs_start() -> None:
    """Let dispatched jobs begin now, or their slots stand empty through the next transaction.

    Those that end at once then join the next batch, and need no commit of their own.
    """
    for _turn in ("the dispatcher's", "the runner's"):
        await trio.lowlevel.checkpoint()


class Scheduler:
    def __init__(
        self,
        lease: Lease,
        tasks: Mapping[str, AnyTask],
        settings: Settings,
        allowance: Allowance,
        lifespan: WorkerLifespan | None = None,
    ) -> None:
        self._lease = lease
        self._lifespan = lifespan
        self._store = lease.store
        self._clock = lease.store.clock
        self._tasks = frozenset(tasks)
        self._queues = settings.queues
        self._allowance = allowance
        self._batch_sizes = {name: x.batching.size for name, x in tasks.items() if x.batching}
        self.slots = Slots(settings.concurrency, local_caps(tasks, settings), tasks)
        """For others to read, as reports do. Only the scheduler changes it."""
        self.unfinished: set[int] = set()
        """The ids of jobs that the worker is done with, but could store no outcome for."""
        self.batch = 0
        """How many jobs the last claim took."""
        self._wakeup = Wakeup()
        self._claiming = True
        self._interrupted = False
        self._failures = 0
        self._preemption: Preemption | None = None
        if any(task.policy.preemptible for task in tasks.values()):
            from actors.worker import preemption  # Late, since few workers need it.

            self._preemption = preemption.Preemption(lease, self.slots, tasks)
        self._lending = Lending(lease, self.slots)
        self._watch = Watch(settings.lease)

        # What one claim leaves to the next.
        aliases = {name: task.name for name, task in tasks.items() if name != task.name}
        self._outlook = Outlook(Policies(aliases=aliases, batch_sizes=self._batch_sizes))
        self._has_news = True
        self._claim_at = -math.inf  # At once. In the future while no job is thought to be ready.
        self._waits_for_locks = True
        self._most_at_once = _MOST_AT_ONCE
        self._without_payload: deque[Claim] = deque()  # Claimed, but too large to come along.

        # Jobs to stop may still be on their way from the store, so this is kept for them too.
        self._cancelled: frozenset[AttemptId] = frozenset()

    @enable_ki_protection
    async def run(
        self,
        *,
        notices: trio.MemoryReceiveChannel[Notice],
        allowances: trio.MemoryReceiveChannel[Allowance],
        batches: trio.MemoryReceiveChannel[list[Outcome]],
        finished: trio.MemoryReceiveChannel[Finished],
        answers: trio.MemorySendChannel[bool],
        commands: trio.MemorySendChannel[Command],
        holds: trio.MemorySendChannel[Holds],
    ) -> None:
        """Runs until it has been told to stop, and every job in hand is done with."""
        self._answers, self._commands, self._holds = answers, commands, holds
        async with trio.open_nursery() as until_closed:
            until_closed.start_soon(self._hear_allowances, allowances)
            until_closed.start_soon(self._hear_finished, finished)
            with answers, commands, holds, self._store.wakeups.listen(Topic.READY, self._wakeup):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._hear_notices, notices)
                    await self._keep_slots_busy(batches)
                    nursery.cancel_scope.cancel()

    # The loop

    async def _keep_slots_busy(self, batches: trio.MemoryReceiveChannel[list[Outcome]]) -> None:
        while self._claiming or self.slots.claims:
            try:
                outcomes = await self._wait_for_work(batches)
                if outcomes or self._is_time_to_claim():
                    await self._finish_and_claim(outcomes)
                    if self.batch and self._is_time_to_claim():
                        # Jobs that end at once share the next claim, or the slots stay split.
                        await _let_jobs_start()
                        await _let_jobs_start()
                if self._without_payload:
                    await self._load_some_payloads()
                if not self._interrupted and self._clock.now() >= self._lending.try_at:
                    await self._claim_on_loan()
                if self._preemption and self._clock.now() >= self._preempt_at():
                    await self._preempt(self._preemption)
                self._failures = 0
            except StoreError as error:
                await self._back_off(error)

    async def _wait_for_work(
        self, batches: trio.MemoryReceiveChannel[list[Outcome]]
    ) -> list[Outcome]:
        """A batch of outcomes, or none if the wait ended for another reason."""
        self._take_news()
        try:
            return batches.receive_nowait()
        except trio.WouldBlock:
            pass
        can_claim = self._may_claim and self.slots.free(()) > 0
        due = min(
            self._claim_at if can_claim else math.inf,
            math.inf if self._interrupted else self._lending.try_at,
            self._preempt_at(),
        )
        if self._without_payload or (wait := due - self._clock.now()) <= 0:
            return []

        # On SQLite, leave a claim to follow this client's next commit. Should that one store jobs,
        # they are claimed in the same transaction, which saves a sync.
        request = self._request([]) if can_claim else None
        follower = request and self._lease.request(
            finish_and_claim, [], request, author=self._wakeup
        )
        if follower and not self._store.follow_next_commit(follower):
            follower = None
        outcomes: list[Outcome] = []
        with self._wakeup.interrupting(trio.current_time() + wait):
            outcomes = await batches.receive()
        if request and follower:
            await self._take_result_of_follower(follower, request)
        self._take_news()
        return outcomes

    async def _take_result_of_follower(self, follower: Request, request: ClaimRequest) -> None:
        try:
            claimed = await self._store.stop_following(follower)
        except StoreError as error:
            claimed = Claimed(reply_lost=True) if error.in_doubt else None
        if claimed:
            await self._take_result(claimed, request, self._clock.now())

    def _take_news(self) -> None:
        """If jobs may have become ready, claim at once."""
        if self._wakeup.take_news():
            self._claim_at, self._has_news = -math.inf, True
            self._lending.try_soon()
            if self._preemption:
                self._preemption.look_soon()

    @property
    def _may_claim(self) -> bool:
        return self._claiming and self._lease.is_kept

    def _is_time_to_claim(self) -> bool:
        is_due = self._may_claim and self._clock.now() >= self._claim_at
        return is_due and not self._without_payload and self.slots.free(()) > 0

    async def _back_off(self, error: StoreError) -> None:
        self._failures += 1
        self._claim_at, self._has_news = -math.inf, True
        # A frozen worker may hold a limit's lock. That must not stop other tasks.
        self._waits_for_locks = not isinstance(error, Contended)
        if self._claiming or self._without_payload or isinstance(error, StoreLost):
            await self._lease.back_off(error, self._failures)

    # Claiming

    async def _finish_and_claim(self, outcomes: list[Outcome]) -> None:
        """Store the finalizer's batch, if there is one, and fill the free slots, in one commit."""
        finishing = [outcome.claim for outcome in outcomes]
        if snoozed := [each.claim for each in outcomes if each.ending is Ending.SNOOZED]:
            self._outlook.snoozes.note_snoozed(snoozed)
        request, sent_at = self._request(outcomes, finishing), self._clock.now()
        claimed: Claimed | None
        try:
            if self._preemption and (heirs := self._preemption.heirs(finishing, request.slots)):
                claimed = await self._lease.call(
                    finish_and_hand_over, outcomes, request, set(heirs.values())
                )
                self._preemption.forget(heirs)
            else:
                claimed = await self._lease.call(
                    finish_and_claim, outcomes, request, author=self._wakeup
                )
        except StoreError as error:
            if outcomes:
                self._answers.send_nowait(False)  # The finalizer keeps them, and tries by itself.
            if error.in_doubt:
                await self._undo_claim(request)
            raise
        if not outcomes:
            if claimed:
                await self._take_result(claimed, request, sent_at)
            return

        self._free_slots_of(finishing)
        try:
            if claimed:
                await self._take_result(claimed, request, sent_at)
                if claimed.locked_out:  # Only a claim with no outcomes may wait for the lock.
                    self._claim_at = -math.inf
                if claimed.claims:
                    await _let_jobs_start()
            elif not request.slots:  # Nothing has looked for jobs that the outcomes made ready.
                self._claim_at, self._has_news = -math.inf, True
        finally:
            self._answers.send_nowait(True)  # Stored. The finalizer now sends its next batch.

    def _request(
        self, outcomes: Sequence[Outcome], finishing: Sequence[Claim] = ()
    ) -> ClaimRequest:
        now, lowest = self._clock.now(), self._allowance.min_priority
        may_claim = self._may_claim and not self._without_payload
        most = min(self._most_at_once, self._lifespan.jobs_left() if self._lifespan else MAX_COUNT)
        running = self.slots.claims.difference(finishing)
        return ClaimRequest(
            token=self._lease.next_token(),
            slots=min(self.slots.free(finishing), most) if may_claim else 0,
            tasks=self._tasks,
            queues=self._queues,
            outlook=self._outlook,
            now=now,
            has_news=self._has_news,
            expects_jobs=now >= self._claim_at or any(map(self._may_lift_a_hold, outcomes)),
            local_capacity=self.slots.local_capacity(finishing),
            held=self._allowance.held,
            max_rank=MAX_COUNT if lowest is None else -lowest,
            trials=self._watch.trials(running, now),
            waits_for_locks=self._waits_for_locks,
            running=running,
        )

    def _may_lift_a_hold(self, outcome: Outcome) -> bool:
        """Whether its end may let a held job start, by making room or by closing a breaker."""
        claim = outcome.claim
        for_limits = claim.origin.capped or claim.origin.probe or outcome.costs or self._watch
        return bool(for_limits) or self.slots.is_limited_here(claim)

    async def _take_result(self, claimed: Claimed, request: ClaimRequest, sent_at: float) -> None:
        """Adopt what a committed claim has learnt, and start its jobs."""
        now = self._clock.now()
        conclude(request, claimed, now - sent_at)
        self._outlook, self.batch = claimed.outlook or self._outlook, len(claimed.claims)
        self._waits_for_locks |= not claimed.locked_out
        is_short = len(claimed.claims) < request.slots
        self._claim_at, self._has_news = -math.inf, is_short or not claimed.outlook
        # Without the news it may have missed jobs, so it tries again at once. With it, it waits.
        if is_short and claimed.has_heard_news and not (claimed.reply_lost or claimed.has_more):
            busy = claimed.contended or claimed.locked_out
            poll = CONTENDED_SECONDS if busy else _POLL_SECONDS
            # A hold that ran out during the claim is not worth a message from the rate limiter.
            is_over = any(sent_at + max(x, SHORTEST_HOLD) < now for x in claimed.holds.values())
            self._claim_at = now + (0.0 if is_over else self._clock.poll_interval(poll))
        if claimed.outlook and (self._watch or claimed.on_trial or claimed.is_waiting_to_be_alone):
            self._claim_at = min(self._claim_at, self._watch.note(claimed, now))
        await self._start(claimed, request, sent_at)

    async def _start(self, claimed: Claimed, request: ClaimRequest, sent_at: float) -> None:
        """Give the claimed jobs slots and dispatch them, and tell the rate limiter of holds."""
        if claimed.reply_lost:
            await self._undo_claim(request)
        elif claims := claimed.claims:
            self.slots.add(claims)
            if self._lifespan:
                self._lifespan.count(claims)
            if self._preemption:
                self._preemption.look_soon()
            # The next claim takes as many jobs as fit in a batch, if they are like these.
            payload_bytes = sum([claim.size for claim in claims])
            fitting = BATCH_BYTES * len(claims) // (payload_bytes or 1)
            self._most_at_once = max(1, min(fitting, _MOST_AT_ONCE))
            # Below this, no payload can have been too large to come with its claim.
            if payload_bytes > BATCH_BYTES // request.slots or self._batch_sizes:
                self._without_payload += [each for each in claims if each.arguments is None]
                claims = [each for each in claims if each.arguments is not None]
            await self._dispatch(claims)
        if claimed.holds:
            await self._holds.send(Holds(claimed.holds, sent_at))

    async def _undo_claim(self, request: ClaimRequest) -> None:
        """Hand back whatever a claim took, when there is no telling which jobs those are."""
        if request.slots:
            with contextlib.suppress(StoreAway, Contended):  # A worker that is leaving gives up.
                await self._lease.retry(rescue.undo_claim, request.token)

    async def _load_some_payloads(self) -> None:
        """Large payloads come a batch at a time, and outcomes are stored in between."""
        waiting = self._without_payload
        count = count_fitting((claim.size for claim in waiting), BATCH_BYTES)
        claims = loaded = [waiting[n] for n in range(count)]
        if not self._interrupted:
            loaded = await self._lease.call(load_payloads, claims, write=False)
        for old, new in zip(claims, loaded, strict=True):
            self.slots.substitute(old, new)
            waiting.popleft()
        await self._dispatch(loaded)

    async def _dispatch(self, claims: list[Claim]) -> None:
        any_to_stop = self._cancelled or self._interrupted
        stopped = list(filter(self._is_to_stop, claims)) if any_to_stop else []
        if stopped:
            claims = [claim for claim in claims if not self._is_to_stop(claim)]
        # These go first. A `Stop` for one of them that overtook its `Start` would be ignored.
        if claims:
            await send_promptly(self._commands, messages.Start(claims))
        if stopped:
            await self._commands.send(messages.Start(stopped, stopped=True))

    def _is_to_stop(self, claim: Claim) -> bool:
        token = claim.origin.token
        if self._interrupted:
            return True
        # A batch goes on for as long as any of its jobs is wanted.
        return (claim.id, token) in self._cancelled and all(
            (each.id, token) in self._cancelled for each in claim.origin.others
        )

    def _free_slots_of(self, claims: Sequence[Claim]) -> None:
        had_loans = self.slots.in_use < len(self.slots.claims)
        self.slots.remove(claims)
        if self._preemption:
            self._preemption.look_soon()
        if had_loans:
            self._lending.try_now()
        else:
            self._lending.try_soon()

    # Making room: by preempting a job, or by lending the slot of one that waits

    def _preempt_at(self) -> float:
        if self._preemption and self._may_claim and not self._without_payload:
            return self._preemption.look_at
        return math.inf

    async def _preempt(self, preemption: "Preemption") -> None:
        if (victims := await preemption.find_victims(self._request([]))) and self._claiming:
            await self._commands.send(messages.Stop(victims))

    async def _claim_on_loan(self) -> None:
        request, sent_at = self._lending.prepare(self._request([])), self._clock.now()
        if not request.slots:
            return
        try:
            claimed = await self._lending.claim(request)
        except StoreError as error:
            if error.in_doubt:
                await self._undo_claim(request)
            raise
        await self._start(claimed, request, sent_at)
        if not claimed.claims:
            await self._lending.break_deadlocks(request)

    # Messages

    @enable_ki_protection
    async def _hear_notices(self, notices: trio.MemoryReceiveChannel[Notice]) -> None:
        async for notice in notices:
            match notice:
                case messages.StopClaiming():
                    self._claiming = False
                case messages.Interrupt():
                    self._claiming, self._interrupted = False, True
                    await self._commands.send(notice)
                case messages.Cancelled(attempts):
                    self._cancelled = attempts
                    await self._stop_attempts()
                case messages.Superseded(claims):
                    await self._commands.send(messages.Stop(claims))
                case messages.LeftBehind(claim):
                    self.slots.leave_behind(claim)
                case messages.Awaiting():
                    self.slots.begin_wait(notice)
                    self._lending.try_now()
                case messages.DoneAwaiting(wait):
                    self.slots.end_wait(wait)
            self._wakeup.wake()

    async def _stop_attempts(self) -> None:
        if claims := [claim for claim in self.slots.claims if self._is_to_stop(claim)]:
            await self._commands.send(messages.Stop(claims))

    @enable_ki_protection
    async def _hear_allowances(self, allowances: trio.MemoryReceiveChannel[Allowance]) -> None:
        with allowances:
            async for allowance in allowances:
                self._allowance = allowance
                if allowance.widened:
                    self._wakeup.notify()

    @enable_ki_protection
    async def _hear_finished(self, finished: trio.MemoryReceiveChannel[Finished]) -> None:
        with finished:
            async for claims, stored in finished:
                self._free_slots_of(claims)
                if not stored:
                    self.unfinished.update(each.id for claim in claims for each in claim.jobs())
                self._wakeup.notify()
