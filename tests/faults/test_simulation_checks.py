"""The simulation's checks are worth having: each fails once the guard that it checks is gone."""

from unittest import mock

import pytest

from actors.model import states
from actors.model.work import Ending
from actors.store import transaction
from actors.store.claim.fairness import Fairness
from actors.store.jobs import finish, replay, timers
from actors.store.workflows import signals, steps, waits
from actors.worker.dispatcher import Dispatcher
from actors.worker.scheduler import Scheduler
from actors.worker.slots import Slots
from actors.worker.workflows.journal import Journal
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
    expect_complaint(complaint, range(0, 300, 3))


def expect_complaint(complaint, seeds):
    with pytest.raises((AssertionError, ExceptionGroup)) as caught:
        for seed in seeds:
            simulation.simulate(seed)
    assert ExceptionGroup("", [caught.value]).subgroup(lambda error: complaint in str(error))


def skip_operation(*_):
    yield from ()


def overlook_stored_steps(patch):
    keep = Journal._keep
    patch.setattr(Journal, "_keep", lambda self, step: step.kind == "step" or keep(self, step))


def store_no_result(patch):
    patch.setattr(steps, "add_results", lambda tx, results: None)


def leave_signals_unread(patch):
    patch.setattr(waits, "_TAKE", waits._TAKE + " AND false")


def ignore_the_keys_of_signals(patch):
    store = signals._store

    def store_without_keys(tx, sent, states):
        return store(tx, [each._replace(unique_key=None) for each in sent], states)

    patch.setattr(signals, "_store", store_without_keys)


def store_no_signal(patch):
    patch.setattr(signals, "_INSERT", signals._INSERT.replace("WHERE true", "WHERE false"))


def suspend_without_a_last_look(patch):
    suspend = waits.suspend

    def suspend_blindly(*arguments):
        with mock.patch.object(waits, "resume_ready", skip_operation):
            yield from suspend(*arguments)

    patch.setattr(waits, "suspend", suspend_blindly)


def signal_without_resuming(patch):
    patch.setattr(signals, "waits", mock.Mock(resume_ready=skip_operation))


def take_signals_that_are_late(patch):
    patch.setattr(waits, "_OLDEST_UNREAD", waits._OLDEST_UNREAD.replace("sent_at", "0"))


def suspend_a_cancelled_job(patch):
    record = finish._record_other_ending

    def record_unless_suspended(transitions, limiters, job, outcome):
        if outcome.ending is not Ending.SUSPENDED:
            record(transitions, limiters, job, outcome)

    patch.setattr(finish, "_record_other_ending", record_unless_suspended)


def set_no_timer(patch):
    patch.setattr(timers, "_NEXT", timers._NEXT.replace("min(due_at)", "min(NULL)"))
    patch.setattr(simulation, "DRAIN", 25)


def go_on_awaiting(patch):
    patch.setattr(steps, "stop_awaiting", lambda tx, ids: None)


def count_no_child_out(patch):
    patch.setattr(steps, "_SET_CHILDREN_LEFT", steps._SET_CHILDREN_LEFT + " AND false")


def count_no_replayed_child_in(patch):
    patch.setattr(replay, "_parents_of_called", lambda jobs: {})


def keep_steps_from_the_start(patch):
    patch.setattr(replay, "_DROP_STEPS", replay._DROP_STEPS + " AND false")


def drop_steps_on_every_replay(patch):
    patch.setattr(replay, "_DROP_STEPS", replay._DROP_STEPS.replace("phase >=", "9 >="))


@pytest.mark.parametrize(
    ("remove_guard", "complaint"),
    [
        (overlook_stored_steps, "ran again"),
        (store_no_result, "gave what is not stored"),
        (leave_signals_unread, "were taken"),
        (ignore_the_keys_of_signals, "a signal was repeated"),
        (store_no_signal, "a signal was lost"),
        (suspend_without_a_last_look, "left asleep"),
        (signal_without_resuming, "left asleep"),
        (take_signals_that_are_late, "the wrong side won"),
        (suspend_a_cancelled_job, "waits for no child"),
        (set_no_timer, "never drained"),
        (go_on_awaiting, "nobody awaits"),
        (count_no_child_out, "miscounts its children"),
        (count_no_replayed_child_in, "miscounts its children"),
        (keep_steps_from_the_start, "outlived a replay"),
        (drop_steps_on_every_replay, "was done"),
    ],
)
def test_a_check_of_workflows_fails_without_its_guard(monkeypatch, remove_guard, complaint):
    remove_guard(monkeypatch)
    expect_complaint(complaint, range(1, 300, 3))
