"""A support agent in one FastAPI process: tools, an approval, a limit on tokens, and streaming.

    pip install '.[pydantic-ai]' fastapi uvicorn            # in a clone
    cd examples
    uvicorn chat_agent:app --timeout-graceful-shutdown 1    # then open http://127.0.0.1:8000

Ask it to "refund order 7 and check order 8". Kill the server in mid-answer and start it again: the
page carries on by itself. The model is a stand-in, unless MODEL names one, as in openai:gpt-5.
Without that flag, Ctrl-C would wait for every open stream, even one that awaits an approval.
"""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic_ai import Agent, ModelMessage, ToolReturnPart, UsageLimits, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

import actors
from actors.integrations.pydantic_ai import Durability

MOST_TOKENS = 2000  # For one answer.
SECONDS_PER_WORD = 0.06

tokens = actors.Limit("model-tokens", rate="20000/m")


async def stand_in(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator:
    """Looks up each order that the message names, refunds the first if asked, and reports."""
    parts = [part for message in messages for part in message.parts]
    question = next(str(part.content) for part in parts if isinstance(part, UserPromptPart))
    results = [part for part in parts if isinstance(part, ToolReturnPart)]
    orders = re.findall(r"\d+", question)
    if orders and not results:
        yield tool_calls("look_up", orders)
    elif orders and "refund" in question.lower() and results[-1].tool_name != "refund":
        yield tool_calls("refund", orders[:1])
    else:
        found = " ".join(str(part.content) for part in results) or "Which order is it about?"
        for word in f"Thank you for waiting. {found} Is there anything else I can do?".split():
            await asyncio.sleep(SECONDS_PER_WORD)
            yield word + " "
    print(f"the model has answered {len(results)} results", flush=True)


def tool_calls(tool: str, orders: list[str]) -> DeltaToolCalls:
    return {n: DeltaToolCall(tool, f'{{"order": {int(order)}}}') for n, order in enumerate(orders)}


model = os.environ.get("MODEL") or FunctionModel(stream_function=stand_in)
agent = Agent(model, name="support", capabilities=[Durability()])


@agent.tool_plain
async def look_up(order: int) -> str:
    """Find out where an order is."""
    print(f"looked up order {order}", flush=True)
    return f"Order {order} was delivered on Monday."


@agent.tool_plain
async def refund(order: int) -> str:
    """Refund an order. A person must approve that."""
    job = actors.aio.current_job()
    job.emit({"event_kind": "approval", "order": order})
    try:
        approved = await job.receive(f"approval-{order}", bool, timeout=timedelta(days=3))
    except TimeoutError:
        return f"Nobody answered about a refund of order {order}."
    if not approved:
        return f"The refund of order {order} was declined."
    print(f"refunded order {order}", flush=True)  # A real one takes `job.idempotency_key(...)`.
    return f"Order {order} is refunded."


@actors.task(name="answer", runs_in="asyncio", limits=[tokens])
async def answer(message: str) -> str:
    result = await agent.run(message, usage_limits=UsageLimits(total_tokens_limit=MOST_TOKENS))
    actors.current_job().report_cost(tokens, result.usage.total_tokens)
    return result.output


def open_client():
    return actors.aio.open_client(os.environ.get("ACTORS_DB", "chat.db"))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_client() as client, actors.aio.open_worker(client, [answer], grace=5):
        app.state.jobs = client
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(actors.JobNotFound)
@app.exception_handler(actors.ConfigError)
async def explain(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, LookupError) else 400)


@app.get("/")
async def show_page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@app.put("/messages/{message_id}")
async def post_message(message_id: str, text: Annotated[str, Body(embed=True)]) -> dict[str, int]:
    """The page makes up the id, so a message that it posts again is answered only once."""
    call = answer.bind(text).options(
        unique_key=message_id, unique_for=timedelta(days=1), cost={tokens: MOST_TOKENS}
    )
    return {"job": (await app.state.jobs.enqueue(call)).id}


@app.post("/jobs/{id}/approvals/{order}")
async def approve(id: int, order: int, approved: bool) -> bool:
    name = f"approval-{order}"
    return await app.state.jobs.job(id).signal(name, approved, unique_key=name)


@app.get("/jobs/{id}/events")
async def follow(id: int, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
    job = app.state.jobs.job(id)
    items = job.stream(after=last_event_id)
    await job.info()  # Once the stream has begun, it is too late for a 404.

    async def events() -> AsyncIterator[str]:
        yield "retry: 500\n\n"
        async for item in items:
            yield f"id: {item.number}\ndata: {json.dumps(asdict(item))}\n\n"
        yield f"event: end\ndata: {(await job.info()).state}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
