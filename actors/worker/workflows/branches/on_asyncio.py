"""Following asyncio tasks. asyncio cannot say which tasks and timers are a handler's.

So three methods of the loop are wrapped, to note those that are made in a handler's context. For
any other code they cost one look at a context variable.
"""

import asyncio
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from actors.model import self_contained
from actors.model.errors import Suspended
from actors.worker.attempts.failures import without
from actors.worker.workflows.branches.base import (
    AT_WORK,
    Blocked,
    Branch,
    Tasks,
    Timeout,
    Waits,
    frames_of,
    last_call_into,
    package_of,
)
from actors.worker.workflows.setbacks import Lineage
from actors.worker.workflows.tries import running_try

_JOINS = ("TaskGroup.__aexit__", "wait", "wait_for")
_LOOP_PACKAGES = ("asyncio", "anyio")


class Made:
    """What one call of a handler has started, outside its steps."""

    follower: "AsyncioTasks | None" = None

    def __init__(self, root: "asyncio.Task[Any]") -> None:
        self.root = root

    @functools.cached_property
    def spawner_of(self) -> "weakref.WeakKeyDictionary[asyncio.Task[Any], Any]":
        """Until there is a follower."""
        return weakref.WeakKeyDictionary()

    @functools.cached_property
    def timers(self) -> "weakref.WeakSet[_Timer]":
        """A handle that is cancelled lets go of its callback, which then leaves this set."""
        return weakref.WeakSet()

    @functools.cached_property
    def timers_of(self) -> "weakref.WeakKeyDictionary[asyncio.Task[Any], list[_TimerRef]]":
        """Newest first. Some may be over."""
        return weakref.WeakKeyDictionary()

    def pending_timers(self, owner: "asyncio.Task[Any]") -> "list[_TimerRef]":
        return [each for each in self.timers_of.get(owner, ()) if each() and not each.has_fired]


made_by_handler: contextvars.ContextVar[Made] = contextvars.ContextVar("actors made")


class _Timer:
    def __init__(self, callback: Callable[..., object], args: Any, made: Made, owner: Any) -> None:
        self.owner = owner
        self._callback, self._args, self._made = callback, args, made
        self._ref = _TimerRef(self)
        made.timers.add(self)
        if owner:
            made.timers_of[owner] = [self._ref, *made.pending_timers(owner)]

    def __call__(self, *_: Any) -> None:
        if self._ref.has_fired:  # Ahead of its time, for a replay.
            return
        self._ref.has_fired = True
        self._made.timers.discard(self)
        if self._made.follower:
            self._made.follower.note_timer_fired(self.owner)
        self._callback(*self._args)


class _TimerRef(weakref.ref[_Timer]):
    """What is known of a timer once the loop has let go of it."""

    has_fired = False

    def fire(self) -> None:
        if timer := self():
            timer()


def watch_loop(loop: Any) -> None:
    if "call_at" in vars(loop) and hasattr(loop.call_at, "notes_timers"):
        return
    create_task = loop.create_task

    def create_and_note(*args: Any, **kwargs: Any) -> Any:
        task = create_task(*args, **kwargs)
        if (made := made_by_handler.get(None)) and not running_try.get() and not task.done():
            if made.follower:
                made.follower.adopt(task, asyncio.current_task(loop))
            else:
                made.spawner_of[task] = asyncio.current_task(loop)
        return task

    def noting(schedule: Callable[..., Any]) -> Any:
        def schedule_and_note(when: float, callback: Any, *args: Any, **kwargs: Any) -> Any:
            made = made_by_handler.get(None)
            if made and not running_try.get() and not isinstance(callback, _Timer):
                callback = _Timer(callback, args, made, asyncio.current_task(loop))
            return schedule(when, callback, *args, **kwargs)

        schedule_and_note.notes_timers = True  # type: ignore[attr-defined]
        return schedule_and_note

    loop.create_task = create_and_note
    loop.call_at, loop.call_later = noting(loop.call_at), noting(loop.call_later)


class _AsyncioBranch(Branch):
    def has_told_parent(self) -> bool | None:
        task = self.task
        if task._log_traceback:  # Any public way to ask would itself count as reading the error.
            return False
        return True if task.done() and (task.cancelled() or task.exception()) else None


class AsyncioTasks(Tasks):
    _calm_turns = 6  # Each `gather` or `shield` between two tasks takes a turn.

    def __init__(
        self, root: Branch, on_calm: Callable[[], None], state: Sequence[object], made: Made
    ) -> None:
        super().__init__(root, on_calm, state)
        self._made = made
        self._loop = made.root.get_loop()
        self._outside = contextvars.Context()
        self._runnable: set[Branch] = set()
        self._watched: dict[Branch, Any] = {}  # The future that each waits for.
        self._timers_round: dict[Branch, list[_TimerRef]] = {}  # As of each one's last entry.
        self._is_unwinding = False
        made.follower = self
        for task, spawner in list(made.spawner_of.items()):
            self.adopt(task, spawner)

    def of_caller(self) -> Branch | None:
        if threading.get_ident() != self._thread or asyncio._get_running_loop() is not self._loop:
            return None
        task = asyncio.current_task()
        branch = self._members.get(task) or self.adopt(task, None)
        if not self.is_sole():
            self._wake(branch)
        self._timers_round[branch] = list(self._pending_timers(branch))
        return branch

    def _pending_timers(self, branch: Lineage | None) -> Iterator[_TimerRef]:
        while isinstance(branch, Branch) and self._made.timers:
            yield from self._made.pending_timers(branch.task)
            branch = branch.parent

    def timeouts_round(self, branch: Branch) -> list[Timeout]:
        return [
            Timeout(timer.has_fired, functools.partial(self._call_soon, timer.fire))
            for timer in self._timers_round.get(branch, ())
            if timer.has_fired or timer()
        ]

    def is_sole(self) -> bool:
        return len(self._members) == 1

    def at_work(self) -> set[str]:
        owners = (self._members.get(timer.owner) for timer in list(self._made.timers))
        return super().at_work() | {x.name for x in owners if x and not x.is_in_entry}

    def has_scopes(self) -> bool:
        return bool(self._made.timers)

    def note_parked(self, branch: Branch) -> None:
        if branch.task in self._members and not self.is_sole():
            self._wake(branch)

    def unwind(self) -> None:
        self._is_unwinding = True
        self.look_soon()

    def cancel_steps(self) -> bool:
        in_steps = [x.task for x in self._members.values() if x.is_in_step]
        for task in in_steps:
            task.cancel()
        return bool(in_steps)

    def close(self) -> None:
        super().close()
        self._made.follower = None
        if self._is_unwinding and threading.get_ident() == self._thread:
            self._cancel_all(but=self.root)

    def adopt(self, task: Any, spawner: Any) -> Branch:
        if task in self._members:  # It was started eagerly, and has asked for an entry.
            return self._members[task]
        parent = self._members.get(spawner, self.root)
        self._wake(parent)
        name = getattr(task.get_coro(), "__qualname__", "")
        branch = self._members[task] = _AsyncioBranch(name, parent, task)
        branch.inherit_from(parent)
        task.add_done_callback(self._note_done, context=self._outside)
        self._wake(branch)
        return branch

    def note_timer_fired(self, owner: Any) -> None:
        self.moved.add(self._members.get(owner, self.root).name)
        self.look_soon()

    def _note_done(self, task: Any) -> None:
        if (error := task._exception) and (self._is_unwinding or not without(error, Suspended)):
            task.exception()  # Or asyncio logs each `Suspended` that the handler has not awaited.
        if branch := self._members.get(task):
            self._wake(branch)

    def _wake(self, branch: Branch, _: object = None) -> None:
        if not self._is_closed and not branch.is_in_step:
            self._note_ran(branch)
            self._runnable.add(branch)

    def _call_soon(self, function: Callable[[], None]) -> None:
        is_inside = threading.get_ident() == self._thread
        call = self._loop.call_soon if is_inside else self._loop.call_soon_threadsafe
        call(function, context=self._outside)

    def _take_turn(self) -> None:
        runnable, self._runnable = self._runnable, set()
        for branch in runnable:
            future = branch.task._fut_waiter  # There is no public way to see what a task awaits.
            if future is None and not branch.task.done():
                self._wake(branch)
            elif future is not None and future is not self._watched.get(branch):
                self._watched[branch] = future
                self._wake_when_done(branch, future)
        super()._take_turn()
        if self._is_unwinding and not (self._is_looking or self._is_closed):
            self._cancel_all()

    def _wake_when_done(self, branch: Branch, future: Any) -> None:
        future.add_done_callback(functools.partial(self._wake, branch), context=self._outside)

    def _cancel_all(self, but: Branch | None = None) -> None:
        for branch in self._members.values():
            if branch is not but and branch.blocked and branch.blocked != AT_WORK:
                branch.task.cancel()

    def _frames(self, branch: Branch) -> Iterator[FrameType]:
        return frames_of(branch.task.get_coro())

    def _classify(self, branch: Branch) -> Blocked | None:
        if branch.task.done():
            self._watched.pop(branch, None)
            self._timers_round.pop(branch, None)
            return None
        future = branch.task._fut_waiter
        if not (call := last_call_into("asyncio", self._frames(branch))):
            if isinstance(future, asyncio.Task) or hasattr(future, "_children"):
                return self._joining(branch, [future])
            return Blocked(Waits.FOR_WORK, future)  # As for I/O, unless another branch has it.
        name, variables = call.f_code.co_qualname, call.f_locals
        if name in _JOINS:
            return self._joining(branch, variables.get("fs") or [variables.get("fut")])
        if name.endswith("_wait_for_one"):  # In `as_completed`.
            return Blocked(Waits.FOR_CHILDREN)
        target = variables.get("self")
        if isinstance(target, asyncio.Lock | asyncio.Semaphore):
            return Blocked(Waits.FOR_A_LOCK, target)
        if isinstance(target, asyncio.Event | asyncio.Condition | asyncio.Queue | asyncio.Barrier):
            return Blocked(Waits.FOR_NEWS, None if self._is_self_contained(branch) else target)
        return AT_WORK

    def _is_self_contained(self, branch: Branch) -> bool:
        """A task that does nothing but wait belongs to the code that waits for it."""
        packages = [x for x in map(package_of, self._frames(branch)) if x not in _LOOP_PACKAGES]
        if packages:
            return packages[-1] in self_contained.PACKAGES
        return isinstance(branch.parent, Branch) and self._is_self_contained(branch.parent)

    def _joining(self, branch: Branch, futures: Any) -> Blocked:
        to_check = [each for each in futures if asyncio.isfuture(each)]
        while to_check:
            future = to_check.pop()
            if gathered := getattr(future, "_children", None):
                to_check += gathered
            elif future not in self._members and not future.done():
                self._wake_when_done(branch, future)
                return AT_WORK
        return Blocked(Waits.FOR_CHILDREN)
