// Shows a sandbox's snapshots, and beneath each the sandboxes that were made from it.

import { v1 } from "../api.js";
import { formatSize, formatTime } from "../format.js";
import { html } from "../html.js";
import { pageUrl } from "../route.js";
import { useLiveData } from "../session.js";
import { useState } from "../vendor/libraries.js";
import { ActionButton } from "./action.js";
import { itemLink, stateLabel, text, whenLoaded } from "./basics.js";

const MAX_COPIES = 100;
const REFRESH_MILLIS = 5000;

/** The sandbox's snapshots and copies. Each copy can be opened to show its own. @param {{id: string}} props */
export function SnapshotTree({ id }) {
  /** @type {(client: import("../api.js").Client) => Promise<[List<Snapshot>, List<Sandbox>]>} */
  const load = (client) =>
    Promise.all([
      client.get(v1("snapshots"), { sandbox: id }),
      client.get(v1("sandboxes"), { copy_of: id, sort: "created_at", limit: MAX_COPIES }),
    ]);

  return whenLoaded(useLiveData(load, [id], REFRESH_MILLIS), ([snapshots, copies]) => {
    const oldestFirst = snapshots.items.toSorted((one, other) => one.created_at.localeCompare(other.created_at));
    // A copy outlives the snapshot that it was made from.
    const ids = new Set([
      ...oldestFirst.map((snapshot) => snapshot.id),
      ...copies.items.map((copy) => copy.copy_of?.snapshot),
    ]);
    if (!ids.size) return html`<p class="faint">It has no snapshots and no copies.</p>`;

    const branches = [...ids].map((snapshotId) => {
      const snapshot = oldestFirst.find((candidate) => candidate.id === snapshotId);
      const madeFromIt = copies.items.filter((copy) => copy.copy_of?.snapshot === snapshotId);
      return html`
        <li key=${snapshotId}>
          <div class="node">
            <span class="mono">${snapshotId}</span>
            ${snapshot ? html`<${SnapshotFacts} sandbox=${id} snapshot=${snapshot} />` : html`<span class="faint">no longer kept</span>`}
          </div>
          <ul>${madeFromIt.map((copy) => html`<${Copy} key=${copy.id} sandbox=${copy} />`)}</ul>
        </li>
      `;
    });
    return html`
      <ul class="tree">${branches}</ul>
      ${copies.next && html`<a href=${pageUrl("sandboxes", "", { copy_of: id })}>It has more copies: list them all</a>`}
      ${snapshots.next && html`<p class="ember">It has more snapshots, which <code>hearth snapshot list</code> shows.</p>`}
    `;
  });
}

/** @param {{sandbox: string, snapshot: Snapshot}} props */
function SnapshotFacts({ sandbox, snapshot }) {
  const { id, name, kind, automatic, stored_bytes, created_at } = snapshot;
  /** @type {import("./action.js").Action} */
  async function rollBack(client) {
    await client.send("POST", v1("sandboxes", sandbox, "rollback"), { snapshot: id });
    return `Rolled ${sandbox} back to ${id}.`;
  }
  /** @type {import("./action.js").Action} */
  async function remove(client) {
    await client.send("DELETE", v1("snapshots", id));
    return `Deleted ${id}.`;
  }
  return html`
    ${text(name)}
    <span class="faint">${automatic ? "automatic, " : ""}${kind}, ${formatSize(stored_bytes)} stored, ${formatTime(created_at)}</span>
    <div class="actions">
      <${ActionButton} label="Roll back" action=${rollBack}
        question=${`Take ${sandbox} back to ${name ?? id}? All that it has done since is lost.`} />
      <${ActionButton} label="Delete" applies=${!automatic} question=${`Delete ${name ?? id}?`} action=${remove} />
    </div>
  `;
}

/** @param {{sandbox: Sandbox}} props */
function Copy({ sandbox }) {
  const [isOpen, setOpen] = useState(false);
  return html`
    <li>
      <div class="node">
        ${itemLink("sandboxes", sandbox.id)}${text(sandbox.session)}${stateLabel(sandbox.state)}
        <button aria-expanded=${isOpen} onClick=${() => setOpen(!isOpen)}>Its snapshots</button>
      </div>
      ${isOpen && html`<${SnapshotTree} id=${sandbox.id} />`}
    </li>
  `;
}
