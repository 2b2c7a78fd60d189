"""A claim is look, choose, take. It costs the same for any mix of tasks, keys and limits.

The worker keeps an outlook of the jobs that are next (`outlook.py`). Say that it has 4 free slots,
and in view are `mail` 11 12 16, which has a rate, and `resize` 13 14 15 17.

1. Choose (`choose.py`). Going by the outlook, the oldest four are offered: 11 12 13 14.
2. Lock (`lock.py`). One trip finishes the last jobs, locks the rate and those four, and reads the
   limits afresh. The rate has one start left.
3. Admit (`admission.py`). The limiters let 11, 13 and 14 start. `mail` is held.
4. Take (`take.py`). A second trip makes them `running` under this claim's token, charges the rate,
   tops the outlook up (`look.py`) and commits. Another claim follows at once, for the fourth slot.

With no limits in view, the offer stands, and all the rest is one trip.
"""

from collections.abc import Sequence

from actors.model.work import Ending, Outcome
from actors.store import news
from actors.store.claim import awaited, look
from actors.store.claim.admission import Admission
from actors.store.claim.choose import choose
from actors.store.claim.groups import Lane
from actors.store.claim.lock import lock
from actors.store.claim.offer import Offer
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.settle import settle_and_take
from actors.store.claim.take import take_offered
from actors.store.finish import finish
from actors.store.news import News
from actors.store.sql.operation import Operation, reads_clock_itself, together
from actors.store.transaction import Transaction
from actors.store.workers import worker_of

# Among this many jobs, being one claim late for an urgent one means nothing.
_BULK = 32
_SECONDS_BETWEEN_LOOKS_FOR_WAITS = 1.0
CONTENDED_SECONDS = 0.05
"""How soon to look again for jobs that another transaction had locked."""


@reads_clock_itself
def finish_and_claim(
    tx: Transaction, outcomes: Sequence[Outcome], request: ClaimRequest
) -> Operation[Claimed | None]:
    """Store outcomes, and claim jobs for the slots that they free. None if no claim was tried.

    After the commit, pass the result to `conclude`.
    """
    may_wait = request.waits_for_locks and tx.dialect.concurrent and request.slots > 0
    # Limits are locked before any job that another worker may want, or the two could wait for each
    # other. Jobs that have simply completed are not such, and need not keep a limit locked.
    if may_wait and (
        names := [x for lane in request.lanes() if lane.has_jobs for x in lane.rules.locks]
    ):
        may_wait = not (tx.distrusted and outcomes) and all(map(_locks_only_itself, outcomes))
        if request.expects_jobs and not may_wait:
            tx.lock(names)
    elif outcomes:
        may_wait = False
    if outcomes:
        yield from finish(tx, outcomes)
        tx.send_ahead(len(outcomes))
    if not request.slots or not (request.expects_jobs or tx.made_ready):
        return None
    if tx.made_ready and not request.has_news:
        request = request._replace(has_news=True)
    return (yield from _claim(tx, request, may_wait=may_wait))


def _locks_only_itself(outcome: Outcome) -> bool:
    return outcome.ending is Ending.COMPLETED and not (outcome.others or outcome.needs_locks)


def conclude(request: ClaimRequest, result: Claimed, seconds: float) -> None:
    """Take stock of a claim that has committed, and of the look that went with its commit."""
    if (outlook := result.outlook) is None or result.reply_lost:
        return
    outlook.commit(seconds)
    request = request._replace(outlook=outlook) if outlook is not request.outlook else request
    if outlook.snoozes.owed:
        outlook.let_snoozers_in()
    outlook.note_opening(result.holds)
    outlook.was_short = len(result.claims) < request.slots
    if outlook.was_short:
        if not (result.locked_out or result.is_waiting_to_be_alone):
            result.has_more |= has_more(request.less([x.origin.task for x in result.claims]))
        if outlook.has_just_missed:
            result.contended = True
            count_by = outlook.now + CONTENDED_SECONDS
            outlook.counted_at = min(outlook.counted_at, count_by - look.COUNT_SECONDS)


def has_more(request: ClaimRequest) -> bool:
    """Whether another claim, made at once, might start a job."""
    if request.outlook.is_to_be_counted or look.has_more_to_see(request):
        return True
    lanes = [lane for lane in _lanes_with_jobs(request) if not lane.held_by]
    return bool(lanes and choose(request._replace(slots=1), lanes).served)


def _claim(tx: Transaction, request: ClaimRequest, *, may_wait: bool) -> Operation[Claimed]:
    outlook = request.outlook
    outlook.begin(request.now)
    outlook.hear(News(*tx.write_news(heard_by=worker_of(request.token))), request.serves)
    result = Claimed(outlook)
    if _is_to_look_first(tx, request, request.lanes()):
        yield from look.look_first(tx, request)
        result.has_heard_news = True

    lanes = _lanes_with_jobs(request)
    if _has_limits(request, lanes) or not (
        yield from take_offered(tx, request, choose(request, lanes), result)
    ):
        yield from _take_under_limits(tx, request, lanes, result, may_wait)
    with_news = not result.has_heard_news and look.is_news_due(request)
    look.look_with_commit(tx, request, with_news=with_news)
    result.has_heard_news |= with_news
    return result


def _lanes_with_jobs(request: ClaimRequest) -> list[Lane]:
    if 1 in request.trials.watched:  # A suspect is running alone.
        return []
    return [lane for lane in request.lanes() if lane.has_jobs]


def _has_limits(request: ClaimRequest, lanes: list[Lane]) -> bool:
    if any(lane.named or (lane.rules.is_limited and lane.in_turn) for lane in lanes):
        return True
    windows = (window for lane in lanes for window in lane.windows.values())
    has_keys = (len(window.groups) > ("" in window.groups) for window in windows if window.in_turn)
    return request.outlook.policies.has_keyed_rows and any(has_keys)


def _is_to_look_first(tx: Transaction, request: ClaimRequest, lanes: list[Lane]) -> bool:
    if look.is_blind(request, lanes) or not any(lane.in_turn or lane.named for lane in lanes):
        return True
    if not request.has_news or (tx.pipelined and _has_limits(request, lanes)):
        return False  # Under limits the news comes with the locks.
    return request.slots < _BULK or request.outlook.was_short


def _take_under_limits(
    tx: Transaction, request: ClaimRequest, lanes: list[Lane], result: Claimed, may_wait: bool
) -> Operation[None]:
    outlook = request.outlook
    offer = choose(request, lanes, outlook.spare)
    hears = not result.has_heard_news and look.is_news_due(request)
    # The bookmark comes first. Whatever frees a key that is found held is then in the next news.
    mark, heard, locked, suspended = yield from together(
        news.bookmark(tx) if hears else together(),
        look.read_news(tx, request) if hears else together(),
        lock(tx, outlook, lanes, offer.jobs, may_wait=may_wait),
        _find_suspended(tx, request, lanes),
    )
    outlook.store_clock_ahead = tx.now - outlook.now
    result.locked_out = len(locked.lanes) < len(lanes)
    if suspended and (yield from awaited.claim_stranded(tx, request, suspended, result)):
        result.has_more = True
        return

    # A small claim waits for an urgent job, but not twice running, or it might never start any.
    may_be_patient = request.slots < _BULK and not outlook.was_patient
    outlook.was_patient = bool(may_be_patient and heard and _is_outranked(request, offer, heard))
    if outlook.was_patient:
        result.has_more = True
    else:
        gate = Admission(request, locked, suspended)
        slots_left = gate.admit_offer(offer)
        yield from settle_and_take(tx, request, gate, result, slots_left > 0)
        # Each suspect that has left may have kept another off the offer.
        has_left = any(x.held_until or not outlook.has(x) for x in offer.suspects)
        result.has_more |= has_left and any(lane.named for lane in lanes)
    if mark:
        look.hear(tx, request, mark, heard)
    result.has_heard_news |= hears


def _is_outranked(request: ClaimRequest, offer: Offer, heard: News) -> bool:
    """Whether the news is of a job that should go before one on offer."""
    lowest = {group.lane.queue: group.rank for group, _ in offer.served}
    ready = [x for x in heard.ready if request.serves(x.queue, x.task)]
    return any(x.rank < lowest.get(x.queue, x.rank) for x in ready)


def _find_suspended(
    tx: Transaction, request: ClaimRequest, lanes: list[Lane]
) -> Operation[set[str]]:
    outlook = request.outlook
    if outlook.now < outlook.looked_for_waits_at + _SECONDS_BETWEEN_LOOKS_FOR_WAITS:
        return set()
    outlook.looked_for_waits_at = outlook.now
    return (yield from awaited.find_suspended(tx, outlook.policies, [x.task for x in lanes]))
