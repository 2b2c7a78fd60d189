"""A workflow's entries have an order, and may be errors or cancels: see model/steps.py."""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    "ALTER TABLE actors_steps ADD COLUMN children_ended_at double precision",
    "ALTER TABLE actors_steps ADD COLUMN error text",
    "ALTER TABLE actors_steps ADD COLUMN failed_tries integer NOT NULL DEFAULT 0",
    "ALTER TABLE actors_steps ADD COLUMN place integer",
    "ALTER TABLE actors_steps ADD COLUMN begun_after integer DEFAULT 0",
    "ALTER TABLE actors_steps ADD COLUMN bystanders text",
    "ALTER TABLE actors_steps ADD COLUMN timeouts text",
    "ALTER TABLE actors_steps ADD COLUMN acted smallint NOT NULL DEFAULT 0",
    "ALTER TABLE actors_steps ADD COLUMN blame smallint NOT NULL DEFAULT 0",
    # The token of an attempt that is waiting for its handler to reach this entry.
    "ALTER TABLE actors_steps ADD COLUMN holds_up bigint",
    "UPDATE actors_steps SET state = 'failed', blame = 1 WHERE state = 'fatal'",
    """UPDATE actors_steps SET state = 'failed'
        WHERE kind = 'receive' AND state = 'done' AND signal IS NULL""",
    # A call that failed has only that child's end: its id, its state, and so on.
    """UPDATE actors_steps SET state = 'failed' WHERE kind = 'call' AND state = 'done'
        AND substr(ltrim(value, '[0123456789'), 1, 12) <> ',"completed"'""",
    # No run waits for these to be asked for. Of those that it has asked for, the earliest wins.
    """UPDATE actors_steps SET place = ended.place FROM (
            SELECT job_id, phase, name, turn,
                row_number() OVER (PARTITION BY job_id, phase ORDER BY ended_at, ordinal) AS place
            FROM actors_steps WHERE ended_at IS NOT NULL AND (
                SELECT state <> 'completed' FROM actors_jobs WHERE id = actors_steps.job_id)
        ) AS ended
        WHERE actors_steps.job_id = ended.job_id AND actors_steps.phase = ended.phase
            AND actors_steps.name = ended.name AND actors_steps.turn = ended.turn""",
    "CREATE INDEX actors_steps_open ON actors_steps (job_id) WHERE state = 'open'",
    "ALTER TABLE actors_jobs ADD COLUMN aborts_left integer",
    # This also keeps older releases from sending signals: see fence.py.
    "ALTER TABLE actors_signals RENAME COLUMN sent_at TO stored_at",
]
