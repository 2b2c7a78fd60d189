"""However and whenever the application sets up logging, each record is written once."""

import re
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.command import Shell

MODULE = """
import contextlib, io, logging, logging.config
import trio
import actors

OUT = {{"version": 1, "handlers": {{"out": {{"class": "logging.StreamHandler"}}}}}}
ROOT = OUT | {{"root": {{"handlers": ["out"], "level": "INFO"}}}}
INI = '''
[loggers]
keys = root
[handlers]
keys = out
[formatters]
keys =
[logger_root]
handlers = out
[handler_out]
class = StreamHandler
'''

def set_up(now):
    if now == {when!r}:
        {statement}

@actors.task(name="fail", retry=actors.Retry(attempts=1))
def fail() -> None:
    set_up("in a job")
    logging.warning("from the handler")
    raise ValueError("no such invoice")

@contextlib.asynccontextmanager
async def serve(url):
    set_up("in the function")
    async with actors.open_client(url) as client, actors.open_worker(client, [fail]) as worker:
        await client.enqueue(fail.bind())
        yield worker
        await client.wait_idle()

async def main():
    async with serve("own.db"):
        pass

set_up("on import")
if __name__ == "__main__":
    trio.run(main)
"""

DICT_CONFIG = "logging.config.dictConfig(ROOT)"
FILE_CONFIG = "logging.config.fileConfig(io.StringIO(INI))"
OWN_HANDLER = "logging.getLogger('actors').addHandler(logging.StreamHandler())"
DEAD = "dead: ValueError: no such invoice"


@pytest.fixture
def shell(tmp_path, sqlite_url):
    with closing(Shell(tmp_path, sqlite_url)) as opened:
        yield opened


def log_of(shell, when, statement, *flags):
    (shell.directory / "app.py").write_text(MODULE.format(when=when, statement=statement))
    worker = shell.start("worker", "app:serve", *flags)
    worker.expect(DEAD)
    assert worker.stop() == 0
    return worker.log


@pytest.mark.parametrize(
    ("when", "statement"),
    [
        ("on import", DICT_CONFIG),
        ("on import", FILE_CONFIG),
        ("on import", OWN_HANDLER),
        ("on import", "logging.config.dictConfig({'version': 1})"),
        ("on import", "logging.getLogger('actors').addHandler(logging.NullHandler())"),
        ("in the function", DICT_CONFIG),
        ("in the function", OWN_HANDLER),
        ("in a job", DICT_CONFIG),
        ("in a job", "logging.root.addHandler(logging.StreamHandler())"),
    ],
)
def test_each_record_is_written_once(shell, when, statement):
    log = log_of(shell, when, statement)
    records = ["is ready", "from the handler", DEAD, "stopped"]
    assert [log.count(record) for record in records] == [1] * 4, log


def test_basic_config_works_in_a_set_up_function(shell):
    log = log_of(shell, "in the function", "logging.basicConfig(format='mine: %(message)s')")
    before, stack, after = re.split(r"(?s)(Traceback.*?\nValueError: no such invoice\n)", log)
    assert all(line.startswith("mine: ") for line in (before + after).splitlines()), log
    assert "in fail" in stack


@pytest.mark.parametrize("flags", [[], ["--log-level", "info"]])
def test_the_application_s_level_holds_unless_the_flag_is_given(shell, flags):
    log = log_of(shell, "on import", "logging.getLogger('actors').setLevel('ERROR')", *flags)
    assert ("is ready" in log) == bool(flags)


@pytest.mark.parametrize(
    ("when", "statement"), [("on import", FILE_CONFIG), ("in a job", DICT_CONFIG)]
)
def test_a_worker_in_the_application_s_own_program_is_not_silenced(tmp_path, when, statement):
    (tmp_path / "app.py").write_text(MODULE.format(when=when, statement=statement))
    command = [sys.executable, "app.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stderr.count(DEAD) == 1, done.stderr
