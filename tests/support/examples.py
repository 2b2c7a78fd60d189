"""Runs the programs in examples/ as a user would."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import trio

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(name, *arguments):
    return [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]


def run(name, *arguments, cwd, status=0):
    done = subprocess.run(command(name, *arguments), cwd=cwd, capture_output=True, timeout=120)
    assert done.returncode == status, done.stderr.decode(errors="replace")
    assert b"Traceback" not in done.stderr, done.stderr.decode(errors="replace")
    return done


@contextmanager
def started(name, *arguments, cwd):
    """The running program, which gets SIGKILL at the end of the block."""
    with subprocess.Popen(command(name, *arguments), cwd=cwd, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


async def wait_for_jobs(client, count, **filters):
    with trio.fail_after(90):
        while len(await client.find(limit=count, **filters)) < count:
            await trio.sleep(0.02)
