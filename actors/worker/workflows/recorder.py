"""A worker's way to the store for its runs, wherever their handlers are."""

import contextlib
import contextvars
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

import trio

from actors.client.links.hub import Hub
from actors.model.errors import Contended, StoreAway, StoreLost
from actors.model.steps import StepKey
from actors.model.work import BATCH_BYTES
from actors.store.sql.operation import count_fitting
from actors.store.store import CLOSED, Store
from actors.store.wakeups import Topic, Wakeup
from actors.store.workflows import requests
from actors.store.workflows.requests import Answer, Request
from actors.store.workflows.waits import Over
from actors.worker.attempts.state import AttemptState, WorkerContext
from actors.worker.messages import Awaiting, DoneAwaiting

OnAnswer = Callable[[Answer | Exception | None], None]

_POLL_SECONDS = 1.0
_FIRST_PACE, _SLOWEST_PACE = 0.001, 0.1


class _Asked(NamedTuple):
    attempt: AttemptState
    request: Request
    on_answer: OnAnswer


class Recorder:
    """The requests that gather during one commit share the next. None needs a task of its own."""

    def __init__(self, store: Store, token: trio.lowlevel.TrioToken) -> None:
        self._store = store
        self._token = token
        self._queue: deque[_Asked] = deque()
        self._is_serving = False

    def send(self, attempt: AttemptState, request: Request, on_answer: OnAnswer) -> None:
        """For any thread. `on_answer` is called in trio's."""
        if request.changes.is_progress:
            changes = attempt.note_progress(request.changes)
            request = request if changes is request.changes else request._replace(changes=changes)
        if attempt.outbox:
            request = request._replace(report=attempt.outbox.report_with_steps(request.changes))
        self._queue.append(_Asked(attempt, request, on_answer))
        if self._is_serving:
            return
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token:
            self._start_serving()
            return
        try:
            self._token.run_sync_soon(self._start_serving, idempotent=True)
        except trio.RunFinishedError:
            on_answer(StoreLost(CLOSED))

    def _start_serving(self) -> None:
        if not self._is_serving:
            self._is_serving = True
            with contextlib.suppress(RuntimeError):  # The trio run is ending.
                trio.lowlevel.spawn_system_task(self._serve, context=contextvars.Context())

    async def _serve(self) -> None:
        queue = self._queue
        while self._is_serving:
            asked = [queue.popleft() for _ in range(len(queue))]
            sizes = [each.request.size() for each in asked]
            while count := count_fitting(sizes, BATCH_BYTES):
                await self._answer(asked[:count], sum(sizes[:count]))
                del asked[:count], sizes[:count]
            await trio.lowlevel.checkpoint()  # The handlers that were answered ask again.
            self._is_serving = False  # First, so that no request is left behind unnoticed.
            self._is_serving = bool(queue)

    async def _answer(self, asked: list[_Asked], size: int) -> None:
        answers: list[Answer | Exception | None]
        try:
            batch = [each.request for each in asked]
            answers = list(await self._store.write_joined(requests.advance, batch, size))
        except (StoreAway, Contended) as error:
            # An outage costs no attempt: a run outlasts it, as the worker does.
            self._queue += [each for each in asked if not each.attempt.is_ending]
            asked = [each for each in asked if each.attempt.is_ending]
            answers = [error] * len(asked)
        except Exception as error:
            answers = [error]
            if len(asked) > 1:  # It may be the fault of just one.
                for each in asked:
                    await self._answer([each], each.request.size())
                return
        for each, answer in zip(asked, answers, strict=True):
            if each.request.report and each.attempt.outbox and isinstance(answer, Answer):
                each.attempt.outbox.forget(each.request.report)
            each.on_answer(answer)


_recorders: weakref.WeakKeyDictionary[WorkerContext, Recorder] = weakref.WeakKeyDictionary()


def send(attempt: AttemptState, request: Request, on_answer: OnAnswer) -> None:
    """For any thread or child process."""
    context = attempt.context
    if context.is_in_child:
        context.start_call(functools.partial(_ask_in_worker, attempt, request), on_answer)
    else:
        if not (recorder := _recorders.get(context)):
            recorder = _recorders.setdefault(context, Recorder(context.store, context.token))
        recorder.send(attempt, request, on_answer)


async def _ask_in_worker(attempt: AttemptState, request: Request, hub: Hub) -> Answer | None:
    answered, answers = trio.Event(), list[Answer | Exception | None]()

    def on_answer(answer: Answer | Exception | None) -> None:
        answers.append(answer)
        answered.set()

    send(attempt, request, on_answer)
    await answered.wait()
    if isinstance(answers[0], Exception):
        raise answers[0]
    return answers[0]


class Watch(NamedTuple):
    """The open waits of a run that stays in memory."""

    keys: Collection[StepKey]
    topics: Collection[Topic]
    due_at: float
    first_child: int | None
    patience: float
    """How long it stays, if it does so only to save a replay."""


async def watch(attempt: AttemptState, wanted: Watch, hub: Hub) -> list[Over]:
    """Wait until any is over, and lend the slot meanwhile. Empty if the run is to give up."""
    store, job_id, wakeup = hub.store, attempt.claim.id, Wakeup()
    clock, tell_scheduler, loan = store.clock, attempt.context.tell_scheduler, None
    pace, give_up = _FIRST_PACE, trio.move_on_after(wanted.patience)

    def on_deadlock(cause: str) -> None:
        if wanted.patience < math.inf:  # Otherwise its other branches may yet let it suspend.
            give_up.cancel()

    with give_up, contextlib.ExitStack() as stack:
        for topic in wanted.topics:
            stack.enter_context(store.wakeups.listen(topic, wakeup))
        stack.callback(lambda: loan and tell_scheduler(DoneAwaiting(loan)))
        while True:
            try:
                seen = await store.read(requests.watch, job_id, wanted.keys, wanted.first_child)
            except (StoreAway, Contended):
                continue
            if seen.over:
                return seen.over
            if seen.child_id != (loan and loan.job_id):
                if loan:
                    tell_scheduler(DoneAwaiting(loan))
                if loan := seen.child_id and Awaiting(attempt.claim, seen.child_id, on_deadlock):
                    tell_scheduler(loan)
            seconds = min(wanted.due_at - seen.now, clock.poll_interval(_POLL_SECONDS))
            with clock.move_on_at(clock.now() + max(seconds, _FIRST_PACE)):
                await clock.pace(pace := min(2 * pace, _SLOWEST_PACE))
                await wakeup.wait()
    return []
