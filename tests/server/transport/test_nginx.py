"""Behind a real nginx, set up with the manual's own lines and otherwise its defaults."""

import asyncio
import re
import socket
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from websockets.asyncio.client import connect

from tests.programs import need
from tests.server.serving import HELLO, event_stream, generate, request, say, serving, until_end

PAGE = Path(__file__).parents[3] / "docs/guides/deploying.md"
MANUAL = re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.S)[1]
BARE = "location / { proxy_pass http://127.0.0.1:8000; }"


@asynccontextmanager
async def nginx(folder, location, server):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    paths = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    site = f"server {{ listen 127.0.0.1:{port}; {location.replace(':8000', f':{server.port}')} }}"
    (folder / "conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths} {site} }}"
    )
    process = await asyncio.create_subprocess_exec(need("nginx"), "-p", folder, "-c", "conf", "-e", "stderr")
    try:
        while not (folder / "pid").exists():  # it is written once the port is open
            assert process.returncode is None
            await asyncio.sleep(0.01)
        yield SimpleNamespace(port=port)
    finally:
        process.kill()
        await process.wait()


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/streams", "/v1/chat/completions"])
async def test_each_delta_arrives_before_the_next_is_made(path, tmp_path):
    async with serving("", hold=True) as server, nginx(tmp_path, BARE, server) as proxy:
        call = "POST", path, {"messages": HELLO, "stream": True}
        if path == "/v1/streams":
            call = "GET", (await request(proxy, *call))[1]["url"]
        async with event_stream(proxy, *call) as response:
            await anext(response.events)
            for word in ("one", "two", "three"):
                say(server, word)
                assert f"'{word}'" in str(await anext(response.events))


async def test_the_manuals_lines_carry_a_pages_websocket(tmp_path):
    async with (
        serving() as server,
        nginx(tmp_path, MANUAL, server) as proxy,
        connect(f"ws://127.0.0.1:{proxy.port}/v1/stream", origin=f"http://127.0.0.1:{proxy.port}") as page,
    ):
        await page.send(generate())
        assert (await until_end(page))[-1]["finish_reason"] == "stop"
