"""How many times each everyday path waits for PostgreSQL."""

import pytest

from tests.support import round_trips


@pytest.mark.parametrize(
    ("path", "options", "trips"),
    [
        (round_trips.enqueue, {}, 1),
        (round_trips.job_to_job, {}, 1),
        (round_trips.job_to_job, {"limited": True}, 2),
        (round_trips.enqueue_to_result, {}, 4),
    ],
    ids=["enqueue", "job to job", "job to job under limits", "enqueue to result"],
)
def test_round_trips(postgres_url, path, options, trips):
    assert path(postgres_url, **options) == trips


@pytest.mark.parametrize(("limited", "trips"), [(True, 2), (False, 1)])
def test_a_claim_takes_the_same_trips_for_any_mix(postgres_url, limited, trips):
    assert round_trips.claim_of_a_mix(postgres_url, limited=limited) == trips
