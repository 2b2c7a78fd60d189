"""The example of model calls. Its figures are taken on virtual time, so any machine gets them."""

import json
import runpy
from types import SimpleNamespace

import httpx
import pytest
import trio

import actors
import actors.testing
from tests.support.examples import EXAMPLES, run

example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "model_calls.py")))


@pytest.mark.parametrize(("words", "binding"), [(50, 0), (400, 1)], ids=["requests", "tokens"])
async def test_the_calls_use_their_allowance_and_no_more(autojump_clock, words, binding):
    model = example.Model(trio.current_time)

    async def respond(request):
        status, body = model.answer(**json.loads(request.content))
        await trio.sleep(model.SECONDS_PER_ANSWER)
        return httpx.Response(status, json=body)

    http = httpx.AsyncClient(base_url="http://127.0.0.1", transport=httpx.MockTransport(respond))
    async with (
        actors.testing.open_test_client() as client,
        actors.open_worker(client, [example.complete], state=[http]),
        actors.open_worker(client, [example.complete], state=[http]),
    ):
        answers = await example.complete_all(client, example.make_prompts(150, words))
    assert len(answers) == len(model.accepted) == 150
    assert model.refused == 0
    assert model.shares_used(last=150)[binding] >= 0.9


@pytest.mark.parametrize(("words", "accepted"), [(0, 100), (999, 40)], ids=["requests", "tokens"])
def test_the_mock_refuses_what_passes_a_limit(words, accepted):
    model = example.Model(lambda: 0)
    statuses = [model.answer("word " * words, max_tokens=1)[0] for _ in range(accepted + 1)]
    assert statuses == [200] * accepted + [429]


def test_the_program_calls_its_own_server(tmp_path):
    short, long = run("model_calls", 5, cwd=tmp_path).stdout.decode().splitlines()
    assert short.startswith("5 short prompts: 0 x 429")
    assert long.startswith("5 long prompts: 0 x 429")
