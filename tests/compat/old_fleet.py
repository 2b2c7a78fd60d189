"""A worker and a producer of release 0.2.0, which are busy on a store as a load test begins."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from actors.load.record import Strike
from tests.compat.release import released

MEMBER = Path(__file__).with_name("load_member.py")
WORKER, PRODUCER = 1_000_001, 1_000_002  # Past the number of any process of the run.
PATIENCE = 60


class OldFleet:
    def __init__(self, history, worker, producer):
        self.history, self.worker, self.producer = history, worker, producer
        self.gone_at = None
        self.lasted = False  # Whether both worked on until they were told to stop.
        history.workers[WORKER] = 1  # It has the options of the run's first worker.

    def wait_until_busy(self, directory):
        record, deadline = directory / f"{WORKER}.record", time.monotonic() + PATIENCE
        while not record.exists() or record.stat().st_size < 50_000:  # Some 400 jobs.
            is_well = self.worker.poll() is self.producer.poll() is None
            assert is_well and time.monotonic() < deadline, f"see the logs in {directory}"
            time.sleep(0.05)

    def retire(self):
        """Stop the producer, and kill the worker, whose jobs the new ones must then rescue."""
        self.lasted = self.worker.poll() is self.producer.poll() is None
        self.history.strikes.append(Strike("kill", now := time.monotonic(), now, WORKER))
        self.worker.kill()
        self.producer.stdin.close()
        self.lasted &= self.producer.wait(PATIENCE) == 0
        self.gone_at = time.monotonic()

    def starts(self):
        """When the worker started each of its attempts. The history must have been read."""
        jobs = self.history.jobs.values()
        return [each.start for job in jobs for each in job.attempts if each.process == WORKER]


@contextmanager
def open_old_fleet(scenario_text, scratch, history):
    """The two make the store's tables, at version 2, and add to the record in its directory."""
    directory = scratch.directory
    released("0.2.0", "actors").extractall(directory / "release")
    environment = os.environ | {"PYTHONPATH": str(directory / "release")}
    with ExitStack() as stack:

        def start(role, number):
            place = [scratch.url, scratch.schema or "", directory, str(number)]
            log = stack.enter_context(open(directory / f"{number}.log", "wb"))
            process = subprocess.Popen(
                [sys.executable, "-P", MEMBER, role, scenario_text, *place],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                process_group=0,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        fleet = OldFleet(history, start("worker", WORKER), start("producer", PRODUCER))
        fleet.wait_until_busy(directory)
        yield fleet
