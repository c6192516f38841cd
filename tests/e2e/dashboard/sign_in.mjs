// Follows the link that `hearth up` prints.

import assert from "node:assert/strict";

import { browserTest, facts } from "./browser.mjs";

const SIGNED_OUT = { isSignedIn: false };

browserTest(
  "the link signs in, and leaves the address bar",
  async ({ page, see }) => {
    await page.goto(facts.link);
    await see("Sign out of default");
    assert.equal(page.url(), `${facts.url}#/functions`);
  },
  SIGNED_OUT,
);

browserTest(
  "the link does not work a second time",
  async ({ page, see }) => {
    await page.goto(facts.link);
    await see("this link has been used");
  },
  SIGNED_OUT,
);
