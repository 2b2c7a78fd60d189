"""What a job has put out as it ran."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import actors
from actors.ops.figures import one_line
from actors.store.search import tails

_STREAM_BYTES = 250_000
_ROOM_FOR_A_NAME = 100


class Passage(NamedTuple):
    """What one step emitted in a row. Texts are joined, and any other value has its own line."""

    step: str | None
    text: str


class Stream(NamedTuple):
    passages: list[Passage]
    is_whole: bool


async def latest_stream(client: actors.Client, job_id: int, most_characters: int) -> Stream:
    """The end of the job's stream, less what retries have taken back."""
    if (after := await client._store.read(tails.stream_tail, job_id, _STREAM_BYTES)) is None:
        return Stream([], True)
    items = await client.job(job_id).emitted(after, _STREAM_BYTES)
    passages: list[Passage] = []
    room = most_characters
    for step, own in itertools.groupby(_standing(items), lambda item: item.step):
        text = "".join(_text(item.value) for item in reversed(list(own)))
        passages.insert(0, Passage(step, text[-room:]))
        if (room := room - len(text) - _ROOM_FOR_A_NAME - len(step or "")) <= 0:
            return Stream(passages, False)
    return Stream(passages, after == 0)


def _standing(items: list[actors.StreamItem[object]]) -> Iterator[actors.StreamItem[object]]:
    """The newest first."""
    dropped_from: dict[str | None, float] = defaultdict(lambda: math.inf)
    for item in reversed(items):
        if item.resets_from is not None:
            dropped_from[item.step] = min(dropped_from[item.step], item.resets_from)
        elif item.number < dropped_from[item.step]:
            yield item


def _text(value: object) -> str:
    return value if isinstance(value, str) else f"{one_line(value)}\n"


async def latest_lines(client: actors.Client, job_id: int, count: int) -> list[actors.LogLine]:
    last = await client._store.read(tails.last_line, job_id)
    return (await client.job(job_id).logs(after=max(0, last - count)))[-count:] if last else []


def log_line(line: actors.LogLine) -> str:
    at = line.at.astimezone().isoformat(" ", "milliseconds")
    # Later lines are indented, so that a job's text cannot pass for another record.
    text = "\n    ".join(map(actors.printable, line.text.split("\n")))
    return f"{at} {actors.printable(line.level):7} [attempt {line.attempt}] {text}"
