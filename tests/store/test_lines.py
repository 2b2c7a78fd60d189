"""The line at a limiter."""

import json
import random

from actors.model.limiter import Limiter, Scope, Usage, Waiter
from actors.model.policy import Limits
from actors.store.claim.groups import Group
from actors.store.claim.lines import Lines
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import ClaimRequest
from actors.store.limits.limiters import Limiters
from actors.store.schema.stored_json import read_usage, write_usage

NOW = 100.0


def test_of_the_lanes_in_a_line_just_one_has_the_turn():
    seeded = random.Random(0)
    for _ in range(1000):
        # Lanes that have joined at different limiters can have waited equally long.
        places = [
            Waiter(seeded.randint(1, 2), seeded.choice("ab"), task, seeded.randint(-1, 1), "", 10)
            for task in "vwxyz"[: seeded.randint(2, 5)]
        ]
        line = {place.lane: place._replace(kept_until=NOW + 1) for place in places}
        limiter = Limiter(Scope.of_limit("disk"), Limits(cap=10), Usage(line=line), NOW)
        outlook = Outlook()
        lines = Lines(ClaimRequest(1, 1, "vwxyz", outlook), Limiters(now=NOW), ())
        groups = [Group(outlook.lane(x.lane), None, x.rank, x.key, 1, 0) for x in places]

        [first] = [group for group in groups if not lines.refusals(group, [limiter], {"disk": 10})]

        assert first.rank == min(x.rank for x in places if x.queue == first.lane.queue)


def test_a_place_that_format_2_stored_is_kept():
    place = [90.0, "bulk", "backup", -1, "acme", 80, 101.0, 100.5, 0.25]
    usage = read_usage(json.dumps([0.0, 0.0, 99.0, 0.0, [], 0.0, [], [], 0.0, [place]]))

    expected = Waiter(90.0, "bulk", "backup", -1, "acme", 80, kept_until=101.0, claims=0.25)
    assert usage.line == {("bulk", "backup"): expected}
    assert read_usage(write_usage(usage)).line == usage.line
