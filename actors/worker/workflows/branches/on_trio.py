"""Following trio tasks. While a run has several, an instrument tells of each that is scheduled."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import trio
from trio.lowlevel import RunVar, Task, current_task

from actors.store.drivers.trio_private import NURSERY_EXIT, scopes_round, shared_by_ends
from actors.worker.attempts.state import Boundary
from actors.worker.workflows.branches.base import (
    AT_WORK,
    Blocked,
    Branch,
    Tasks,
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
        self._token, self._thread = trio.lowlevel.current_trio_token(), threading.get_ident()
        self._follower: _Follower | None = None

    def of_caller(self) -> Branch | None:
        if threading.get_ident() != self._thread or not trio.lowlevel.in_trio_task():
            return None
        if not self.is_sole():
            self._follow()
        return self._members.get(current_task())

    def is_sole(self) -> bool:
        if self._follower or len(self.root.task.child_nurseries) == self._boundary.nurseries:
            return len(self._members) == 1
        return not any(self._children_of(self.root.task))

    def look_soon(self) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.look_soon)
            return
        self._quiet_turns = 0
        self._follow()
        self._keep_looking()

    def has_scopes(self) -> bool:
        for task in list(self._members):
            last = task.parent_nursery.cancel_scope if task is not self.root.task else None
            for scope in scopes_round(task):
                if scope is last or scope is self._boundary.scope:
                    break
                if scope.deadline < math.inf:
                    return True
        return False

    def close(self) -> None:
        super().close()
        if self._follower:
            self._follower.drop(self)

    def _children_of(self, task: Task) -> Iterator[Task]:
        earlier = self._boundary.nurseries if task is self.root.task else 0
        for nursery in task.child_nurseries[earlier:]:
            yield from (x for x in nursery.child_tasks if x.context.get(running_try) is None)

    def _follow(self) -> None:
        if self._follower or self._is_closed:
            return
        self._follower = _Follower.of_this_run()
        self._follower.add(self, self.root.task)
        self._note_ran(self.root)
        parents = [self.root]
        while parents:
            parent = parents.pop()
            parents += [self.adopt(task, parent.task) for task in self._children_of(parent.task)]
        self._keep_looking()

    def adopt(self, task: Task, spawner: Task | None) -> Branch:
        assert task.parent_nursery and self._follower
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
            self._keep_looking()

    def _keep_looking(self) -> None:
        if not self._is_looking and self._follower:
            self._is_looking = True
            self._follower.look_at(self)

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
        self._tasks_of: dict[TrioTasks, list[Task]] = {}
        self._looking: list[TrioTasks] = []
        self._is_turning = False

    @classmethod
    def of_this_run(cls) -> "_Follower":
        if (follower := cls._current.get()) is None:
            cls._current.set(follower := cls())
        return follower

    def add(self, run: TrioTasks, task: Task) -> None:
        if not self._tasks_of:
            trio.lowlevel.add_instrument(self)
        self._run_of[task] = run
        self._tasks_of.setdefault(run, []).append(task)

    def drop(self, run: TrioTasks) -> None:
        for task in self._tasks_of.pop(run, ()):
            self._run_of.pop(task, None)
        if not self._tasks_of:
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

    def look_at(self, run: TrioTasks) -> None:
        self._looking.append(run)
        if not self._is_turning:
            self._is_turning = True
            trio.lowlevel.spawn_system_task(self._take_turns, context=contextvars.Context())

    async def _take_turns(self) -> None:
        while self._looking:
            runs, self._looking = self._looking, []
            for run in runs:
                run._take_turn()
            self._looking = list({*self._looking, *(run for run in runs if run._is_looking)})
            await trio.lowlevel.cancel_shielded_checkpoint()
        self._is_turning = False
