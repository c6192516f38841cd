// Uses the dashboard of one host, for a function that has run on two. `session` lives on the other host.

import { browserTest, facts } from "./browser.mjs";

browserTest("the history is summed over hosts", async ({ page, open, see }) => {
  await open("functions/plotted");
  await see(/^3$/, page.locator("dl > div", { hasText: "Responses" }));
});

browserTest("the log has every host's lines", async ({ open, see }) => {
  await open("functions/plotted?tab=logs");
  await see("printed on near");
  await see("printed on far");
});

browserTest(
  "the terminal and the files reach a sandbox on another host",
  async ({ page, open, button, see, follow }) => {
    await open(`sandboxes/${facts.session}?tab=terminal&path=/tmp`);
    await button("Open a shell").click();
    await page.getByLabel("Type into the terminal").pressSequentially("echo $((6 * 7))nd | tee /tmp/note\n");
    await see("42nd");
    await follow("Files");
    await follow("note");
    await see("42nd", page.locator("pre"));
  },
);

browserTest("both hosts are listed", async ({ open, row, button }) => {
  await open("hosts");
  for (const host of facts.hosts) await button("Drain", row(host)).waitFor();
});
