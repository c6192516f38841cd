// Shows what Hearth posts to other servers: the outcomes of invocations, and the events of subscriptions.

import { v1 } from "../api.js";
import { ActionButton } from "../components/action.js";
import { itemLink, stateLabel, text, whenLoaded } from "../components/basics.js";
import { FunctionMenu, Menu } from "../components/filters.js";
import { RetryButton } from "../components/retry_button.js";
import { Table } from "../components/table.js";
import { formatTime } from "../format.js";
import { html } from "../html.js";
import { useLiveJson } from "../session.js";
import { InvocationTable } from "./invocations.js";

const STATES = [
  ["failed", "failed for good"],
  ["queued", "to be tried again"],
  ["running", "being sent"],
  ["succeeded", "delivered"],
];

/** @type {import("../components/table.js").Columns<Invocation>} */
const CALLBACK_COLUMNS = {
  Invocation: (item) => itemLink("invocations", item.id),
  Function: (item) => itemLink("functions", item.function),
  Outcome: (item) => stateLabel(item.state),
  URL: (item) => text(item.callback?.url),
  Attempts: (item) => item.callback?.attempts,
  Due: (item) => formatTime(item.callback?.next_attempt_at ?? null),
  Error: (item) => text(item.callback?.error),
  // Retrying an invocation that has failed would run it again, and not only send its callback.
  Actions: (item) => item.state === "succeeded" && html`<${RetryButton} invocation=${item} />`,
};

/** @type {(name: string) => import("../components/action.js").Action} */
const retryEvents = (name) => async (client) => {
  await client.send("POST", v1("subscriptions", name, "retry"));
  return `The undelivered events of ${name} are being sent again.`;
};

/** @type {import("../components/table.js").Columns<Subscription>} */
const SUBSCRIPTION_COLUMNS = {
  Subscription: (item) => item.name,
  URL: (item) => text(item.url),
  Pending: (item) => item.pending,
  Failed: (item) => item.failed,
  Error: (item) => text(item.error),
  Actions: (item) =>
    html`<${ActionButton} label="Retry" applies=${item.pending + item.failed > 0} action=${retryEvents(item.name)} />`,
};

/** @param {{query: Query}} props */
export function CallbacksPage({ query }) {
  const state = query.state ?? STATES[0][0];
  /** @param {List<Subscription>} list */
  const showSubscriptions = (list) => html`
    <${Table} items=${list.items} keyOf=${(/** @type {Subscription} */ item) => item.name} columns=${SUBSCRIPTION_COLUMNS}
      empty="No URL is subscribed to the org's events." />
  `;
  return html`
    <div class="controls">
      <${FunctionMenu} query=${query} />
      <${Menu} label="State" name="state" value=${state} choices=${STATES} />
    </div>
    <${InvocationTable} filter=${{ callback: state }} columns=${CALLBACK_COLUMNS} query=${query} empty="No callback is in that state." />
    <h2>Subscriptions</h2>
    ${whenLoaded(useLiveJson(v1("subscriptions")), showSubscriptions)}
  `;
}
