"""A worker or a producer of release 0.1.0, which keeps a load test's record with its own code.

usage: load_member.py worker|producer SCENARIO URL SCHEMA DIRECTORY PROCESS

It ends when its input is closed: the worker by `kill -9`, and the producer in good order.
"""

import logging
import os
import random
import sys
import threading
import time
from pathlib import Path

import trio

import actors
from actors.load import parse_scenario, worker_process
from actors.load.producers import Producers
from actors.load.record import History, open_recorder
from actors.load.workload import Workload

ROLE, TEXT, URL, SCHEMA, DIRECTORY, PROCESS = sys.argv[1:]
SCENARIO = parse_scenario(TEXT)


async def produce(recorder):
    """The scenario's one burst, over and over."""
    [burst], rng = SCENARIO.producers, random.Random(SCENARIO.seed)
    history, workload = History(), Workload(SCENARIO)
    listener = threading.Thread(target=sys.stdin.read, daemon=True)
    listener.start()
    async with (
        actors.open_client(URL, schema=SCHEMA or None) as client,
        trio.open_nursery() as nursery,
    ):
        producers = Producers(SCENARIO, workload, client, recorder, history)
        while listener.is_alive():
            history.origin = time.monotonic()
            await producers._produce(burst, rng, nursery)
            await trio.sleep(0.05)


logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
with open_recorder(Path(DIRECTORY), int(PROCESS)) as recorder:
    if ROLE == "producer":
        trio.run(produce, recorder)
    else:
        threading.Thread(target=worker_process._die_with_runner, daemon=True).start()
        place = URL, SCHEMA or None, Path(DIRECTORY), int(PROCESS)
        orders = worker_process.Orders(SCENARIO, SCENARIO.slots[0], *place)
        trio.run(worker_process._serve, orders, recorder, os.dup(1))
