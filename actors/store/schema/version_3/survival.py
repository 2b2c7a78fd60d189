"""What lets jobs and workers come through a deploy, a failover or a restore."""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    # A random name. Unlike the id, it is not given again when the database goes back in time.
    "ALTER TABLE actors_workers ADD COLUMN instance text NOT NULL DEFAULT ''",
    # The expiry that the latest claim took off the job, for a worker that hands it back unrun.
    "ALTER TABLE actors_jobs ADD COLUMN start_by double precision",
    # The wait of a job for a worker with newer code: see jobs/newer_code.py.
    "ALTER TABLE actors_jobs ADD COLUMN unfit_since double precision",
    "ALTER TABLE actors_jobs ADD COLUMN unfit_until double precision",
    "ALTER TABLE actors_jobs ADD COLUMN unfit_because text",
    # Whether it was enqueued with a `delay`, and not a `run_at`: see rewind.py.
    "ALTER TABLE actors_jobs ADD COLUMN is_delayed smallint",
]
