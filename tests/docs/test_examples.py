"""The order, crawler and web examples, each run as a program."""

import re
import sqlite3
from contextlib import closing

import httpx
import trio

import actors
from tests.support.examples import run, started


def test_an_order_and_its_job_exist_together(tmp_path):
    assert run("save_order", cwd=tmp_path).stdout.decode().splitlines() == [
        "order 1 saved for ada@example.com",
        "card declined for bob@example.com: no order and no job",
        "receipt for order 1 sent to ada@example.com",
    ]
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        assert connection.execute("SELECT email FROM orders").fetchall() == [("ada@example.com",)]


def test_the_crawler_is_polite_and_fetches_every_page(tmp_path):
    report = run("polite_crawler", cwd=tmp_path).stdout.decode()
    rounds = re.findall(r"(\d+) of (\d+) pages, (\d+) x 429, (\d+) x 503; held by (.*)", report)
    declared, lowered, outage = rounds
    assert declared[:4] == ("75", "75", "0", "0")
    assert lowered[:2] == ("18", "18")
    assert 0 < int(lowered[2]) <= 18  # Without the pause, four requests in five draw a 429.
    assert "retry_after" in lowered[4]
    assert outage[:2] == ("30", "30")
    assert 0 < int(outage[3]) < 40  # The rate alone lets some 55 through in those two seconds.
    assert "breaker" in outage[4]


async def poll(http, url, until):
    with trio.fail_after(60):
        while not until(job := (await http.get(url)).json()):
            await trio.sleep(0.02)
    return job


async def test_the_web_app_enqueues_reports_and_cancels(tmp_path):
    with started("web_app", "--port", 0, cwd=tmp_path) as server:
        address = server.stdout.readline().decode().split()[-1]
        async with httpx.AsyncClient(base_url=address, trust_env=False, timeout=60) as http:

            async def submit(below):
                return (await http.post("/primes", params={"below": below})).json()

            quick = await submit(1000)
            done = await poll(http, quick["url"], lambda job: job["state"] == "completed")
            assert done["result"] == 168

            slow = await submit(10**9)
            assert await submit(10**9) == slow
            running = await poll(http, slow["url"], lambda job: job["progress"])
            assert 0 < running["progress"]["done"] < running["progress"]["total"] == 10**9
            assert (await http.delete(slow["url"])).json() == {"cancelled": True}
            await poll(http, slow["url"], lambda job: job["state"] == "cancelled")

            assert (await http.get("/jobs/999")).status_code == 404
            assert (await http.get(f"/jobs/{10**30}")).status_code in (400, 404)
            assert (await http.post("/primes?below=-1")).status_code == 400

            unfinished = await submit(10**9)
            await poll(http, unfinished["url"], lambda job: job["state"] == "running")
        server.terminate()
        assert server.wait(60) == 0

    async with actors.open_client(tmp_path / "web.db") as client:
        assert (await client.job(unfinished["id"]).info()).state == "pending"
