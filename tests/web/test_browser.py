"""The page in Chromium, alone and under each host."""

import itertools
import json
import re
import shutil
from contextlib import ExitStack
from urllib.parse import urlencode

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.conftest import missing
from tests.support.long import long, long_on
from tests.support.proxy import Proxy
from tests.web.scene import (
    HOSTILE,
    LIMIT,
    QUEUE,
    SCHEDULE,
    SECRET,
    SIGNAL,
    STEP,
    TAG,
    echo,
    fail,
    open_scene,
)
from tests.web.servers import open_host

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE, DESKTOP = {"width": 375, "height": 700}, {"width": 1280, "height": 700}


def everywhere(*in_default_run):
    cases = itertools.product(["alone", "fastapi", "flask", "django"], ["sqlite", "postgres"])
    marked = [case if case == in_default_run else long(*case) for case in cases]
    return pytest.mark.parametrize(("host", "url"), marked, indirect=["url"])


@pytest.fixture(scope="module")
def browser():
    """Not for the session, since its event loop would be in the way of other tests."""
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


class Person:
    def __init__(self, context, entrance, root):
        self.root, self.complaints = root, []
        context.request.get(entrance)
        self.page = page = context.new_page()
        page.on("console", lambda message: self.complaints.append(message.text))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("dialog", lambda dialog: self.complaints.append(f"alert: {dialog.dismiss()}"))

    def open(self, path, **query):
        return self.page.goto(self.root + path + (f"?{urlencode(query)}" if query else ""))

    def act(self, link, question, outcome, **fields):
        self.page.locator("main a.button", has_text=re.compile(f"^{link}")).first.click()
        expect(self.page.locator("h1")).to_contain_text(question)
        for name, text in fields.items():
            self.page.locator(f".dialog [name={name}]").fill(text)
        self.page.locator(".dialog button").press("Enter")
        expect(self.page.get_by_role("status")).to_contain_text(outcome)

    def see(self, text):
        expect(self.page.locator("main")).to_contain_text(text)

    def let_it_refresh(self):
        """Twice, so that the first has surely been drawn."""
        for _ in range(2):
            with self.page.expect_response(lambda response: response.url == self.page.url):
                self.page.clock.run_for(30_000)
            self.page.wait_for_function("() => true")


@pytest.fixture
def arrive(browser):
    people = []
    with ExitStack() as stack:
        hosts = {}

        def log_in(host, url, user="admin", **options):
            if host not in hosts:
                hosts[host] = stack.enter_context(open_host(host, url))
            addresses = hosts[host](user)
            context = stack.enter_context(browser.new_context(**{"viewport": DESKTOP} | options))
            people.append(Person(context, *addresses))
            return people[-1]

        yield log_in
        assert [each for person in people for each in person.complaints] == []


def screens(scene):
    jobs = [scene.completed, scene.dead, scene.running, scene.flow, scene.broken_flow, scene.parent]
    return [
        *("", "jobs", "errors", "queues", "tasks", "limits", "schedules", "workers", "log"),
        f"queue?{urlencode({'name': QUEUE})}",
        f"task?{urlencode({'name': echo.name, 'range': '90d'})}",
        f"jobs?{urlencode({'tag': TAG, 'state': 'dead'})}",
        f"search?{urlencode({'q': HOSTILE[:40] + '!'})}",
        *(f"jobs/{job.id}" for job in jobs),
    ]


@everywhere("fastapi", "postgres")
def test_every_action(arrive, scene, host, url):
    admin = arrive(host, url)
    steer_jobs(admin, scene)
    steer_the_cluster(admin, scene)
    admin.open("log")
    admin.see("token holder" if host == "alone" else "admin<i>")
    admin.see(f"Pause queue {QUEUE}")


@everywhere("django", "sqlite")
def test_each_level_of_access(arrive, scene, host, url):
    stranger = arrive(host, url, "stranger")
    assert stranger.page.request.get(stranger.root).status == 403
    for user, has_payloads, has_actions in ("viewer", 0, 0), ("reader", 1, 0), ("operator", 0, 1):
        person = arrive(host, url, user)
        person.open(f"jobs/{scene.dead.id}")
        person.see("Bad<b>Error")
        assert (SECRET in person.page.content()) == has_payloads
        assert person.page.get_by_role("link", name="Replay").count() == has_actions
        assert not person.page.get_by_role("link", name="Enqueue again").count()
        posted = person.page.request.post(f"{person.root}do/resume?queue=none")
        assert posted.status == (200 if has_actions else 403)
        person.page.close()


def steer_jobs(admin, scene):
    admin.page.goto(admin.root.rstrip("/"))
    admin.page.keyboard.press("/")
    admin.page.keyboard.type(f"{scene.flow.id}\n")
    admin.see("It waits for the signal")
    admin.see(STEP)
    admin.act("Send it", "Send a signal", "Sent", value=json.dumps([HOSTILE]))
    assert scene.wait_for(scene.flow, "completed").result == [HOSTILE]

    admin.open(f"jobs/{scene.scheduled.id}")
    admin.act("Run now", "End the delay", "Ended the delay")
    scene.wait_for(scene.scheduled, "completed")
    admin.open(f"jobs/{scene.completed.id}")
    admin.act("Enqueue again", "again", "Enqueued job", arguments='{"text": "edited é"}')
    admin.page.get_by_role("status").get_by_role("link").first.click()
    admin.see("edited é")
    admin.see(TAG)

    admin.open(f"jobs/{scene.held.id}")
    admin.act("Cancel", "Cancel job", "Cancelled job")
    admin.act("Replay", "Replay job", "Replayed job")
    scene.wait_for(scene.held, "pending")
    admin.open(f"jobs/{scene.parent.id}")
    admin.act("Only failed children", "its failed children", "Replayed job")
    admin.open(f"jobs/{scene.broken_flow.id}")
    admin.see('"tidied"')
    admin.act("Replay from here", "from the step 'first'", "Replayed job")
    scene.wait_for(scene.broken_flow, "dead")
    admin.open(f"jobs/{scene.broken_flow.id}")
    admin.act("From the start", "from the start", "Replayed job")
    admin.open(f"jobs/{scene.dead.id}")
    admin.act("Purge", "Purge job", "Purged job")

    scene.wait_for(scene.parent, "dead")
    scene.run(scene.client.purge, task="parent")
    scene.bury(60)
    scene.run(scene.client.pause, task=fail)
    admin.open("errors")
    admin.act("Replay", "Replay 60 dead jobs", "Replayed 60 of 60 jobs")
    admin.open("jobs", task="fail")
    admin.act("Cancel all", "Cancel 60 unfinished jobs of task fail", "Cancelled 60 of 60 jobs")
    admin.act("Purge all", "Purge 60 finished jobs", "Purged 60 jobs")
    admin.see("No jobs match")
    scene.run(scene.client.resume, task=fail)
    scene.run(scene.client.enqueue, echo.bind("").options(delay=3600))
    admin.open("jobs", state="scheduled")
    admin.act("Run all now", "End the delay of 1 scheduled job", "1 of 1 job")


def steer_the_cluster(admin, scene):
    admin.open("queue", name=QUEUE)
    admin.act("Pause", f"Pause queue {QUEUE}", "Paused queue")
    admin.open("")
    admin.act("Resume", f"Resume queue {QUEUE}", "Resumed queue")
    admin.act("Override", "Override limit", "cap 2", cap="2")
    scene.wait_for(scene.held, "running")
    admin.open("limits")
    admin.see(LIMIT.name[:80])
    admin.act("Reset", "End the override", "cap 1")

    admin.open("schedules")
    admin.act("Run now", SCHEDULE.name, "Enqueued job")
    admin.act("Pause", SCHEDULE.name, "Paused")
    assert scene.run(scene.client.schedules)[0].paused
    admin.act("Resume", SCHEDULE.name, "Resumed")
    admin.open("workers")
    admin.act("Drain", "Drain worker", "to drain")
    scene.wait_for(scene.running, "pending")


@pytest.mark.parametrize(
    ("viewport", "theme", "url", "stride"),
    [
        (PHONE, "dark", "sqlite", 5),  # Every fifth screen, since axe is slow.
        long(PHONE, "dark", "sqlite", 1),
        long(PHONE, "light", "postgres", 1),
        long(DESKTOP, "light", "sqlite", 1),
        long(DESKTOP, "dark", "postgres", 1),
    ],
    indirect=["url"],
)
def test_every_screen_fits_is_accessible_and_keeps_text_as_text(
    arrive, scene, url, viewport, theme, stride
):
    admin = arrive("alone", url, viewport=viewport, color_scheme=theme)
    admin.page.request.post(f"{admin.root}do/pause?{urlencode({'queue': QUEUE})}")
    dialogs = ["do/replay-all?state=dead", f"do/enqueue-again?job={scene.dead.id}"]
    for screen in [*screens(scene), *dialogs][::stride]:
        assert admin.open(screen).ok
        assert admin.page.locator("main img, main script").count() == 0, screen
        assert admin.page.evaluate("document.documentElement.scrollWidth <= innerWidth"), screen
        found = Axe().run(admin.page).response["violations"]
        serious = [x for x in found if x["impact"] in ("serious", "critical")]
        assert [(x["id"], x["nodes"][0]["html"]) for x in serious] == [], screen


@long_on("postgres")
def test_a_refresh_disturbs_nothing(arrive, scene, url):
    admin = arrive("flask", url, timezone_id="Asia/Tokyo", locale="en-GB")
    page = admin.page
    page.clock.install()
    scene.bury(60)
    admin.open("jobs", state="dead")
    page.get_by_text("Filters").click()
    page.get_by_label("Tag").press_sequentially("half-typ")
    page.evaluate("scrollTo(0, 100)")
    scene.bury(1)
    admin.let_it_refresh()
    expect(page.locator("h1")).to_have_text("Jobs 65")
    page.keyboard.type("ed")
    expect(page.get_by_label("Tag")).to_have_value("half-typed")
    assert page.evaluate("scrollY") == 100

    page.locator("tbody tr").last.select_text()
    selected = page.evaluate("getSelection().toString()")
    scene.bury(1)
    admin.let_it_refresh()
    assert page.evaluate("getSelection().toString()") == selected != ""
    page.evaluate("getSelection().removeAllRanges()")
    admin.let_it_refresh()
    expect(page.locator("h1")).to_have_text("Jobs 66")

    admin.open(f"jobs/{scene.flow.id}")
    enqueued = scene.run(scene.flow.info).created_at
    admin.see(f"{(enqueued.hour + 9) % 24:02}:{enqueued:%M:%S}")
    scene.run(scene.flow.signal, SIGNAL, "it is live")
    scene.wait_for(scene.flow, "completed")
    admin.let_it_refresh()
    admin.see('"it is live"')


@pytest.mark.long
def test_a_banner_shows_while_the_database_is_away(arrive, cluster, postgres_url):
    with open_scene(postgres_url), Proxy(cluster.port) as proxy:
        admin = arrive("flask", proxy.url_for(postgres_url))
        admin.open("queues")
        proxy.refuse()
        proxy.cut()
        expect(admin.page.get_by_role("alert")).to_contain_text("The database is away")
        admin.see(QUEUE)
        assert admin.open("tasks").status == 503
        proxy.refuse(False)
        admin.see(echo.name)
        admin.complaints = [each for each in admin.complaints if "503" not in each]
