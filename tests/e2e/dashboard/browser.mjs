// Opens the dashboard in Chromium for each test. `mod.rs` passes what the tests need to know in the variable FACTS.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { createRequire } from "node:module";
import { after, test } from "node:test";

export const facts = JSON.parse(process.env.FACTS);

const { chromium } = createRequire(`${process.env.TEST_TOOLS}/`)("playwright-core");
const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim() });
after(() => browser.close());

/** Sends a request to the front door. `line` is the method and the target, such as "GET v1/functions". */
export async function request(line, { body, headers, frontDoor = facts.frontDoor } = {}) {
  const [method, target] = line.split(" ");
  const response = await fetch(frontDoor + target, { method, body, headers: { "X-API-Key": facts.key, ...headers } });
  return response.json();
}

/** Waits until `read` returns something truthy, and returns that. */
export async function until(read) {
  for (const deadline = Date.now() + 90_000; Date.now() < deadline; await new Promise((done) => setTimeout(done, 50))) {
    const value = await read();
    if (value) return value;
  }
  assert.fail(`gave up waiting for ${read}`);
}

/** Returns the page with the helpers that tests use. */
function helpersFor(page) {
  const posts = [];
  page.on("request", (sent) => sent.method() === "POST" && posts.push(new URL(sent.url()).pathname));
  const button = (name, within = page) => within.getByRole("button", { name, exact: true }).first();
  return {
    page,
    posts,
    button,
    see: (words, within = page) => within.getByText(words).first().waitFor(),
    row: (words) => page.locator("tbody tr", { hasText: words }).first(),
    open: (route) => page.goto(`${facts.url}#/${route}`),
    follow: (name) => page.locator("main").getByRole("link", { name, exact: true }).first().click(),
    screenshot: (name) => page.screenshot({ path: `${facts.screenshots}/${name}.png`, fullPage: true }),
    async signIn(key) {
      await page.getByLabel("An API key").fill(key);
      await button("Sign in").click();
    },
  };
}

/** Defines a test with a new tab. It also fails if the page breaks its policy, runs a script, or loads from elsewhere. */
export function browserTest(name, run, { isSignedIn = true, width = 1280 } = {}) {
  test(name, async () => {
    const page = await browser.newPage({ viewport: { width, height: 720 } });
    page.setDefaultTimeout(Number(process.env.TEST_TIMEOUT_SECONDS ?? 90) * 1000);
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.stack));
    page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
    page.on("request", (sent) => sent.url().includes(facts.url) || faults.push(`it loaded ${sent.url()}`));
    page.on("dialog", (dialog) => (dialog.type() === "confirm" ? dialog.accept() : faults.push("a script ran")));
    const helpers = helpersFor(page);
    try {
      if (isSignedIn) {
        await page.goto(facts.url);
        await helpers.signIn(facts.key);
        await helpers.see("Sign out of default");
      }
      await run(helpers);
      assert.equal(await page.locator("main img, main script, main b").count(), 0);
    } catch (error) {
      await helpers.screenshot(`failed, ${name}`);
      throw error;
    } finally {
      await page.close();
      assert.deepEqual(faults, []);
    }
  });
}
