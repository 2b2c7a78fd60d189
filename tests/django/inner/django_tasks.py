"""Copied both to where workers look for tasks, and to where they do not."""

import asyncio

from django.tasks import task
from shop.models import Order


class Declined(Exception):
    pass


@task
def add(a, b=1):
    return (a + b,)


@task
def decline():
    raise Declined("no funds")


@task
def leave():
    raise SystemExit("it failed")


@task
async def leave_async():
    raise SystemExit("it failed")


@task(takes_context=True)
def second_time_lucky(context):
    if context.attempt == 1:
        raise Declined
    result = context.task_result
    return [result.id, result.status, result.task.priority, len(result.errors)]


@task
async def count_orders():
    await asyncio.sleep(0)
    return await Order.objects.acount()


@task
async def hang():
    await asyncio.Event().wait()


@task(queue_name="in order")
def save(email):
    Order.objects.create(email=email)
