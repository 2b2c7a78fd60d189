"""Following a plain function's threads, by their frames.

Python does not say who started a thread. The handler's are those that have asked for an entry,
and those that the variables of one of them lead to, as a `Thread`, an executor or a future.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import NamedTuple

from actors.worker.workflows.branches.base import Branch, Branches
from actors.worker.workflows.branches.sharing import find_private, near

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05
# A thread in a C function cannot be told from one that waits for the GIL, but by its not moving.
_LOOKS_TO_BE_STILL, _LOOKS_TO_BE_COMPUTING = 3, 20
_PLUMBING = ("threading", "queue", "concurrent.futures._base", "concurrent.futures.thread")
_JOINS = {"Thread.join", "Future.result", "Future.exception", "wait", "as_completed"}
_LOCK_TYPE = type(threading.Lock())


class _Followed(Future[object]):
    """A future does not otherwise show whether anyone has looked at how it ended."""

    on_read: Callable[[], None]

    def __getattribute__(self, name: str) -> object:
        if name == "_exception":
            self.on_read()
        return super().__getattribute__(name)


class ThreadBranch(Branch):
    """`task` is its future, if it has one."""

    reader: Branch | None = None
    """The first to look at that."""

    def has_told_parent(self) -> bool | None:
        if self.reader:
            return self.reader is self.parent or self.reader.has_told_parent()
        if self.task and not self.task.done():
            return None
        return not self.task or vars(self.task)["_exception"] is None


class _Seen(NamedTuple):
    name: str
    frames: list[FrameType]
    """Outermost first."""
    is_in_entry: bool


class Threads(Branches):
    """`root.task` is the handler's thread, or None if the handler is not in one."""

    def __init__(self, root: Branch, on_calm: Callable[[], None], state: Sequence[object]) -> None:
        super().__init__(root, on_calm, state)
        self._askers: dict[int, tuple[FrameType, Branch]] = {}
        self._is_sole = root.task is not None
        self._news = threading.Event()
        self._looker: threading.Thread | None = None

    def of_caller(self) -> Branch:
        if (thread := threading.get_ident()) == self.root.task:
            return self.root
        self._is_sole = False
        # A pool's thread is another branch for each function that it is given.
        first = _own_frames(sys._getframe())[0]
        if thread not in self._askers or self._askers[thread][0] is not first:
            future = next(_futures_run_by(_all_frames(sys._getframe())), None)
            branch = ThreadBranch(first.f_code.co_qualname, self.root, future)
            self._askers[thread] = first, branch
            if type(future) is Future:
                vars(future)["on_read"] = functools.partial(self._note_read, branch)
                future.__class__ = _Followed
        return self._askers[thread][1]

    def _note_read(self, branch: ThreadBranch) -> None:
        if branch.reader or self._is_closed:
            return
        if (reader := self.of_caller()).task is not branch.task:  # Not one of its own callbacks.
            reader.inherit_from(branch)
            branch.reader = reader

    def is_sole(self) -> bool:
        return self._is_sole

    def look_soon(self) -> None:
        self._is_sole = False
        self._news.set()
        if not self._looker and not self._is_closed:
            self._looker = threading.Thread(target=self._look, name="actors-branches", daemon=True)
            self._looker.start()

    def at_work(self) -> set[str]:
        threads, _ = self._find()
        names = {x.name for x in threads if not (x.is_in_entry or _may_wait_for_another(x.frames))}
        if names and self._is_sole:
            self.look_soon()
        return names

    def has_scopes(self) -> bool:
        return False

    def is_idle(self) -> bool:
        threads, futures = self._find()
        is_idle = self.root.task is not None and self._all_wait(threads, futures)
        if not is_idle and self._is_sole:
            self.look_soon()
        return is_idle

    def close(self) -> None:
        super().close()
        self._news.set()

    def _look(self) -> None:
        pause, last, still, looks = _FIRST_PAUSE, None, 0, 0
        while not self._is_closed:
            if self._news.wait(pause):
                self._news.clear()
                pause, still, looks = _FIRST_PAUSE, 0, 0
            threads = [x for x in self._find()[0] if not x.is_in_entry]
            now = [(id(x.frames[-1]), x.frames[-1].f_lasti) for x in threads]
            has_moved = now != last or any(_has_been_woken(x.frames) for x in threads)
            last, still, looks = now, 0 if has_moved else still + 1, looks + 1
            if still >= _LOOKS_TO_BE_STILL or looks >= _LOOKS_TO_BE_COMPUTING:
                self._on_calm()
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _find(self) -> tuple[list[_Seen], set[Future[object]]]:
        """The handler's threads, and the futures that they know of."""
        tops = sys._current_frames()
        branches = {thread: branch for thread, (_, branch) in self._askers.copy().items()}
        branches[self.root.task] = self.root
        found: dict[int, _Seen] = {}
        futures: set[Future[object]] = set()
        to_visit: list[int | None] = list(branches)
        while to_visit:
            if (thread := to_visit.pop()) in found or thread not in tops:
                continue
            frames, branch = list(_frames_from(tops[thread])), branches.get(thread)
            name = self.root.name if branch is self.root else _name_of(tops[thread])
            found[thread] = _Seen(name, frames, bool(branch and branch.is_in_entry))
            for each in near(_variables(frames)) if not (branch and branch.is_in_step) else ():
                kind = type(each)  # `isinstance` would wake a lazy object.
                if issubclass(kind, ThreadPoolExecutor):
                    to_visit += [x.ident for x in list(each._threads)]  # type: ignore[attr-defined]
                elif issubclass(kind, threading.Thread):
                    to_visit.append(each.ident)  # type: ignore[attr-defined]
                elif issubclass(kind, Future):
                    futures.add(each)  # type: ignore[arg-type]
        return list(found.values()), futures

    def _all_wait(self, threads: list[_Seen], futures: set[Future[object]]) -> bool:
        semaphores: dict[int, object] = {}
        for number, (_, frames, is_in_entry) in enumerate(threads):
            if is_in_entry or _is_idle_in_pool(frames):
                continue
            calls = {x.f_code.co_qualname: x.f_locals for x in _trailing_plumbing(frames)}
            if _has_been_woken(frames) or any(
                x.get("timeout", -1) not in (None, -1) for x in calls.values()
            ):
                return False
            if "Semaphore.acquire" in calls:
                semaphores[number] = calls["Semaphore.acquire"]["self"]
            elif not _JOINS & calls.keys():
                return False
        ours = {future for each in threads for future in _futures_run_by(each.frames)}
        if any(x.running() if ours else not x.done() for x in futures - ours):
            return False
        wanted = set(map(id, semaphores.values()))
        holders = [(each.frames, semaphores.get(n)) for n, each in enumerate(threads)]
        return not wanted or find_private(wanted, holders, self._state) == wanted


def find_handlers_thread(is_handlers_frame: Callable[[FrameType], bool]) -> int | None:
    if any(map(is_handlers_frame, _all_frames(sys._getframe()))):
        return threading.get_ident()
    tops = sys._current_frames().items()
    return next((x for x, top in tops if any(map(is_handlers_frame, _all_frames(top)))), None)


def _all_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _frames_from(top: FrameType) -> Iterator[FrameType]:
    """Outermost first, less those of the worker's own thread under the handler."""
    frames = list(_all_frames(top))
    names = [frame.f_code.co_name for frame in frames]
    return reversed(frames[: names.index("call_with") + 1] if "call_with" in names else frames)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _own_frames(top: FrameType) -> list[FrameType]:
    return [frame for frame in _frames_from(top) if _module_of(frame) not in _PLUMBING]


def _name_of(top: FrameType) -> str:
    return next((frame.f_code.co_qualname for frame in _own_frames(top)), "")


def _variables(frames: list[FrameType]) -> Iterator[object]:
    for frame in frames:
        if not _module_of(frame).startswith("actors.worker."):
            yield from list((variables := frame.f_locals).values())
            if frame.f_code.co_name == "_worker" and "executor_reference" in variables:
                yield variables["executor_reference"]()


def _trailing_plumbing(frames: list[FrameType]) -> Iterator[FrameType]:
    for frame in reversed(frames):
        if _module_of(frame) not in _PLUMBING:
            return
        yield frame


def _futures_run_by(frames: Iterable[FrameType]) -> Iterator[Future[object]]:
    for frame in frames:
        if frame.f_code.co_qualname == "_WorkItem.run" and (item := frame.f_locals["self"]):
            yield item.future


def _is_idle_in_pool(frames: list[FrameType]) -> bool:
    top = frames[-1]
    is_between_items = top.f_code.co_name == "_worker" and _module_of(top) in _PLUMBING
    return (
        is_between_items and "work_item" not in top.f_locals and top.f_locals["work_queue"].empty()
    )


def _has_been_woken(frames: list[FrameType]) -> bool:
    """Whether it has only to get the GIL to go on from a wait."""
    for frame in _trailing_plumbing(frames):
        variables, name = frame.f_locals, frame.f_code.co_qualname
        if name == "Condition.wait":
            return variables.get("waiter") not in variables["self"]._waiters
        if name == "Thread.join":
            return variables["self"].ident not in sys._current_frames()
    return False


def _may_wait_for_another(frames: list[FrameType]) -> bool:
    """Waiting for such a thread to reach an entry could be waiting for ever."""
    top = frames[-1]
    if _module_of(top) in _PLUMBING:
        return not _has_been_woken(frames)
    named = [top.f_globals.get(name) for name in top.f_code.co_names]
    objects = near([*top.f_locals.values(), *named])
    return any(type(each) is _LOCK_TYPE and each.locked() for each in objects)
