"""Release 0.1.0 and this code work on one database at once, as during a rolling deploy."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import actors
from tests.compat.release import released
from tests.support.long import long

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 14), reason="0.1.0 cannot run on 3.14")

MEMBER = Path(__file__).with_name("member.py")
OTHER = {"old": "new", "new": "old"}


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    released("actors").extractall(folder)
    return folder


def run_both(url, record, old_code, first):
    """What each member saw. The `first` of them creates the tables."""
    environments = {"old": os.environ | {"PYTHONPATH": str(old_code)}, "new": os.environ}
    members = {}
    with ExitStack() as stack:
        for name in (first, OTHER[first]):
            command = [sys.executable, MEMBER, url, record, name, OTHER[name]]
            members[name] = member = subprocess.Popen(
                command, env=environments[name], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            stack.enter_context(member)
            stack.callback(member.kill)
            assert member.stdout.readline() == b"ready\n"
        seen = {name: json.loads(member.stdout.readline()) for name, member in members.items()}
        for member in members.values():
            member.stdin.close()
        assert [member.wait() for member in members.values()] == [0, 0]
    return seen


@pytest.mark.parametrize("first", ["old", long("new")])
def test_each_release_runs_the_jobs_of_the_other_under_one_cap(url, tmp_path, old_code, first):
    record = tmp_path / "record"
    seen = run_both(url, record, old_code, first)

    code = {"old": str(old_code / "actors" / "__init__.py"), "new": actors.__file__}
    for name, other in OTHER.items():
        assert seen[name] == {
            "code": code[name],
            "signed": f"1 due 01 Jan, by {other}",
            "tree": [other, f"2 due 02 Jan, by {name}"],
            "errors": [["ValueError", f"by {other}", 1], ["ValueError", f"by {other}", 2]],
            "progress": "halfway",
            "unique": seen[other]["unique"],
            "workers": [["new", "shared"], ["old", "shared"]],
        }

    events = [line.split() for line in record.read_text().splitlines()]
    starts = [name for event, name in events if event == "start"]
    assert (len(starts), set(starts)) == (100, {"old", "new"})
    running = itertools.accumulate(1 if event == "start" else -1 for event, _ in events)
    assert max(running) == 3
