"""What a run needs to know of its branches, whatever they run on.

A run is *calm* when none of its branches can run. Each is then in an entry, or waits for another
branch, or is *at work*: in a plain sleep, in I/O, or in anything else that is not understood.
"""

import contextlib
import gc
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

from actors.worker.workflows.branches.sharing import find_private
from actors.worker.workflows.setbacks import Lineage

# A branch that can still run after this many turns of the loop is computing, which is work.
_MOST_TURNS = 200
_STEPS_OF_GENERATORS = ("async_generator_asend", "async_generator_athrow")


class Waits(Enum):
    FOR_CHILDREN = auto()
    FOR_A_LOCK = auto()  # Or a semaphore.
    FOR_NEWS = auto()  # An event, a queue or a channel.
    FOR_WORK = auto()


class Blocked(NamedTuple):
    waits: Waits
    on: object = None
    """What it waits on, if that may be the run's own, so that only another branch can end it."""


AT_WORK = Blocked(Waits.FOR_WORK)


class Timeout(NamedTuple):
    has_fired: bool
    fire: Callable[[], None]
    """Soon, and a calm follows. For any thread."""


class Branch(Lineage):
    is_in_entry = False
    is_in_step = False
    """Whether it runs a step's function, which is none of the run's business."""
    blocked: Blocked | None = None
    """As of the last calm."""

    def __init__(self, name: str, parent: "Branch | None", task: Any = None) -> None:
        super().__init__(parent)
        self.name = name
        """Its function's, which is the same on every run."""
        self.task = task
        self.own_names: frozenset[str] = frozenset([name, *(parent.own_names if parent else ())])
        """Its own, and its ancestors'."""


class Branches(ABC):
    def __init__(self, root: Branch, on_calm: Callable[[], None], state: Sequence[object]) -> None:
        self.root = root
        self.moved: set[str] = set()
        """Those that have gone on from their work since the last calm."""
        self.joined: list[Branch] = []
        """Those that have gone on from waiting for others since then."""
        self._on_calm = on_calm
        self._state = state
        self._is_closed = False

    @abstractmethod
    def of_caller(self) -> Branch | None:
        """None if the calling code is not in one that can be followed."""

    @abstractmethod
    def is_sole(self) -> bool:
        """Whether there is just one, so that all is calm whenever that is in an entry."""

    @abstractmethod
    def look_soon(self) -> None:
        """Have `on_calm` called at the next calm. For any thread."""

    @abstractmethod
    def at_work(self) -> set[str]:
        """The names of those that may ask for an entry with no outcome to prompt them."""

    @abstractmethod
    def has_scopes(self) -> bool:
        """Whether a timeout scope is open round any."""

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether each waits for an entry or for another of them. False if in doubt."""

    def timeouts_round(self, branch: Branch) -> list[Timeout]:
        """Those of the entry that it is in, innermost first."""
        return []

    def count(self) -> int:
        return 1

    def note_parked(self, branch: Branch) -> None:  # noqa: B027  Only asyncio needs telling.
        """It has come out of its step's function."""

    def unwind(self) -> None:  # noqa: B027  Mostly `Suspended` gets there by itself.
        """End those that wait for others, of a run that is suspending."""

    def cancel_steps(self) -> bool:
        """Of a handler that has ended. False if none can be cancelled."""
        return False

    def close(self) -> None:
        self._is_closed = True


class Tasks(Branches):
    """The tasks of an event loop. Only those that have run since the last calm are looked at."""

    _calm_turns: int
    """The turns without a runnable task after which none is on its way to being one."""

    def __init__(self, root: Branch, on_calm: Callable[[], None], state: Sequence[object]) -> None:
        super().__init__(root, on_calm, state)
        self._members: dict[Any, Branch] = {root.task: root}
        self._working: dict[str, int] = defaultdict(int)
        self._turns_run: dict[Branch, int] = defaultdict(int)
        self._quiet_turns = 0
        self._is_looking = False
        self._thread = threading.get_ident()

    @abstractmethod
    def _call_soon(self, function: Callable[[], None]) -> None:
        """In the loop's next turn. For any thread."""

    @abstractmethod
    def _classify(self, branch: Branch) -> Blocked | None:
        """None if it has ended."""

    @abstractmethod
    def _frames(self, branch: Branch) -> Iterator[FrameType]: ...

    def look_soon(self) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self._call_soon(self.look_soon)
        else:
            self._quiet_turns = 0
            self._keep_looking()

    def at_work(self) -> set[str]:
        if self.is_sole():
            return set() if self.root.is_in_entry else {self.root.name}
        return {name for name, count in self._working.items() if count}

    def is_idle(self) -> bool:
        if self.has_scopes():
            return False
        if self.is_sole():
            return self.root.is_in_entry
        blocked = {x: x.blocked or AT_WORK for x in self._members.values() if not x.is_in_entry}
        if AT_WORK in blocked.values():
            return False
        objects = {id(each.on) for each in blocked.values() if each.on is not None}
        holders = (
            (self._frames(x), blocked[x].on if x in blocked else None)
            for x in self._members.values()
        )
        return not objects or find_private(objects, holders, self._state) == objects

    def count(self) -> int:
        return len(self._members)

    def _note_ran(self, branch: Branch) -> None:
        if blocked := branch.blocked:
            branch.blocked = None
            if blocked.waits is Waits.FOR_WORK:
                self._working[branch.name] -= 1
                self.moved.add(branch.name)
            elif blocked.waits is not Waits.FOR_A_LOCK:
                branch.joins += 1
                self.joined.append(branch)
        self._turns_run[branch] += 1
        if self._turns_run[branch] <= _MOST_TURNS:
            self._quiet_turns = 0
        self._keep_looking()

    def _keep_looking(self) -> None:
        if not self._is_looking:
            self._is_looking = True
            self._call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns <= self._calm_turns and not self._is_closed:
            self._call_soon(self._take_turn)
            return
        self._is_looking = False
        ran, self._turns_run = self._turns_run, defaultdict(int)
        for branch, turns in ran.items():
            self._settle(branch, is_computing=turns > _MOST_TURNS)
        self._on_calm()

    def _settle(self, branch: Branch, *, is_computing: bool) -> None:
        if branch.is_in_entry or branch.blocked:
            return
        if (blocked := self._classify(branch)) is None:
            self._members.pop(branch.task, None)
            return
        branch.blocked = AT_WORK if is_computing else blocked
        self._working[branch.name] += branch.blocked.waits is Waits.FOR_WORK


def frames_of(coroutine: Any) -> Iterator[FrameType]:
    """Of a suspended coroutine and all that it awaits, outermost first."""
    while coroutine is not None:
        if isinstance(coroutine, CoroutineType):
            frame, coroutine = coroutine.cr_frame, coroutine.cr_await
        elif isinstance(coroutine, GeneratorType):
            frame, coroutine = coroutine.gi_frame, coroutine.gi_yieldfrom
        elif isinstance(coroutine, AsyncGeneratorType):
            frame, coroutine = coroutine.ag_frame, coroutine.ag_await
        elif type(coroutine).__name__ in _STEPS_OF_GENERATORS:  # They do not say whose they are.
            frame, coroutine = None, gc.get_referents(coroutine)[0]
        else:
            return
        if frame:
            yield frame


def package_of(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name.partition(".")[0]


def last_call_into(package: str, frames: Iterable[FrameType]) -> FrameType | None:
    """The frame by which other code has called this package, if that is where it now is."""
    entry = None
    for frame in frames:
        if package_of(frame) != package:
            entry = None
        elif entry is None:
            entry = frame
    return entry
