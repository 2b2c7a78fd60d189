"""A task that fails in each place. A child process imports this."""

import sentry_sdk

import actors

ONCE = actors.Retry(attempts=1)


def charge(tenant, card):
    if tenant:
        sentry_sdk.set_user({"id": tenant})
        sentry_sdk.add_breadcrumb(message=tenant)
        sentry_sdk.get_current_scope().set_tag("tenant", tenant)
    raise KeyError("plan")


@actors.task(retry=ONCE)
async def in_trio(tenant: str | None, card: str) -> None:
    charge(tenant, card)


@actors.task(retry=ONCE)
def in_thread(tenant: str | None, card: str) -> None:
    charge(tenant, card)


@actors.task(retry=ONCE, runs_in="asyncio")
async def in_asyncio(tenant: str | None, card: str) -> None:
    charge(tenant, card)


@actors.task(retry=ONCE, runs_in="process")
def in_process(tenant: str | None, card: str) -> None:
    charge(tenant, card)


PLACES = [in_trio, in_thread, in_asyncio, in_process]
