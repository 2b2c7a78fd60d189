"""Send a batch of prompts to a model, as fast as its limits on requests and on tokens allow.

    pip install httpx
    python examples/model_calls.py [PROMPTS]

The model is a mock on loopback that this program starts. It answers 429 past either limit.
Short prompts run into the limit on requests, and long ones into the limit on tokens. Two workers
send both kinds with no 429, and use over 90% of whichever limit binds.

Nobody knows beforehand how long an answer will be. So a call's estimate is the most that it could
take, and `report_cost` gives the rest back for other calls to use.
"""

import argparse
import json
import random
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import trio

import actors

# A real service counts per minute. A shorter window makes for a shorter run.
WINDOW, MOST_REQUESTS, MOST_TOKENS = 4, 100, 40_000
LONGEST_ANSWER = 300  # Tokens. The mock takes each word for a token.

requests = actors.Limit("model-requests", rate=f"{MOST_REQUESTS}/{WINDOW}s")
tokens = actors.Limit("model-tokens", rate=f"{MOST_TOKENS}/{WINDOW}s")


@actors.task(name="complete", limits=[requests, tokens], timeout=30)
async def complete(prompt: str) -> str:
    job = actors.current_job()
    request = {"prompt": prompt, "max_tokens": LONGEST_ANSWER}
    response = await job.state(httpx.AsyncClient).post("/complete", json=request)
    if response.status_code == 429:  # Another program may be using the same account.
        raise actors.RetryAfter(response.headers.get("Retry-After"), pause=requests)
    answer = response.raise_for_status().json()
    job.report_cost(tokens, answer["tokens"])
    return str(answer["text"])


async def complete_all(client: actors.Client, prompts: list[str]) -> list[str]:
    jobs = await client.enqueue_many(
        complete.bind(prompt).options(cost={tokens: len(prompt.split()) + LONGEST_ANSWER})
        for prompt in prompts
    )
    return [await job.result() for job in jobs]


def make_prompts(count: int, words: int) -> list[str]:
    lengths = random.Random(count)
    return ["word " * lengths.randint(words // 2, words * 3 // 2) for _ in range(count)]


async def main(db: str, server: "Server", count: int) -> None:
    async with AsyncExitStack() as stack:
        http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False)
        await stack.enter_async_context(http)
        # The workers share their limits through the database alone, as on two machines.
        for _ in range(2):
            client = await stack.enter_async_context(actors.open_client(db))
            await stack.enter_async_context(actors.open_worker(client, [complete], state=[http]))

        for kind, words in (("short", 50), ("long", 400)):
            answers = await complete_all(client, make_prompts(count, words))
            of_requests, of_tokens = server.model.shares_used(last=count)
            print(
                f"{len(answers)} {kind} prompts: {server.model.refused} x 429; used "
                f"{of_requests:.0%} of the requests and {of_tokens:.0%} of the tokens allowed"
            )


# The rest is the mock.


class Model:
    """Refuses a request that would put any window past either limit."""

    SECONDS_PER_ANSWER = 0.1

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.lengths = random.Random(0)
        self.accepted: list[tuple[float, int]] = []  # When, and how many tokens.
        self.refused = 0

    def answer(self, prompt: str, max_tokens: int) -> tuple[int, dict[str, object]]:
        """The status and the body."""
        now, length = self.clock(), self.lengths.randint(1, max_tokens)
        cost = len(prompt.split()) + length
        recent = [each for at, each in self.accepted if at > now - WINDOW]
        if len(recent) + 1 > MOST_REQUESTS or sum(recent) + cost > MOST_TOKENS:
            self.refused += 1
            return 429, {}
        self.accepted.append((now, cost))
        return 200, {"text": "word " * length, "tokens": cost}

    def shares_used(self, last: int) -> tuple[float, float]:
        """Of the requests and of the tokens, over the time that the last so many requests took."""
        *earlier, (end, _) = self.accepted[-last:]
        windows = (end - earlier[0][0]) / WINDOW
        spent = sum(cost for _, cost in earlier)
        return len(earlier) / windows / MOST_REQUESTS, spent / windows / MOST_TOKENS


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Completion)
        self.model = Model(time.monotonic)
        self.lock = threading.Lock()


class Completion(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            status, body = self.server.model.answer(**request)
        time.sleep(Model.SECONDS_PER_ANSWER)
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prompts", nargs="?", type=int, default=250, help="of each kind")
    if (count := parser.parse_args().prompts) < 2:
        parser.error("a rate takes at least 2 prompts to measure")
    with tempfile.TemporaryDirectory() as directory, Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        trio.run(main, f"{directory}/model.db", server, count)
        server.shutdown()
