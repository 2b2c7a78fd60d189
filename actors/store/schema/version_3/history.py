"""The history of attempts, the causes of dead jobs, and the web page's log: see store/history/."""

import json
import re

from actors.model.causes import MAX_LINE, group_id
from actors.model.validation import storable
from actors.store.schema.changes import Change
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_ABORT_PHASE = 2
_DEAD = """
    SELECT id, queue, task, finished_at, errors FROM actors_jobs INDEXED BY actors_parked
    WHERE (state = 'dead' OR state = 'cancelled' OR state = 'waiting' OR state = 'blocked')
        AND state = 'dead' AND {place} > :after ORDER BY {place} LIMIT 200"""
_ADD_DEATHS = "INSERT INTO actors_deaths ({names}) SELECT {names} FROM {rows}"
_ADD_COUNTS = "INSERT INTO actors_death_counts ({names}) SELECT {names} FROM {rows}"

# In an exception group, each line begins with a bar.
_FRAME = re.compile(r'^([ |]*)File "(.*)", line \d+, in .*(?:\n\1  (.*))?', re.MULTILINE)
_OF_RUNTIME = re.compile(r"^<|/actors/(client|model|store|support|tasks|worker)/")
_OF_PYTHON = re.compile(r"/[Ll]ib/(python3[.\dt]*/|asyncio/|concurrent/)(?!\w+-packages/)")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w+)")


def raising_line(traceback: str, message: str) -> str:
    """What `model/causes.py` finds in an error itself. Earlier versions kept only its text."""
    if "\n" in message:  # It may quote another program's traceback.
        traceback = traceback.replace(message, "")
    frames = []
    for _, file, text in _FRAME.findall(traceback):
        path = file.replace("\\", "/")
        installed = _INSTALLED.search(path)
        package = installed[1] if installed else None
        is_caller = _OF_RUNTIME.search(path) or package in ("outcome", "trio", "trio_asyncio")
        if not (is_caller or _OF_PYTHON.search(path)):
            frames.append((package, text.strip()))
    own = [text for package, text in frames if package is None]
    own = own or [text for package, text in frames if package == frames[0][0]]
    return storable(own[-1], MAX_LINE) if own else ""


def _type_and_line(errors: str | None) -> tuple[str, str]:
    for entry in reversed(errors.split("\n") if errors else []):
        kind, message, traceback, _, phase, *_ = json.loads(entry)
        if phase != _ABORT_PHASE:
            return kind, raising_line(traceback, message)
    return "", ""


def _group_dead_jobs(tx: Transaction) -> Operation[None]:
    after = 0
    counts: dict[tuple[str, ...], int] = {}
    while page := (yield _DEAD, {"after": after}):
        deaths = []
        for job_id, queue, task, finished_at, errors in page:
            kind, line = _type_and_line(errors)
            group = group_id(task, kind, line), queue, task, line
            counts[group] = counts.get(group, 0) + 1
            deaths.append((job_id, *group[:3], finished_at))
        tx.defer(_ADD_DEATHS, {"rows": Rows.of("job_id cause queue task finished_at", deaths)})
        after = page[-1][0]
    if rows := [(*group, jobs) for group, jobs in counts.items()]:
        yield _ADD_COUNTS, {"rows": Rows.of("cause queue task code jobs", rows)}


CHANGES: list[Change] = [
    """CREATE TABLE actors_history (
        span integer NOT NULL,
        task text {collate} NOT NULL,
        start bigint NOT NULL,
        queue text {collate} NOT NULL,
        succeeded bigint NOT NULL,
        failed bigint NOT NULL,
        dead bigint NOT NULL,
        times text NOT NULL,
        PRIMARY KEY (span, task, start, queue)
    ) {clustered}""",
    "CREATE INDEX actors_history_by_start ON actors_history (span, start)",
    """CREATE TABLE actors_history_news (
        id {serial},
        at double precision NOT NULL,
        news text NOT NULL
    )""",
    """CREATE TABLE actors_deaths (
        job_id bigint PRIMARY KEY,
        finished_at double precision NOT NULL,
        cause text {collate} NOT NULL,
        queue text {collate} NOT NULL,
        task text {collate} NOT NULL
    ) {clustered}""",
    "CREATE INDEX actors_deaths_by_cause ON actors_deaths (cause, (job_id + 0))",
    "CREATE INDEX actors_deaths_by_time ON actors_deaths (cause, queue, finished_at, job_id)",
    """CREATE TABLE actors_death_counts (
        id {serial},
        jobs bigint NOT NULL,
        cause text {collate} NOT NULL,
        queue text {collate} NOT NULL,
        task text {collate} NOT NULL,
        code text NOT NULL
    )""",
    _group_dead_jobs,
    """CREATE TABLE actors_actions (
        id {serial},
        at double precision NOT NULL,
        who text NOT NULL,
        what text NOT NULL,
        outcome text
    )""",
]
