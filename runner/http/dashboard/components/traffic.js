// A function's traffic over a range of time: its totals, its plots, and the outages within them.

import { v1 } from "../api.js";
import { formatCount, formatLatency, formatTime } from "../format.js";
import { html } from "../html.js";
import { useLiveJson } from "../session.js";
import { Facts, whenLoaded } from "./basics.js";
import { Menu } from "./filters.js";
import { Plot } from "./plot.js";

/** @typedef {import("./plot.js").Line} Line */

const RANGES = [
  ["10m", "10 minutes"],
  ["1h", "hour"],
  ["6h", "6 hours"],
  ["24h", "day"],
];
const MAX_LISTED_OUTAGES = 5;
/** @type {Record<string, Line["colour"]>} */
const START_COLOURS = { reuse: "grey", warm: "green", resume: "teal", wake: "blue", restore: "violet", boot: "red" };

/** The figures that sum a function's traffic up. @type {Record<string, (traffic: Traffic) => string>} */
export const TOTALS = {
  Responses: (traffic) => formatCount(traffic.responses),
  "Its own 5xx": (traffic) => formatCount(traffic.server_errors),
  "Hearth's errors": (traffic) => formatCount(traffic.errors),
  p50: (traffic) => formatLatency(traffic.p50_ms),
  p99: (traffic) => formatLatency(traffic.p99_ms),
};

/** Describes each run of steps that no host has recorded, after the first step that one has. @param {TrafficHistory} history */
function outagesIn({ steps }) {
  /** @type {{from: string, to: string}[]} */
  const outages = [];
  for (const [index, step] of steps.entries()) {
    if (step.traffic) continue;
    const previous = steps[index - 1];
    // A slow database may not have the newest step yet.
    if (previous?.traffic && index === steps.length - 1) continue;
    if (previous?.traffic) outages.push({ from: previous.ends_at, to: step.ends_at });
    else if (outages.length) outages[outages.length - 1].to = step.ends_at;
  }
  return outages.map(({ from, to }) => `No host recorded anything from ${formatTime(from)} to ${formatTime(to)}.`);
}

/** @param {{history: TrafficHistory}} props */
function Plots({ history }) {
  const times = history.steps.map((step) => Date.parse(step.ends_at) / 1000);
  /** @type {(label: string, colour: Line["colour"], valueOf: (traffic: Traffic) => number | null) => Line} */
  const line = (label, colour, valueOf) => ({
    label,
    colour,
    values: history.steps.map((step) => step.traffic && valueOf(step.traffic)),
  });
  /** @type {(label: string, colour: Line["colour"], countOf: (traffic: Traffic) => number) => Line} */
  const rate = (label, colour, countOf) => line(label, colour, (traffic) => countOf(traffic) / history.step_seconds);

  const plots = {
    "Requests a second": [
      rate("Hearth's errors", "ember", (traffic) => traffic.errors),
      rate("its own 5xx", "red", (traffic) => traffic.server_errors),
      rate("other responses", "blue", (traffic) => traffic.responses - traffic.server_errors),
    ],
    "Latency in ms": [
      line("p99", "violet", (traffic) => traffic.p99_ms),
      line("p50", "teal", (traffic) => traffic.p50_ms),
    ],
    "Responses a second, by Hearth-Start": Object.entries(START_COLOURS).map(([start, colour]) =>
      rate(start, colour, (traffic) => traffic.starts[start] ?? 0),
    ),
    Pool: [
      line("queued", "red", (traffic) => traffic.pool.queued),
      line("live", "grey", (traffic) => traffic.pool.live),
      line("busy", "blue", (traffic) => traffic.pool.busy),
      line("warm", "green", (traffic) => traffic.pool.warm),
    ],
  };
  const figures = Object.entries(plots).map(
    ([title, lines]) => html`<${Plot} title=${title} times=${times} lines=${lines} />`,
  );
  return html`<div class="plots">${figures}</div>`;
}

/** @param {{name: string, query: Query}} props */
export function TrafficPlots({ name, query }) {
  const range = query.range ?? RANGES[0][0];
  const refreshMillis = ["10m", "1h"].includes(range) ? 5000 : 30_000;
  const loaded = useLiveJson(v1("functions", name, "history"), { range }, refreshMillis);

  /** @param {TrafficHistory} history */
  function show(history) {
    const totals = Object.entries(TOTALS).map(([title, format]) => [title, format(history.total)]);
    return html`
      <${Facts} facts=${Object.fromEntries(totals)} />
      <${Plots} history=${history} />
      ${outagesIn(history)
        .slice(-MAX_LISTED_OUTAGES)
        .map((outage) => html`<p class="ember">${outage}</p>`)}
      <p class="faint">Each point covers ${history.step_seconds} s on all hosts. Latencies have two significant digits.</p>
    `;
  }
  return html`
    <div class="controls"><${Menu} label="The last" name="range" value=${range} choices=${RANGES} /></div>
    ${whenLoaded(loaded, show)}
  `;
}
