"""Listing the signals that jobs have been sent and have not received."""

from collections import defaultdict
from collections.abc import Collection

from actors.model.records import SignalInfo, moment
from actors.store.sql.operation import Operation

_BY_NAME = """
    SELECT job_id, name, count(*), min(sent_at) FROM actors_signals
    INDEXED BY actors_signals_by_name
    WHERE job_id IN :ids AND taken = 0 GROUP BY job_id, name ORDER BY min(id)"""


def describe(job_ids: Collection[int]) -> Operation[dict[int, list[SignalInfo]]]:
    infos: dict[int, list[SignalInfo]] = defaultdict(list)
    for job_id, name, count, sent_at in (yield _BY_NAME, {"ids": job_ids}):
        infos[job_id].append(SignalInfo(name, count, moment(sent_at)))
    return infos
