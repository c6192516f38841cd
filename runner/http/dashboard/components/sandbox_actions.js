// The buttons that change a sandbox.

import { v1 } from "../api.js";
import { html } from "../html.js";
import { currentRoute, pageUrl } from "../route.js";
import { ActionButton } from "./action.js";

/** @typedef {import("./action.js").Action} Action */

/** Returns what the user knows the sandbox by. @param {Sandbox} sandbox */
export function nameOf(sandbox) {
  return sandbox.session === null ? sandbox.id : `${sandbox.function}/${sandbox.session}`;
}

/** @param {{sandbox: Sandbox, hasAll?: boolean}} props With `hasAll`, there is also a button that takes a snapshot. */
export function SandboxActions({ sandbox, hasAll }) {
  const { id, state } = sandbox;
  const name = nameOf(sandbox);
  /** @type {(verb: string, describe: (answer: any) => string) => Action} */
  const post = (verb, describe) => async (client) => describe(await client.send("POST", v1("sandboxes", id, verb)));
  /** @type {Action} */
  async function remove(client) {
    await client.send("DELETE", v1("sandboxes", id));
    if (currentRoute().id === id) location.replace(pageUrl("sandboxes"));
    return `Deleted ${name}.`;
  }

  return html`
    <div class="actions">
      <${ActionButton} label="Wake" applies=${state !== "running"} action=${post("resume", () => `Woke ${name}.`)} />
      <${ActionButton} label="Suspend" applies=${["running", "paused"].includes(state)}
        action=${post("suspend", () => `Suspended ${name}.`)} />
      <${ActionButton} label="Fork" action=${post("fork", (copies) => `Forked ${name} into ${copies.items[0].id}.`)} />
      ${hasAll && html`<${ActionButton} label="Take a snapshot" action=${post("snapshots", (taken) => `Took ${taken.id}.`)} />`}
      <${ActionButton} label="Delete" question=${`Delete ${name}, with its memory and files?`} action=${remove} />
    </div>
  `;
}
