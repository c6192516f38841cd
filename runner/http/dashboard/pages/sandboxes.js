// Lists the sessions and the sandboxes that were created through the API. The server searches and sorts them.

import { v1 } from "../api.js";
import { itemLink, stateLabel, text, whenLoaded } from "../components/basics.js";
import { FunctionMenu, Menu, SearchField, anyOf } from "../components/filters.js";
import { SandboxActions } from "../components/sandbox_actions.js";
import { PAGE_SIZE, PageLinks, Table } from "../components/table.js";
import { formatTime } from "../format.js";
import { html } from "../html.js";
import { changedUrl } from "../route.js";
import { useLiveJson } from "../session.js";

/** The first order is the default. Using a sandbox does not move its row there. */
const ORDERS = [
  { name: "newest", title: "newest first", sort: "created_at", descending: true },
  { name: "oldest", title: "oldest first", sort: "created_at" },
  { name: "active", title: "last used first", sort: "active_at", descending: true },
  { name: "idle", title: "longest idle first", sort: "active_at" },
  { name: "name", title: "session's name", sort: "session" },
];

/** @param {Sandbox} sandbox */
export function labelsOf(sandbox) {
  return text(
    Object.entries(sandbox.labels)
      .map((pair) => pair.join("="))
      .join(" "),
  );
}

/** @type {import("../components/table.js").Columns<Sandbox>} */
const COLUMNS = {
  Sandbox: (sandbox) => itemLink("sandboxes", sandbox.id),
  Function: (sandbox) =>
    sandbox.function && html`<span>${itemLink("functions", sandbox.function)} v${sandbox.version}</span>`,
  Session: (sandbox) => text(sandbox.session),
  Labels: labelsOf,
  State: (sandbox) => stateLabel(sandbox.state),
  "Last used": (sandbox) => formatTime(sandbox.active_at),
  Actions: (sandbox) => html`<${SandboxActions} sandbox=${sandbox} />`,
};

/** @param {{query: Query}} props */
export function SandboxesPage({ query }) {
  const { state, search, copy_of, after } = query;
  const { name, sort, descending } = ORDERS.find((order) => order.name === query.order) ?? ORDERS[0];
  const filter = { function: query.function, state, search, copy_of, sort, descending, after, limit: PAGE_SIZE };

  /** @param {List<Sandbox>} page */
  const show = (page) => html`
    <${Table} items=${page.items} keyOf=${(/** @type {Sandbox} */ sandbox) => sandbox.id} columns=${COLUMNS}
      empty="There is no such session or sandbox." />
    <${PageLinks} query=${query} next=${page.next} />
  `;
  return html`
    <div class="controls">
      <${SearchField} label="Search" name="search" value=${search} />
      <${FunctionMenu} query=${query} />
      <${Menu} label="State" name="state" value=${state} choices=${anyOf(["running", "paused", "suspended", "failed"])} />
      <${Menu} label="Order" name="order" value=${name} choices=${ORDERS.map((order) => [order.name, order.title])} />
      ${copy_of && html`<span>Only copies of ${copy_of}. <a href=${changedUrl({ copy_of: "", after: "" })}>Show all</a></span>`}
    </div>
    ${whenLoaded(useLiveJson(v1("sandboxes"), filter), show)}
  `;
}
