"""The duty of a container's first process: collecting orphans that have ended.

When a process ends before its children, the kernel gives them to process 1. Each that ends then
stays a zombie, and holds a process id, until process 1 waits for it.
"""

import ctypes
import os
import sys

_PR_GET_CHILD_SUBREAPER = 37  # From <linux/prctl.h>.


def adopts_orphans() -> bool:
    """Whether this is process 1, or a subreaper, which stands in for it."""
    if sys.platform != "linux":
        return os.getpid() == 1
    subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(subreaper.value)


def next_ended_child() -> int | None:
    """The id of a child that has ended, if any has. Its exit code is left to be collected."""
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # There are no children at all.
        return None
    return ended.si_pid if ended else None
