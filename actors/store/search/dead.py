"""How much space the dead jobs take, at a cost that does not grow with their number."""

from actors.store.schema.indexes import PARKED
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows

_SAMPLES = 16
_ROW_BYTES = 250  # The other columns, and the entries in indexes.

_DEAD = f"actors_jobs INDEXED BY actors_parked WHERE {PARKED} AND state = 'dead'"
_BOUNDS = f"""
    SELECT (SELECT id FROM {_DEAD} ORDER BY {{place}} LIMIT 1),
        (SELECT id FROM {_DEAD} ORDER BY {{place}} DESC LIMIT 1)"""
_SIZES = f"""
    SELECT (
        SELECT {{payload_size}} + {{end_size}} FROM {_DEAD} AND {{place}} >= r.start
        ORDER BY {{place}} LIMIT 1
    ) FROM {{rows}}"""


def estimate_bytes(dead_jobs: int) -> Operation[int]:
    """From a few of them, spread over their ids. It is their size before any compression."""
    if not dead_jobs:
        return 0
    [(oldest, newest)] = yield _BOUNDS, {}
    if oldest is None:
        return 0
    starts = sorted({oldest + (newest - oldest) * n // (_SAMPLES - 1) for n in range(_SAMPLES)})
    sizes = [size or 0 for (size,) in (yield _SIZES, {"rows": Rows(len(starts), start=starts)})]
    return dead_jobs * (_ROW_BYTES + int(sum(sizes)) // len(sizes))
