"""Storing the children that jobs spawn or call."""

import itertools
from collections.abc import Sequence

from actors.model.work import DuplicateId, NewJob
from actors.store.jobs.enqueue import enqueue
from actors.store.jobs.entries import Family
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.operation import Operation


def can_be_refused(children: Sequence[NewJob]) -> bool:
    """Such children are enqueued apart from other parents'."""
    return any(child.needs or child.placement.unique_key for child in children)


def enqueue_children(
    transitions: Transitions, families: Sequence[tuple[JobRow, Sequence[NewJob]]]
) -> Operation[list[list[int]]]:
    """Store each parent's children, count them as unfinished, and return their ids."""
    jobs = [child for _, children in families for child in children]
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
