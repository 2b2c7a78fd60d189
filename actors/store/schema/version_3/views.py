"""`actors_status` and `actors_backlog`. They are a published format, which later versions keep.

They come last, since PostgreSQL lets nothing alter what a view uses. They run on other programs'
connections, and so use nothing but the database's own functions.
"""

from collections.abc import Callable
from typing import NamedTuple

from actors.store.schema.changes import Change, only_on

NAMES = ["actors_status", "actors_backlog"]

# Spelt so that only the view's queries can use its index. An enqueue looks for unfinished jobs.
_UNIQUE_KEY = "CAST(unique_key || '' AS text)"


class _Spelling(NamedTuple):
    now: str
    among_due: str
    """Spelt so that each is looked up by its id, whatever the statistics."""
    last_error: str
    """`Type: message` of the latest entry in `errors` that is not of an abort function."""
    option: Callable[[str], str]
    """Of the call of the schedule `s`."""


_SQLITE = _Spelling(
    now="(julianday('now') - 2440587.5) * 86400",
    among_due="IN (SELECT id FROM due)",
    last_error="""
        SELECT json_extract(e.value, '$[0]')
            || coalesce(': ' || nullif(json_extract(e.value, '$[1]'), ''), '')
        FROM json_each('[' || replace(errors, char(10), ',') || ']') AS e
        WHERE json_extract(e.value, '$[4]') <> 2 ORDER BY e.key DESC LIMIT 1""",
    option="json_extract(coalesce(s.stored, s.coded), '$.options.{}')".format,
)
_POSTGRES = _Spelling(
    now="date_part('epoch', statement_timestamp())",
    among_due="= ANY(ARRAY(SELECT id FROM due))",
    last_error="""
        SELECT concat_ws(': ', e.value ->> 0, nullif(e.value ->> 1, ''))
        FROM json_array_elements(CAST('[' || replace(errors, chr(10), ',') || ']' AS json))
            WITH ORDINALITY AS e(value, place)
        WHERE e.value ->> 4 <> '2' ORDER BY e.place DESC LIMIT 1""",
    option="(CAST(coalesce(s.stored, s.coded) AS json) -> 'options' ->> '{}')".format,
)


def _status(spelling: _Spelling) -> str:
    return f"""
        CREATE VIEW actors_status AS
        SELECT id, task, queue, nullif(key, '') AS key, {_UNIQUE_KEY} AS unique_key, state,
            CASE WHEN state = 'completed' THEN result END AS result,
            CASE WHEN state <> 'completed' THEN ({spelling.last_error}) END AS error
        FROM actors_jobs
        UNION ALL
        SELECT CAST(NULL AS bigint), i.task, CAST(coalesce(nullif(i.queue, ''), t.queue) AS text),
            nullif(i.key, ''), i.unique_key, CAST('pending' AS text), NULL, NULL
        FROM actors_inbox i LEFT JOIN actors_tasks t ON t.name = i.task
        WHERE coalesce(i.signal, '') = ''"""


def _backlog(spelling: _Spelling) -> str:
    now, option = spelling.now, spelling.option
    return f"""
        CREATE VIEW actors_backlog AS
        WITH pauses AS (
            SELECT queue, task, key FROM actors_limits WHERE is_paused = 1
        ), due AS (
            SELECT id FROM actors_jobs WHERE state = 'scheduled' AND run_at <= {now}
            UNION SELECT id FROM actors_jobs WHERE expires_at IS NOT NULL AND expires_at <= {now}
            UNION SELECT job_id FROM actors_steps WHERE state = 'awaited' AND due_at <= {now}
            UNION SELECT job_id FROM actors_followups
            UNION SELECT job_id FROM actors_edges WHERE checked = 0
        ), started AS (
            -- An idle worker on SQLite writes no heartbeat, so a claim counts as one.
            SELECT queue, task, key, CASE WHEN EXISTS (
                SELECT 1 FROM actors_workers w WHERE w.id = j.token >> 36
                    AND (w.heartbeat_at + w.lease > {now} OR j.started_at + w.lease > {now})
            ) THEN 1 ELSE 0 END AS has_worker
            FROM actors_jobs j WHERE state = 'running'
        ), of_paused_keys AS (
            SELECT queue, task, key FROM actors_jobs
            WHERE key IN (SELECT key FROM pauses) AND (key = '') IS FALSE
                AND state || '' = 'pending'
        ), work(queue, task, key, ready, running) AS (
            SELECT queue, task, '', pending, 0 FROM actors_counts
            -- The counts know no keys, so these jobs are moved from there to their keys.
            UNION ALL SELECT queue, task, '', -1, 0 FROM of_paused_keys
            UNION ALL SELECT queue, task, key, 1, 0 FROM of_paused_keys
            UNION ALL SELECT queue, task, key, 1 - has_worker, has_worker FROM started
            UNION ALL SELECT queue, task, key, 1, 0 FROM actors_jobs
                WHERE id {spelling.among_due} AND state NOT IN ('pending', 'running')
            UNION ALL SELECT {option("queue")}, {option("task")}, {option("key")}, 1, 0
                FROM actors_schedules s WHERE s.paused = 0 AND s.next_at <= {now}
                    AND (s.stored IS NOT NULL OR s.coded IS NOT NULL AND s.left_code = 0)
            UNION ALL SELECT coalesce(j.queue, nullif(i.queue, ''), t.queue, 'default'),
                    coalesce(j.task, i.task, ''), coalesce(j.key, i.key), 1, 0
                FROM actors_inbox i LEFT JOIN actors_tasks t ON t.name = i.task
                    LEFT JOIN actors_jobs j ON j.id = i.job_id
        ), unpaused AS (
            SELECT w.queue, w.task, w.running, CASE WHEN EXISTS (
                SELECT 1 FROM pauses p WHERE p.queue IN ('', w.queue) AND p.key IN ('', w.key)
                    AND p.task IN ('', w.task, t.task)
            ) THEN 0 ELSE w.ready END AS ready
            FROM work w LEFT JOIN actors_tasks t ON t.name = w.task
        )
        SELECT queue, task, CAST(sum(ready) AS integer) AS ready,
            CAST(sum(running) AS integer) AS running
        FROM unpaused GROUP BY queue, task HAVING sum(ready + running) > 0"""


CHANGES: list[Change] = [
    f"""CREATE INDEX actors_by_unique_key ON actors_jobs (({_UNIQUE_KEY}), task)
        WHERE {_UNIQUE_KEY} IS NOT NULL""",
    only_on("sqlite", _status(_SQLITE), _backlog(_SQLITE)),
    only_on("postgres", _status(_POSTGRES), _backlog(_POSTGRES)),
]
