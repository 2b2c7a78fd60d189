import pytest

from tests.simulation import simulate


@pytest.mark.parametrize("first", range(0, 180, 20))
def test_everything_drains_after_a_storm_of_faults(first):
    attempts = [len(simulate(seed)) for seed in range(first, first + 20)]
    assert sum(attempts) > 200


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7) != simulate(8)
