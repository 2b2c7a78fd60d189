"""The chat agent of examples/, as a real server on loopback."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest

import actors
from tests.support.examples import EXAMPLES
from tests.support.streams import standing

ANSWER = (
    "Thank you for waiting. Order 7 was delivered on Monday. Order 8 was delivered on Monday. "
    "Order 7 is refunded. Is there anything else I can do? "
)


@contextmanager
def serving(listener, url, log):
    """The server, which gets SIGKILL at the end of the block. The socket outlives it."""
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "chat_agent:app"]
    command += ["--fd", str(listener.fileno()), "--no-access-log"]
    environment = os.environ | {"ACTORS_DB": url, "MODEL": ""}
    with (
        log.open("a") as output,
        subprocess.Popen(
            command, env=environment, stdout=output, pass_fds=[listener.fileno()]
        ) as p,
    ):
        try:
            yield
        finally:
            p.kill()


def read_on(http, job, items):
    """Yields each new item, as a browser that reconnects would get it."""
    headers = {"Last-Event-ID": str(items[-1].number)} if items else {}
    with http.stream("GET", f"/jobs/{job}/events", headers=headers) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                items.append(actors.StreamItem(**json.loads(line.removeprefix("data: "))))
                yield items[-1]


def text_of(items):
    events = standing(items)
    starts = [x["part"] if x["event_kind"] == "part_start" else x.get("delta", {}) for x in events]
    return "".join(part.get("content") or part.get("content_delta") or "" for part in starts)


# On PostgreSQL the job waits for the lease.
@pytest.mark.parametrize(
    "url", ["sqlite", pytest.param("postgres", marks=pytest.mark.long)], indirect=True
)
def test_a_kill_in_mid_answer_leaves_the_right_text_and_repeats_nothing(url, tmp_path):
    log, items = tmp_path / "log", []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=address, trust_env=False, timeout=90) as http:
            with serving(listener, url, log):
                message = {"text": "Refund order 7 and check order 8"}
                job = http.put("/messages/m1", json=message).json()["job"]
                for item in read_on(http, job, items):
                    if item.value["event_kind"] == "approval":
                        http.post(f"/jobs/{job}/approvals/7", params={"approved": True})
                    if "waiting." in text_of(items):
                        break
            assert ANSWER.startswith(text_of(items)) and text_of(items) != ANSWER

            with serving(listener, url, log):
                assert http.put("/messages/m1", json=message).json()["job"] == job
                list(read_on(http, job, items))
                assert http.get("/jobs/99/events").status_code == 404

    assert text_of(items) == ANSWER
    assert [item.number for item in items] == list(range(1, len(items) + 1))
    assert len([item for item in items if item.resets_from]) == 1
    assert Counter(log.read_text().splitlines()) == Counter(
        [
            *(f"the model has answered {count} results" for count in (0, 2, 3)),
            *("looked up order 7", "looked up order 8", "refunded order 7"),
        ]
    )


def test_its_own_tests_pass_under_pytest_asyncio(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-c", os.devnull]
    command += ["-p", "pytest_asyncio.plugin", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, EXAMPLES / "test_chat_agent.py"],
        cwd=tmp_path,
        env=os.environ | {"MODEL": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "5 passed" in done.stdout, done.stdout + done.stderr
