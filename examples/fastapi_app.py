"""A FastAPI application that enqueues in its own transaction, and streams a job's progress.

    pip install fastapi uvicorn 'sqlalchemy[asyncio]'
    cd examples
    uvicorn fastapi_app:app                       # then open http://127.0.0.1:8000
    actors worker fastapi_app.py --db shop.db     # in a second terminal

DATABASE_URL may name PostgreSQL instead, as postgresql+psycopg://user@host/database.
"""

import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, StreamingResponse
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import actors

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db")
STOCK = 20
PAGE = """<!doctype html>
<button>Order 10 items</button> <progress value="0"></progress> <output></output>
<script>
  const [button, bar, output] = document.querySelectorAll("button, progress, output");
  button.onclick = async () => {
    const order = await (await fetch("/orders?items=10", {method: "POST"})).json();
    const events = new EventSource(`/jobs/${order.job}`);
    events.onmessage = (event) => {
      const job = JSON.parse(event.data);
      bar.value = job.progress ? job.progress.done / job.progress.total : 0;
      output.textContent = job.result ?? job.state;
      if (job.finished) events.close();
    };
  };
</script>"""


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    items: Mapped[int]


@actors.task(name="pack_order")
def pack_order(order_id: int, items: int) -> str:
    for packed in range(1, items + 1):
        time.sleep(0.2)
        actors.current_job().progress(packed, items)
    return f"order {order_id} is packed"


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    engine = create_async_engine(DATABASE_URL, pool_pre_ping=True)
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with actors.aio.open_client(DATABASE_URL.removeprefix("sqlite+aiosqlite:///")) as client:
        yield {"jobs": client, "sessions": async_sessionmaker(engine)}
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.get("/", response_class=HTMLResponse)
async def show_page() -> str:
    return PAGE


@app.post("/orders", status_code=202)
async def place_order(items: int, request: Request) -> dict[str, int]:
    async with request.state.sessions.begin() as session:
        session.add(order := Order(items=items))
        await session.flush()
        job = await request.state.jobs.enqueue(pack_order.bind(order.id, items), connection=session)
        if items > STOCK:
            raise HTTPException(409, "out of stock")  # The order and its job are both rolled back.
        return {"order": order.id, "job": job.id}


@app.get("/jobs/{id}")
async def follow_job(id: int, request: Request) -> StreamingResponse:
    try:
        job = request.state.jobs.job(id)
        await job.info()  # Once the stream has begun, it is too late for a 404.
    except (actors.JobNotFound, actors.ConfigError) as error:
        raise HTTPException(404, str(error)) from None
    events = (server_sent_event(info) async for info in job.watch())
    return StreamingResponse(events, media_type="text/event-stream")


def server_sent_event(info: actors.JobInfo) -> str:
    fields = {
        "state": info.state,
        "finished": info.state.finished,
        "progress": info.progress and asdict(info.progress),
        "result": info.result,
    }
    return f"data: {json.dumps(fields)}\n\n"
