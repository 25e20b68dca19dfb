"""A real browser for the report's tests. They are skipped where Chromium is not on PATH."""

import pytest
from playwright.sync_api import sync_playwright

from tests.offline.support import recut
from tests.offline.views.support import program


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def report_of(tmp_path_factory):
    """Writes a dump's report, once."""
    pages = {}

    def write(dump):
        if dump not in pages:
            pages[dump] = tmp_path_factory.mktemp("report") / "plan.html"
            recut("report", dump, "-o", pages[dump])
        return pages[dump]

    return write


@pytest.fixture
def visit(browser, report_of):
    """Opens a dump's report with the network off. It must load nothing else and log no error."""
    context = browser.new_context(viewport={"width": 1400, "height": 900}, offline=True)
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, events, opened = context.new_page(), [], []
    for kind in ("pageerror", "console"):
        page.on(kind, lambda event: events.append(str(event)))
    page.on("request", lambda request: events.append(request.url))

    def open_report(dump, width=1400, goes_back=False):
        page.set_viewport_size({"width": width, "height": 900})
        opened.append(report_of(dump).as_uri())
        page.go_back() if goes_back else page.goto(opened[-1])
        return page

    yield open_report
    context.close()
    assert events == opened
