// Lists the calls that have gone through a queue: asynchronous and delayed calls, webhook deliveries and scheduled runs.

import { v1 } from "../api.js";
import { itemLink, stateLabel, text, whenLoaded } from "../components/basics.js";
import { FunctionMenu, Menu, anyOf } from "../components/filters.js";
import { RetryButton } from "../components/retry_button.js";
import { PAGE_SIZE, PageLinks, Table } from "../components/table.js";
import { formatTime } from "../format.js";
import { html } from "../html.js";
import { useLiveJson } from "../session.js";

const STATES = ["delayed", "queued", "running", "succeeded", "failed"];

/** @type {import("../components/table.js").Columns<Invocation>} */
const COLUMNS = {
  Invocation: (item) => itemLink("invocations", item.id),
  Function: (item) => itemLink("functions", item.function),
  Trigger: (item) => item.trigger,
  Session: (item) => text(item.session),
  State: (item) => stateLabel(item.state),
  Attempts: (item) => item.attempts,
  Arrived: (item) => formatTime(item.created_at),
  Due: (item) => formatTime(item.next_attempt_at),
  Error: (item) => text(item.error),
  Actions: (item) => html`<${RetryButton} invocation=${item} />`,
};

/** @param {{filter: QueryChanges, columns: import("../components/table.js").Columns<Invocation>, query: Query, empty: string}} props */
export function InvocationTable({ filter, columns, query, empty }) {
  const loaded = useLiveJson(v1("invocations"), {
    ...filter,
    function: query.function,
    after: query.after,
    limit: PAGE_SIZE,
  });
  /** @param {List<Invocation>} page */
  const show = (page) => html`
    <${Table} items=${page.items} keyOf=${(/** @type {Invocation} */ item) => item.id} columns=${columns} empty=${empty} />
    <${PageLinks} query=${query} next=${page.next} />
  `;
  return whenLoaded(loaded, show);
}

/** @param {{query: Query}} props */
export function InvocationsPage({ query }) {
  return html`
    <div class="controls">
      <${FunctionMenu} query=${query} />
      <${Menu} label="State" name="state" value=${query.state} choices=${anyOf(STATES)} />
    </div>
    <${InvocationTable} filter=${{ state: query.state }} columns=${COLUMNS} query=${query}
      empty="There is no such asynchronous call, webhook delivery or scheduled run." />
  `;
}
