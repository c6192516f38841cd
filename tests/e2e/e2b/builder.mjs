// Drives the template builder of E2B's JavaScript SDK.
import { equal, ok, rejects } from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const { Sandbox, Template, waitForURL } = createRequire(`${process.env.TEST_TOOLS}/`)("e2b");

mkdirSync("for-node/site", { recursive: true });
writeFileSync("for-node/site/page", "copied");
const template = Template({ fileContextPath: "for-node" })
  .fromBaseImage()
  .copy("site", "site")
  .setWorkdir("site")
  .runCmd("echo built | sudo tee made")
  .setStartCmd("python3 -m http.server 8000", waitForURL("http://localhost:8000"));
const lines = [];
await Template.build(template, "from-node", { onBuildLogs: (entry) => lines.push(entry.message) });
ok(lines.includes("built") && (await Template.exists("from-node")));

const sandbox = await Sandbox.create("from-node");
equal((await sandbox.commands.run("curl -s localhost:8000/made localhost:8000/page")).stdout, "built\ncopied");
await sandbox.kill();
await rejects(Template.build(Template().fromBaseImage().runCmd("exit 17"), "broken"), /17/);
