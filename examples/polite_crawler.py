"""Crawl a site that has a quota per tenant, with two workers, through good times and bad.

    pip install httpx
    python examples/polite_crawler.py

The site is a server on loopback that this program starts. The crawl has three rounds:

1. The quota is what the task declares, so no request draws a 429.
2. The site lowers its quota. Each 429 holds that tenant, on both workers, for its Retry-After.
3. The site goes down. The breaker opens, and only probes go out until it is back.
"""

import math
import tempfile
import threading
import time
from collections import Counter
from contextlib import AsyncExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import trio

import actors

TENANTS = ["ash", "birch", "cedar"]
QUOTA = 10  # Requests per second, for each tenant.


@actors.task(
    name="fetch",
    timeout=30,
    retry=actors.Retry(base=0.1, cap=1),
    rate_limit_per_key=f"{QUOTA}/s",
    breaker=actors.Breaker(failures=3, window=1, cooldown=0.5, per_key=True),
)
async def fetch(path: str) -> str:
    response = await actors.current_job().state(httpx.AsyncClient).get(path)
    if response.status_code == 429:
        raise actors.RetryAfter(response.headers.get("Retry-After"), pause="key")
    if response.is_client_error:
        raise actors.GiveUp(f"{path} answered {response.status_code}")
    return response.raise_for_status().text


async def crawl(client: actors.Client, site: "Site", title: str, pages: int) -> None:
    """Fetch that many pages for each tenant, and report what the site saw."""
    site.answers.clear()
    jobs = await client.enqueue_many(
        fetch.bind(f"/{tenant}/{page}").options(key=tenant)
        for tenant in TENANTS
        for page in range(pages)
    )
    reasons: set[str] = set()

    async def watch_holds() -> None:
        while True:
            reasons.update(hold.reason for hold in (await client.snapshot()).holds)
            await trio.sleep(0.1)

    async with actors.unwrapped_nursery() as nursery:
        nursery.start_soon(watch_holds)
        texts = {await job.result() for job in jobs}
        nursery.cancel_scope.cancel()
    print(
        f"{title}: {len(texts)} of {len(jobs)} pages, {site.answers[429]} x 429, "
        f"{site.answers[503]} x 503; held by {', '.join(sorted(reasons)) or 'nothing'}"
    )


async def main(db: str, site: "Site") -> None:
    async with AsyncExitStack() as stack:
        http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{site.server_port}", trust_env=False)
        await stack.enter_async_context(http)
        # The workers share their limits through the database alone, as on two machines.
        for _ in range(2):
            client = await stack.enter_async_context(actors.open_client(db))
            await stack.enter_async_context(actors.open_worker(client, [fetch], state=[http]))

        await crawl(client, site, "declared rate", pages=25)
        site.quota = 2
        await crawl(client, site, "lowered quota", pages=6)
        site.quota, site.down_until = QUOTA, time.monotonic() + 2
        await crawl(client, site, "outage", pages=10)


class Site(ThreadingHTTPServer):
    """Gives each tenant a bucket of `quota` requests, which refills in a second."""

    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Page)
        self.quota = QUOTA
        self.down_until = 0.0
        self.answers: Counter[int] = Counter()
        self.lock = threading.Lock()
        self.buckets: dict[str, tuple[float, float]] = {}

    def admit(self, tenant: str) -> int:
        now = time.monotonic()
        if now < self.down_until:
            return 503
        tokens, then = self.buckets.get(tenant, (math.inf, now))
        tokens = min(self.quota, tokens + (now - then) * self.quota)
        if tokens < 1:
            return 429
        self.buckets[tenant] = tokens - 1, now
        return 200


class Page(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        with self.server.lock:
            status = self.server.admit(tenant=self.path.split("/")[1])
            self.server.answers[status] += 1
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(f"This is {self.path}".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Site() as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        trio.run(main, f"{directory}/crawl.db", site)
        site.shutdown()
