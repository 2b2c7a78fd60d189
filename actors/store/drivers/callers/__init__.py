"""Running an operation inside a caller's own transaction, on the caller's own connection.

`libraries.py` picks an `Adapter` for the object that the caller holds, from `sqlite.py`,
`postgres.py` or `frameworks.py`. `work.py` runs the operation through it, in a savepoint, so
that a failure leaves the transaction as it was. `entry.py` has a way in for each calling style.
"""

from actors.store.drivers.callers.entry import read, run, run_async, run_in_trio
from actors.store.drivers.callers.libraries import is_blocking

__all__ = ["is_blocking", "read", "run", "run_async", "run_in_trio"]
