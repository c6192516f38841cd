"""Drives E2B's Python SDK. The arguments are `sync` or `async`, and the names of the checks to run.

Each check is a function of this file, and its name is printed once it has passed.
"""

import asyncio
import http.client
import inspect
import io
import os
import socket
import socketserver
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import e2b

IS_ASYNC = sys.argv[1] == "async"
Sandbox = e2b.AsyncSandbox if IS_ASYNC else e2b.Sandbox
FRONT_DOOR = urlsplit(os.environ.get("E2B_API_URL") or f"https://{os.environ['E2B_DOMAIN']}")
SERVE = "python3 -m http.server 3000 --bind 127.0.0.1"


async def do(result):
    """Awaits a result of the async SDK, and passes on one of the sync SDK, so that one check serves both."""
    return await result if inspect.isawaitable(result) else result


def same(seen, expected):
    assert seen == expected, f"{seen!r} is not {expected!r}"


async def raises(kind, words, work):
    """Asserts that `work` raises `kind` with `words` in its message, and returns the error."""
    try:
        await do(work())
    except kind as error:
        assert words in str(error), error
        return error
    raise AssertionError(f"no {kind.__name__}")


async def eventually(holds):
    deadline = time.monotonic() + 90
    while not await do(holds()):
        assert time.monotonic() < deadline, inspect.getsource(holds)
        await asyncio.sleep(0.1)


async def run(sandbox, line, **options):
    return (await do(sandbox.commands.run(line, **options))).stdout


async def ids(**options):
    """Lists sandboxes, and returns the ids on each page."""
    pages = Sandbox.list(**options)
    found = []
    while pages.has_next:
        found.append([item.sandbox_id for item in await do(pages.next_items())])
    return found


def get(host, target="/", method="GET", body=None, **headers):
    """Sends a request to the front door without the SDK, and returns the status and the body."""
    connection = http.client.HTTPConnection("127.0.0.1", FRONT_DOOR.port)
    connection.request(method, target, body, {"Host": host, **{k.replace("_", "-"): v for k, v in headers.items()}})
    response = connection.getresponse()
    return response.status, response.read().decode()


async def lifecycle():
    """Creates, lists, pauses, snapshots, forks and kills sandboxes."""
    odd = {"a b&c": "é=%20+"}
    one = await do(Sandbox.create(metadata=odd, envs={"A": "a"}, timeout=1000, idempotency_key=sys.argv[1]))
    same((await do(Sandbox.create(idempotency_key=sys.argv[1]))).sandbox_id, one.sandbox_id)
    two = await do(Sandbox.create("base:latest", cpu_count=2, memory_mb=256))
    info = await do(two.get_info())
    same((info.template_id, info.cpu_count, info.memory_mb, info.state), ("base", 2, 256, e2b.SandboxState.RUNNING))
    first = one.sandbox_id
    second = two.sandbox_id
    same(await ids(limit=1), [[second], [first]])
    same(await ids(order="asc"), [[first, second]])
    same(await ids(query=e2b.SandboxQuery(metadata=odd)), [[first]])
    same(await ids(query=e2b.SandboxQuery(started_after=info.started_at, template="base")), [[second]])
    same(await ids(query=e2b.SandboxQuery(template="node")), [[]])

    async def left():
        return (await do(one.get_info())).end_at - datetime.now(UTC)

    await do(one.connect(timeout=10))
    assert await left() > timedelta(seconds=600)
    await do(one.set_timeout(500))
    assert timedelta(seconds=100) < await left() <= timedelta(seconds=500)

    program = await do(one.commands.run("read line; echo $A $line", background=True, stdin=True, timeout=0))
    same([await do(one.pause()), await do(one.pause()), await do(one.is_running())], [True, False, False])
    same(await ids(query=e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])), [[first]])
    await raises(e2b.SandboxNotRunningException, "it is paused", lambda: one.commands.run("true"))
    await raises(e2b.SandboxNotFoundException, "", lambda: one.set_timeout(5))
    one = await do(Sandbox.connect(first))
    snapshot = await do(one.create_snapshot(name=f"saved-{sys.argv[1]}"))
    same(await do(one.list_snapshots().next_items()), [snapshot])
    copies = [*await do(one.fork(count=2)), await do(Sandbox.create(snapshot.snapshot_id))]
    for number, copy in enumerate([one, *copies]):
        handle = await do(copy.commands.connect(program.pid))
        await do(handle.send_stdin(f"{number}\n"))
        same((await do(handle.wait())).stdout, f"a {number}\n")
    same([await do(Sandbox.delete_snapshot(snapshot.names[0])) for _ in range(2)], [True, False])

    await do(two.commands.run("echo kept > file; sleep 600", background=True, timeout=0))
    await eventually(lambda: two.files.exists("file"))
    await do(two.pause(mode="filesystem"))
    await do(two.connect())
    same([await do(two.files.read("file")), await do(two.commands.list())], ["kept\n", []])
    same([await do(it.kill()) for it in [two, two, one, *copies]], [True, False, True, True, True, True])
    same([await ids(), await do(two.is_running())], [[[]], False])
    await raises(e2b.SandboxNotFoundException, "", lambda: Sandbox.connect(second))


async def timeouts():
    """A timeout kills a sandbox, or pauses it. Only one with `auto_resume` then wakes when it is used."""
    lifecycles = [None, {"on_timeout": "pause"}, {"on_timeout": "pause", "auto_resume": True}]
    killed, pausing, resuming = every = [await do(Sandbox.create(lifecycle=it)) for it in lifecycles]
    for sandbox in every:
        await do(sandbox.commands.run("sleep 600", background=True, timeout=0))
        await do(sandbox.set_timeout(1))

    async def have_ended():
        states = [item.state for item in await do(Sandbox.list().next_items())]
        return states == [e2b.SandboxState.PAUSED] * 2

    await eventually(have_ended)
    await raises(e2b.SandboxNotFoundException, "", killed.get_info)
    await raises(e2b.SandboxNotRunningException, "", lambda: pausing.files.read("/etc/passwd"))
    same(len(await do(resuming.commands.list())), 1)
    same((await do(resuming.get_info())).state, e2b.SandboxState.RUNNING)
    same([await do(sandbox.kill()) for sandbox in every], [False, True, True])


async def refusals():
    """What Hearth does not support is refused by name, and creates no sandbox."""
    for name, options in {
        "mcp": {"template": "base", "mcp": {"exa": {}}},
        "volumeMounts": {"volume_mounts": {"/mnt": "data"}},
        "iam": {"iam": {"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}}},
        "pausedRetentionSeconds": {"lifecycle": {"paused_retention": 60}},
        "egressProxy": {"network": {"egress_proxy": {"address": "proxy.test:1080"}}},
        "dnsServers": {"network": {"dns_servers": ["10.0.0.1"]}},
        "exposeLocalhostPorts": {"network": {"expose_localhost_ports": False}},
        "maskRequestHost": {"network": {"mask_request_host": "a"}},
        "httpsPorts": {"network": {"https_ports": [3000]}},
        "allowOut": {"network": {"allow_out": ["https://a.test/"]}},
        "nowhere": {"template": "nowhere"},
    }.items():
        await raises(e2b.SandboxException, name, lambda options=options: Sandbox.create(**options))
    await raises(e2b.AuthenticationException, "hearth env e2b", lambda: Sandbox.create(api_key="e2b_" + "0" * 48))
    await raises(Exception, "/volumes", lambda: (e2b.AsyncVolume if IS_ASYNC else e2b.Volume).list())
    same(await ids(), [[]])


async def commands():
    """Runs commands in the foreground, in the background and in a terminal."""
    sandbox = await do(Sandbox.create(envs={"A": "a", "PATH": "/mine:/usr/bin:/bin"}))
    commands = sandbox.commands
    pieces = []
    same(
        await run(sandbox, "echo $A $B $PWD $(whoami) $PATH", envs={"B": "b"}),
        "a b /home/user user /mine:/usr/bin:/bin\n",
    )
    same(await run(sandbox, "pwd; id -u; cat", user="root", cwd="~/../etc"), "/etc\n0\n")
    same(len(await run(sandbox, "yes é | head -c 3000000", on_stdout=pieces.append)), 2000000)
    assert len(pieces) > 1
    same(await run(sandbox, "printf $E2B_SANDBOX_ID"), sandbox.sandbox_id)
    failed = await raises(e2b.CommandExitException, "", lambda: commands.run("echo out; echo err >&2; exit 7"))
    same((failed.exit_code, failed.stdout, failed.stderr), (7, "out\n", "err\n"))
    await raises(e2b.InvalidArgumentException, "/nowhere", lambda: commands.run("true", cwd="/nowhere"))
    await raises(e2b.InvalidArgumentException, "nobody-here", lambda: commands.run("true", user="nobody-here"))
    await raises(e2b.TimeoutException, "", lambda: commands.run("sleep 600", timeout=1))

    async def none_runs():
        return await do(commands.list()) == []

    await eventually(none_runs)
    cat = await do(
        commands.run("echo early; touch said; cat", background=True, stdin=True, envs={"C": "c"}, cwd="/tmp")
    )
    await eventually(lambda: sandbox.files.exists("/tmp/said"))
    await do(cat.disconnect())
    [listed] = await do(commands.list())
    same(
        (listed.pid, listed.cmd, listed.args[:2], listed.envs, listed.cwd),
        (cat.pid, "/bin/bash", ["-l", "-c"], {"C": "c"}, "/tmp"),
    )
    cat = await do(commands.connect(cat.pid))
    await do(commands.send_stdin(cat.pid, "one "))
    if IS_ASYNC:
        async with await do(commands.stream_input(cat.pid)) as stdin:
            await stdin.send("two ")
            await stdin.send(b"three")
    else:
        commands.stream_input(cat.pid, ["two ", b"three"])
    await do(cat.close_stdin())
    same((await do(cat.wait())).stdout, "one two three")
    await raises(e2b.NotFoundException, "", lambda: commands.connect(cat.pid))
    sleeper = await do(commands.run("sleep 600", background=True))
    same(await do(sleeper.kill()), True)
    same((await raises(e2b.CommandExitException, "", sleeper.wait)).exit_code, -1)
    same(await do(sleeper.kill()), False)

    screen = []
    terminal = await do(
        sandbox.pty.create(e2b.PtySize(rows=10, cols=20), **({"on_data": screen.append} if IS_ASYNC else {}))
    )
    await do(sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=33, cols=99)))
    await do(sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n"))
    await do(terminal.wait(**({} if IS_ASYNC else {"on_pty": screen.append})))
    assert b"33 99" in b"".join(screen), screen

    waiting = await do(commands.run("sleep 600", background=True))
    await do(sandbox.kill())
    await raises(e2b.TimeoutException, "", waiting.wait)


async def files():
    """Writes, reads, lists, moves and watches files."""
    sandbox = await do(Sandbox.create())
    files = sandbox.files
    content = os.urandom(3 << 20)
    odd = 'a/b/é "q" 100%;.txt'
    same((await do(files.write("a/big", content))).path, "/home/user/a/big")
    await do(files.write("/tmp/stream", io.BytesIO(content), gzip=True))
    for path in ["~/a/big", "/tmp/stream"]:
        assert await do(files.read(path, format="bytes")) == content
    written = await do(files.write_files([{"path": odd, "data": "text"}, {"path": "a/empty", "data": ""}]))
    same([entry.path for entry in written], [f"/home/user/{odd}", "/home/user/a/empty"])
    same([await do(files.read(odd)), await do(files.read("a/empty"))], ["text", ""])
    await run(sandbox, "ln -s b a/link")
    same([entry.name for entry in await do(files.list("a"))], ["b", "big", "empty", "link"])
    same([entry.name for entry in await do(files.list("a", depth=2))], ["b", odd[4:], "big", "empty", "link"])
    info = await do(files.get_info("a/big"))
    link = await do(files.get_info("a/link"))
    same(
        (info.type, info.size, info.permissions, info.owner, info.group),
        (e2b.FileType.FILE, 3 << 20, "-rw-r--r--", "user", "user"),
    )
    assert abs(datetime.now(UTC) - info.modified_time) < timedelta(hours=1)
    same(
        (link.type, link.symlink_target, link.symlink_target_type),
        (e2b.FileType.SYMLINK, "/home/user/a/b", e2b.FileType.DIR),
    )
    same([await do(files.make_dir("/srv/c/d", user="root")) for _ in range(2)], [True, False])
    same((await do(files.get_info("/srv/c"))).owner, "root")
    same((await do(files.rename("a/b", "new/place"))).path, "/home/user/new/place")
    for _ in range(2):
        await do(files.remove("new"))
    same([await do(files.exists(path)) for path in ["new", "a/big/x", "a/link"]], [False, False, True])
    for work in [files.read, files.list, files.get_info, lambda path: files.rename(path, "to")]:
        await raises(e2b.FileNotFoundException, "missing", lambda work=work: work("missing"))
    for work in [files.read, lambda path: files.write(path, ""), lambda path: files.make_dir(f"{path}/big")]:
        await raises(e2b.InvalidArgumentException, "", lambda work=work: work("a"))
    await raises(e2b.InvalidArgumentException, "", lambda: files.remove("/"))
    await raises(e2b.TemplateException, "metadata", lambda: files.write("m", "", metadata={"a": "b"}))

    events = []
    watch = await do(files.watch_dir("a", recursive=True, **({"on_event": events.append} if IS_ASYNC else {})))
    await do(files.write("a/put", "x"))
    await run(sandbox, "cd a; chmod 600 big; mv big moved; rm empty; mkdir -p x/y; touch x/y/deep")

    async def has_seen_all():
        events.extend([] if IS_ASYNC else watch.get_new_events())
        expected = "create put,write put,chmod big,rename big,create moved,remove empty,create x,create x/y/deep"
        return {f"{event.type.value} {event.name}" for event in events} >= set(expected.split(","))

    await eventually(has_seen_all)
    assert not any("hearth" in event.name for event in events), events
    await do(watch.stop())
    await do(sandbox.kill())


async def network():
    """Network rules hold across a pause, and can be replaced. `sdks.rs` checks what the upstreams received."""
    rules = {
        "api.mock.test": [{"transform": {"headers": {"Authorization": "Bearer sk-given-inline", "X-From": "upstream"}}}]
    }
    rules["other.mock.test"] = [{"transform": {"headers": {"X-Key": f"a {e2b.Secret.fill('key')}"}}}]
    sandbox = await do(
        Sandbox.create(network={"allow_out": ["api.mock.test"], "deny_out": [e2b.ALL_TRAFFIC], "rules": rules})
    )

    async def reached(sandbox):
        answers = [await run(sandbox, f"curl -s https://{host}.mock.test/sdk || true") for host in ["api", "other"]]
        return [answer == "from upstream" for answer in answers]

    same(await reached(sandbox), [True, False])
    await do(sandbox.pause())
    await do(sandbox.connect())
    same(await reached(sandbox), [True, False])
    await do(sandbox.update_network({"deny_out": ["api.mock.test"], "rules": rules}))
    same(await reached(sandbox), [False, True])
    closed = await do(Sandbox.create(allow_internet_access=False))
    same(await reached(closed), [False, False])
    await do(closed.kill())


async def ports():
    """A sandbox's ports and files admit only the right token or signature."""
    public, private = [await do(Sandbox.create(network={"allow_public_traffic": it})) for it in [True, False]]
    for sandbox in [public, private]:
        await do(sandbox.commands.run(f"echo hello > page; {SERVE}", background=True, timeout=0))
    token = private.traffic_access_token
    await eventually(lambda: get(public.get_host(3000), "/page") == (200, "hello\n"))
    await eventually(lambda: get(private.get_host(3000), "/page", e2b_traffic_access_token=token) == (200, "hello\n"))
    same(get("any", "/page", e2b_sandbox_id=public.sandbox_id, e2b_sandbox_port="3000"), (200, "hello\n"))
    same(
        [get(private.get_host(3000))[0], get(public.get_host(1023))[0], get(public.get_host(3001))[0]], [403, 400, 502]
    )

    envd = private.get_host(49983)
    page = "/files?path=page"
    wrong = [
        {},
        {"x_access_token": public._envd_access_token},
        {"x_access_token": token},
        {"x_api_key": os.environ["E2B_API_KEY"]},
    ]
    same([get(envd, page, **headers)[0] for headers in wrong], [401] * 4)
    same(get(envd, page, x_access_token=private._envd_access_token), (200, "hello\n"))
    signed, expired = [
        "/files?" + urlsplit(private.download_url("page", use_signature_expiration=it)).query for it in [600, -5]
    ]
    same(get(envd, signed), (200, "hello\n"))
    same(
        [get(envd, expired)[0], get(envd, signed.replace("page", "other"))[0], get(envd, signed, "POST", b"x")[0]],
        [401] * 3,
    )
    same([await do(it.kill()) for it in [public, private]], [True, True])


class WildcardProxy(socketserver.StreamRequestHandler):
    """A proxy that stands in for a wildcard DNS record."""

    def handle(self):
        while self.rfile.readline().strip():
            pass
        door = socket.create_connection(("127.0.0.1", FRONT_DOOR.port))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

        def copy_all(source, sink):
            while piece := source.recv(65536):
                sink.sendall(piece)

        threading.Thread(target=copy_all, args=[door, self.request], daemon=True).start()
        copy_all(self.request, door)


async def by_host():
    """An SDK that is given only a domain reaches the API and its sandbox by their host names."""
    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), WildcardProxy)
    proxy.daemon_threads = True
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    sandbox = await do(Sandbox.create(proxy=f"http://127.0.0.1:{proxy.server_address[1]}"))
    same(sandbox.envd_api_url, f"https://49983-{sandbox.sandbox_id}.fn.test:{FRONT_DOOR.port}")
    await do(sandbox.files.write("note", "by host"))
    same(await run(sandbox, "cat note"), "by host")
    same(await do(sandbox.kill()), True)


async def main():
    for name in sys.argv[2:]:
        await globals()[name]()
        print(name)


asyncio.run(main())
