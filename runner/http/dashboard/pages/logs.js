// The pages that show the log of any function: what it has printed, and what it has sent out.

import { v1 } from "../api.js";
import { Menu, useFunctionNames } from "../components/filters.js";
import { EGRESS_COLUMNS, Log, OUTPUT_COLUMNS } from "../components/log.js";
import { html } from "../html.js";

/** No function can have this name. */
const NO_FUNCTION = "-";

/** @param {{query: Query}} props */
export function LogsPage({ query }) {
  const names = useFunctionNames();
  if (!names?.length) return html`<p class="faint">${names ? "No function is deployed." : "Loading…"}</p>`;
  const name = query.function ?? names[0];
  return html`
    <${Log} path=${v1("functions", name, "logs")} columns=${OUTPUT_COLUMNS} search=${query.search}>
      <${Menu} label="Function" name="function" value=${name} choices=${names.map((choice) => [choice, choice])} />
    <//>
  `;
}

/** @param {{query: Query}} props */
export function EgressPage({ query }) {
  const names = useFunctionNames();
  if (!names) return html`<p class="faint">Loading…</p>`;
  const name = query.function ?? names[0] ?? NO_FUNCTION;
  const choices = [...names.map((choice) => [choice, choice]), [NO_FUNCTION, "(sandboxes that have none)"]];
  const path = name === NO_FUNCTION ? v1("egress") : v1("functions", name, "egress");
  return html`
    <${Log} path=${path} columns=${EGRESS_COLUMNS} search=${query.search}>
      <${Menu} label="Function" name="function" value=${name} choices=${choices} />
    <//>
  `;
}
