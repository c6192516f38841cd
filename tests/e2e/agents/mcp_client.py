"""Drives the MCP server with the official client. The arguments are the transport, the client's mode, and a check.

The environment has HEARTH_URL and HEARTH_API_KEY, and HEARTH names the program.
"""

import asyncio
import base64
import json
import os
import sys

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

TRANSPORT, MODE, CHECK = sys.argv[1:]
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0").decode()


def same(seen, expected):
    assert seen == expected, f"{seen!r} is not {expected!r}"


class Tools:
    def __init__(self, client):
        self.client = client

    async def call(self, name, fails=False, **arguments):
        result = await self.client.call_tool(name, arguments)
        assert bool(result.is_error) == fails, result
        return result.content

    async def text(self, name, **arguments):
        return (await self.call(name, **arguments))[0].text

    async def id(self, name, **arguments):
        return next(iter(json.loads(await self.text(name, **arguments)).values()))


async def whole_task(tools):
    same(len((await tools.client.list_tools()).tools), 12)
    sandbox = await tools.id("create_sandbox", template="fake")
    note = {"sandbox": sandbox, "path": "/tmp/a b/é?.txt"}
    await tools.call("write_file", content="first", **note)
    snapshot = await tools.id("snapshot_sandbox", sandbox=sandbox)
    same(
        await tools.text("run_command", sandbox=sandbox, command="echo second | tee /tmp/a*/*"),
        "second\n\n[exit code 0]",
    )
    copy = await tools.id("fork_sandbox", sandbox=sandbox)
    await tools.call("rollback_sandbox", sandbox=sandbox, snapshot=snapshot)
    same(await tools.text("read_file", **note), "first")
    same(await tools.text("read_file", **note | {"sandbox": copy}), "second\n")
    assert "é?.txt (5 bytes)" in await tools.text("read_file", sandbox=sandbox, path="/tmp/a b")
    assert sandbox in await tools.text("list_sandboxes")

    assert "hello" in await tools.text("list_functions")
    same([part.text for part in await tools.call("call_function", function="hello", body="x")], ["HTTP 200 OK", "x"])
    for one in (sandbox, copy):
        await tools.call("delete_sandbox", sandbox=one)
    assert "no sandbox" in await tools.text("run_command", fails=True, sandbox=sandbox, command="true")


async def bounds_and_images(tools):
    sandbox = await tools.id("create_sandbox", template="fake")
    text = await tools.text("run_command", fails=True, sandbox=sandbox, command="seq 1000000 | tee /tmp/long; false")
    assert len(text) < 33_000 and text.startswith("1\n") and text.endswith("1000000\n\n[exit code 1]"), len(text)
    start, note = await tools.call("read_file", sandbox=sandbox, path="/tmp/long")
    same([len(start.text), note.text], [32768, "[the file goes on at the offset 32768]"])
    huge_then_small = "[{'type': 'stdout', 'text': text} for text in ('x' * (17 << 20), 'end')]"
    text = await tools.text("run_code", sandbox=sandbox, code=huge_then_small)
    same(text, "[an output that is too large to show]\nend")

    await tools.call("write_file", sandbox=sandbox, path="/tmp/picture", content=PNG, base64=True)
    from_file = await tools.call("read_file", sandbox=sandbox, path="/tmp/picture")
    from_code = await tools.call("run_code", sandbox=sandbox, code=repr([{"type": "result", "png": PNG}]))
    for picture in (from_file[-1], from_code[-1]):
        same([picture.type, picture.mime_type, picture.data], ["image", "image/png", PNG])
    await tools.call("delete_sandbox", sandbox=sandbox)


async def cancelling(tools):
    sandbox = await tools.id("create_sandbox", template="fake")
    call = asyncio.create_task(tools.call("run_command", sandbox=sandbox, command="echo $$ > /tmp/pid; sleep 600"))
    await tools.call("run_command", sandbox=sandbox, command="until test -s /tmp/pid; do sleep 0.05; done")
    call.cancel()
    await tools.call("run_command", sandbox=sandbox, command="while test -e /proc/$(cat /tmp/pid); do sleep 0.05; done")
    await tools.call("delete_sandbox", sandbox=sandbox)


async def limited_key(tools):
    same([tool.name for tool in (await tools.client.list_tools()).tools], ["call_function"])
    await tools.call("call_function", function="hello")
    assert "may only invoke hello" in await tools.text("create_sandbox", fails=True, template="fake")


async def main():
    if TRANSPORT == "stdio":
        server = mcp.StdioServerParameters(command=os.environ["HEARTH"], args=["mcp"], env=dict(os.environ))
    else:
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {os.environ['HEARTH_API_KEY']}"}, timeout=200)
        server = streamable_http_client(f"{os.environ['HEARTH_URL']}/mcp", http_client=http)
    async with mcp.Client(server, mode=MODE) as client:
        await globals()[CHECK](Tools(client))
        print(client.protocol_version)


asyncio.run(main())
