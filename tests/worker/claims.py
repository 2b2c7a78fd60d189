"""Claims that no store made, for testing one actor by itself."""

from actors.model.work import Claim, Origin


def claim(job_id, **fields):
    origin = Origin("default", "task", "", 1, 0.0)
    plain = Claim(origin, job_id, "{}", None, 2, 0.0, 0, 0, 0, None, None, None, 0, 0.0, None)
    return plain._replace(**fields)
