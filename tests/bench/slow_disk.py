"""Makes each sync take longer, in every process that is started from now on. It needs Linux."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

_SOURCE = """
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int fd) { usleep(DELAY); return syscall(SYS_fsync, fd); }
int fdatasync(int fd) { usleep(DELAY); return syscall(SYS_fdatasync, fd); }
"""


@contextlib.contextmanager
def slow_syncs(milliseconds):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)  # PostgreSQL may run as another user.
        library, delay = f"{directory}/slow_sync.so", f"-DDELAY={round(1000 * milliseconds)}"
        command = ["cc", "-shared", "-fPIC", delay, "-o", library, "-x", "c", "-"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        with mock.patch.dict(os.environ, LD_PRELOAD=library):
            yield
