"""`actors stream`."""

import json
import uuid

from click.testing import CliRunner

import actors
from actors.cli import main

ID = uuid.UUID(int=7)


@actors.task
def talk() -> None:
    for value in ("x" * 2**22,) * 9 + ("\x1b[2J", {"id": ID}):
        actors.current_job().emit(value)


def test_it_prints_what_is_left_as_json_and_says_what_is_gone(sqlite_url):
    def run(*arguments):
        return CliRunner().invoke(main, ["stream", *arguments, "--db", sqlite_url])

    with (
        actors.blocking.open_client(sqlite_url) as client,
        actors.blocking.open_worker(client, [talk]),
    ):
        client.enqueue(talk.bind())
        followed = run("1", "--after", "9", "--follow").stdout
    assert list(map(json.loads, followed.splitlines())) == [
        {"number": 10, "value": "\x1b[2J", "step": None, "resets_from": None},
        {"number": 11, "value": {"id": str(ID)}, "step": None, "resets_from": None},
    ]
    for flags in (), ("--follow",):
        done = run("1", *flags)
        assert done.stdout.endswith(followed) and "items were dropped" in done.stderr
    assert run("2").exit_code == 4
