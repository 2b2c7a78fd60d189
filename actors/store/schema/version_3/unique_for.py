"""How long a job keeps its unique key after it has completed: see `jobs/unique_keys.py`."""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    "ALTER TABLE actors_jobs ADD COLUMN unique_for double precision",
    # It names no state, so that no change of state has to keep it up.
    """CREATE INDEX actors_unique_for ON actors_jobs (unique_key, task, key, {place})
        WHERE unique_for IS NOT NULL""",
]
