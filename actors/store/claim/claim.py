"""A claim is look, choose, take. It costs the same for any mix of tasks, keys and limits.

The worker keeps an outlook of the jobs that are next (`outlook.py`). Say that it has 4 free slots,
and in view are `mail` 11 12 16, which has a rate, and `resize` 13 14 15 17.

1. Choose (`choose.py`). Going by the outlook, the oldest four are offered: 11 12 13 14.
2. Lock (`lock.py`). One trip finishes the last jobs, locks the rate and those four, and reads the
   limits afresh. The rate has one start left.
3. Choose again, now by the limiters (`admission.py`): 11 13 14. `mail` is held.
4. Take (`take.py`). A second trip makes them `running` under this claim's token, charges the rate,
   tops the outlook up (`look.py`) and commits. Another claim follows at once, for the fourth slot.

With no limits in view, the first choice stands, and all the rest is one trip.
"""

from collections.abc import Sequence

from actors.model.work import Ending, Outcome
from actors.store import news
from actors.store.claim import awaited, look
from actors.store.claim.admission import Admission
from actors.store.claim.choose import Running, choose, count_running
from actors.store.claim.gates import Offer
from actors.store.claim.groups import Group, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.lock import lock, take_note
from actors.store.claim.ready_index import Found
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.settle import settle_and_take
from actors.store.claim.take import take_offered
from actors.store.claim.turns import QueueTurns
from actors.store.finish import finish
from actors.store.news import News
from actors.store.sql.operation import Operation, reads_clock_itself, together
from actors.store.transaction import Transaction
from actors.store.workers import worker_of

# Among this many jobs, being one claim late for an urgent one means nothing.
_BULK = 32
_MOST_SPARE = 2000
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
    if outlook.snoozes.newest:
        outlook.let_snoozers_in(request)
    outlook.note_opening(result.holds)
    if len(result.claims) < request.slots:
        result.has_more |= outlook.has_grown or outlook.is_to_be_counted
        result.has_more = result.has_more or look.has_more_to_see(request)
        if outlook.has_just_missed:
            result.contended = True
            count_by = outlook.now + CONTENDED_SECONDS
            outlook.counted_at = min(outlook.counted_at, count_by - look.COUNT_SECONDS)


def _claim(tx: Transaction, request: ClaimRequest, *, may_wait: bool) -> Operation[Claimed]:
    outlook = request.outlook
    outlook.begin(request.now)
    outlook.hear(News(*tx.write_news(heard_by=worker_of(request.token))), request)
    result = Claimed(outlook)
    lanes = request.lanes()
    if _is_to_look_first(tx, request, lanes):
        yield from look.look_first(tx, request)
        result.has_heard_news, lanes = True, request.lanes()
    lanes = [lane for lane in lanes if lane.has_jobs]

    outlook.has_grown = False
    running = count_running(request)
    is_done = False
    if not _has_limits(request, lanes):
        is_done = yield from _take_at_once(tx, request, lanes, running, result)
    if not is_done:
        yield from _take_under_limits(tx, request, lanes, running, result, may_wait)
    with_news = not result.has_heard_news and look.is_news_due(request)
    look.look_with_commit(tx, request, with_news=with_news)
    result.has_heard_news |= with_news
    return result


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
    return request.slots < _BULK or not request.outlook.can_fill(request.slots, lanes)


def _take_at_once(
    tx: Transaction, request: ClaimRequest, lanes: list[Lane], running: Running, result: Claimed
) -> Operation[bool]:
    """False if there are limits after all."""
    outlook, offer = request.outlook, Offer(request, lanes)
    turns = choose(request, offer, request.slots, running)

    def on_taken(found: dict[Group, Found]) -> None:
        taken, missed = take_note(outlook, offer.used, found)
        outlook.turns = turns
        outlook.pass_turns(offer.served)
        outlook.move_on(taken)
        result.has_more = offer.has_more or (missed > 0 and outlook.in_turn > 0)

    return not offer.used or (yield from take_offered(tx, request, offer.used, result, on_taken))


def make_offers(
    request: ClaimRequest, lanes: list[Lane], running: Running
) -> list[tuple[Offer, QueueTurns]]:
    """The jobs to lock. Those of lanes that were held last time take no slots from the others."""
    offers = []
    for are_held, slots in (False, request.slots + request.outlook.spare), (True, request.slots):
        if some := [lane for lane in lanes if bool(lane.held_by) is are_held]:
            offer = Offer(request, some)
            offers.append((offer, choose(request, offer, slots, running)))
    return offers


def _take_under_limits(
    tx: Transaction,
    request: ClaimRequest,
    lanes: list[Lane],
    running: Running,
    result: Claimed,
    may_wait: bool,
) -> Operation[None]:
    outlook = request.outlook
    offers = make_offers(request, lanes, running)
    wanted = {group: jobs for offer, _ in offers for group, jobs in offer.used.items()}
    hears = not result.has_heard_news and look.is_news_due(request)
    # The bookmark comes first. Whatever frees a key that is found held is then in the next news.
    mark, heard, locked, suspended = yield from together(
        news.bookmark(tx) if hears else together(),
        look.read_news(tx, request) if hears else together(),
        lock(tx, request, lanes, wanted, may_wait=may_wait),
        _find_suspended(tx, request, lanes),
    )
    outlook.store_clock_ahead = tx.now - outlook.now
    result.locked_out = len(locked.lanes) < len(lanes)
    if suspended and (yield from awaited.claim_stranded(tx, request, suspended, result)):
        return

    # A small claim lets news change its choice, but not twice running, or it might start nothing.
    is_patient = request.slots < _BULK and not outlook.was_patient
    if mark and is_patient:
        look.hear(tx, request, mark, heard)
        running = running or count_running(request)
    gate = Admission(request, locked, Lines(locked.limiters, request, locked.lanes, suspended))
    is_uncertain = outlook.has_grown or any(lane.held_by or lane.named for lane in lanes)
    gate.is_patient = is_patient and is_uncertain
    # If nothing has stood in the way lately, the second choice would be the same as the first.
    if is_uncertain or outlook.spare or result.locked_out or not offers:
        turns = choose(request, gate, request.slots, running)
    else:
        [(offer, turns)] = offers
        gate.admit_as_offered(offer)
    outlook.was_patient = gate.slots_left_free > 0
    if not outlook.was_patient:
        outlook.turns = turns

    started = sum([contender.started for contender in gate.contenders.values()])
    result.is_waiting_to_be_alone = gate.is_waiting_to_be_alone
    held = yield from settle_and_take(tx, request, gate, result, started < request.slots)
    outlook.spare = spare_for(request.slots, outlook.spare, held + locked.missed + gate.too_costly)
    if mark and not is_patient:
        look.hear(tx, request, mark, heard)
    result.has_heard_news |= hears


def _find_suspended(
    tx: Transaction, request: ClaimRequest, lanes: list[Lane]
) -> Operation[set[str]]:
    outlook = request.outlook
    if outlook.now < outlook.looked_for_waits_at + _SECONDS_BETWEEN_LOOKS_FOR_WAITS:
        return set()
    outlook.looked_for_waits_at = outlook.now
    return (yield from awaited.find_suspended(tx, outlook.policies, [x.task for x in lanes]))


def spare_for(slots: int, spare: int, wasted: int) -> int:
    """How many more jobs to offer next time, if so many of the last offer came to nothing."""
    offered = slots + spare
    needed = 1.5 * slots * wasted / max(offered - wasted, 0.01)
    lately = 0.9 * min(spare, 4 * slots)  # Waste varies, and a short claim costs far more.
    return int(min(max(needed, lately), 4 * offered, _MOST_SPARE))
