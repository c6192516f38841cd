// Each view takes its address's parameters, and gives what to show.

import { action, api, element, filters, fromEveryHost, heading, lines, link, mono, more, note, size, state, table, text, time } from "./parts.js";
import { brief, latest, percentile, plots } from "./plots.js";

const PAGE = 50;
const LOG_LINES = 200;
const part = encodeURIComponent;
const names = async () => (await api("functions")).items.map((item) => item.name);
/** It may have been deleted since it was chosen. */
const unlessGone = (path) => api(path).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

async function functions(query) {
  const { items } = await api("functions");
  const chosen = items.find((item) => item.name === query.function) ?? items[0];
  const now = (item) => latest(item.name);
  const columns = {
    Function: (item) => link(item.name, "functions", { function: item.name }),
    Version: (item) => item.version,
    Deployed: (item) => time(item.deployed_at),
    "Requests/s": (item) => brief(now(item)?.rate),
    "Errors/s": (item) => brief(now(item)?.errors),
    "p50 ms": (item) => brief(percentile(now(item), 0.5)),
    "p99 ms": (item) => brief(percentile(now(item), 0.99)),
    Warm: (item) => brief(now(item)?.pool.warm),
    Busy: (item) => brief(now(item)?.pool.busy),
    "": ({ name }) => [link("sessions", "sandboxes", { function: name }), " · ", link("logs", "logs", { function: name })],
  };
  const list = table(items, columns, "No function is deployed. Try: hearth new python app && hearth deploy app", (item) => item === chosen);
  return [chosen && [heading(chosen.name), plots(chosen.name)], heading("Functions"), list];
}

function sandboxActions({ id, state }) {
  const path = `sandboxes/${part(id)}`;
  return [
    state !== "running" && action("Wake", "POST", `${path}/resume`),
    ["running", "paused"].includes(state) && action("Suspend", "POST", `${path}/suspend`),
    action("Fork", "POST", `${path}/fork`),
    action("Delete", "DELETE", path, { question: `Delete ${id}, with its memory and files?` }),
  ];
}

async function sandboxes(query) {
  const { id, ...filter } = query;
  const [all, page, chosen] = await Promise.all([names(), api("sandboxes", { ...filter, limit: PAGE }), id && unlessGone(`sandboxes/${part(id)}`)]);
  const snapshots = (await api("snapshots", { sandbox: chosen?.id, limit: PAGE })).items;
  // A fork's is its source's, until it has one of its own.
  const last = chosen?.last_snapshot;
  if (last && !snapshots.some((snapshot) => snapshot.id === last.id)) snapshots.push(last);
  const columns = {
    Sandbox: (item) => link(mono(item.id), "sandboxes", { ...query, id: item.id }),
    Function: (item) => (item.function ? `${item.function} v${item.version}` : ""),
    Session: (item) => text(item.session),
    Labels: (item) => text(Object.entries(item.labels).map((pair) => pair.join("=")).join(" ")),
    State: (item) => [state(item.state), item.failure && text(item.failure)],
    Active: (item) => time(item.active_at),
    Saved: (item) => time(item.last_snapshot?.created_at),
    "": sandboxActions,
  };
  const ofSnapshots = {
    Snapshot: (item) => mono(item.id),
    Name: (item) => text(item.name),
    Of: (item) => mono(item.sandbox),
    Kind: (item) => item.kind,
    Size: (item) => size(item.logical_bytes),
    Stored: (item) => size(item.stored_bytes),
    Taken: (item) => time(item.created_at),
    "": (item) => !item.automatic && action("Delete", "DELETE", `snapshots/${part(item.id)}`, { question: `Delete ${item.id}?` }),
  };
  return [
    filters("sandboxes", query, { function: ["any", all], state: ["any", ["running", "paused", "suspended", "failed"]] }),
    table(page.items, columns, "There is no such session or sandbox.", (item) => item.id === id),
    more("sandboxes", query, page),
    heading(chosen ? `Snapshots of ${chosen.id}` : "Snapshots"),
    table(snapshots, ofSnapshots, "None has been taken."),
    snapshots.length >= PAGE && note(`These are the first ${PAGE}. Choose a sandbox for its own.`),
    chosen && [heading("Its settings"), element("pre", {}, JSON.stringify(chosen, null, 2))],
  ];
}

function message(title, stored) {
  if (!stored) return [];
  const head = [stored.status ?? `${stored.method} ${stored.path}`, ...Object.entries(stored.headers).map((pair) => pair.join(": "))];
  return [heading(title), element("pre", {}, `${head.join("\n")}\n\n${stored.body.slice(0, 65536)}`)];
}

async function invocations(query) {
  const { id, ...filter } = query;
  const [all, page, chosen] = await Promise.all([names(), api("invocations", { ...filter, limit: PAGE }), id && unlessGone(`invocations/${part(id)}`)]);
  const columns = {
    Invocation: (item) => link(mono(item.id), "invocations", { ...query, id: item.id }),
    Function: (item) => item.function,
    Trigger: (item) => item.trigger,
    Session: (item) => text(item.session),
    State: (item) => state(item.state),
    Attempts: (item) => item.attempts,
    Arrived: (item) => time(item.created_at),
    Error: (item) => text(item.error),
    "": (item) => (item.state === "failed" || item.next_attempt_at) && action("Retry", "POST", `invocations/${part(item.id)}/retry`),
  };
  return [
    filters("invocations", query, { function: ["any", all], state: ["any", ["queued", "running", "succeeded", "failed"]] }),
    message("Request", chosen?.request),
    message("Last response", chosen?.response),
    chosen && heading("Invocations"),
    table(page.items, columns, "There is no such asynchronous call, delivery or tick.", (item) => item.id === id),
    more("invocations", query, page),
  ];
}

async function newest(path) {
  const entries = (await fromEveryHost(path, { limit: LOG_LINES })).flatMap(([, page]) => page.items);
  return entries.sort((one, other) => one.time.localeCompare(other.time)).reverse().slice(0, LOG_LINES);
}

const origin = { Time: (entry) => time(entry.time), Sandbox: (entry) => mono(entry.sandbox) };

async function logs(query) {
  const all = await names();
  const name = all.includes(query.function) ? query.function : all[0];
  const entries = name ? await newest(`functions/${part(name)}/logs`) : [];
  const columns = { ...origin, Stream: (entry) => state(entry.stream), "Newest first": (entry) => lines(entry.text.replace(/\r?\n$/, "")) };
  return [filters("logs", { function: name }, { function: [null, all] }), table(entries, columns, "Nothing has been printed.")];
}

async function egress(query) {
  const all = await names();
  const name = query.function ?? all[0];
  const entries = await newest(all.includes(name) ? `functions/${part(name)}/egress` : "egress");
  const columns = {
    ...origin,
    Outcome: (entry) => entry.egress && state(entry.egress.outcome),
    Destination: (entry) => mono(entry.egress?.destination),
    Request: (entry) => lines(entry.egress?.request),
    Rule: (entry) => text(entry.egress?.rule ?? entry.text),
  };
  const choice = filters("egress", { function: name }, { function: [null, [...all, "(sandboxes with none)"]] });
  return [choice, table(entries, columns, "Nothing has gone out.")];
}

async function hosts() {
  const list = await api("nodes").catch((error) => (error.status === 401 ? null : Promise.reject(error)));
  if (!list) return [note("Only the operator's key can see the hosts.")];
  const drain = ({ id, is_drained }) =>
    is_drained
      ? action("Undrain", "POST", `nodes/${part(id)}/undrain`)
      : action("Drain", "POST", `nodes/${part(id)}/drain`, { question: `Move all work off ${id}?` });
  const columns = {
    Host: (node) => mono(node.id),
    Name: (node) => text(node.name),
    State: (node) => state(node.state),
    Address: (node) => node.address,
    Runtime: (node) => node.runtime,
    Version: (node) => node.version,
    Sandboxes: (node) => `${node.live_sandboxes} live of ${node.sandboxes}`,
    Memory: (node) => `${size(node.memory_used_bytes)} of ${size(node.memory_limit_bytes)}`,
    "": (node) => list.items.length > 1 && drain(node),
  };
  return [heading("Hosts"), table(list.items, columns, "")];
}

export const VIEWS = { functions, sandboxes, invocations, logs, egress, hosts };
