"""Which kind of branches the calling code's handler has."""

from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType

import trio

from actors.client.links.link import running_library
from actors.worker.attempts.state import AttemptState, Boundary
from actors.worker.workflows.branches import on_trio
from actors.worker.workflows.branches.base import Branch, Branches
from actors.worker.workflows.branches.in_threads import ThreadBranch, Threads, find_handlers_thread

_unfollowed: ContextVar[Branch] = ContextVar("actors branch")


def follow_caller(
    attempt: AttemptState, on_calm: Callable[[], None], current: Branches | None
) -> Branches:
    """`current` are kept, unless the caller leads to the handler's own task or thread."""
    root, library, state = Branch("handler", None), running_library(), attempt.context.state

    def is_handlers_frame(frame: FrameType) -> bool:
        return frame.f_code.co_name == "call_with" and frame.f_locals.get("self") is attempt

    found: Branches | None = None
    if (
        library == "trio"
        and not attempt.context.is_in_child
        and trio.lowlevel.current_trio_token() is attempt.context.token
    ):
        boundary = attempt.boundary or Boundary(attempt.scope)
        if boundary.scope and (task := on_trio.find_root(boundary)):
            root.task = task
            found = on_trio.TrioTasks(root, on_calm, state, boundary)
    elif library == "asyncio" and attempt.task.places[attempt.claim.phase] == "asyncio":
        from actors.worker.workflows.branches import on_asyncio

        if (made := on_asyncio.made_by_handler.get(None)) and not made.follower:
            root.task = made.root
            found = on_asyncio.AsyncioTasks(root, on_calm, state, made)
    elif thread := find_handlers_thread(is_handlers_frame):
        root.task = thread
        found = Threads(root, on_calm, state)
    if not found:  # The handler cannot be seen, so it is taken to be at work.
        return current or Threads(root, on_calm, state)
    if current:
        root.inherit_from(current.root)
        current.close()
    return found


def unfollowed(root: Branch) -> Branch:
    """For a thread of an async handler. It has its turns, but what it waits for is not known."""
    if not (branch := _unfollowed.get(None)) or branch.parent is not root:
        _unfollowed.set(branch := ThreadBranch("", root))
        branch.inherit_from(root)
    return branch
