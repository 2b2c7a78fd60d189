import pytest

from actors.store import finish, rescue
from actors.worker.handlers import stuck
from tests.faults.test_simulation_checks import expect_complaint
from tests.simulation import simulate
from tests.simulation.setbacks import Setbacks
from tests.support.long import long, seeds


@pytest.mark.parametrize("first", [0, *map(long, range(6, 42, 6))])
def test_everything_drains_after_a_storm_of_faults(first):
    attempts = [len(simulate(seed)) for seed in range(first, first + 6)]
    assert sum(attempts) > 60


@pytest.mark.parametrize("seed", seeds(20, quick=2))
def test_stops_and_lost_commits_strand_nothing_and_kill_nothing(seed):
    assert simulate(5 * seed, Setbacks)


def strand_jobs(tx, attempts):
    yield from ()


def count_as_a_crash(transitions, job):
    finish.record_crash(transitions, job, "its worker was stopped", is_guilty=False)


@pytest.mark.long
@pytest.mark.parametrize(
    ("module", "guard", "without", "complaint"),
    [
        (rescue, "hand_back_stranded", strand_jobs, "never drained"),
        (rescue, "hand_back", count_as_a_crash, "a crash"),
        (stuck, "keeps_its_place", lambda attempt: False, "passed their cap"),
    ],
)
def test_a_check_of_setbacks_fails_without_its_guard(
    monkeypatch, module, guard, without, complaint
):
    monkeypatch.setattr(module, guard, without)
    expect_complaint(complaint, range(60), Setbacks)


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7) != simulate(8)
