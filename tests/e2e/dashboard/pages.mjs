// Uses the dashboard as a person would, on a server with 5,000 sessions and with hostile text wherever a user can put it.

/* global document, getSelection, scrollY -- Some functions run in the page. */

import assert from "node:assert/strict";

import { browserTest, facts, request, until } from "./browser.mjs";

const { hostile } = facts;
const search = new URLSearchParams({ search: hostile });
const [session] = (await request(`GET v1/sandboxes?${search}`)).items;

const evaluate = (expression, headers) => request("POST fn/probe/eval", { body: expression, headers });
const printLines = (prefix, count) =>
  evaluate(`print(*(f"${prefix} {n}." for n in range(${count})), sep="\\n", flush=True)`);

async function enqueue(body, headers) {
  return (await evaluate(body, { Prefer: "respond-async", ...headers })).id;
}

async function failedInvocation(body) {
  const id = await enqueue(body, { "X-Script": `read(${body.length}); ${facts.alwaysFails}` });
  await until(async () => (await request(`GET v1/invocations/${id}`)).state === "failed");
  return id;
}

/** Waits until the action that a button has begun is over, and the button can be pressed again. */
const settled = (page) => page.locator("[aria-busy=true]").waitFor({ state: "detached" });

/** Waits until the page has loaded `path` twice, and so has drawn it at least once. */
async function refreshed(page, path) {
  for (let count = 0; count < 2; count += 1) await page.waitForResponse((response) => response.url().includes(path));
}

// Traffic

browserTest("the plots show what happened before the page was opened", async ({ page, open, see, screenshot }) => {
  await open("functions/probe");
  await page.getByLabel("The last").selectOption("1h");
  await page.reload();
  const fact = (name) => page.locator("dl > div", { hasText: name });
  await see("1,080", fact("Its own 5xx"));
  await see("3.1 ms", fact("p50"));
  await see("320 ms", fact("p99"));
  await screenshot("function");
});

browserTest("an outage is a gap", async ({ page, open, see }) => {
  await open("functions/probe?range=1h");
  await see("No host recorded anything from");
  // The line of p99 is level, so the row of pixels with most of its colour runs along it.
  const piecesOfLine = (canvas) => {
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const isViolet = (x, y) => Math.abs(data[4 * (y * width + x)] - 0x9d) < 4 && data[4 * (y * width + x) + 2] > 0xe0;
    const rows = Array.from({ length: height }, (_, y) =>
      Array.from({ length: width * 0.7 }, (_, x) => +isViolet(x, y)).join(""),
    );
    const [row] = rows.sort((one, other) => other.replaceAll("0", "").length - one.replaceAll("0", "").length);
    return row.match(/1{20,}/g)?.length;
  };
  assert.equal(await until(() => page.getByLabel("Latency in ms").locator("canvas").evaluate(piecesOfLine)), 2);
});

browserTest("the list of functions counts calls that are not recent", async ({ row, see }) => {
  await see(/^\d.* ms$/, row("probe").locator("[data-label=p99]"));
});

// Refreshing

browserTest(
  "a refresh keeps the focus, the scroll position and a selection, and still updates",
  async ({ page, open, row, button, see }) => {
    await open("sandboxes?search=user-00");
    await button("Fork", row("user-0040")).focus();
    await row("user-0039")
      .getByText("user-0039")
      .evaluate((node) => getSelection().selectAllChildren(node));
    const observe = () =>
      page.evaluate(() => [scrollY, document.activeElement.closest("tr")?.innerText, String(getSelection())]);
    const before = await observe();
    assert.ok(before.every(Boolean), String(before));

    const [changed] = (await request("GET v1/sandboxes?session=user-0039")).items;
    await request(`PATCH v1/sandboxes/${changed.id}`, { body: JSON.stringify({ labels: { new: "1" } }) });
    await see("new=1", row("user-0039"));

    assert.deepEqual(await observe(), before);
  },
);

browserTest("the outage banner goes when the server is back", async ({ page, button, row, open, see }) => {
  await open("sandboxes?search=user-0001");
  await row("user-0001").waitFor();
  await page.route("**", (route) => route.abort());
  await see("The server does not answer", page.locator(".outage"));
  await button("Wake").click();
  await see("Wake may have failed");

  await page.unroute("**");
  await page.getByText("may be out of date").first().waitFor({ state: "detached" });
});

browserTest("rows that cannot be loaded are not replaced by another filter's", async ({ page, open, row, see }) => {
  await open("sandboxes?search=user-0001");
  await row("user-0001").waitFor();
  await page.route("**/v1/sandboxes?*", (route) => route.abort());
  await page.getByLabel("Search").fill("user-0002");
  await see(/^The server does not answer/, page.locator("main"));
  assert.equal(await page.locator("tbody tr").count(), 0);
});

browserTest("one org's error is not shown to the next", async ({ page, open, button, see, signIn }) => {
  const refuse = (route) => route.fulfill({ status: 409, json: { detail: "a secret of default" } });
  const held = [];
  await page.route("**/fork", refuse);
  await page.route("**/resume", (route) => held.push(route));
  await open("sandboxes?search=user-0001");
  await button("Fork").click();
  await see("a secret of default");
  await button("Wake").click();
  await button("Sign out of default").click();
  await signIn(facts.otherKey);
  await see("There is no such session");

  await refuse(await until(() => held[0]));
  await refreshed(page, "identity");

  assert.doesNotMatch(await page.locator("body").innerText(), /secret|user-0001|Hosts/);
});

browserTest(
  "a wrong key is refused",
  async ({ page, signIn, see }) => {
    await page.goto(facts.url);
    await signIn(`hth_${"0".repeat(48)}`);
    await see("the key is not valid");
  },
  { isSignedIn: false },
);

// Actions

browserTest("a double click on Retry runs the invocation once", async ({ page, open, button, row, see, posts }) => {
  const id = await failedInvocation("once");
  await open("invocations");
  await button("Retry", row(id)).click({ clickCount: 2, delay: 150 });
  await see(`${id} is queued to run now`);
  await settled(page);
  assert.deepEqual(posts, [`/v1/invocations/${id}/retry`]);
});

browserTest("a double click on Wake leaves the sandbox running", async ({ page, open, button, row, see, posts }) => {
  await open(`sandboxes?${search}`);
  await button("Suspend", row(hostile)).click();
  await see("suspended", row(hostile));
  await settled(page);

  await button("Wake", row(hostile)).click({ clickCount: 2, delay: 300 });

  await see(`Woke probe/${hostile}`);
  await settled(page);
  assert.deepEqual(
    posts.map((path) => path.split("/").at(-1)),
    ["suspend", "resume"],
  );
});

browserTest("a button does nothing while its action is running", async ({ page, open, button, see, posts }) => {
  const held = [];
  await page.route("**/fork", (route) => held.push(route));
  await open("sandboxes?search=user-0001");
  for (let presses = 0; presses < 3; presses += 1) await button("Fork").press("Enter");
  await see("Fork: waiting for the server");

  await (await until(() => held[0])).fulfill({ status: 409, json: { detail: "not now" } });

  await see("Fork failed: not now");
  assert.equal(posts.length, 1);
});

// Sessions

browserTest("sessions can be searched, sorted and paged", async ({ page, open, follow, see, screenshot }) => {
  const firstRow = page.locator("tbody tr").first();
  await open("sandboxes");
  await see(hostile, firstRow);
  await screenshot("sandboxes");
  await page.getByLabel("Search").fill("USER-4");
  await see("user-4000", firstRow);
  await page.getByLabel("Order").selectOption("oldest");
  await see("user-4999", firstRow);
  await follow("Next page");
  await see("user-4949", firstRow);
  await page.getByLabel("Order").selectOption("name");
  await see("user-4000", firstRow);
});

browserTest(
  "a sandbox's page shows its snapshots and forks as a tree",
  async ({ page, open, button, see, screenshot }) => {
    await open(`sandboxes/${session.id}`);
    await button("Fork").click();
    const child = page.locator(".tree li li").first();
    const childId = await child.getByRole("link").innerText();
    const [grandchild] = (await request(`POST v1/sandboxes/${childId}/fork`)).items;

    await button("Its snapshots", child).click();
    await see(grandchild.id, child);
    await screenshot("sandbox");

    await child.getByRole("link", { name: grandchild.id }).click();
    await see(childId, page.locator("dl"));
    await button("Delete").click();
    await page.getByRole("heading", { name: "Sandboxes" }).waitFor();
  },
);

browserTest("a sandbox has a terminal, files and egress", async ({ page, open, button, follow, see, screenshot }) => {
  await open(`sandboxes/${session.id}?tab=terminal`);
  await button("Open a shell").click();
  const keyboard = page.getByLabel("Type into the terminal");
  const prompts = page.locator(".screen > div", { hasText: "/app$" });
  await prompts.first().waitFor();
  await keyboard.pressSequentially(`printf '\\033[31m%s\\n' "<b>é$((6 * 7))" >'/tmp/a #?.txt'; cat /tmp/a?#* -\n`);
  await see("<b>é42");
  await keyboard.press("Control+c");
  await prompts.nth(1).waitFor();
  await keyboard.pressSequentially("exit 3\n");
  await see("The shell has exited with 3");
  await screenshot("terminal");

  for (const name of ["Files", "tmp/", "a #?.txt"]) await follow(name);
  await see("<b>é42", page.locator("pre"));
  const [download] = await Promise.all([page.waitForEvent("download"), button("Download").click()]);
  assert.equal(await download.failure(), null);

  await follow("Egress");
  await see("egress_denied");
});

browserTest("a terminal works after its window had no width", async ({ page, open, button, see }) => {
  await open(`sandboxes/${session.id}?tab=terminal`);
  await button("Open a shell").click();
  const size = page.viewportSize();
  await page.setViewportSize({ width: 1, height: 1 });
  // A change of size is reported during the next frame.
  await page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))");
  await page.setViewportSize(size);

  await page.getByLabel("Type into the terminal").pressSequentially("echo $((6 * 7))nd\n");
  await see("42nd");
});

browserTest("leaving the terminal ends its shell", async ({ page, open, button, see, follow }) => {
  await open(`sandboxes/${session.id}?tab=terminal`);
  await button("Open a shell").click();
  await page.getByLabel("Type into the terminal").pressSequentially("echo $((6 * 7))nd\n");
  await see("42nd");
  await follow("Settings");
  await until(
    async () => !(await request(`GET v1/sandboxes/${session.id}/processes`)).items.some((item) => item.running),
  );
});

// Functions

browserTest(
  "a function can be rolled back, and says why its snapshot is taken when it is",
  async ({ open, button, row, see }) => {
    await open("functions/twice?tab=versions");
    await see((await request("GET v1/functions/twice")).snapshot.reason);
    await button("Roll back to this", row(/^1/)).click();
    await see("serving", row(/^1/));
  },
);

browserTest("a function can be called with the keyboard alone", async ({ page, see, posts, row }) => {
  async function tabTo(locator) {
    await locator.waitFor();
    for (let presses = 0; !(await locator.evaluate((node) => node === document.activeElement)); presses += 1) {
      assert.ok(presses < 40, "the keyboard cannot reach it");
      await page.keyboard.press("Tab");
    }
  }
  await tabTo(row("probe").getByRole("link"));
  await page.keyboard.press("Enter");
  await tabTo(page.getByRole("link", { name: "Call it" }));
  await page.keyboard.press("Enter");
  for (const [field, text] of [
    ["Method", "POST"],
    ["Path", "/eval"],
    ["Body", JSON.stringify(hostile)],
  ]) {
    await tabTo(page.getByLabel(field));
    await page.keyboard.type(text);
  }
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");

  await see(hostile, page.getByLabel("Response"));
  assert.deepEqual(posts, ["/call/probe"]);
});

// Logs

browserTest("a log can be read back past its first page, and searched", async ({ page, open, button, see }) => {
  await printLines("old", 300);
  await open("logs?function=probe");
  await see("old 299.");
  assert.equal(await page.getByText("old 0.").count(), 0);
  await button("Show older lines").click();
  await see("old 0.");
  assert.equal(await page.getByText(/^old \d+\.$/).count(), 300);

  await page.getByLabel("Search").fill("<IMG");
  await page.getByText("old 299.").waitFor({ state: "detached" });
  await see(hostile);
});

browserTest("a log is followed", async ({ open, see }) => {
  await open("logs?function=probe&search=fresh");
  await see("No line has that text");
  await printLines("fresh", 1);
  await see("fresh 0.");
});

// The queue, and the audit log

browserTest(
  "an invocation's page has its id, and says when a body is base64 or cut",
  async ({ page, open, see, screenshot }) => {
    const id = await failedInvocation(hostile.repeat(2000));
    await open(`invocations/${id}`);
    await page.getByRole("heading", { name: id }).waitFor();
    await see("The body is cut", page.getByLabel("Request"));
    await see("shown in base64", page.getByLabel("Last response"));
    await screenshot("invocation");
  },
);

browserTest("a delayed call is listed with its time, and can be run now", async ({ open, row, button, see }) => {
  const id = await enqueue("1", { "Hearth-Delay": "1h" });
  await open("invocations");
  await see(/\d\d:\d\d/, row(id).locator("[data-label=Due]"));
  await button("Run now", row(id)).click();
  await see("succeeded", row(id));
});

browserTest("a callback that has not arrived is listed with the cause", async ({ open, row, see }) => {
  const id = await enqueue("1", { "Hearth-Callback": "https://nowhere.test/" });
  const callback = await until(async () => {
    const { callback } = await request(`GET v1/invocations/${id}`);
    return callback.error && callback.state !== "running" && callback;
  });
  await open(`callbacks?state=${callback.state}`);
  await see(callback.error, row(id));
});

browserTest("the audit log lists changes", async ({ open, row, see }) => {
  await open("audit?kind=function&target=twice");
  await see("the operator", row("function.deploy"));
});

// Phones

browserTest(
  "every page fits a phone",
  async ({ page, open, screenshot }) => {
    const id = await failedInvocation(hostile);
    const routes = ["functions/probe", `sandboxes/${session.id}`, `invocations/${id}`, "functions/probe?tab=call"];
    routes.push("functions", "sandboxes", "invocations", "callbacks", "logs", "egress", "audit", "hosts");
    for (const [index, route] of routes.entries()) {
      await open(route);
      await page.reload();
      await page.locator("main").locator("table, figure, dl, p:text('No ')").first().waitFor();
      await page.getByText("Loading…").first().waitFor({ state: "detached" });
      const overflows = (nodes) =>
        nodes.filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.tagName);
      assert.deepEqual(await page.locator("html, .table, figure > div").evaluateAll(overflows), [], route);
      if (index < 2) await screenshot(`phone-${index}`);
    }
  },
  { width: 375 },
);
