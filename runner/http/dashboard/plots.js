// The last five minutes of each function, from the differences between readings of its counters.

import { element, fromEveryHost } from "./parts.js";

const SPAN_SECONDS = 300;
const STARTS = { reuse: "faint", warm: "green", resume: "teal", wake: "blue", restore: "violet", boot: "red" };
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [600, 150, 44, 10, 18];

const history = new Map();
let before = new Map();
let buckets = [];

export function forget() {
  history.clear();
  before = new Map();
}

/** Gives the org that the key is for. */
export async function takeReading() {
  const [hosts, at] = [await fromEveryHost("stats"), Date.now() / 1000];
  const [steps, readings] = [new Map(), new Map()];
  for (const [node, stats] of hosts) {
    buckets = stats.buckets;
    for (const [name, now] of Object.entries(stats.functions)) {
      const last = before.get(`${node}/${name}`) ?? { ...now, at: at - 1 };
      // A host that has started again counts from zero.
      const rate = (count, earlier = 0) => (count < earlier ? count : count - earlier) / Math.max(at - last.at, 0.001);
      const step = steps.get(name) ?? { at, rate: 0, errors: 0, starts: {}, latencies: buckets.map(() => 0), pool: {} };
      for (const [start, count] of Object.entries(now.starts)) {
        step.starts[start] = (step.starts[start] ?? 0) + rate(count, last.starts[start]);
        step.rate += rate(count, last.starts[start]);
      }
      step.errors += rate(now.errors, last.errors);
      now.latencies.forEach((count, index) => (step.latencies[index] += rate(count, last.latencies[index])));
      for (const [kind, count] of Object.entries(now.pool)) step.pool[kind] = (step.pool[kind] ?? 0) + count;
      steps.set(name, step);
      readings.set(`${node}/${name}`, { ...now, at });
    }
  }
  before = readings;
  for (const name of history.keys()) if (!steps.has(name)) history.delete(name);
  for (const [name, step] of steps) {
    history.set(name, [...(history.get(name) ?? []).filter((old) => old.at > at - SPAN_SECONDS), step]);
  }
  return hosts[0]?.[1].org;
}

export const latest = (name) => history.get(name)?.at(-1);

/** In milliseconds, as Prometheus would estimate it. */
export function percentile(step, share) {
  if (!step?.rate) return null;
  const wanted = step.rate * share;
  const index = step.latencies.findIndex((count) => count >= wanted);
  if (index < 0) return buckets.at(-1) * 1000;
  const [low, below] = [buckets[index - 1] ?? 0, step.latencies[index - 1] ?? 0];
  return (low + ((buckets[index] - low) * (wanted - below)) / (step.latencies[index] - below)) * 1000;
}

export const brief = (number) => (number === null || number === undefined ? "–" : String(Number(number.toPrecision(3))));

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundedUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => unit * factor >= number);
}

/** Each of `series` is [its name, its colour, its value at a step]. */
function plot(title, steps, series, isStacked = false) {
  const values = series.map(([, , value]) => steps.map(value));
  const end = steps.at(-1)?.at ?? 0;
  const span = [60, 120, SPAN_SECONDS].find((seconds) => seconds >= end - (steps[0]?.at ?? 0)) ?? SPAN_SECONDS;
  const top = isStacked ? 100 : roundedUp(Math.max(2, ...values.flat()));
  const x = (at) => WIDTH - 4 - ((end - at) / span) * (WIDTH - 4 - LEFT);
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - BOTTOM - TOP);
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const level of [0, top / 2, top]) {
    svg.append(shape("line", { x1: LEFT, x2: WIDTH - 4, y1: y(level), y2: y(level) }));
    svg.append(shape("text", { x: LEFT - 6, y: y(level) + 3, "text-anchor": "end" }, brief(level)));
  }
  svg.append(shape("text", { x: LEFT, y: HEIGHT - 4 }, `${span / 60} min ago`));
  svg.append(shape("text", { x: WIDTH - 4, y: HEIGHT - 4, "text-anchor": "end" }, "now"));
  const floors = steps.map(() => 0);
  series.forEach(([, colour], row) => {
    const bar = (value, at) => {
      const [left, right] = [x(steps[at - 1]?.at ?? steps[at].at), x(steps[at].at)];
      floors[at] += value;
      return shape("rect", { class: colour, x: left, width: Math.max(0, right - left - 0.5), y: y(floors[at]), height: y(0) - y(value) });
    };
    const point = (value, at) =>
      value === null ? "" : `${(values[row][at - 1] ?? null) === null ? "M" : "L"}${x(steps[at].at)},${y(value)}h0`;
    if (isStacked) svg.append(...values[row].flatMap((value, at) => (value ? [bar(value, at)] : [])));
    else svg.append(shape("path", { class: colour, d: values[row].map(point).join("") }));
  });
  const legend = series.map(([name, colour], row) =>
    element("span", { className: colour }, isStacked ? name : `${name} ${brief(values[row].at(-1))}`),
  );
  return element("figure", {}, element("figcaption", {}, element("h3", {}, title), legend), svg);
}

export function plots(name) {
  // The first reading has none before it, and so no rates.
  const steps = history.get(name)?.slice(1) ?? [];
  const share = (start) => (step) => (100 * (step.starts[start] ?? 0)) / (step.rate || 1);
  const depth = (kind, colour) => [kind, colour, (step) => step.pool[kind]];
  return element(
    "div",
    { className: "plots" },
    plot("Requests a second", steps, [["errors", "red", (step) => step.errors], ["answered", "blue", (step) => step.rate]]),
    plot("Latency in ms", steps, [["p99", "violet", (step) => percentile(step, 0.99)], ["p50", "teal", (step) => percentile(step, 0.5)]]),
    plot("Hearth-Start in %", steps, Object.entries(STARTS).map(([start, colour]) => [start, colour, share(start)]), true),
    plot("Pool", steps, [depth("queued", "red"), depth("live", "faint"), depth("busy", "blue"), depth("warm", "green")]),
  );
}
