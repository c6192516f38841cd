// The page of one sandbox. Looking at it does not wake the sandbox.

import { v1 } from "../api.js";
import { Facts, Tabs, chosenTab, itemLink, stateLabel, text, whenLoaded } from "../components/basics.js";
import { Files } from "../components/files.js";
import { EGRESS_COLUMNS, Log, OUTPUT_COLUMNS } from "../components/log.js";
import { SandboxActions } from "../components/sandbox_actions.js";
import { SnapshotTree } from "../components/snapshot_tree.js";
import { formatTime } from "../format.js";
import { html } from "../html.js";
import { useLiveJson } from "../session.js";
import { SandboxTerminal } from "../terminal/terminal.js";
import { useState } from "../vendor/libraries.js";
import { labelsOf } from "./sandboxes.js";

const TABS = {
  snapshots: "Snapshots and forks",
  files: "Files",
  terminal: "Terminal",
  logs: "Logs",
  egress: "Egress",
  settings: "Settings",
};

/** @param {{id: string, query: Query}} props */
export function SandboxPage({ id, query }) {
  const tab = chosenTab(TABS, query);
  /** @param {Sandbox} sandbox */
  const show = (sandbox) => html`
    <${Facts} facts=${factsOf(sandbox)} />
    <${SandboxActions} sandbox=${sandbox} hasAll />
    <${Tabs} tabs=${TABS} current=${tab} />
    <div key=${tab}>
      ${tab === "snapshots" && html`<${SnapshotTree} id=${id} />`}
      ${tab === "files" && html`<${FilesOnceAwake} sandbox=${sandbox} path=${query.path} />`}
      ${tab === "terminal" && html`<${SandboxTerminal} id=${id} />`}
      ${tab === "logs" && html`<${Log} ...${outputLogOf(sandbox)} columns=${OUTPUT_COLUMNS} search=${query.search} />`}
      ${tab === "egress" && html`<${Log} path=${v1("egress")} sandbox=${id} columns=${EGRESS_COLUMNS} search=${query.search} />`}
      ${tab === "settings" && html`<pre tabindex="0">${JSON.stringify(sandbox, null, 2)}</pre>`}
    </div>
  `;
  return whenLoaded(useLiveJson(v1("sandboxes", id)), show);
}

/** @param {Sandbox} sandbox */
function factsOf(sandbox) {
  return {
    State: stateLabel(sandbox.state),
    Failure: text(sandbox.failure),
    Function: sandbox.function && html`${itemLink("functions", sandbox.function)} v${sandbox.version}`,
    Session: text(sandbox.session),
    Template: sandbox.template.name,
    Labels: labelsOf(sandbox),
    "Copy of": itemLink("sandboxes", sandbox.copy_of?.sandbox ?? null),
    Host: html`<span class="mono">${sandbox.node}</span>`,
    Created: formatTime(sandbox.created_at),
    "Last used": formatTime(sandbox.active_at),
  };
}

/** A session's lines are in its function's log, on each host that it has run on. @param {Sandbox} sandbox */
function outputLogOf({ id, function: name }) {
  return name
    ? { path: v1("functions", name, "logs"), sandbox: id }
    : { path: v1("sandboxes", id, "logs"), isOnEveryHost: false };
}

/** Reading files wakes a sandbox, so the user has to ask for that. @param {{sandbox: Sandbox, path?: string}} props */
function FilesOnceAwake({ sandbox, path }) {
  const [mayRead, setMayRead] = useState(["running", "paused"].includes(sandbox.state));
  if (mayRead) return html`<${Files} id=${sandbox.id} path=${path} />`;
  return html`<p><button onClick=${() => setMayRead(true)}>Wake it and show its files</button></p>`;
}
