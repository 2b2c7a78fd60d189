"""Real workers on virtual time and the real SQL, with store calls that fail on cue.

`python -m tests.simulation FIRST LAST` runs a range of seeds. A failure replays from its seed.

    world.py       the workers, their bad ends, and what must hold of any job
    link.py        store calls that fail before, in or after their commit
    workflows.py   steps, signals and calls, in one seed of three
    limits.py      costs under shared limits, in another of the three
    order.py       ordered keys, in the same seeds as the limits
    batches.py     batch tasks, in half of those seeds
    preemption.py  preemptible jobs on workers with few slots, in the other half
    setbacks.py    a world of its own: SIGTERM beside threads, and lost commits; one seed in five
    streams.py     another: jobs that emit, and their readers; one seed in five
"""

import contextlib
import logging
import random
from unittest import mock

import trio
import trio.testing

from tests.simulation.setbacks import Setbacks
from tests.simulation.streams import Streams
from tests.simulation.world import World


def simulate(seed, kind=World):
    """Run one seed, and return when each attempt started."""

    async def main():
        world = kind(seed)
        with contextlib.closing(world.database), world.watching_messages():
            return await world.run()

    random.seed(seed)
    trio._core._run._r.seed(seed)
    with (
        mock.patch.object(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch.object(logging.getLogger("actors"), "isEnabledFor", lambda level: False),
    ):
        try:
            return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        except BaseException as error:
            error.add_note(f"replay with: python -m tests.simulation {seed} {seed}")
            raise


def simulate_all(seed):
    """In every world that the seed is for. Returns the number of attempts."""
    others = {0: [Setbacks], 1: [Streams]}.get(seed % 5, [])
    return sum(len(simulate(seed, kind)) for kind in (World, *others))


def try_seed(seed):
    """The number of attempts, and the fault if there was one."""
    try:
        return simulate_all(seed), None
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        return 0, repr(error)
