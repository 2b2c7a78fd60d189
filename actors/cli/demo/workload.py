"""The demo's workload: a small media site. The jobs are real; the outside world is simulated."""

import hashlib
import itertools
import random
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import trio

import actors

_TICK = 0.25
_BACKLOG = 2000
_TENANTS = ("acme", "globex", "initech")
# The payment gateway is down for the first part of each cycle.
_OUTAGE, _CYCLE = 8, 30
_REVIEW_TICKS = 80
# Captions and translations share one allowance, and each job takes as much as its text is long.
_TOKENS = actors.Limit("model-tokens", rate="30000/10s")


async def _work(steps: int, seconds: float, message: str) -> None:
    for step in range(steps):
        actors.current_job().progress(step, steps, message)
        await trio.sleep(seconds / steps)


@actors.task(name="encode_segment", queue="video", max_concurrent=5)
async def encode_segment(video: str, height: int, number: int) -> int:
    await _work(20, random.uniform(2, 5), f"{height}p, part {number + 1}")
    return height * random.randrange(900, 1100)


async def _total_size(_: None, children: actors.Children[int]) -> int:
    return sum(await children.results())


@actors.task(name="transcode", queue="video", finalize=_total_size)
async def transcode(video: str, height: int) -> None:
    actors.current_job().spawn_children(encode_segment.bind(video, height, n) for n in range(3))


@actors.task(name="publish_video", queue="video", finalize=_total_size)
async def publish_video(video: str) -> None:
    actors.current_job().spawn_children(transcode.bind(video, height) for height in (720, 1080))


@actors.task(name="thumbnail", queue="images")
def thumbnail(image: int) -> str:
    """A plain function, so it runs in a thread. A few of its jobs can never succeed."""
    if image % 300 == 7:
        raise actors.GiveUp("the file is not an image")
    return hashlib.sha256(random.randbytes(100_000)).hexdigest()


@actors.task(name="send_email", queue="mail", rate_limit="8/s")
async def send_email(to: str) -> None:
    await trio.sleep(random.uniform(0.05, 0.4))


@actors.task(
    name="webhook", queue="hooks", max_concurrent_per_key=2, retry=actors.Retry(3, base=0.5)
)
async def webhook(event: int) -> None:
    await trio.sleep(random.uniform(0.1, 0.4))
    if event % 40 == 1 or random.random() < 0.2:
        raise ConnectionResetError("the receiver hung up")


@actors.task(
    name="charge_card", queue="billing", breaker=actors.Breaker(failures=3, window=10, cooldown=5)
)
async def charge_card(order: int, opened_at: float) -> str:
    await trio.sleep(0.1)
    if (trio.current_time() - opened_at) % _CYCLE < _OUTAGE:
        raise ConnectionError("the payment gateway answered 503")
    return f"receipt-{order}"


@actors.task(name="caption", queue="model", limits=[_TOKENS])
async def caption(tokens: int) -> None:
    actors.current_job().logger.info("asking the model, for about %d tokens", tokens)
    await _work(10, tokens / 1500, f"{tokens:,} tokens")


@actors.task(name="translate", queue="model", limits=[_TOKENS])
async def translate(tokens: int) -> None:
    for word in [
        "Bienvenue",
        "dans",
        "notre",
        "atelier,",
        "où",
        "chaque",
        "pièce",
        "est",
        "faite",
        "à",
        "la",
        "main.",
    ]:
        actors.current_job().emit(f"{word} ")
        await trio.sleep(0.05)


async def _note(text: str) -> str:
    actors.current_job().logger.info(text)
    await trio.sleep(0.5)
    return text


@actors.task(name="refund", queue="billing")
async def refund(order: int) -> str:
    """A workflow. It holds no slot while it waits for a person."""
    job = actors.current_job()
    await job.step("check", _note, f"order {order} was paid by card")
    await job.step("ask", _note, "asked the support desk for approval")
    if not await job.receive("approval", bool, timeout=timedelta(days=3)):
        return "declined"
    await job.step("pay", _note, "paid it back")
    return "refunded"


SCHEDULES = [
    actors.Schedule("digest", timedelta(seconds=30), send_email.bind("digest@example.com")),
    actors.Schedule("nightly-recap", "0 2 * * *", publish_video.bind("recap.mov")),
]

TASKS: list[actors.Task[..., Any, Any]] = [
    publish_video,
    transcode,
    encode_segment,
    thumbnail,
    send_email,
    webhook,
    charge_card,
    caption,
    translate,
    refund,
]


def _arrivals(tick: int, images: Iterator[int], began: float) -> Iterator[actors.Call[Any]]:
    yield from map(thumbnail.bind, itertools.islice(images, random.randrange(4, 20)))
    yield webhook.bind(tick).options(key=random.choice(_TENANTS))
    if tick % 2 == 0:
        yield charge_card.bind(tick, began)
    if tick % 24 == 0:
        yield publish_video.bind(f"clip-{tick // 24}.mov").options(tags=[f"clip:{tick // 24}"])
    if tick % 40 == 0:  # A little under what the limit allows, but all at once.
        for task, size in [(caption, 4000), (translate, 600)] * 6:
            tokens = random.randrange(size * 3 // 4, size * 5 // 4)
            yield task.bind(tokens).options(cost={_TOKENS: tokens})
    if tick % _REVIEW_TICKS == 0:
        yield refund.bind(tick).options(tags=[f"customer:{random.choice(_TENANTS)}"])
    if tick % 60 == 0:
        yield from (send_email.bind(f"reader{n}@example.com") for n in range(80))
        yield send_email.bind("editor@example.com").options(delay=45)


async def feed(client: actors.Client) -> None:
    """Enqueue for ever, but not into a backlog that pauses have made."""
    images, began = itertools.count(), trio.current_time()
    for tick in itertools.count():
        queues = (await client.snapshot()).queues
        full = {name for name in queues if queues[name][actors.State.PENDING] > _BACKLOG}
        calls = _arrivals(tick, images, began)
        await client.enqueue_many(call for call in calls if call.task.policy.queue not in full)
        if tick % _REVIEW_TICKS == 0:
            await _approve_older_refunds(client)
        await trio.sleep(_TICK)


async def _approve_older_refunds(client: actors.Client) -> None:
    """The support desk. It leaves the newest, so that one is always waiting."""
    for job in (await client.find(task=refund, state=actors.State.WAITING))[1:]:
        await client.job(job.id).signal("approval", True)
