"""The simulation's checks are worth having: each fails once the guard that it checks is gone."""

import itertools
from unittest import mock

import pytest

from actors.model import states
from actors.model.limit import read_costs
from actors.model.limiter import Limiter
from actors.model.policy import Batching
from actors.model.rates import Window
from actors.model.work import Ending
from actors.store import finish, timers, transaction
from actors.store.claim import batches, ordered_keys
from actors.store.jobs import replay
from actors.store.journal import changes, rewinding, steps
from actors.store.limits import limiters
from actors.store.limits.policies import Policies
from actors.store.preemption import victims
from actors.store.workflows import signals, waits
from actors.worker import maintenance
from actors.worker.dispatcher import Dispatcher
from actors.worker.handlers.batch import BatchAttempt
from actors.worker.preemption import Preemption
from actors.worker.scheduler import Scheduler
from actors.worker.slots import Slots
from actors.worker.workflows.journal import Journal
from tests.simulation import limits, simulate, world
from tests.support.long import long


async def do_nothing(*_):
    pass


def keep_claims_whose_reply_was_lost(patch):
    patch.setattr(world, "FAULTS", ["after", "lost commit"])
    patch.setattr(maintenance, "reconcile", do_nothing)  # It would find them too.
    patch.setattr(Scheduler, "_undo_claim", do_nothing)


def forget_jobs_that_still_run(patch):
    patch.setattr(maintenance, "reconcile", do_nothing)
    patch.setattr(Slots, "remove", lambda slots, claims: slots.claims.clear())


def number_the_tries_of_an_operation(patch):
    patch.setattr(world, "FAULTS", ["rolled back"])
    tries, write_counts = itertools.count(), transaction.Transaction.write_counts

    def write_and_tell(tx, shard=None):
        tx.defer("SELECT :number", {"number": next(tries)})
        write_counts(tx, shard)

    patch.setattr(transaction.Transaction, "write_counts", write_and_tell)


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
    def call(self, depth=0):
        plain, *_, asker = self.leaves
        return (plain if depth else asker).bind()

    patch.setattr(world.World, "call", call)
    patch.setattr(world, "CONCURRENCY", 1)
    patch.setattr(world, "DRAIN", 100)
    patch.setattr(Slots, "loans_on_offer", lambda slots: {})


@pytest.mark.parametrize(
    ("remove_guard", "complaint"),
    [
        (keep_claims_whose_reply_was_lost, "the scheduler is wrong"),
        (forget_jobs_that_still_run, "the scheduler is wrong"),
        long(number_the_tries_of_an_operation, "outside its transaction"),
        (make_a_move_that_is_not_in_the_table, "is not in the table"),
        (reuse_a_message, "changed after it was sent"),
        long(lend_no_slot, "never drained"),
    ],
)
def test_a_check_fails_without_its_guard(monkeypatch, remove_guard, complaint):
    remove_guard(monkeypatch)
    expect_complaint(complaint, range(0, 300, 3))


def expect_complaint(complaint, seeds, *world_type):
    """In some seeds, another check meets the fault first."""
    for seed in seeds:
        try:
            simulate(seed, *world_type)
        except (AssertionError, ExceptionGroup) as caught:
            if ExceptionGroup("", [caught]).subgroup(lambda error: complaint in str(error)):
                return
    pytest.fail(f"no seed complained: {complaint}")


def skip_operation(*_):
    yield from ()


def overlook_stored_steps(patch):
    take_in = Journal.take_in

    def take_in_waits(journal, rows):
        take_in(journal, [row for row in rows if row.kind != "step"])

    patch.setattr(Journal, "take_in", take_in_waits)


def store_no_result(patch):
    patch.setattr(steps, "_ADD_RESULTS", steps._ADD_RESULTS.replace("WHERE true", "WHERE false"))


def leave_signals_unread(patch):
    for name in ("_DELETE_SIGNALS", "_TAKE_SIGNALS"):
        patch.setattr(changes, name, getattr(changes, name) + " AND false")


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
    patch.setattr(waits, "_OLDEST_UNREAD", waits._OLDEST_UNREAD.replace("stored_at", "0"))


def suspend_a_cancelled_job(patch):
    record = finish._record_other_ending

    def record_unless_suspended(transitions, limiters, job, outcome):
        if outcome.ending is not Ending.SUSPENDED:
            record(transitions, limiters, job, outcome)

    patch.setattr(finish, "_record_other_ending", record_unless_suspended)


def set_no_timer(patch):
    patch.setattr(timers, "_NEXT", timers._NEXT.replace("min(due_at)", "min(NULL)"))
    patch.setattr(world, "DRAIN", 25)


def go_on_awaiting(patch):
    patch.setattr(steps, "stop_awaiting", lambda tx, ids: None)


def count_no_child_out(patch):
    patch.setattr(steps, "_SET_CHILDREN_LEFT", steps._SET_CHILDREN_LEFT + " AND false")


def count_no_replayed_child_in(patch):
    patch.setattr(replay, "_parents_of_called", lambda jobs: {})


def keep_steps_from_the_start(patch):
    patch.setattr(rewinding, "_DROP_PHASES", rewinding._DROP_PHASES + " AND false")


def drop_steps_on_every_replay(patch):
    patch.setattr(rewinding, "_DROP_PHASES", rewinding._DROP_PHASES.replace("phase >=", "9 >="))


@pytest.mark.long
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


def enqueue_only(patch, kind):
    """Crowd the jobs of one part of the world, so that its fault shows within a seed or two."""

    def call(self, depth=0):
        return getattr(self, "limits" if depth else kind).call()

    patch.setattr(world.World, "call", call)


def count_each_running_job_as_one(patch):
    patch.setattr(limiters, "total", lambda jobs, limit: sum(each.jobs for each in jobs))


def keep_no_window(patch):
    patch.setattr(Window, "spend", lambda window, log, *_: log)


def forget_what_keys_have_spent(patch):
    admit = Limiter.admit

    def admit_and_store_no_key(limiter, *arguments):
        admit(limiter, *arguments)
        limiter.changed &= not limiter.scope[2]

    patch.setattr(Limiter, "admit", admit_and_store_no_key)


def count_a_key_in_one_task_alone(patch):
    enqueue_only(patch, "limits")
    tasks_under = Policies.tasks_under

    def only_the_first(policies, scope):
        return tasks_under(policies, scope)[: 1 if scope.task == "account" else None]

    patch.setattr(Policies, "tasks_under", only_the_first)


def charge_nothing_more(patch):
    enqueue_only(patch, "limits")
    patch.setitem(limits.CHANCES, "report", 1)
    correct = Limiter.correct
    patch.setattr(Limiter, "correct", lambda self, at, change: correct(self, at, min(change, 0)))


def pause_nothing(patch):
    enqueue_only(patch, "limits")
    patch.setitem(limits.CHANCES, "pause", 0.6)
    patch.setattr(Limiter, "hold", lambda limiter, until: None)


def change_turns(patch, old, new):
    enqueue_only(patch, "order")
    first = ordered_keys._FIRST
    assert old in first
    patch.setattr(ordered_keys, "_FIRST", first.replace(old, new))


def give_the_turn_by_priority(patch):
    change_turns(patch, ", {place} LIMIT", ", rank, {place} LIMIT")
    patch.setattr(ordered_keys, "_NOT_STARTED", None)


def pass_jobs_that_are_delayed(patch):
    change_turns(patch, "AND task =", "AND (state <> 'scheduled' OR started_at) AND task =")


def free_a_key_during_a_backoff(patch):
    change_turns(patch, "AND task =", "AND (state <> 'scheduled' OR NOT failures) AND task =")


def free_a_key_during_a_wait(patch):
    change_turns(patch, "AND task =", "AND state <> 'waiting' AND task =")


def let_a_replayed_job_push_in(patch):
    change_turns(patch, f"ORDER BY {ordered_keys._STAGE},", "ORDER BY state <> 'dead',")


def skip_every_dead_job(patch):
    change_turns(patch, ">= r.stage", ">= max(r.stage, 1)")


def skip_no_dead_job(patch):
    change_turns(patch, ">= r.stage", ">= min(r.stage, 0)")


@pytest.mark.long
@pytest.mark.parametrize(
    ("remove_guard", "complaint"),
    [
        (count_each_running_job_as_one, "is past its cap"),
        (count_a_key_in_one_task_alone, "account of key"),
        (keep_no_window, "is past its rate"),
        (forget_what_keys_have_spent, "quota of key"),
        (charge_nothing_more, "is past its rate"),
        (pause_nothing, "was paused"),
        (give_the_turn_by_priority, "ahead of an older job"),
        (pass_jobs_that_are_delayed, "ahead of an older job"),
        (free_a_key_during_a_backoff, "while another kept its key"),
        (free_a_key_during_a_wait, "while another kept its key"),
        (let_a_replayed_job_push_in, "while another kept its key"),
        (skip_every_dead_job, "past a dead job"),
        (skip_no_dead_job, "nothing runs"),
    ],
)
def test_a_check_of_limits_or_order_fails_without_its_guard(monkeypatch, remove_guard, complaint):
    remove_guard(monkeypatch)
    expect_complaint(complaint, range(2, 300, 3))


def wait_for_no_batch(patch):
    patch.setattr(Batching, "max_wait", 0.0)


def take_every_job_that_is_ready(patch):
    patch.setattr(Batching, "size", 100)


def charge_a_batch_for_its_first_job(patch):
    patch.setattr(batches, "_costs_of", lambda jobs: dict(read_costs(jobs[0].costs)))


def give_results_in_reverse(patch):
    write = BatchAttempt._write_results

    def write_in_reverse(attempt, items):
        results = write(attempt, items)
        return dict(zip(results, reversed(results.values()), strict=True))

    patch.setattr(BatchAttempt, "_write_results", write_in_reverse)


def preempt_for_any_job(patch):
    offer = victims.Candidate.__new__

    def offer_as_lowest(kind, *fields, **more):
        return offer(kind, *fields[:4], 100, *fields[5:], **more)

    patch.setattr(victims.Candidate, "__new__", offer_as_lowest)


def count_a_release_as_a_failure(patch):
    record = finish._record_other_ending

    def count_and_record(transitions, limiters, job, outcome):
        job.failures += outcome.ending is Ending.RELEASED
        record(transitions, limiters, job, outcome)

    patch.setattr(finish, "_record_other_ending", count_and_record)


def hand_over_no_slot(patch):
    patch.setattr(Preemption, "heirs", lambda *_: {})


@pytest.mark.long
@pytest.mark.parametrize(
    ("remove_guard", "complaint", "first_seed"),
    [
        (wait_for_no_batch, "did not wait", 2),
        (take_every_job_that_is_ready, "more than one batch", 2),
        (charge_a_batch_for_its_first_job, "is past its", 2),
        (give_results_in_reverse, "the result of another row", 2),
        (preempt_for_any_job, "need not give way", 5),
        (count_a_release_as_a_failure, "being preempted cost", 5),
        (hand_over_no_slot, "took the slot", 5),
    ],
)
def test_a_check_of_batches_or_preemption_fails_without_its_guard(
    monkeypatch, remove_guard, complaint, first_seed
):
    remove_guard(monkeypatch)
    expect_complaint(complaint, range(first_seed, 300, 6))
