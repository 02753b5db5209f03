"""A headless Chromium, and servers for it to visit."""

import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.programs import need
from tests.server.playground.site import Site

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")  # Playwright holds this thread's event loop, which other modules need
def browser():
    path = need("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=QUIET) as it:
        yield it


@pytest.fixture(scope="module")
def context(browser):
    with browser.new_context() as context:
        yield context


@pytest.fixture
def page(context, start_site):
    """A new tab. An uncaught error or a breach of the content security policy fails the test."""
    faults = []
    with context.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


@pytest.fixture
def start_site():
    with ExitStack() as sites:
        yield lambda *args, **options: sites.enter_context(Site(*args, **options))


@pytest.fixture
def site(start_site):
    return start_site()


@pytest.fixture(params=["websocket", "sse"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def other_origin():
    """It serves examples/."""
    handler = partial(SimpleHTTPRequestHandler, directory=Path(__file__).parents[3] / "examples")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
