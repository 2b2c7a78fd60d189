"""A reservation tells other workers that a victim is being stopped for a job, so they stop none.

It never keeps the job from starting in a slot that comes free elsewhere. Nobody has to end one: it
counts only while its heir is pending, its victim is running on a live worker, and it is recent.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

LOCK = "preemption"
"""Held while reservations are made or used."""

_ALL = """
    SELECT job_id, victim_id, token, due_at,
        (SELECT state FROM actors_jobs WHERE id = p.job_id) = 'pending'
        AND (SELECT token FROM actors_jobs WHERE id = p.victim_id) = p.token
    FROM actors_preemptions p WHERE due_at > :now"""
_KEEP_ONLY = "DELETE FROM actors_preemptions WHERE NOT (job_id IN :ids)"
_ADD = "INSERT INTO actors_preemptions ({names}) SELECT {names} FROM {rows}"


class Reservation(NamedTuple):
    heir: int
    victim: int
    token: int  # The victim's, which names its worker.
    lapses_at: float


def read(tx: Transaction) -> Operation[list[Reservation]]:
    return [Reservation(*row) for *row, counts in (yield _ALL, {"now": tx.now}) if counts]


def write(tx: Transaction, kept: Collection[Reservation], new: Sequence[Reservation]) -> None:
    tx.defer(_KEEP_ONLY, {"ids": [each.heir for each in kept]})
    tx.defer(_ADD, {"rows": Rows.of("job_id victim_id token due_at", new)})
