"""A web application on trio that hands slow work to a job and reports its progress.

    pip install 'hypercorn[trio]' starlette
    python examples/web_app.py [--port 8000] [--db PATH]

    curl -X POST 'http://127.0.0.1:8000/primes?below=5000000'    # {"id": 1, "url": "/jobs/1"}
    curl http://127.0.0.1:8000/jobs/1                            # state, progress and result
    curl -X DELETE http://127.0.0.1:8000/jobs/1                  # cancel

The worker shares the server's process here. The routes would be the same with it elsewhere,
since progress, results and cancellation all go through the database.
"""

import argparse
import math
import signal
import sys
from dataclasses import asdict
from functools import partial

import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import actors

LARGEST = 10**9
STEP = 10_000


@actors.task(name="count_primes", max_in_flight=2)
def count_primes(below: int) -> int:
    found = 0
    for start in range(2, below, STEP):
        actors.current_job().check_cancelled()
        end = min(start + STEP, below)
        found += sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(start, end))
        actors.current_job().progress(end, below, f"{found} primes so far")
    return found


def make_app(client: actors.Client) -> Starlette:
    async def submit(request: Request) -> JSONResponse:
        text = request.query_params.get("below", "")
        if not (text.isdecimal() and len(text) < 20 and int(text) <= LARGEST):
            return JSONResponse({"error": f"below must be a number from 0 to {LARGEST}"}, 400)
        # A second click on the button joins the job that the first one started.
        below = int(text)
        job = await client.enqueue(count_primes.bind(below).options(unique_key=str(below)))
        return JSONResponse({"id": job.id, "url": f"/jobs/{job.id}"}, 202)

    async def show(request: Request) -> JSONResponse:
        info = await client.job(request.path_params["id"]).info()
        progress = asdict(info.progress) if info.progress else None
        return JSONResponse({"state": info.state, "progress": progress, "result": info.result})

    async def cancel(request: Request) -> JSONResponse:
        return JSONResponse({"cancelled": await client.job(request.path_params["id"]).cancel()})

    async def refuse(status: int, request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"error": str(error)}, status)

    return Starlette(
        routes=[
            Route("/primes", submit, methods=["POST"]),
            Route("/jobs/{id:int}", show),
            Route("/jobs/{id:int}", cancel, methods=["DELETE"]),
        ],
        exception_handlers={
            actors.ConfigError: partial(refuse, 400),
            actors.JobNotFound: partial(refuse, 404),
            actors.QueueFull: partial(refuse, 503),
        },
    )


async def serve(db: str, port: int) -> None:
    config = hypercorn.Config()
    config.bind = [f"127.0.0.1:{port}"]
    config.loglevel = "WARNING"
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        # On a signal the server stops first, then the worker hands its jobs back for next time.
        async with (
            actors.open_client(db, max_pending={"default": 1000}) as client,
            actors.open_worker(client, [count_primes], grace=1),
            actors.unwrapped_nursery() as nursery,
        ):
            app = make_app(client)
            server = partial(hypercorn.trio.serve, app, config, shutdown_trigger=signals.__anext__)  # type: ignore[arg-type]
            addresses = await nursery.start(server)
            print(f"serving on {addresses[0]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Count primes in jobs, behind HTTP.")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--db", default="web.db", help="default: %(default)s")
    options = parser.parse_args()
    try:
        trio.run(serve, options.db, options.port)
    except (actors.ActorsError, OSError) as error:
        sys.exit(f"error: {error}")
