// The page of one function.

import { v1 } from "../api.js";
import { ActionButton } from "../components/action.js";
import { Facts, Tabs, chosenTab, text, whenLoaded } from "../components/basics.js";
import { CallForm } from "../components/call_form.js";
import { EGRESS_COLUMNS, Log, OUTPUT_COLUMNS } from "../components/log.js";
import { Table } from "../components/table.js";
import { TrafficPlots } from "../components/traffic.js";
import { formatCount, formatTime } from "../format.js";
import { html } from "../html.js";
import { pageUrl } from "../route.js";
import { useLiveJson } from "../session.js";

const TABS = {
  traffic: "Traffic",
  call: "Call it",
  versions: "Versions",
  logs: "Logs",
  egress: "Egress",
  settings: "Settings",
};
const SNAPSHOT_POINTS = { after_start: "After its program has started", before_start: "Before its program starts" };

/** @param {{id: string, query: Query}} props */
export function FunctionPage({ id: name, query }) {
  const tab = chosenTab(TABS, query);
  // The form is only hidden on the other tabs, so that it keeps what has been typed.
  /** @param {FunctionInfo} shown */
  const show = (shown) => html`
    <${Facts} facts=${factsOf(shown)} />
    <${Tabs} tabs=${TABS} current=${tab} />
    <div key="form" hidden=${tab !== "call"}><${CallForm} name=${name} /></div>
    <div key=${tab}>
      ${tab === "traffic" && html`<${TrafficPlots} name=${name} query=${query} />`}
      ${tab === "versions" && html`<${Versions} name=${name} />`}
      ${tab === "logs" && html`<${Log} path=${v1("functions", name, "logs")} columns=${OUTPUT_COLUMNS} search=${query.search} />`}
      ${tab === "egress" && html`<${Log} path=${v1("functions", name, "egress")} columns=${EGRESS_COLUMNS} search=${query.search} />`}
      ${tab === "settings" && html`<pre tabindex="0">${JSON.stringify(shown.settings, null, 2)}</pre>`}
    </div>
  `;
  return whenLoaded(useLiveJson(v1("functions", name)), show);
}

/** @param {FunctionInfo} shown */
function factsOf({ name, version, deployed_at, template, snapshot, invocations = {} }) {
  const backlog = Object.entries(invocations).map(
    ([state, count]) =>
      html`<a href=${pageUrl("invocations", "", { function: name, state })}>${formatCount(count)} ${state}</a>`,
  );
  return {
    Version: `${version}, of ${formatTime(deployed_at)}`,
    Template: template.name,
    Sessions: html`<a href=${pageUrl("sandboxes", "", { function: name })}>List them</a>`,
    Invocations: html`<span class="links">${backlog}</span>`,
    "Its snapshot is taken": snapshot && text(`${SNAPSHOT_POINTS[snapshot.taken]}: ${snapshot.reason}`),
  };
}

/** @param {{name: string}} props */
function Versions({ name }) {
  /** The request names the version, so repeating it changes nothing. @type {(version: number) => import("../components/action.js").Action} */
  const rollBackTo = (version) => async (client) => {
    const { warnings = [] } = await client.send("POST", v1("functions", name, "rollback"), { version });
    return [`${name} now serves version ${version}.`, ...warnings].join("\n");
  };
  /** @type {import("../components/table.js").Columns<Version>} */
  const columns = {
    Version: (item) => html`${item.version} ${item.current && html`<span class="green">serving</span>`}`,
    Deployed: (item) => formatTime(item.deployed_at),
    Actions: ({ version, current }) => html`
      <${ActionButton} label="Roll back to this" applies=${!current} action=${rollBackTo(version)}
        question=${`Have version ${version} of ${name} serve all new calls?`} />
    `,
  };
  /** @param {List<Version>} list */
  const show = (list) =>
    html`<${Table} items=${list.items} keyOf=${(/** @type {Version} */ item) => item.version} columns=${columns} />`;
  return whenLoaded(useLiveJson(v1("functions", name, "versions")), show);
}
