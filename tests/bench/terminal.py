"""The dashboard, drawing into a pseudo-terminal as it would for a person."""

import contextlib
import os
import pty
import subprocess
import sys
import termios
import threading

from tests.bench.probe import check

FIRST_FRAME = 1000  # bytes: more than the escape codes that set a terminal up


@contextlib.contextmanager
def open_dashboard(url):
    """Enter once the first frame is drawn, so that its start-up is not timed."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    process = subprocess.Popen(
        [sys.executable, "-m", "actors", "dashboard", "--db", url],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm-256color"},
    )
    os.close(terminal)
    output, drawn = bytearray(), threading.Event()

    def read():
        with contextlib.suppress(OSError):  # how Linux reports that the other end has closed
            while data := os.read(screen, 1 << 16):
                output.extend(data)
                if len(output) > FIRST_FRAME:
                    drawn.set()
        drawn.set()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        drawn.wait()
        yield
        check(f"the dashboard's exit status, after {bytes(output[-500:])}", process.poll(), None)
    finally:
        process.kill()
        process.wait()
        reader.join()
        os.close(screen)
