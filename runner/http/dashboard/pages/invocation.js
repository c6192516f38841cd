// The page of one invocation.

import { v1 } from "../api.js";
import { ActionButton } from "../components/action.js";
import { Facts, itemLink, stateLabel, text, whenLoaded } from "../components/basics.js";
import { HttpMessage } from "../components/message.js";
import { RetryButton } from "../components/retry_button.js";
import { formatTime } from "../format.js";
import { html } from "../html.js";
import { pageUrl } from "../route.js";
import { useLiveJson } from "../session.js";

/** Each load brings the whole of both bodies. */
const REFRESH_MILLIS = 5000;

/** @param {{id: string}} props */
export function InvocationPage({ id }) {
  /** @type {import("../components/action.js").Action} */
  async function remove(client) {
    await client.send("DELETE", v1("invocations", id));
    location.replace(pageUrl("invocations"));
    return `Deleted ${id}.`;
  }
  /** @param {Invocation} invocation */
  const show = (invocation) => html`
    <${Facts} facts=${factsOf(invocation)} />
    <div class="actions">
      <${RetryButton} invocation=${invocation} />
      <${ActionButton} label="Delete" applies=${invocation.state !== "running"} action=${remove}
        question=${`Delete ${id}? If it has not run yet, it never will.`} />
    </div>
    <div>${invocation.callback && html`<h2>Callback</h2><${Facts} facts=${callbackFactsOf(invocation.callback)} />`}</div>
    <div>${invocation.request && html`<${HttpMessage} title="Request" message=${invocation.request} />`}</div>
    <div>${invocation.response && html`<${HttpMessage} title="Last response" message=${invocation.response} />`}</div>
  `;
  return whenLoaded(useLiveJson(v1("invocations", id), {}, REFRESH_MILLIS), show);
}

/** @param {Invocation} invocation */
function factsOf(invocation) {
  return {
    State: stateLabel(invocation.state),
    Function: itemLink("functions", invocation.function),
    Trigger: invocation.trigger,
    "Queued by": itemLink("functions", invocation.caller),
    Session: text(invocation.session),
    Attempts: invocation.attempts,
    Arrived: formatTime(invocation.created_at),
    "Delayed until": formatTime(invocation.due_at),
    "Next attempt": formatTime(invocation.next_attempt_at),
    "Waits for": itemLink("invocations", invocation.waits_for),
    Ended: formatTime(invocation.ended_at),
    Error: text(invocation.error),
  };
}

/** @param {NonNullable<Invocation["callback"]>} callback */
function callbackFactsOf({ url, state, attempts, next_attempt_at, error }) {
  return {
    State: stateLabel(state),
    URL: text(url),
    Attempts: attempts,
    "Next attempt": formatTime(next_attempt_at),
    Error: text(error),
  };
}
