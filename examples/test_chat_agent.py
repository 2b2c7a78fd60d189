"""The chat agent's tests, on virtual time: `pytest examples/test_chat_agent.py`.

They need pytest-asyncio and httpx.
"""

import asyncio
from datetime import timedelta

import chat_agent
import httpx
import pytest
import pytest_asyncio

import actors.testing.aio

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def http(monkeypatch):
    monkeypatch.setattr(chat_agent, "open_client", actors.testing.aio.open_test_client)
    monkeypatch.setattr(chat_agent, "SECONDS_PER_WORD", 0)
    transport = httpx.ASGITransport(chat_agent.app)
    async with (
        chat_agent.lifespan(chat_agent.app),
        httpx.AsyncClient(transport=transport, base_url="http://chat") as client,
    ):
        yield client


@pytest.fixture
def jobs(http):
    return chat_agent.app.state.jobs


async def post(http, message_id, text):
    response = await http.put(f"/messages/{message_id}", json={"text": text})
    return chat_agent.app.state.jobs.job(response.json()["job"])


async def test_a_refund_is_approved_on_the_second_day(http, jobs):
    job = await post(http, "a", "Refund order 7")
    await jobs.advance(timedelta(days=2))
    assert (await job.info()).state == "waiting"
    await http.post(f"/jobs/{job.id}/approvals/7", params={"approved": True})
    assert "Order 7 is refunded." in await job.result()
    assert (await http.get(f"/jobs/{job.id}/events")).text.count('"approval"') == 1


async def test_an_approval_lapses_after_three_days(http):
    job = await post(http, "a", "Refund order 7")
    assert "Nobody answered" in await job.result()


async def test_a_message_that_is_posted_again_is_answered_once(http):
    job = await post(http, "a", "Where is order 7?")
    await job.result()
    assert (await post(http, "a", "Where is order 7?")).id == job.id


async def test_answers_wait_for_tokens(http, jobs):
    await jobs.set_limit(limit="model-tokens", rate="2000/h")
    first, second = await asyncio.gather(*(post(http, each, "Hello") for each in "ab"))
    await jobs.wait_idle()
    starts = [(await job.info()).started_at for job in (first, second)]
    assert max(starts) - min(starts) > timedelta(minutes=59)


async def test_the_task_alone_with_its_signal_given():
    call = chat_agent.answer.bind("Refund order 7")
    assert "declined" in await actors.testing.aio.run_job(call, signals=[("approval-7", False)])
