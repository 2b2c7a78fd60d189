"""Whether a lock, an event or a queue is the run's own, or something outside may release it.

Python does not say who holds a reference, so this looks a short way from where a program keeps such
things. One is private if a branch has it that is not waiting on it, and no module or state does.
"""

import gc
import itertools
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType

_MOST_HOPS = 2
_MOST_ITEMS = 20_000  # Of one container.


def find_private(
    wanted: set[int],
    branches: Iterable[tuple[Iterable[FrameType], object]],
    state: Iterable[object],
) -> set[int]:
    """Objects are given by their ids. Each branch is its frames, and what it waits on."""
    held: set[int] = set()
    namespaces: dict[int, Iterable[object]] = {0: state}
    reach: dict[int, tuple[object, set[int]]] = {}  # Branches have many variables in common.
    for frames, awaited in branches:
        for frame in frames:
            namespaces[id(frame.f_globals)] = frame.f_globals.values()
            for value in list(frame.f_locals.values()) if held != wanted else ():
                if id(value) not in reach:
                    reach[id(value)] = value, wanted.intersection(map(id, near([value])))
                held |= reach[id(value)][1] - {id(awaited)}
    shared = near(itertools.chain.from_iterable(map(list, namespaces.values())))
    return held.difference(map(id, shared)) if held == wanted else held


def near(values: Iterable[object]) -> Iterator[object]:
    """These, what they hold, and what that holds."""
    level = list(values)
    for _ in range(_MOST_HOPS):
        yield from level
        level = [part for each in level for part in _parts(each)]
    yield from level


def _parts(value: object) -> list[object]:
    kind = type(value)
    if issubclass(kind, type | ModuleType | FunctionType | FrameType):
        return []
    if str(kind.__module__).startswith("actors."):  # The job's context leads to the whole worker.
        return []
    parts = gc.get_referents(value)[:_MOST_ITEMS]
    if not issubclass(kind, dict | list | tuple | set):  # Its attributes may be in a dict.
        parts += [x for each in parts if type(each) is dict for x in _parts(each)]
    return parts
