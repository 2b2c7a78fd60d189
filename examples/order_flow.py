"""An order as one workflow: a charge, an approval, a day's wait, then a label or a refund.

Start a worker, which may be stopped and started again at any point:

    export ACTORS_DB=orders.db
    cd examples && actors worker order_flow

In another terminal, with the same folder and ACTORS_DB:

    actors enqueue order_flow:order '{"number": 1, "cents": 2500}'
    actors show 1                    # charged, and waiting for approval
    actors signal 1 approval true    # or false, which refunds it
    actors signal 1 withdrawal       # within a day of the approval, this refunds it too
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import actors

TIME_TO_APPROVE = timedelta(days=3)
COOLING_OFF = timedelta(days=1)


@dataclass
class Payment:
    reference: str
    cents: int


async def charge(number: int, cents: int, idempotency_key: str) -> Payment:
    # A real payment service would be given the key. If the worker is killed between the charge
    # and the storing of this step, the step runs again, and the key prevents a second charge.
    print(f"order {number}: charged {cents} cents", flush=True)
    return Payment(idempotency_key, cents)


async def refund(number: int, payment: Payment) -> None:
    print(f"order {number}: refunded {payment.cents} cents", flush=True)


@actors.task(max_concurrent=1)  # There is one printer.
async def print_label(number: int) -> str:
    print(f"order {number}: label printed", flush=True)
    return f"parcel-{number}"


@actors.task
async def order(number: int, cents: int) -> str:
    job = actors.current_job()
    payment = await job.step("charge", charge, number, cents, job.idempotency_key("charge"))
    if await is_approved() and not await is_withdrawn():
        with suppress(actors.JobFailed):  # An order that cannot be sent is refunded too.
            return await job.call("label", print_label.bind(number))
    await job.step("refund", refund, number, payment)
    return "refunded"


async def is_approved() -> bool:
    try:
        return await actors.current_job().receive("approval", bool, timeout=TIME_TO_APPROVE)
    except TimeoutError:
        return False


async def is_withdrawn() -> bool:
    """Wait for a day, as `sleep` would, unless the customer changes their mind."""
    try:
        await actors.current_job().receive("withdrawal", timeout=COOLING_OFF)
    except TimeoutError:
        return False
    return True
