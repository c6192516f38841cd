// Shows who has changed what.

import { v1 } from "../api.js";
import { stateLabel, text, whenLoaded } from "../components/basics.js";
import { Menu, SearchField, anyOf } from "../components/filters.js";
import { PAGE_SIZE, PageLinks, Table } from "../components/table.js";
import { formatTime } from "../format.js";
import { html } from "../html.js";
import { useLiveJson } from "../session.js";

const KINDS = [
  "function",
  "secret",
  "key",
  "org",
  "sandbox",
  "snapshot",
  "template",
  "subscription",
  "invocation",
  "node",
];

/** @param {AuditEntry} entry */
function whoMade({ key, key_name, operator }) {
  if (operator) return "the operator";
  return key_name ? `${key_name} (${key})` : key;
}

/** @type {import("../components/table.js").Columns<AuditEntry>} */
const COLUMNS = {
  Time: (entry) => formatTime(entry.time),
  By: (entry) => text(whoMade(entry)),
  Action: (entry) => entry.action,
  Target: (entry) => text(entry.session ?? entry.target),
  Changed: (entry) => text(entry.fields.join(", ")),
  Created: (entry) => text(entry.created.join(", ")),
  Outcome: (entry) => stateLabel(entry.outcome),
};

/** @param {{query: Query}} props */
export function AuditPage({ query }) {
  const { kind, target, after } = query;
  /** @param {List<AuditEntry>} page */
  const show = (page) => html`
    <${Table} items=${page.items} keyOf=${(/** @type {AuditEntry} */ entry) => entry.id} columns=${COLUMNS} empty="There is no such entry." />
    <${PageLinks} query=${query} next=${page.next} />
  `;
  return html`
    <div class="controls">
      <${Menu} label="Kind" name="kind" value=${kind} choices=${anyOf(KINDS)} />
      <${SearchField} label="Exact target" name="target" value=${target} />
    </div>
    ${whenLoaded(useLiveJson(v1("audit"), { kind, target, after, limit: PAGE_SIZE }), show)}
  `;
}
