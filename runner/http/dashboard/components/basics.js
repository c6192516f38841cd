// The small pieces that most pages use.

import { html } from "../html.js";
import { changedUrl, pageUrl } from "../route.js";

/** @typedef {import("../html.js").Content} Content */

/** The states that are shown in each colour. Any other state is red. */
const STATE_COLOURS = {
  green: ["running", "succeeded", "up", "allowed", "done"],
  blue: ["paused", "delayed", "queued", "waiting", "starting", "injected"],
  faint: ["suspended", "stopped", "drained", "stdout"],
  ember: ["draining", "stopping", "hearth", "stderr", "unknown"],
};

/** @param {string} state */
export function stateLabel(state) {
  const [colour] = Object.entries(STATE_COLOURS).find(([, states]) => states.includes(state)) ?? ["red"];
  return html`<span class=${colour}>${state}</span>`;
}

/** Shows what a user or a sandbox has written. @param {string | null | undefined} content */
export function text(content) {
  return content && html`<span class="text">${content}</span>`;
}

/** Links to the page of a function, a sandbox or an invocation. @param {string} section @param {string | null} id */
export function itemLink(section, id) {
  return id && html`<a class=${section === "functions" ? "" : "mono"} href=${pageUrl(section, id)}>${id}</a>`;
}

/**
 * Shows what `useLiveData` has returned: its data through `show`, and its error.
 *
 * @template Data
 * @param {import("../session.js").Loaded<Data>} loaded
 * @param {(data: Data) => Content} show
 */
export function whenLoaded({ data, error, isStale }, show) {
  const caveat = data === undefined ? "" : "What follows may be out of date. ";
  const problem = error && html`<p class="red text" role="alert">${caveat}${error.message}</p>`;
  const content = data === undefined ? !error && html`<p class="faint">Loading…</p>` : show(data);
  return html`<div>${problem}</div><div class=${isStale ? "stale" : ""}>${content}</div>`;
}

/** Lists names with their values, and leaves out those that have none. @param {{facts: Record<string, Content>}} props */
export function Facts({ facts }) {
  const present = Object.entries(facts).filter(([, value]) => value || value === 0);
  return html`<dl>${present.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;
}

/** Links to the parts of a page. The first is the default. @param {{tabs: Record<string, string>, current: string}} props */
export function Tabs({ tabs, current }) {
  const links = Object.entries(tabs).map(([tab, title]) => {
    const url = changedUrl({ tab, search: "" });
    return html`<a href=${url} aria-current=${tab === current && "page"}>${title}</a>`;
  });
  return html`<nav class="tabs" aria-label="Parts of this page">${links}</nav>`;
}

/** Returns the tab that the query names, or else the first. @param {Record<string, string>} tabs @param {Query} query */
export function chosenTab(tabs, query) {
  return Object.hasOwn(tabs, query.tab) ? query.tab : Object.keys(tabs)[0];
}
