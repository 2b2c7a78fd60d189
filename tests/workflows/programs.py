"""Random workflows, which trio and asyncio can both run, and which check their own decisions.

After each decision, such as which branch won a race, a program takes a step. Once that step has
begun, the decision has had an effect, and every later run must make the same one.
"""

import asyncio
import itertools
import random
from collections import Counter
from functools import partial
from typing import NamedTuple

import trio

import actors

LEAVES = ["step", "step", "step", "flaky", "sleep", "receive", "call"]
COMPOUNDS = [
    "sequence",
    "together",
    "gather",
    "race",
    "as_completed",
    "limited",
    "timeout",
    "catch",
]
SECONDS = [0, 0, 0.1, 0.2, 0.5, 1, 1, 3]


class Node(NamedTuple):
    kind: str
    name: str
    seconds: float
    parts: tuple["Node", ...] = ()

    def walk(self):
        yield self
        for part in self.parts:
            yield from part.walk()


def generate(chance, name="n", depth=0, may_dawdle=True):
    """A plain sleep races with a timer through no entry, so none is put under a timeout."""
    seconds = chance.choice(SECONDS)
    if depth == 3 or (depth and chance.random() < 0.3):
        return Node(chance.choice(LEAVES), name, seconds)
    kind = chance.choice(COMPOUNDS + ["dawdle"] * may_dawdle) if depth else "sequence"
    count = 1 if kind in ("timeout", "catch", "dawdle") else chance.randint(2, 3)
    inner = depth + (count > 1), may_dawdle and kind != "timeout"
    if count == 1 and chance.random() < 0.5:
        inner = 3, False
    parts = tuple(generate(chance, f"{name}.{n}", *inner) for n in range(count))
    return Node(kind, name, seconds, parts)


class Flake(Exception):
    def __init__(self, name, *, serial):
        super().__init__(f"{name} failed")
        self.serial = serial


@actors.task
async def child(seconds: float) -> float:
    await trio.sleep(seconds)
    return random.random()


class World:
    """What outlives the runs of one job."""

    def __init__(self, seed, is_stored):
        self.chance = random.Random(seed)
        self.program = generate(self.chance)
        self.is_stored = is_stored
        self.serials, self.tries = itertools.count(), Counter()
        self.decisions, self.complaints = {}, []
        self.generation = 0  # A run that has been killed is of an earlier one.
        self.on_activity = lambda: None


class Interpreter:
    def __init__(self, world, job):
        self.world, self.job, self.generation = world, job, world.generation

    @property
    def is_alive(self):
        return self.generation == self.world.generation

    async def run(self, node):
        self.world.on_activity()
        value = await getattr(self, node.kind)(node)
        if node.kind not in ("sleep", "dawdle"):
            await self.decide(node.name, value)
        return value

    async def decide(self, name, decision):
        async def act():
            if self.is_alive:
                self.world.decisions.setdefault(name, decision)

        if self.is_alive and (first := self.world.decisions.get(name, decision)) != decision:
            self.world.complaints.append(f"{name} was {first}, and is now {decision}")
        await self.job.step(f"{name} decided", act)

    async def work(self, node) -> int:
        world = self.world
        if self.is_alive and world.is_stored(node.name):
            world.complaints.append(f"the stored step {node.name} ran again")
        await self.pause(node.seconds * world.chance.choice([0.5, 1, 2]))
        world.on_activity()
        world.tries[node.name] += 1
        if node.kind == "flaky" and world.tries[node.name] <= 2:
            raise Flake(node.name, serial=next(world.serials))
        return next(world.serials)

    async def step(self, node):
        return await self.job.step(node.name, self.work, node)

    flaky = step

    async def sleep(self, node):
        await self.job.sleep(node.name, node.seconds)

    async def receive(self, node):
        try:
            return await self.job.receive(node.name, timeout=node.seconds or None)
        except TimeoutError:
            return "late"

    async def call(self, node):
        return await self.job.call(node.name, child.bind(node.seconds))

    async def sequence(self, node):
        return [await self.run(part) for part in node.parts]

    async def dawdle(self, node):
        await self.pause(node.seconds)
        return await self.run(node.parts[0])

    async def catch(self, node):
        try:
            outcome = await self.run(node.parts[0])
        except* Flake as group:
            outcome = sorted(f"{each} as {each.serial}" for each in leaves(group))
        return outcome


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


class OnTrio(Interpreter):
    pause = staticmethod(trio.sleep)

    async def _start_all(self, node, then, before=trio.lowlevel.checkpoint_if_cancelled):
        async def branch(number, part):
            await then(number, await self.run(part), nursery)

        async with trio.open_nursery() as nursery:
            for number, part in enumerate(node.parts):
                await before()
                nursery.start_soon(branch, number, part)

    async def together(self, node, semaphore=None):
        values = {}

        async def keep(number, value, _):
            values[number] = value
            if semaphore:
                semaphore.release()

        await self._start_all(node, keep, *([semaphore.acquire] if semaphore else []))
        return values

    gather = together

    async def limited(self, node):
        return await self.together(node, trio.Semaphore(2))

    async def race(self, node):
        winners = []

        async def win(number, value, nursery):
            winners.append(number)
            nursery.cancel_scope.cancel()

        await self._start_all(node, win)
        return winners

    async def as_completed(self, node):
        send, receive = trio.open_memory_channel(9)
        order = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._start_all, node, lambda number, *_: send.send(number))
            for place in range(len(node.parts)):
                order.append(await receive.receive())
                await self.decide(f"{node.name} #{place}", order[-1])
        return order

    async def timeout(self, node):
        with trio.move_on_after(node.seconds + 0.05):
            return await self.run(node.parts[0])
        return "timed out"


class OnAsyncio(Interpreter):
    pause = staticmethod(asyncio.sleep)

    async def together(self, node):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.run(part)) for part in node.parts]
        return [task.result() for task in tasks]

    async def _then_cancel(self, node, wait, run=None):
        """No task outlives its part of the program."""
        tasks = [asyncio.create_task((run or self.run)(part)) for part in node.parts]
        try:
            return await wait(tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def gather(self, node):
        return await self._then_cancel(node, lambda tasks: asyncio.gather(*tasks))

    async def limited(self, node):
        async def run(semaphore, part):
            async with semaphore:
                return await self.run(part)

        semaphore = asyncio.Semaphore(2)
        return await self._then_cancel(node, lambda x: asyncio.gather(*x), partial(run, semaphore))

    async def race(self, node):
        async def first(tasks):
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return [[number, x.result()] for number, x in enumerate(tasks) if x in done]

        return await self._then_cancel(node, first)

    async def as_completed(self, node):
        async def numbered(part):
            await self.run(part)
            return part.name

        async def in_order(tasks):
            order = []
            for place, done in enumerate(asyncio.as_completed(tasks)):
                order.append(await done)
                await self.decide(f"{node.name} #{place}", order[-1])
            return order

        return await self._then_cancel(node, in_order, numbered)

    async def timeout(self, node):
        try:
            async with asyncio.timeout(node.seconds + 0.05):
                return await self.run(node.parts[0])
        except TimeoutError:
            return "timed out"
