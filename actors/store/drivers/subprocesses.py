"""Child processes that write to the store while busy threads keep their parent from the GIL."""

import contextlib
import pickle
import subprocess
import sys

from actors.store.drivers.forking import keep_from_children

_PROLOGUE = """
import pickle, sys
sys.path[:], argument = pickle.load(sys.stdin.buffer)
"""


def start_python(program: str, argument: str | bytes) -> subprocess.Popen[bytes]:
    """Run `program`, which finds `argument` under that name. Its input ends when we die.

    Raises `OSError` if it cannot be had, as where Python is embedded in another program.
    """
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROLOGUE + program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Signals are for its parent, whose end is its own.
    )
    assert process.stdin
    keep_from_children(process.stdin)
    try:
        # Not on the command line, where anyone could read a password.
        process.stdin.write(pickle.dumps((sys.path, argument)))
        process.stdin.flush()
    except OSError:
        end_process(process)
        raise
    return process


def end_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(OSError), process:
        pass
