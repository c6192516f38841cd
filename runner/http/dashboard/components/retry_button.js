// The button that runs an invocation, or sends its callback, without further waiting.

import { v1 } from "../api.js";
import { html } from "../html.js";
import { ActionButton } from "./action.js";

/** @param {{invocation: Invocation}} props */
export function RetryButton({ invocation }) {
  const { id, state, next_attempt_at, callback } = invocation;
  const isForCallback = state === "succeeded" && ["failed", "queued"].includes(callback?.state ?? "");
  /** @type {import("./action.js").Action} */
  async function retry(client) {
    await client.send("POST", v1("invocations", id, "retry"));
    return isForCallback ? `The callback of ${id} is being sent again.` : `${id} is queued to run now.`;
  }
  const label = state === "delayed" ? "Run now" : "Retry";
  return html`<${ActionButton} label=${label} applies=${state === "failed" || Boolean(next_attempt_at) || isForCallback} action=${retry} />`;
}
