"""After the choice: moving the outlook on, and noting what is held and until when."""

import math

from actors.model.limiter import HoldReason, Refusal, Scope
from actors.store.claim.admission import Admission
from actors.store.claim.groups import Group
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.take import take_admitted
from actors.store.limits import reading
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

# These hold one group. Any other reason holds its key at every priority.
_OF_ONE_RANK = HoldReason.BATCH, HoldReason.ORDER


def settle_and_take(
    tx: Transaction, request: ClaimRequest, gate: Admission, result: Claimed, has_free_slots: bool
) -> Operation[None]:
    yield from take_admitted(tx, request, gate, result)  # A server works on that meanwhile.
    settle(request, gate, result, has_free_slots)
    reading.save(tx, gate.limiters)


def settle(request: ClaimRequest, gate: Admission, result: Claimed, has_free_slots: bool) -> None:
    """It does no I/O."""
    outlook, now = request.outlook, gate.limiters.now
    outlook.move_on(gate.served, gate.used)
    gate.store_lines(has_free_slots=has_free_slots)
    result.is_waiting_to_be_alone = gate.is_waiting_to_be_alone

    for lane, refusals in gate.held_lanes():
        lane.held_by = Scope(*refusals[0].limiter.scope) if refusals else None
        lane.last_started = gate.started_in[lane]
        lane.is_probing = any(limiter.probing for limiter in gate.of_lane[lane])
        for limiter, _, until, _ in refusals if lane.has_jobs else ():
            if until < math.inf:
                # The scheduler skips a whole queue or task that is held, but not a mere lane.
                scope = limiter.scope if limiter.capacity <= 0 else lane.name
                result.holds[Scope(*scope)] = until - now
    held: dict[Group, Scope] = {}
    for group, refusal in gate.held_groups():
        if job := gate.out_of_turn.get(group):
            group.pick([job])
        else:
            held[group] = _hold(outlook, group, refusal, refusal.until - now)

    for group, started in gate.started.items() if outlook.snoozes.newest else ():
        if bound_by := held.get(group) or group.lane.held_by:
            outlook.snoozes.note_started(group, started, bound_by)
    outlook.note_waste(request.slots, len(held.keys() - gate.started.keys()) + gate.passed_over)


def _hold(outlook: Outlook, group: Group, refusal: Refusal, seconds: float) -> Scope:
    limiter, windows = refusal.limiter, group.lane.windows
    scope, until = tuple.__new__(Scope, limiter.scope), outlook.now + seconds
    group.is_probing = limiter.probing
    outlook.hold(group, until, scope)
    if len(windows) > 1 and refusal.reason not in _OF_ONE_RANK:
        for each in [x for window in windows.values() if (x := window.groups.get(group.key))]:
            if limiter.capacity <= 0 or each.rank > group.rank:
                outlook.hold(each, until, scope)
    return scope
