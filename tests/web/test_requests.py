"""What the page answers, whatever a browser would make of it."""

import html
import os
import re
from urllib.parse import urljoin, urlsplit

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.test import Client

import actors
import actors.web
from actors.store.search import listing
from actors.web.site import MOST_BODY_BYTES
from tests.support.long import long, long_on
from tests.web.hosts import USERS
from tests.web.scene import KEY, SECRET, TAG, echo, fail
from tests.web.servers import alone

on_sqlite = long_on("postgres")


@pytest.fixture
def visit(scene, url):
    def who(request):
        return USERS.get(request.headers.get("User"))

    app = actors.web.wsgi_app(url, authorize=who)

    def request(path, user="admin", method="GET", headers=None, follow_redirects=False, **options):
        headers = {"User": user, **(headers or {})}
        response = Client(app).open(path, method=method, headers=headers, **options)
        if follow_redirects and response.location:  # Werkzeug cannot follow a relative address.
            return request(urljoin(path, response.location), user)
        return response

    yield request
    app.close()


def links(path, text):
    found = re.findall(r'(?:href|src)="([^"#]+)', text)
    return {urljoin(path, html.unescape(each)) for each in found}


def crawl(visit, user):
    """Every kind of page that links lead to. Lists differ in their filters' names, not values."""
    pages, waiting, kinds = {}, ["/"], set()
    while waiting:
        path = waiting.pop(0)
        response = pages[path] = visit(path, user)
        for link in sorted(links(path, response.text) if response.mimetype == "text/html" else ()):
            if (kind := re.sub(r"=[^&]*", "", link) if "name=" not in link else link) not in kinds:
                kinds.add(kind)
                waiting.append(link)
    return pages


def form_action(response):
    action = re.search(r'method="post" action="([^"]+)', response.text)[1]
    return urljoin("/do/", html.unescape(action))


def listed(response):
    return [int(each) for each in re.findall(r'<tr data-key="(\d+)"', response.text)]


@pytest.mark.parametrize(
    ("user", "url"),
    [
        ("operator", "sqlite"),
        ("reader", "postgres"),
        long("admin", "sqlite"),
        long("viewer", "postgres"),
    ],
    indirect=["url"],
)
def test_every_link_works_and_shows_only_what_the_user_may_see(visit, user):
    access = USERS[user]
    visit("/do/replay-all?error=hunter2&jobs=0&as_of=0", method="POST")  # It is logged.
    pages = crawl(visit, user)
    assert len(pages) > 40
    for path, response in pages.items():
        assert response.status_code == 200, path
        assert len(response.data) < 50_000, path
        assert response.headers["Content-Security-Policy"].startswith("default-src 'self';")
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        assert response.mimetype != "text/html" or "<img src=x" not in response.text, path
        assert access.payloads or SECRET not in response.text, path
    assert any(path.startswith("/do/") for path in pages) == access.actions
    assert any(SECRET in response.text for response in pages.values()) == access.payloads


@on_sqlite
def test_rights_are_checked_whatever_the_links_offer(scene, visit):
    job = scene.dead.id
    for path in ("/", "/static/style.css", f"/jobs/{job}", "/nowhere"):
        assert visit(path, "stranger").status_code == 403
    for path in (f"/do/purge?job={job}", "/do/purge-all?jobs=1&as_of=9e9", "/do/pause?queue=a"):
        for user in ("stranger", "viewer", "reader"):
            assert visit(path, user, "POST").status_code == 403
    parts = [f"/jobs/{job}/{part}" for part in ("arguments", "result", "errors", "log", "headers")]
    for path in (
        *parts,
        "/jobs?error=hun",
        "/do/replay-all?error=hun",
        f"/do/enqueue-again?job={job}",
    ):
        assert visit(path, "operator").status_code == 403
    assert visit(f"/do/enqueue-again?job={job}", "operator", "POST").status_code == 403
    assert "No job was found" in visit(f"/search?q={SECRET}", "viewer").text
    assert visit("/search?q=error%3Dhun", "viewer", follow_redirects=True).status_code == 403
    assert "Nobody has changed anything" in visit("/log").text


def test_it_is_closed_by_default(sqlite_url):
    with pytest.raises(TypeError):
        actors.web.wsgi_app(sqlite_url)
    with pytest.raises(actors.ConfigError, match="authorize must be a function"):
        actors.web.asgi_app(sqlite_url, authorize=None)
    with pytest.raises(actors.ConfigError, match="authorize returned a bool"):
        Client(actors.web.wsgi_app(sqlite_url, authorize=lambda _: True)).get("/")
    with pytest.raises(actors.ConfigError, match="payloads must be True or False"):
        actors.web.Access("ann", payloads="false")


@on_sqlite
def test_posts_from_other_sites_change_nothing(visit):
    for headers, status in [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://localhost:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Origin": "http://localhost"}, 303),
        ({"Origin": "https://app.test", "X-Forwarded-Host": "app.test"}, 303),
        ({"Origin": "https://app.test", "Sec-Fetch-Site": "same-origin"}, 303),
    ]:
        assert visit("/do/pause?queue=a", method="POST", headers=headers).status_code == status
    assert visit("/log").text.count("Pause queue a") == 3


def test_bad_parameters_get_a_clear_answer(scene, visit):
    job = scene.dead.id
    for path, complaint in {
        "/jobs?state=daed": "The states are",
        "/jobs?stat=dead": "no parameter 'stat'",
        "/jobs?key=a&key=b": "more than once",
        "/jobs?before=-1": "whole number",
        "/jobs?before=" + "9" * 30: "whole number",
        "/jobs?parent=x": "whole number",
        "/jobs?since=yesterday": "neither an age",
        "/jobs?until=9999-06-30": "the year must be",
        "/jobs?task=%00": "no NUL",
        "/jobs?tag=" + "x" * 300: "at most 255 bytes",
        "/jobs?error_group=x": "16 hex digits",
        "/?range=1y": "must be one of",
        "/?done=x": "whole number",
        "/task": "'name' is missing",
        "/queue?name=%00": "no NUL",
        "/errors?skip=x": "whole number",
        "/search?q=state%3D%22": "No closing quotation",
        "/do/purge-all?key=": "would match every job",
        "/do/pause": "at least one of",
        "/do/pause?back=//other.test&queue=a": "not the address",
        "/do/override?queue=a&task=b": "exactly one",
        f"/do/replay?job={job}&from_start=1&only_failed=1": "only one of",
    }.items():
        response = visit(path)
        assert (response.status_code, complaint in html.unescape(response.text)) == (400, True), (
            path
        )
    for path, form, complaint in [
        ("/do/purge-all", {}, "'jobs' is missing"),
        ("/do/purge-all?jobs=1&as_of=nan", {}, "must be a time"),
        ("/do/override?queue=default", {"rate": "fast"}, "is not valid"),
        ("/do/override?queue=default", {"cap": "0"}, "To start no jobs, pause"),
        (f"/do/signal?job={scene.flow.id}", {"name": "a", "value": "yes"}, "Not valid JSON"),
        (f"/do/enqueue-again?job={job}", {"arguments": "[1]"}, "by name"),
        (f"/do/enqueue-again?job={job}", {"arguments": "[" * 100_000}, "nested too deeply"),
        (f"/do/enqueue-again?job={job}", b"arguments=%ff", "cannot be read"),
    ]:
        response = visit(path, method="POST", data=form)
        assert (response.status_code, complaint in html.unescape(response.text)) == (400, True), (
            path
        )
    for path in (
        "/jobs/999",
        "/jobs/" + "9" * 30,
        "/do/cancel?job=999",
        "/do/x",
        "/static/..%2fsite.py",
    ):
        assert visit(path).status_code == 404, path
    assert visit("/jobs", method="POST").status_code == 405
    assert (
        visit("/do/pause?queue=a", method="POST", data=b"x" * (MOST_BODY_BYTES + 1)).status_code
        == 413
    )


@on_sqlite
def test_a_refused_replay_says_why_and_quotes_no_payload(scene, visit):
    refused = visit(f"/do/replay?job={scene.broken_flow.id}", "operator", "POST")
    assert refused.status_code == 400 and "from_step" in refused.text
    assert SECRET not in refused.text + visit("/log").text


def test_an_action_touches_the_jobs_that_were_counted(scene, visit):
    scene.bury(120)
    [group] = scene.run(scene.client.error_groups, task=fail)
    question = visit(f"/do/purge-all?error_group={group.id}")
    assert "Purge 122 finished jobs" in question.text
    scene.bury(3)
    assert (
        "Purged 122 jobs" in visit(form_action(question), method="POST", follow_redirects=True).text
    )
    assert scene.count(task=fail) == 3


@on_sqlite
def test_the_search_box(scene, visit):
    def search(text):
        return visit("/search", query_string={"q": text}, follow_redirects=True)

    both = [scene.dead.id, scene.completed.id]
    assert search(f" #{scene.flow.id}").request.path == f"/jobs/{scene.flow.id}"
    assert listed(search(TAG)) == both
    assert listed(search(KEY)) == [*both, scene.completed.id]  # It is a unique key too.
    assert scene.dead.id in listed(search("Bad<b>Error: hunter2"))
    assert listed(search("state=scheduled")) == [scene.scheduled.id]
    assert "No job was found" in search("x" * 2000).text


def test_a_search_looks_only_so_far_and_says_so(scene, visit, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_FOR_A_PAGE", 300)
    monkeypatch.setattr(listing, "_MOST_COUNTED_BY_ERROR", 300)
    calls = [echo.bind("").options(delay=3600, queue="later")] * 700
    newer = scene.run(scene.client.enqueue_many, calls)

    def walk(path):
        pages = [visit(path)]
        while older := re.search(r'href="([^"]+)">Older', pages[-1].text):
            pages.append(visit(urljoin("/", html.unescape(older[1]))))
        return list(map(listed, pages))

    until = httpx.QueryParams(until=scene.run(scene.dead.info).created_at.isoformat())
    assert walk(f"/jobs?{until}") == [[], [], [scene.completed.id]]
    assert "Searched back to job" in visit("/jobs?error=hunter2").text
    found = visit("/search?q=hunter2")
    assert scene.dead.id in listed(found) and "Errors of dead jobs" in found.text
    assert "Go on to the older ones" in visit("/do/purge-all?error=hunter2").text
    # A state or a queue is found through each task's index, however many newer jobs there are.
    assert walk("/jobs?state=pending") == [[scene.held.id]]
    assert scene.dead.id in listed(visit("/jobs?queue=default"))
    pages = walk("/jobs?queue=later")
    assert [each for page in pages for each in page] == [job.id for job in reversed(newer)]


@on_sqlite
def test_a_large_payload_makes_no_page_large(scene, visit):
    job = scene.run(scene.client.enqueue, echo.bind(text := "<" * 8_000_000))
    scene.wait_for(job, "completed")
    assert len(visit("/jobs").data) < 30_000
    assert len(visit(f"/jobs/{job.id}").data) < 50_000
    assert visit(f"/jobs/{job.id}/result").text == f'"{text}"'
    assert "too many to edit" in visit(f"/do/enqueue-again?job={job.id}").text


@on_sqlite
def test_addresses_hold_under_any_prefix(scene, visit):
    def under(path, **options):
        return visit(path, environ_overrides={"SCRIPT_NAME": "/a b/c"}, **options)

    bare = visit("/", environ_overrides={"SCRIPT_NAME": "/a b/c", "PATH_INFO": ""})
    assert urljoin("/seen/as/c", bare.location) == "/seen/as/c/"
    page = f"/jobs/{scene.dead.id}"
    assert all(x.startswith("/seen/") for x in links(f"/seen{page}", under(page).text))
    done = under(f"/do/replay?job={scene.dead.id}", method="POST")
    assert urlsplit(urljoin("/seen/do/replay", done.location)).path == f"/seen{page}"


@on_sqlite
def test_alone_it_needs_its_token_and_its_own_name(scene, url):
    token = "a-token-of-our-own-choosing"
    with (
        alone(url, "--host", "jobs.test", env=os.environ | {"ACTORS_WEB_TOKEN": token}) as root,
        httpx.Client(base_url=root, trust_env=False) as browser,
    ):
        assert token not in root
        for path in ("/", "/metrics", "/?token=wrong", "/?token=%ff"):
            assert browser.get(path).status_code == 403
        bearer = {"Authorization": f"Bearer {token}"}
        for host, status in ("rebound.test", 403), ("jobs.test:1", 200), ("localhost", 200):
            assert browser.get("/", headers=bearer | {"Host": host}).status_code == status
        families = text_string_to_metric_families(browser.get("/metrics", headers=bearer).text)
        assert {"actors_jobs", "actors_task_run_seconds"} <= {each.name for each in families}

        page = browser.get(f"/jobs?state=dead&token={token}", follow_redirects=True)
        assert (page.status_code, str(page.url)) == (200, f"{root}jobs?state=dead")
        assert "HttpOnly" in page.history[0].headers["Set-Cookie"]
        assert browser.head("/workers").status_code == 200
