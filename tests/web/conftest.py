"""Fixtures: the service with its web UI, run in an empty directory, and real Chromium."""

import shutil
from functools import partial
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.harness import TOKENS_BY_PORT, WebHarness

expect.set_options(timeout=30_000)  # reached only if a test hangs
PHONE_CONTEXT_OPTIONS = {
    "viewport": {"width": 390, "height": 720},
    "reduced_motion": "reduce",
    "has_touch": True,
    "is_mobile": True,
}
# GPU emulation dominates CPU time.
DISABLE_GPU_ARGUMENTS = ["--disable-gpu", "--disable-software-rasterizer"]


@pytest.fixture
def web_harness(tmp_path):
    with WebHarness(tmp_path) as served:
        yield served


@pytest.fixture(scope="module")  # not wider: Playwright's event loop blocks other loops
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=DISABLE_GPU_ARGUMENTS)


@pytest.fixture(scope="module")
def browser_context(browser):
    """A shared context, since creating one takes 1 s. Storage is per port, so tests get none."""
    window = browser.new_context(**PHONE_CONTEXT_OPTIONS)
    window.new_page()  # keeps the context open between tests
    return window


def open_signed_in(page, goto, url, **options):
    """Call `goto` with `url`, after giving `page` the token of the harness that serves it."""
    if token := TOKENS_BY_PORT.get(urlsplit(url).port):
        page.add_init_script(f"localStorage['blepos-token'] ??= {token!r}")
    return goto(url, **options)


@pytest.fixture
def create_phone(browser, browser_context):
    """A function that returns a new phone-sized page. JavaScript errors fail the test."""
    pages, page_errors = [], []

    def create_page():
        pages.append(
            page := browser.new_page(**PHONE_CONTEXT_OPTIONS)
            if pages
            else browser_context.new_page()
        )
        page.on("pageerror", lambda error: page_errors.append(error.stack))
        page.on("console", lambda m: "Content Security" in m.text and page_errors.append(m.text))
        page.goto = partial(open_signed_in, page, page.goto)
        return page

    yield create_page
    for page in pages:
        page.close()
    assert page_errors == []


@pytest.fixture
def phone(create_phone):
    return create_phone()
