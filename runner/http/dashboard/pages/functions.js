// Lists the functions, each with its recent traffic.

import { v1 } from "../api.js";
import { itemLink, whenLoaded } from "../components/basics.js";
import { Table } from "../components/table.js";
import { TOTALS } from "../components/traffic.js";
import { formatTime } from "../format.js";
import { html } from "../html.js";
import { useLiveData } from "../session.js";

const REFRESH_MILLIS = 5000;

/** @typedef {FunctionInfo & {traffic?: Traffic}} Row */

/** @param {import("../api.js").Client} client @returns {Promise<Row[]>} */
async function load(client) {
  const [list, history] = await Promise.all([client.get(v1("functions")), client.get(v1("history"))]);
  const traffic = new Map(Object.entries(history.functions));
  return list.items.map((/** @type {FunctionInfo} */ item) => ({ ...item, traffic: traffic.get(item.name) }));
}

/** @type {import("../components/table.js").Columns<Row>} */
const COLUMNS = {
  Function: (row) => itemLink("functions", row.name),
  Version: (row) => row.version,
  Deployed: (row) => formatTime(row.deployed_at),
  ...Object.fromEntries(
    Object.entries(TOTALS).map(([title, format]) => [
      title,
      (/** @type {Row} */ row) => row.traffic && format(row.traffic),
    ]),
  ),
  Warm: (row) => row.traffic?.pool.warm,
  Busy: (row) => row.traffic?.pool.busy,
};

export function FunctionsPage() {
  /** @param {Row[]} rows */
  const show = (rows) => html`
    <${Table} items=${rows} keyOf=${(/** @type {Row} */ row) => row.name} columns=${COLUMNS}
      empty="No function is deployed. Try: hearth new python app && hearth deploy app" />
  `;
  return html`
    <p class="faint">The figures cover the last 10 minutes on all hosts, and lag by up to 20 s.</p>
    ${whenLoaded(useLiveData(load, [], REFRESH_MILLIS), show)}
  `;
}
