// Lists the hosts, for the operator.

import { v1 } from "../api.js";
import { ActionButton } from "../components/action.js";
import { stateLabel, text, whenLoaded } from "../components/basics.js";
import { Table } from "../components/table.js";
import { html } from "../html.js";
import { useLiveJson } from "../session.js";

/** @type {(id: string, verb: string, outcome: string) => import("../components/action.js").Action} */
const change = (id, verb, outcome) => async (client) => {
  await client.send("POST", v1("nodes", id, verb));
  return `${id} ${outcome}.`;
};

/** @type {import("../components/table.js").Columns<Host>} */
const COLUMNS = {
  Host: (host) => html`<span class="mono">${host.id}</span>`,
  Name: (host) => text(host.name),
  State: (host) => stateLabel(host.state),
  Address: (host) => host.address,
  Runtime: (host) => host.runtime,
  Version: (host) => host.version,
  Sandboxes: (host) => `${host.live_sandboxes} live of ${host.sandboxes}`,
  Memory: (host) => host.memory,
};

/** @type {import("../components/table.js").Columns<Host>} */
const CLUSTER_COLUMNS = {
  ...COLUMNS,
  Actions: ({ id, is_drained }) => html`
    <div class="actions">
      <${ActionButton} label="Drain" applies=${!is_drained} question=${`Move all work off ${id}?`}
        action=${change(id, "drain", "is moving its work to other hosts")} />
      <${ActionButton} label="Undrain" applies=${is_drained} action=${change(id, "undrain", "takes work again")} />
    </div>
  `,
};

export function HostsPage() {
  /** @param {List<Host>} list */
  const show = ({ items }) => html`
    <${Table} items=${items} keyOf=${(/** @type {Host} */ host) => host.id} columns=${items.length > 1 ? CLUSTER_COLUMNS : COLUMNS} />
  `;
  return whenLoaded(useLiveJson(v1("nodes")), show);
}
