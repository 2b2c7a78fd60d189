"""Round trips to PostgreSQL. They are counted by a relay in lockstep, not timed."""

from tests.support import round_trips


def count(url, path, **options):
    return {"value": getattr(round_trips, path)(url, **options)}
