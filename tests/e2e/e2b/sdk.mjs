// Drives E2B's JavaScript SDK.
import { deepEqual as same, ok, rejects } from "node:assert/strict";
import http from "node:http";
import { createRequire } from "node:module";

const e2b = createRequire(`${process.env.TEST_TOOLS}/`)("e2b");
const { Sandbox } = e2b;

async function eventually(holds) {
  for (const deadline = Date.now() + 90_000; !(await holds()); await new Promise((resolve) => setTimeout(resolve, 100))) {
    ok(Date.now() < deadline, `${holds}`);
  }
}

async function ids(options) {
  const [pages, found] = [Sandbox.list(options), []];
  while (pages.hasNext) found.push((await pages.nextItems()).map((item) => item.sandboxId));
  return found;
}

const odd = { "a b&c": "é=%20+" };
const network = { allowOut: ["api.mock.test"], denyOut: [e2b.ALL_TRAFFIC] };
let one = await Sandbox.create({ metadata: odd, envs: { A: "a" }, timeoutMs: 600_000, network });
const two = await Sandbox.create({ lifecycle: { onTimeout: "pause" } });
same(await ids({ limit: 1 }), [[two.sandboxId], [one.sandboxId]]);
same(await ids({ query: { metadata: odd } }), [[one.sandboxId]]);
same((await one.getInfo()).metadata, odd);
await two.setTimeout(1000);
await eventually(async () => (await two.getInfo()).state === "paused");
same([await two.isRunning(), await ids({ query: { state: ["paused"] } })], [false, [[two.sandboxId]]]);
await rejects(two.commands.run("true"), e2b.SandboxNotFoundError);
await rejects(Sandbox.create({ network: { maskRequestHost: "a" } }), /maskRequestHost/);
await rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(48)}` }), e2b.AuthenticationError);

const { commands, files, pty } = one;
const pieces = [];
const done = await commands.run("echo $A $B $PWD; echo err >&2", { envs: { B: "b" }, cwd: "/usr", onStdout: (it) => pieces.push(it) });
same([done.stdout, done.stderr, pieces.join("")], ["a b /usr\n", "err\n", "a b /usr\n"]);
await rejects(commands.run("exit 7"), (error) => error instanceof e2b.CommandExitError && error.exitCode === 7);
await rejects(commands.run("sleep 600", { timeoutMs: 1000 }), e2b.TimeoutError);
same((await commands.run("curl -s https://api.mock.test; curl -s https://other.mock.test || true")).stdout, "from upstream");
const sleeper = await commands.run("sleep 600", { background: true });
same(await sleeper.kill(), true);
await rejects(sleeper.wait(), e2b.CommandExitError);

let screen = "";
const terminal = await pty.create({ rows: 10, cols: 20, onData: (bytes) => (screen += Buffer.from(bytes)) });
await pty.resize(terminal.pid, { rows: 33, cols: 99 });
await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
ok(screen.includes("33 99"), screen);

const [bytes, name, events] = [Uint8Array.from({ length: 1 << 20 }, (_, at) => at), 'é "q"\\.txt', []];
same([await files.makeDir("a"), await files.makeDir("a")], [true, false]);
const watch = await files.watchDir("a", (event) => events.push(`${event.type} ${event.name}`));
await files.write("a/big", bytes.buffer);
await files.write([{ path: `a/${name}`, data: "text" }, { path: "a/b/c", data: "" }]);
same([await files.read("a/big", { format: "bytes" }), await files.read(`a/${name}`)], [bytes, "text"]);
same((await files.list("a", { depth: 2 })).map((entry) => entry.name), ["b", "c", "big", name]);
const moved = await files.rename("a/big", "a/moved");
same([moved.path, moved.size, (await files.getInfo("a/b")).type], ["/home/user/a/moved", 1 << 20, "dir"]);
await files.remove("a/b");
await rejects(files.read("a/b/c"), e2b.FileNotFoundError);
await eventually(() => ["write big", "rename big", "remove b"].every((event) => events.includes(event)));
await watch.stop();

const server = await commands.run("echo hello > page; python3 -m http.server 3000", { background: true, timeoutMs: 0 });
const page = () =>
  new Promise((resolve) =>
    http.get(`${process.env.E2B_API_URL}/page`, { headers: { host: one.getHost(3000) } }, (it) => it.on("data", resolve)),
  );
await eventually(async () => `${await page()}` === "hello\n");
await server.kill();

const cat = await commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
await cat.disconnect();
same([await one.pause(), await one.pause()], [true, false]);
one = await Sandbox.connect(one.sandboxId);
same((await one.commands.list()).map((it) => it.pid), [cat.pid]);
const snapshot = await one.createSnapshot();
const every = [one, ...(await one.fork()), await Sandbox.create(snapshot.snapshotId)];
for (const copy of every) {
  const handle = await copy.commands.connect(cat.pid);
  await copy.commands.sendStdin(cat.pid, copy.sandboxId);
  await copy.commands.closeStdin(cat.pid);
  same((await handle.wait()).stdout, copy.sandboxId);
}
same(await Sandbox.deleteSnapshot(snapshot.snapshotId), true);
for (const sandbox of [two, ...every]) await sandbox.kill();
same([await ids(), await Sandbox.kill(two.sandboxId)], [[[]], false]);
await rejects(Sandbox.connect(two.sandboxId), e2b.SandboxNotFoundError);
console.log("done");
