"""Following trio tasks. While a run has several, an instrument tells of each that is scheduled."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from types import FrameType

import trio
from trio.lowlevel import RunVar, Task, current_task

from actors.store.drivers.trio_private import (
    NURSERY_EXIT,
    is_cancelled,
    scopes_round,
    shared_by_ends,
)
from actors.worker.attempts.state import Boundary
from actors.worker.workflows.branches.base import (
    AT_WORK,
    Blocked,
    Branch,
    Tasks,
    Timeout,
    Waits,
    frames_of,
    last_call_into,
)
from actors.worker.workflows.tries import running_try

_LOCKS = (trio.Lock, trio.StrictFIFOLock, trio.Semaphore, trio.CapacityLimiter)
_CHANNELS = (trio.MemorySendChannel, trio.MemoryReceiveChannel)
_JOINS = (NURSERY_EXIT, "Nursery.start", "sleep_forever")


def find_root(boundary: Boundary) -> Task | None:
    """The task in which the calling code's handler began, unless it is outside that handler."""
    task = current_task()
    for scope in scopes_round(task):
        if scope is boundary.scope:
            return task
        if task.parent_nursery and scope is task.parent_nursery.cancel_scope:
            task = task.parent_nursery.parent_task
    return None


class _TrioBranch(Branch):
    def __init__(self, task: Task, parent: Branch) -> None:
        super().__init__(getattr(task.coro, "__qualname__", ""), parent, task)
        self._nursery, self._parents_task = task.parent_nursery, parent.task

    def has_told_parent(self) -> bool | None:
        return True if self._nursery not in self._parents_task.child_nurseries else None


class TrioTasks(Tasks):
    _calm_turns = 2  # A task that was scheduled before our turn may run after it.

    def __init__(
        self, root: Branch, on_calm: Callable[[], None], state: Sequence[object], boundary: Boundary
    ) -> None:
        super().__init__(root, on_calm, state)
        self._boundary = boundary
        self._token, self._follower = trio.lowlevel.current_trio_token(), _Follower.of_this_run()
        self._is_followed = False

    def of_caller(self) -> Branch | None:
        if threading.get_ident() != self._thread or not trio.lowlevel.in_trio_task():
            return None
        if not self.is_sole():
            self._follow()
        return self._members.get(current_task())

    def is_sole(self) -> bool:
        if self._is_followed or len(self.root.task.child_nurseries) == self._boundary.nurseries:
            return len(self._members) == 1
        return not any(self._children_of(self.root.task))

    def has_scopes(self) -> bool:
        for task in list(self._members):
            last = task.parent_nursery.cancel_scope if task is not self.root.task else None
            for scope in scopes_round(task):
                if scope is last or scope is self._boundary.scope:
                    break
                if scope.deadline < math.inf:
                    return True
        return False

    def timeouts_round(self, branch: Branch) -> list[Timeout]:
        if branch.task not in self._members:
            return []
        own = takewhile(lambda x: x is not self._boundary.scope, scopes_round(branch.task))
        return [
            Timeout(is_cancelled(scope), partial(self._call_soon, partial(self._fire, scope)))
            for scope in own
            if scope.deadline < math.inf
        ]

    def _fire(self, scope: trio.CancelScope) -> None:
        scope.cancel()
        self.look_soon()

    def close(self) -> None:
        super().close()
        if self._is_followed:
            self._follower.drop(self._members)

    def _children_of(self, task: Task) -> Iterator[Task]:
        earlier = self._boundary.nurseries if task is self.root.task else 0
        for nursery in task.child_nurseries[earlier:]:
            yield from (x for x in nursery.child_tasks if x.context.get(running_try) is None)

    def _follow(self) -> None:
        if self._is_followed or self._is_closed:
            return
        self._is_followed = True
        self._follower.add(self, self.root.task)
        self._note_ran(self.root)
        parents = [self.root]
        while parents:
            parent = parents.pop()
            parents += [self.adopt(task, parent.task) for task in self._children_of(parent.task)]

    def adopt(self, task: Task, spawner: Task | None) -> Branch:
        assert task.parent_nursery
        parent = self._members[task.parent_nursery.parent_task]
        branch = self._members[task] = _TrioBranch(task, parent)
        branch.inherit_from(self._members.get(spawner, parent))
        self._follower.add(self, task)
        self._note_ran(branch)
        return branch

    def note_spawned(self, task: Task, nursery: trio.Nursery) -> None:
        is_of_middleware = nursery in self.root.task.child_nurseries[: self._boundary.nurseries]
        if not is_of_middleware and task.context.get(running_try) is None:
            self.adopt(task, current_task() if trio.lowlevel.in_trio_task() else None)

    def note_scheduled(self, task: Task) -> None:
        if (branch := self._members.get(task)) and not branch.is_in_step:
            self._note_ran(branch)

    def _call_soon(self, function: Callable[[], None]) -> None:
        if threading.get_ident() == self._thread:
            self._follow()
            self._follower.call_soon(function)
        else:
            self._token.run_sync_soon(function)

    def _frames(self, branch: Branch) -> Iterator[FrameType]:
        for frame in frames_of(branch.task.coro):
            if frame.f_code.co_name == "_resume" and branch is self.root:  # See in_trio.py.
                yield from frames_of(frame.f_locals["run"])
            else:
                yield frame

    def _classify(self, branch: Branch) -> Blocked | None:
        if not (frames := list(self._frames(branch))):
            return None
        if not (call := last_call_into("trio", frames[:-1])):
            return AT_WORK
        if call.f_code.co_qualname in _JOINS:
            return self._unless_timed(branch, Blocked(Waits.FOR_CHILDREN))
        target = call.f_locals.get("self")
        if isinstance(target, _LOCKS):
            return self._unless_timed(branch, Blocked(Waits.FOR_A_LOCK, target))
        if isinstance(target, (trio.Event, trio.Condition, *_CHANNELS)):
            return self._unless_timed(branch, Blocked(Waits.FOR_NEWS, shared_by_ends(target)))
        return AT_WORK

    def _unless_timed(self, branch: Branch, blocked: Blocked) -> Blocked:
        """Under a scope of its own, a wait for other branches may end by itself."""
        if blocked.waits is Waits.FOR_CHILDREN and branch.task.child_nurseries:
            return blocked
        innermost = next(scopes_round(branch.task))
        is_timed = innermost.deadline < math.inf and innermost is not self._boundary.scope
        return AT_WORK if is_timed else blocked


class _Follower(trio.abc.Instrument):
    """One for a trio run. It is installed only while it has a task to follow."""

    _current: RunVar["_Follower | None"] = RunVar("actors follower", None)

    def __init__(self) -> None:
        self._run_of: dict[Task, TrioTasks] = {}
        self._soon: list[Callable[[], None]] = []
        self._is_turning = False

    @classmethod
    def of_this_run(cls) -> "_Follower":
        if (follower := cls._current.get()) is None:
            cls._current.set(follower := cls())
        return follower

    def add(self, run: TrioTasks, task: Task) -> None:
        if not self._run_of:
            trio.lowlevel.add_instrument(self)
        self._run_of[task] = run

    def drop(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._run_of.pop(task, None)
        if not self._run_of:
            with contextlib.suppress(KeyError, RuntimeError):  # Its trio run may have ended.
                trio.lowlevel.remove_instrument(self)

    def task_spawned(self, task: Task) -> None:
        if (nursery := task.parent_nursery) and (run := self._run_of.get(nursery.parent_task)):
            run.note_spawned(task, nursery)

    def task_scheduled(self, task: Task) -> None:
        if run := self._run_of.get(task):
            run.note_scheduled(task)

    def task_exited(self, task: Task) -> None:
        self._run_of.pop(task, None)

    def call_soon(self, function: Callable[[], None]) -> None:
        """`run_sync_soon` would make a system call each time."""
        self._soon.append(function)
        if not self._is_turning:
            self._is_turning = True
            trio.lowlevel.spawn_system_task(self._take_turns, context=contextvars.Context())

    async def _take_turns(self) -> None:
        while self._soon:
            functions, self._soon = self._soon, []
            for function in functions:
                function()
            await trio.lowlevel.cancel_shielded_checkpoint()
        self._is_turning = False
