// The form that calls a function.

import { ApiError } from "../api.js";
import { html } from "../html.js";
import { useState } from "../vendor/libraries.js";
import { ignoreHeldEnter, useAction } from "./action.js";
import { HttpMessage } from "./message.js";

const METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

/** Returns the body of a request for `/call`. @param {HTMLFormElement} form */
function readForm(form) {
  const fields = /** @type {Query} */ (Object.fromEntries(new FormData(form)));
  const lines = fields.headers.split("\n").filter((line) => line.trim());
  const headers = lines.map((line) => {
    const [name, ...value] = line.split(":");
    if (!value.length) throw new ApiError(400, `"${line}" is not a header; write \`Name: value\``);
    return [name.trim(), value.join(":").trim()];
  });
  if (fields.session) headers.push(["Hearth-Session", fields.session]);
  return { method: fields.method, path: fields.path, headers, body: fields.body };
}

/** @param {{name: string}} props */
export function CallForm({ name }) {
  const { run, isBusy } = useAction();
  const [response, setResponse] = useState(/** @type {Message | null} */ (null));

  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  function submit(event) {
    event.preventDefault();
    const form = event.target;
    run("The call", async (client) => {
      setResponse(null);
      const answer = await client.send("POST", `call/${encodeURIComponent(name)}`, readForm(form));
      setResponse(answer);
      return `The call was answered with ${answer.status} after ${answer.millis} ms.`;
    });
  }
  return html`
    <form class="call" onSubmit=${submit} onKeyDown=${ignoreHeldEnter}>
      <div class="controls">
        <label>Method<select name="method">${METHODS.map((method) => html`<option>${method}</option>`)}</select></label>
        <label>Path<input name="path" placeholder="/" /></label>
        <label>Session<input name="session" placeholder="none" /></label>
      </div>
      <label>Headers<textarea name="headers" rows="2" placeholder="Content-Type: application/json" /></label>
      <label>Body<textarea name="body" rows="5" /></label>
      <button aria-disabled=${isBusy} aria-busy=${isBusy}>Send</button>
    </form>
    ${response && html`<${HttpMessage} title="Response" message=${response} />`}
  `;
}
