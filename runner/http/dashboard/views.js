// The dashboard's views. Each is a function that takes the parameters in the URL's fragment, and returns the elements
// to show. That list may hold nested lists, and falsy values, which are skipped.

import {
  actionButton,
  api,
  element,
  filters,
  formatSize,
  formatTime,
  fromEveryHost,
  heading,
  link,
  mono,
  monoText,
  note,
  pageLinks,
  stateLabel,
  table,
  text,
} from "./parts.js";
import { formatNumber, latestPoint, percentile, plots } from "./plots.js";

const PAGE_SIZE = 50;
const LOG_LINES = 200;
const MAX_SHOWN_BODY_LENGTH = 65536;

const encode = encodeURIComponent;

async function functionNames() {
  const { items } = await api("functions");
  return items.map((item) => item.name);
}

/** Calls the API, and returns null if it answers with the error `status`. */
async function fetchUnless(status, path) {
  try {
    return await api(path);
  } catch (error) {
    if (error.status === status) return null;
    throw error;
  }
}

/** Fetches the item that the user has chosen, or returns null if it has been deleted since. */
const fetchUnlessGone = (path) => fetchUnless(404, path);

/** Lists the functions, and plots the chosen function. */
async function functions(query) {
  const { items } = await api("functions");
  const chosen = items.find((item) => item.name === query.function) ?? items[0];
  const point = (item) => latestPoint(item.name);
  const columns = {
    Function: (item) => link(item.name, "functions", { function: item.name }),
    Version: (item) => item.version,
    Deployed: (item) => formatTime(item.deployed_at),
    "Requests/s": (item) => formatNumber(point(item)?.rate),
    "Errors/s": (item) => formatNumber(point(item)?.errors),
    "p50 ms": (item) => formatNumber(percentile(point(item), 0.5)),
    "p99 ms": (item) => formatNumber(percentile(point(item), 0.99)),
    Warm: (item) => formatNumber(point(item)?.pool.warm),
    Busy: (item) => formatNumber(point(item)?.pool.busy),
    "": ({ name }) => [
      link("sessions", "sandboxes", { function: name }),
      " · ",
      link("logs", "logs", { function: name }),
    ],
  };
  const emptyMessage = "No function is deployed. Try: hearth new python app && hearth deploy app";
  const list = table(items, columns, emptyMessage, (item) => item === chosen);
  return [chosen && [heading(chosen.name), plots(chosen.name)], heading("Functions"), list];
}

function sandboxActions({ id, state }) {
  const path = `sandboxes/${encode(id)}`;
  return [
    state !== "running" && actionButton("Wake", "POST", `${path}/resume`),
    ["running", "paused"].includes(state) && actionButton("Suspend", "POST", `${path}/suspend`),
    actionButton("Fork", "POST", `${path}/fork`),
    actionButton("Delete", "DELETE", path, { question: `Delete ${id}, with its memory and files?` }),
  ];
}

/** Lists the kept sandboxes and snapshots, and shows the settings of the chosen sandbox. */
async function sandboxes(query) {
  const { id, ...filter } = query;
  const [names, page, chosen] = await Promise.all([
    functionNames(),
    api("sandboxes", { ...filter, limit: PAGE_SIZE }),
    id && fetchUnlessGone(`sandboxes/${encode(id)}`),
  ]);
  const snapshots = (await api("snapshots", { sandbox: chosen?.id, limit: PAGE_SIZE })).items;
  // Until a fork is saved, its last snapshot belongs to its source, and so is missing from that list.
  const last = chosen?.last_snapshot;
  if (last && !snapshots.some((snapshot) => snapshot.id === last.id)) snapshots.push(last);
  const columns = {
    Sandbox: (item) => link(mono(item.id), "sandboxes", { ...query, id: item.id }),
    Function: (item) => (item.function ? `${item.function} v${item.version}` : ""),
    Session: (item) => text(item.session),
    Labels: (item) => text(Object.entries(item.labels).map((pair) => pair.join("=")).join(" ")),
    State: (item) => [stateLabel(item.state), item.failure && text(item.failure)],
    Active: (item) => formatTime(item.active_at),
    Saved: (item) => formatTime(item.last_snapshot?.created_at),
    "": sandboxActions,
  };
  const snapshotColumns = {
    Snapshot: (item) => mono(item.id),
    Name: (item) => text(item.name),
    Of: (item) => mono(item.sandbox),
    Kind: (item) => item.kind,
    Size: (item) => formatSize(item.logical_bytes),
    Stored: (item) => formatSize(item.stored_bytes),
    Taken: (item) => formatTime(item.created_at),
    "": (item) =>
      !item.automatic &&
      actionButton("Delete", "DELETE", `snapshots/${encode(item.id)}`, { question: `Delete ${item.id}?` }),
  };
  return [
    filters("sandboxes", query, {
      function: { values: names, anyLabel: "any" },
      state: { values: ["running", "paused", "suspended", "failed"], anyLabel: "any" },
    }),
    table(page.items, columns, "There is no such session or sandbox.", (item) => item.id === id),
    pageLinks("sandboxes", query, page),
    heading(chosen ? `Snapshots of ${chosen.id}` : "Snapshots"),
    table(snapshots, snapshotColumns, "None has been taken."),
    snapshots.length >= PAGE_SIZE && note(`These are the first ${PAGE_SIZE}. Choose a sandbox for its own.`),
    chosen && [heading("Its settings"), element("pre", {}, JSON.stringify(chosen, null, 2))],
  ];
}

/** Shows a stored request or response. */
function storedMessage(title, stored) {
  if (!stored) return [];
  const firstLine = stored.status ?? `${stored.method} ${stored.path}`;
  const head = [firstLine, ...Object.entries(stored.headers).map((pair) => pair.join(": "))];
  return [heading(title), element("pre", {}, `${head.join("\n")}\n\n${stored.body.slice(0, MAX_SHOWN_BODY_LENGTH)}`)];
}

/** Lists the queued invocations, and shows the request and response of the chosen invocation. */
async function invocations(query) {
  const { id, ...filter } = query;
  const [names, page, chosen] = await Promise.all([
    functionNames(),
    api("invocations", { ...filter, limit: PAGE_SIZE }),
    id && fetchUnlessGone(`invocations/${encode(id)}`),
  ]);
  const columns = {
    Invocation: (item) => link(mono(item.id), "invocations", { ...query, id: item.id }),
    Function: (item) => item.function,
    Trigger: (item) => item.trigger,
    Session: (item) => text(item.session),
    State: (item) => stateLabel(item.state),
    Attempts: (item) => item.attempts,
    Arrived: (item) => formatTime(item.created_at),
    Error: (item) => text(item.error),
    "": (item) =>
      (item.state === "failed" || item.next_attempt_at) &&
      actionButton("Retry", "POST", `invocations/${encode(item.id)}/retry`),
  };
  return [
    filters("invocations", query, {
      function: { values: names, anyLabel: "any" },
      state: { values: ["delayed", "queued", "running", "succeeded", "failed"], anyLabel: "any" },
    }),
    storedMessage("Request", chosen?.request),
    storedMessage("Last response", chosen?.response),
    chosen && heading("Invocations"),
    table(page.items, columns, "There is no such asynchronous call, delivery or tick.", (item) => item.id === id),
    pageLinks("invocations", query, page),
  ];
}

/** Returns the newest entries of a log across all hosts, newest first. */
async function newestEntries(path) {
  const entries = (await fromEveryHost(path, { limit: LOG_LINES })).flatMap(([, page]) => page.items);
  return entries.sort((one, other) => one.time.localeCompare(other.time)).reverse().slice(0, LOG_LINES);
}

/** The columns that every log has. */
const ENTRY_COLUMNS = { Time: (entry) => formatTime(entry.time), Sandbox: (entry) => mono(entry.sandbox) };

/** Shows what a function has printed. */
async function logs(query) {
  const names = await functionNames();
  const name = names.includes(query.function) ? query.function : names[0];
  const entries = name ? await newestEntries(`functions/${encode(name)}/logs`) : [];
  const columns = {
    ...ENTRY_COLUMNS,
    Stream: (entry) => stateLabel(entry.stream),
    "Newest first": (entry) => monoText(entry.text.replace(/\r?\n$/, "")),
  };
  const menu = filters("logs", { function: name }, { function: { values: names } });
  return [menu, table(entries, columns, "Nothing has been printed.")];
}

/** Shows the outbound traffic of a function, or of the sandboxes that belong to no function. */
async function egress(query) {
  const names = await functionNames();
  const name = query.function ?? names[0];
  const entries = await newestEntries(names.includes(name) ? `functions/${encode(name)}/egress` : "egress");
  const columns = {
    ...ENTRY_COLUMNS,
    Outcome: (entry) => entry.egress && stateLabel(entry.egress.outcome),
    Destination: (entry) => mono(entry.egress?.destination),
    Request: (entry) => monoText(entry.egress?.request),
    Rule: (entry) => text(entry.egress?.rule ?? entry.text),
  };
  const menu = filters("egress", { function: name }, { function: { values: [...names, "(sandboxes with none)"] } });
  return [menu, table(entries, columns, "Nothing has gone out.")];
}

/** Lists the hosts of the cluster. */
async function hosts() {
  const list = await fetchUnless(401, "nodes");
  if (!list) return [note("Only the operator's key can see the hosts.")];
  const drainButton = ({ id, is_drained }) =>
    is_drained
      ? actionButton("Undrain", "POST", `nodes/${encode(id)}/undrain`)
      : actionButton("Drain", "POST", `nodes/${encode(id)}/drain`, { question: `Move names work off ${id}?` });
  const columns = {
    Host: (node) => mono(node.id),
    Name: (node) => text(node.name),
    State: (node) => stateLabel(node.state),
    Address: (node) => node.address,
    Runtime: (node) => node.runtime,
    Version: (node) => node.version,
    Sandboxes: (node) => `${node.live_sandboxes} live of ${node.sandboxes}`,
    Memory: (node) => `${formatSize(node.memory_used_bytes)} of ${formatSize(node.memory_limit_bytes)}`,
    "": (node) => list.items.length > 1 && drainButton(node),
  };
  return [heading("Hosts"), table(list.items, columns, "")];
}

export const VIEWS = { functions, sandboxes, invocations, logs, egress, hosts };
