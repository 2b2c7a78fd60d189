"""The simulation's checks are worth having: each fails once the guard that it checks is gone."""

import pytest

from actors.model import states
from actors.store import transaction
from actors.store.claim.fairness import Fairness
from actors.worker.dispatcher import Dispatcher
from actors.worker.scheduler import Scheduler
from actors.worker.slots import Slots
from tests import simulation


async def do_nothing(*_):
    pass


def keep_claims_whose_reply_was_lost(patch):
    patch.setattr(Scheduler, "_undo_claim", do_nothing)


def forget_jobs_that_still_run(patch):
    patch.setattr(Slots, "remove", lambda slots, claims: slots.claims.clear())


def change_fairness_before_the_commit(patch):
    patch.setattr(simulation, "FAULTS", ["rolled back"])
    patch.setattr(simulation, "CONCURRENCY", 1)  # So that jobs queue up, and turns matter.
    patch.setattr(Fairness, "copy", lambda fairness: fairness)


def make_a_move_that_is_not_in_the_table(patch):
    patch.setattr(transaction, "TRANSITIONS", dict(states.TRANSITIONS))
    patch.delitem(states.TRANSITIONS, ("running", "scheduled"))


def reuse_a_message(patch):
    start = Dispatcher._start

    def start_and_clear(dispatcher, claims, stopped):
        start(dispatcher, claims, stopped)
        claims.clear()

    patch.setattr(Dispatcher, "_start", start_and_clear)


def lend_no_slot(patch):
    def call(world, depth=0):
        plain, *_, asker = world.leaves
        return (plain if depth else asker).bind()

    patch.setattr(simulation.World, "call", call)
    patch.setattr(simulation, "CONCURRENCY", 1)
    patch.setattr(simulation, "DRAIN", 100)
    patch.setattr(Slots, "loans_on_offer", lambda slots: {})


@pytest.mark.parametrize(
    ("remove_guard", "complaint"),
    [
        (keep_claims_whose_reply_was_lost, "the scheduler is wrong"),
        (forget_jobs_that_still_run, "the scheduler is wrong"),
        (change_fairness_before_the_commit, "outside its transaction"),
        (make_a_move_that_is_not_in_the_table, "is not in the table"),
        (reuse_a_message, "changed after it was sent"),
        (lend_no_slot, "never drained"),
    ],
)
def test_a_check_fails_without_its_guard(monkeypatch, remove_guard, complaint):
    remove_guard(monkeypatch)
    with pytest.raises((AssertionError, ExceptionGroup)) as caught:
        for seed in range(0, 300, 3):
            simulation.simulate(seed)
    assert ExceptionGroup("", [caught.value]).subgroup(lambda error: complaint in str(error))
