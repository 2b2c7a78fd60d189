"""The history, beyond what `Client.history` gives."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta

import actors
from actors.client.filters import read_filter
from actors.client.history import read_range
from actors.client.methods import Methods
from actors.model.periods import Histogram as Histogram
from actors.model.periods import Tally as Tally
from actors.store.history import periods


async def read_with_total(
    client: actors.Client, length: timedelta, step: timedelta, **lane: str
) -> tuple[list[actors.Period], actors.Period]:
    """The latest periods, and all of them as one. Percentiles cannot be added up afterwards."""
    match, wanted = read_filter(lane), read_range(length - step, None, step)
    tallies = await client._store.read(
        periods.read_tallies, wanted, match.queue or "", match.task or ""
    )
    total = Tally()
    for tally in tallies.values():
        total.add(tally)
    return [tally.as_period(start) for start, tally in tallies.items()], total.as_period(
        min(tallies)
    )


async def read_last_hour(
    client: actors.Client, now: datetime
) -> dict[tuple[str, str], list[Tally]]:
    """By queue and task, the counts of each of 60 minutes, the latest last."""
    first = (int(now.timestamp() // periods.MINUTE) - 59) * periods.MINUTE
    lanes: dict[tuple[str, str], list[Tally]] = defaultdict(lambda: [Tally()] * 60)
    for place, tally in (await client._store.read(periods.read_counts, first, 60)).items():
        lanes[place.queue, place.task][(place.start - first) // periods.MINUTE] = tally
    return dict(lanes)


async def add_past(client: actors.Client, tallies: Mapping[tuple[int, str, str], Tally]) -> None:
    """For the demo and benchmarks. They are by the start of a minute, the queue and the task."""
    await client._store.write(periods.store, {periods.Place(*x): tallies[x] for x in tallies})
    await client._store.write(periods.fold)


async def read_totals(client: Methods) -> dict[tuple[str, str], Tally]:
    """By queue and task, since the history began. They only rise."""
    await client._link.run(lambda hub: hub.recorder.flush(hub.store.write))
    return await client._link.read(periods.read_totals)
