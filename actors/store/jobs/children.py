"""Storing the children that jobs spawn or call."""

import itertools
from collections.abc import Sequence

from actors.model.errors import ConfigError
from actors.model.work import DuplicateId, NewJob
from actors.store.jobs import dependencies
from actors.store.jobs.enqueue import enqueue
from actors.store.jobs.entries import Family
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.operation import Operation

_ORDERED = "SELECT task, key, id FROM actors_jobs WHERE id IN :ids AND ordered IS NOT NULL"


def can_be_refused(children: Sequence[NewJob]) -> bool:
    """Such children are enqueued apart from other parents'."""
    return any(needs or each.unique_key or each.ordered for each, _, needs in children)


def enqueue_children(
    transitions: Transitions, families: Sequence[tuple[JobRow, Sequence[NewJob]]]
) -> Operation[list[list[int]]]:
    """Store each parent's children, count them as unfinished, and return their ids."""
    jobs = [child for _, children in families for child in children]
    for parent, children in families:
        if ordered := {(x.task, x.key) for x, _, _ in children if x.ordered}:
            yield from _refuse_keys_of_ancestors(parent, ordered)
    family = Family(
        [parent.id for parent, children in families for _ in children],
        [parent.root_id or parent.id for parent, children in families for _ in children],
    )
    ids = iter((yield from enqueue(transitions.tx, jobs, None, family)) if jobs else ())
    by_parent = [list(itertools.islice(ids, len(children))) for _, children in families]
    for (parent, _), own in zip(families, by_parent, strict=True):
        stored = sum(not isinstance(each, DuplicateId) for each in own)
        parent.children_left = (parent.children_left or 0) + stored
        transitions.touch(parent)
    return by_parent


def _refuse_keys_of_ancestors(parent: JobRow, wanted: set[tuple[str, str]]) -> Operation[None]:
    above = (yield from dependencies.ancestors([parent.id])) if parent.parent_id else ()
    for task, key, job in (yield _ORDERED, {"ids": [parent.id, *(each for _, each in above)]}):
        if (task, key) in wanted:
            raise ConfigError(
                f"task {task!r} is ordered, so a child with the key {key!r} could never start: "
                f"its ancestor, job {job}, keeps that key until the child has ended"
            )
