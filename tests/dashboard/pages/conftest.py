import shutil
import uuid

import pytest
from browsing import CHROMIUM, create_signed_in_context, launch_chromium, open_view, serve_runs
from playwright.sync_api import expect

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def served_directory(runs, tmp_path_factory):
    """The shared server's directory: a copy of `runs`, to which `run_directory` adds."""
    return shutil.copytree(runs, tmp_path_factory.mktemp("served"), dirs_exist_ok=True)


@pytest.fixture(scope="package")
def url(served_directory):
    """The URL of the shared server."""
    with serve_runs(served_directory) as url:
        yield url


@pytest.fixture
def run_directory(served_directory, tmp_path):
    """An unused path for a run on the shared server. The run is moved off the server after the test."""
    path = served_directory / f"run-{uuid.uuid4().hex[:8]}"
    yield path
    if path.exists():
        path.rename(tmp_path / path.name)


@pytest.fixture(scope="package")
def browser():
    """Scoped to this package, because Playwright's running event loop breaks other tests that call `asyncio.run`."""
    if not CHROMIUM:
        pytest.skip("Chromium is not on PATH")
    with launch_chromium() as browser:
        yield browser


def open_monitored_page(context, url, view, problems):
    """Open `url#/view`, and append its exceptions, CSP violations and requests to other origins to `problems`."""

    def check_console_message(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    def check_request(request):
        if not request.url.startswith((url, "data:", "blob:")):
            problems.append(request.url)

    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", check_console_message)
    page.on("request", check_request)
    page.goto(f"{url}#/{view}")
    return page


@pytest.fixture(scope="package")
def shared_page(browser, url):
    """One page and its list of problems for all tests, since loading Plotly takes longer than most tests."""
    problems = []
    with create_signed_in_context(browser, url) as context:
        yield open_monitored_page(context, url, "nowhere", problems), problems


@pytest.fixture
def page(shared_page):
    """A signed-in page of the shared server. A test that changes its storage, clock or viewport needs `open_page`."""
    page, problems = shared_page
    yield page
    open_view(page, "nowhere")  # not a route, so every view, plot and feed is discarded
    test_problems = problems.copy()
    problems.clear()
    assert test_problems == []


@pytest.fixture
def open_page(browser):
    """A function that opens `url#/view` in a new signed-in context, with the options of `Browser.new_context`."""
    contexts = []
    problems = []

    def open_page(url, view="", **options):
        context = create_signed_in_context(browser, url, **options) if url.startswith("http") else browser.new_context()
        contexts.append(context)
        return open_monitored_page(context, url, view, problems)

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
