"""Streams in the simulation: no item is lost, doubled or out of order, whatever is killed."""

import pytest

from actors.store.streams import write
from actors.store.streams.head import Head
from actors.worker.attempts.outbox import Outbox
from tests.simulation import simulate
from tests.simulation.streams import Streams
from tests.support.long import seeds


@pytest.mark.parametrize("seed", seeds(30, quick=3))
def test_readers_end_with_exactly_what_stands(seed):
    assert simulate(seed, Streams)


def rewind_nothing(*_):
    yield from ()


def take_changes_twice(head, claim, new, by_turn, apply=Head.apply):
    head.changes = min(head.changes, new.after)
    return apply(head, claim, new, by_turn)


@pytest.mark.long
@pytest.mark.parametrize(
    ("owner", "guard", "without"),
    [
        (Head, "close_tries", lambda head: []),
        (Head, "apply", take_changes_twice),
        (Head, "_add_outside", lambda head, change, by_turn: [head._add(change)]),
        (Outbox, "report_with_steps", lambda outbox, changes: None),
        (Outbox, "note_step_failed", lambda outbox, step: None),
        (write, "rewind", rewind_nothing),
    ],
)
def test_the_check_fails_without_a_guard(monkeypatch, owner, guard, without):
    monkeypatch.setattr(owner, guard, without)
    with pytest.raises((AssertionError, ExceptionGroup)) as caught:
        for seed in range(200):
            simulate(seed, Streams)
    assert ExceptionGroup("", [caught.value]).subgroup(lambda error: "the reader of" in str(error))
