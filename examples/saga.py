"""A trip is booked with three services. If it fails or is cancelled, what was booked is undone.

    export ACTORS_DB=trips.db
    cd examples && actors worker saga

In another terminal, with the same folder and ACTORS_DB:

    actors enqueue saga:book_trip '{"city": "Lisbon"}'
    actors signal 1 confirmed        # or `actors cancel 1`, which undoes all three
    actors enqueue saga:book_trip '{"city": "Venice"}'    # has no cars, so it undoes itself
"""

from datetime import timedelta

import actors

SERVICES = ["flight", "hotel", "car"]
# A service that is down is tried a few times. One that says no is not asked again.
WHILE_DOWN = actors.Retry(attempts=5, on=(ConnectionError, TimeoutError))


class SoldOut(Exception):
    pass


async def book(service: str, city: str, key: str) -> str:
    if (service, city) == ("car", "Venice"):
        raise SoldOut(f"no {service} in {city}")
    print(f"booked a {service} in {city}", flush=True)
    return key


@actors.task
async def cancel_booking(service: str, key: str) -> None:
    # It may be called for a booking that was never made. A real service would look the key up.
    print(f"cancelled any {service}", flush=True)


@actors.task
async def book_trip(city: str) -> list[str]:
    job, bookings = actors.current_job(), []
    for service in SERVICES:
        key = job.idempotency_key(service)
        # Before the step, since a worker may die between the booking and its record.
        await job.on_abort(service, cancel_booking.bind(service, key))
        step = actors.Step(service, retry=WHILE_DOWN, timeout=30)
        bookings.append(await job.step(step, book, service, city, key))
    await job.receive("confirmed", timeout=timedelta(days=1))
    return bookings
