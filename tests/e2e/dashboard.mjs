// Uses the dashboard as a person would. Arguments: its URL, a key, the hostile text, and a folder for screenshots.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { createRequire } from "node:module";

const [url, key, hostile, shots] = process.argv.slice(2);
const { chromium } = createRequire(`${process.env.TEST_TOOLS}/`)("playwright-core");
const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim() });
try {
  const page = await browser.newPage({ viewport: { width: 1280, height: 720 } });
  page.setDefaultTimeout(90_000);
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(`it loaded ${request.url()}`));
  page.on("dialog", (dialog) => (dialog.type() === "confirm" ? dialog.accept() : faults.push("a script ran")));
  const see = (words, within = page) => within.getByText(words).first().waitFor();
  const row = (words) => page.locator("tr", { hasText: words }).first();
  const press = (name, within) => within.getByRole("button", { name }).click();
  const open = (name) => page.locator("nav").getByRole("link", { name }).click();
  async function look(name) {
    assert.equal(await page.locator("main img, main script, main b").count(), 0);
    await page.screenshot({ path: `${shots}/${name}.png` });
  }
  async function signIn(offered) {
    await page.getByLabel("An API key").fill(offered);
    await press("Sign in", page);
  }

  await page.goto(url);
  await signIn(`hth_${"0".repeat(48)}`);
  await see("the key is not valid");
  await look("refused");
  await signIn(key);
  await see(/^answered [1-9]/);
  await see(/^p99 \d/);
  await page.locator("svg rect:visible").first().waitFor();
  await look("functions");

  await open("Sandboxes");
  await press("Suspend", row(hostile));
  await see("suspended", row(hostile));
  await row(hostile).getByRole("link").click();
  await see("Snapshots of sb-");
  await see("full");
  await press("Wake", row(hostile));
  await see("running", row(hostile));
  await press("Fork", row(hostile));
  const child = page.locator("table").first().locator("tbody tr", { hasNotText: hostile });
  await see("running", child);
  await look("sandboxes");
  await press("Delete", child);
  await child.waitFor({ state: "detached" });

  await open("Invocations");
  await row("failed").getByRole("link").click();
  await see(hostile, page.locator("pre"));
  await look("invocations");
  await press("Retry", row("failed"));
  await row("succeeded").waitFor();

  for (const [view, words] of [["Logs", hostile], ["Egress", "egress_denied"], ["Hosts", "gvisor"]]) {
    await open(view);
    await see(words);
    await look(view.toLowerCase());
  }
  await page.reload();
  await see("gvisor");
  await press("Sign out", page);
  await page.reload();
  await page.getByLabel("An API key").waitFor();
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
