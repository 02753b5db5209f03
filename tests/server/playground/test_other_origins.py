"""Users' own pages: one that imports the client, and the EventSource example."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from streamsvc.server.access import Access
from tests.server.playground.site import END


@pytest.fixture
def site(start_site, other_origin):
    return start_site(access=Access(origins=[other_origin]))


@pytest.fixture
def run(page, site, other_origin, transport):
    """Starts a script that has `client` and `request`, and gives a function that waits for its result."""
    page.goto(other_origin)
    page.evaluate(
        """async ([url, transport]) => {
            const { Client, RequestError } = await import(`${url}static/client.js`);
            const request = { messages: [{ role: "user", content: "Hi" }] };
            Object.assign(window, { Client, RequestError, request, client: new Client({ transport }) });
        }""",
        [site.url, transport],
    )

    def run(script):
        page.evaluate(f"() => {{ window.result = (async () => {{ {script} }})() }}")
        return lambda: page.evaluate("window.result")

    return run


def test_the_client_yields_frames_from_start_to_done(run, site):
    result = run("return Array.fromAsync(client.stream(request))")
    site.say(f"⟦<think>⟧\nHm.\n⟦</think>⟧\n\nHello{END}")
    frames = result()
    assert [(frame["seq"], frame["type"], frame.get("text")) for frame in frames] == [
        (0, "start", None),
        (1, "reasoning", "Hm."),
        (2, "content", "Hello"),
        (3, "done", None),
    ]
    assert run("return (await client.tokenize(request)).tokens")() == site.backend.jobs[0].prompt


def test_a_stream_is_cancelled_by_asking_or_by_leaving(run, site):
    asked = "const s = client.stream(request); s.cancel(); return (await Array.fromAsync(s)).at(-1)"
    assert run(asked)()["finish_reason"] == "cancelled"
    result = run("for await (const frame of client.stream(request)) if (frame.text) return frame.text")
    site.say("Hello")
    assert result() == "Hello"
    site.wait_until_idle()


def test_failures_are_request_errors_with_codes(run, site):
    def code_of(stream):
        return run(f"return Array.fromAsync({stream}).catch(e => e instanceof RequestError && e.code)")()

    assert code_of("client.stream({ messages: [] })") == "invalid_request"
    assert code_of("client.resume('nothing')") == "stream_not_found"
    site.app.state.pipeline = None
    assert code_of("client.stream(request)") == "not_ready"


def test_a_copy_of_the_client_is_told_the_url(run, site):
    for url in (site.proxied_url.rstrip("/"), site.url.replace("http", "ws")):
        assert run(f"return new Client({{ url: {url!r} }}).model()")() == "tiny"


def test_the_manuals_example_runs(page, site, other_origin):
    manual = (Path(__file__).parents[3] / "docs/reference/playground.md").read_text()
    script = re.search(r"```js\n(.*?)```", manual, re.DOTALL)[1].replace("http://127.0.0.1:8000/", site.url)
    page.goto(other_origin)
    page.set_content(f'<p></p><script type="module">{script}</script>')
    site.say(f"Blue.{END}")
    expect(page.locator("body")).to_have_text("Blue.", use_inner_text=True)


def test_the_eventsource_example(page, site, other_origin):
    page.goto(f"{other_origin}/eventsource.html")
    page.get_by_label("Server").fill(site.url)
    page.get_by_role("button", name="Ask").click()
    site.say("⟦<think>⟧\nHm.\n⟦</think>⟧\n\n<b>Blue")
    expect(page.locator("p")).to_have_text(["Hm.", "<b>Blue", ""])
    site.say(f"</b>{END}")
    expect(page.locator("p")).to_have_text(["Hm.", "<b>Blue</b>", "Finished: stop"])

    page.get_by_role("button", name="Ask").click()
    site.fail("the engine stopped")
    expect(page.locator("p")).to_have_text(["", "", "Error: the engine stopped"])
