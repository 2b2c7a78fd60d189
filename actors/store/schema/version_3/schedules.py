"""A schedule has one row: see store/schedules.py."""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    "ALTER TABLE actors_schedules ADD COLUMN paused smallint NOT NULL DEFAULT 0",
    "ALTER TABLE actors_schedules ADD COLUMN last_at double precision",
    "ALTER TABLE actors_schedules ADD COLUMN last_job_id bigint",
    "ALTER TABLE actors_schedules ADD COLUMN stored text",
    "ALTER TABLE actors_schedules ADD COLUMN coded text",
    """UPDATE actors_schedules SET paused = d.paused, last_at = d.last_at,
            last_job_id = d.last_job_id, stored = d.stored, coded = d.coded
        FROM actors_schedule_details d WHERE d.name = actors_schedules.name""",
    "DROP TABLE actors_schedule_details",
    "DROP INDEX actors_schedules_next",
    """CREATE INDEX actors_schedules_next ON actors_schedules (next_at)
        WHERE stored IS NOT NULL AND paused = 0""",
]
