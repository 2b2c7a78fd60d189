"""The saga and the conversation."""

import runpy

import pytest
import trio

import actors
from actors.testing import open_test_client
from tests.support.examples import EXAMPLES
from tests.support.waiting import reaches

UNDONE = ["cancelled any car", "cancelled any hotel", "cancelled any flight"]


@pytest.mark.parametrize(
    ("city", "action", "state", "booked"),
    [
        ("Lisbon", "confirm", "completed", 3),
        ("Lisbon", "cancel", "cancelled", 3),
        ("Lisbon", "forget", "dead", 3),
        ("Venice", "forget", "dead", 2),
    ],
)
async def test_a_trip(autojump_clock, capsys, city, action, state, booked):
    example = runpy.run_path(str(EXAMPLES / "saga.py"), run_name="saga")
    tasks = [example["book_trip"], example["cancel_booking"]]
    async with open_test_client() as client, actors.open_worker(client, tasks):
        job = await client.enqueue(tasks[0].bind(city))
        await trio.sleep(2 * 86400 if action == "forget" else 60)
        await (job.signal("confirmed") if action == "confirm" else job.cancel())
        await reaches(job, state)
    lines = capsys.readouterr().out.splitlines()
    assert all(line.startswith("booked") for line in lines[:booked])
    assert lines[booked:] == ([] if state == "completed" else UNDONE)


async def test_a_conversation(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "conversation.py"), run_name="conversation")
    await example["main"](tmp_path / "chats.db")
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "you said 'four', after one two three",
        "job 1 ended, having heard: one two three four",
    ]
