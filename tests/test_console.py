"""The console in a real browser. With SCREENSHOTS set to a folder, each page is saved there."""

import os
import shutil
from pathlib import Path

import pytest
import servers
from playwright.sync_api import expect, sync_playwright
from serving import DESK, Served, start
from support import completion

MARKUP = "<img src=x onerror=\"document.title='ran'\">"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PAGES = ("", "start", "reviews", "alerts", "agents", "team", "charts", "audit")


@pytest.fixture
def served(write, server):
    wrong = completion(MARKUP, final_answer={"cause": "who knows"})
    server.script = [wrong, wrong, completion(final_answer={"cause": "damaged"})]
    with Served(write(DESK)) as running:
        yield running


@pytest.fixture
def page(served):
    problems = []
    with sync_playwright() as playwright:
        path = shutil.which("chromium-browser") or servers.program("chromium")
        page = playwright.chromium.launch(executable_path=path, args=QUIET).new_page(
            viewport={"width": 1200, "height": 700}
        )
        page.set_default_timeout(15_000)
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(served.url) or problems.append(request.url))
        yield page
    assert problems == []


def keep(page, name):
    assert page.title() != "ran" and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def visit_all(page, served, state):
    for path in PAGES:
        assert page.goto(f"{served.url}/{path}").status == 200
        keep(page, f"{state}-{path or 'runs'}")


def test_from_signing_in_through_an_edited_approval_to_an_override(page, served):
    page.goto(served.url)
    keep(page, "sign-in")
    page.goto("about:blank")
    page.goto(f"{served.url}/sign-in#{served.key}")
    page.wait_for_url(f"{served.url}/")
    visit_all(page, served, "empty")

    page.goto(f"{served.url}/start")
    page.get_by_role("link", name="refund_desk").click()
    for label, value in {"order": "A1", "amount": "250", "complaint": MARKUP}.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("held").select_option(index=1)
    keep(page, "form")
    page.get_by_label("order").press("Enter")
    expect(page.locator("h1")).to_contain_text("running")
    run = page.url
    keep(page, "run-live")
    (served.folder / "go").touch()
    expect(page.locator("h1")).to_contain_text("waiting")  # with no reload
    keep(page, "run-waiting")
    start(served.admin, "book")
    visit_all(page, served, "full")

    page.goto(run)
    page.locator("main a[href^='/reviews/']").first.click()
    page.get_by_label("amount").fill("80")
    keep(page, "review")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("h1")).to_contain_text("succeeded")
    assert served.witness.lines == ["paid A1 80"]
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    expect(page.locator("main")).to_contain_text("You read customers' complaints.")
    assert page.locator("main img").count() == 0
    keep(page, "run-open")

    page.get_by_role("link", name="Override").click()
    page.get_by_label("message").fill("We are sorry, and have paid you 80.")
    page.get_by_label("Why").fill("A kinder tone.")
    keep(page, "override")
    page.get_by_role("button", name="Override").click()
    expect(page.locator("main")).to_contain_text("A kinder tone.")
    page.emulate_media(color_scheme="dark")
    keep(page, "run-dark")
    assert served.admin.get(f"/v1/runs/{run.rpartition('/')[2]}").json()["basis"] == "person"
    assert page.goto(f"{served.url}/runs/none").status == 404
    keep(page, "not-found")
