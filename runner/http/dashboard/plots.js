// Plots the last five minutes of each function. The server keeps only counters, so this module polls them, and turns
// the difference between two readings into a point of rates.

import { element, fromEveryHost } from "./parts.js";

const HISTORY_SECONDS = 300;
/** The colour of each value of `Hearth-Start`. */
const START_COLOURS = { reuse: "faint", warm: "green", resume: "teal", wake: "blue", restore: "violet", boot: "red" };

// The size of a plot, and the edges of the area within its axis labels, in SVG units.
const WIDTH = 600;
const HEIGHT = 150;
const LEFT = 44;
const RIGHT = WIDTH - 4;
const TOP = 10;
const BOTTOM = HEIGHT - 18;

/** Each function's points, oldest first. A point sums the rates of all hosts. */
const pointsByFunction = new Map();
/** The previous reading of the counters, by `HOST/FUNCTION`. */
let previousReadings = new Map();
/** The upper bound of each latency bucket, in seconds. */
let buckets = [];

export function clearHistory() {
  pointsByFunction.clear();
  previousReadings = new Map();
}

/** Adds one host's rates between two readings to a point. */
function addRates(point, previous, reading) {
  const seconds = Math.max(reading.at - previous.at, 0.001);
  // A counter that has gone down belongs to a host that restarted, and counts from zero.
  const rate = (count, earlier = 0) => (count < earlier ? count : count - earlier) / seconds;

  for (const [start, count] of Object.entries(reading.starts)) {
    const startRate = rate(count, previous.starts[start]);
    point.starts[start] = (point.starts[start] ?? 0) + startRate;
    point.rate += startRate;
  }
  point.errors += rate(reading.errors, previous.errors);
  for (const [index, count] of reading.latencies.entries()) {
    point.latencies[index] += rate(count, previous.latencies[index]);
  }
  for (const [kind, count] of Object.entries(reading.pool)) {
    point.pool[kind] = (point.pool[kind] ?? 0) + count;
  }
}

/** Reads every host's counters, and adds a point for each function. Returns the name of the key's org. */
export async function pollStats() {
  const hosts = await fromEveryHost("stats");
  const at = Date.now() / 1000;

  const newPoints = new Map();
  const readings = new Map();
  for (const [host, stats] of hosts) {
    buckets = stats.buckets;
    for (const [name, counters] of Object.entries(stats.functions)) {
      if (!newPoints.has(name)) {
        newPoints.set(name, { at, rate: 0, errors: 0, starts: {}, latencies: buckets.map(() => 0), pool: {} });
      }
      const key = `${host}/${name}`;
      const reading = { ...counters, at };
      // A first reading is compared with itself, so its rates are zero.
      addRates(newPoints.get(name), previousReadings.get(key) ?? reading, reading);
      readings.set(key, reading);
    }
  }
  previousReadings = readings;

  for (const name of pointsByFunction.keys()) {
    if (!newPoints.has(name)) pointsByFunction.delete(name);
  }
  for (const [name, point] of newPoints) {
    const recent = (pointsByFunction.get(name) ?? []).filter((old) => old.at > at - HISTORY_SECONDS);
    pointsByFunction.set(name, [...recent, point]);
  }
  return hosts[0]?.[1].org;
}

export const latestPoint = (name) => pointsByFunction.get(name)?.at(-1);

/** Returns a latency percentile in milliseconds, or null without requests. It interpolates as Prometheus does. */
export function percentile(point, fraction) {
  if (!point?.rate) return null;
  const rank = point.rate * fraction;
  const index = point.latencies.findIndex((count) => count >= rank);
  if (index < 0) return buckets.at(-1) * 1000;

  const lowerBound = buckets[index - 1] ?? 0;
  const countBelow = point.latencies[index - 1] ?? 0;
  const countInBucket = point.latencies[index] - countBelow;
  return (lowerBound + ((buckets[index] - lowerBound) * (rank - countBelow)) / countInBucket) * 1000;
}

/** Formats a number to three significant digits, or as a dash if there is none. */
export function formatNumber(number) {
  return number === null || number === undefined ? "–" : String(Number(number.toPrecision(3)));
}

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Rounds up to a number that suits the top of an axis. */
function roundUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => unit * factor >= number);
}

/** Returns an SVG with only its axes, and the functions that map a time to `x` and a value to `y`. */
function emptyPlot(title, points, maxValue) {
  const start = points[0]?.at ?? 0;
  const end = points.at(-1)?.at ?? 0;
  const shownSeconds = [60, 120].find((seconds) => seconds >= end - start) ?? HISTORY_SECONDS;
  const x = (at) => RIGHT - ((end - at) / shownSeconds) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - (value / maxValue) * (BOTTOM - TOP);

  const svg = svgElement("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const level of [0, maxValue / 2, maxValue]) {
    svg.append(svgElement("line", { x1: LEFT, x2: RIGHT, y1: y(level), y2: y(level) }));
    svg.append(svgElement("text", { x: LEFT - 6, y: y(level) + 3, "text-anchor": "end" }, formatNumber(level)));
  }
  svg.append(svgElement("text", { x: LEFT, y: HEIGHT - 4 }, `${shownSeconds / 60} min ago`));
  svg.append(svgElement("text", { x: RIGHT, y: HEIGHT - 4, "text-anchor": "end" }, "now"));
  return { svg, x, y };
}

function figure(title, legend, svg) {
  return element("figure", {}, element("figcaption", {}, element("h3", {}, title), legend), svg);
}

/** Plots a line for each of `series`, which are `{ name, colour, valueAt(point) }`. A null value leaves a gap. */
function linePlot(title, points, series) {
  const allValues = series.flatMap(({ valueAt }) => points.map(valueAt));
  const { svg, x, y } = emptyPlot(title, points, roundUp(Math.max(2, ...allValues)));

  const legend = [];
  for (const { name, colour, valueAt } of series) {
    let path = "";
    let previous = null;
    for (const point of points) {
      const value = valueAt(point);
      // The segment of no length, `h0`, makes a value between two gaps visible.
      if (value !== null) path += `${previous === null ? "M" : "L"}${x(point.at)},${y(value)}h0`;
      previous = value ?? null;
    }
    svg.append(svgElement("path", { class: colour, d: path }));
    legend.push(element("span", { className: colour }, `${name} ${formatNumber(previous)}`));
  }
  return figure(title, legend, svg);
}

/** Plots `series` of percentages as bars, each on top of the series before it. */
function stackedPlot(title, points, series) {
  const { svg, x, y } = emptyPlot(title, points, 100);
  const totals = points.map(() => 0);
  for (const { colour, valueAt } of series) {
    for (const [index, point] of points.entries()) {
      const value = valueAt(point);
      if (!value) continue;
      totals[index] += value;
      // A bar covers the time since the previous point.
      const left = x((points[index - 1] ?? point).at);
      const width = Math.max(0, x(point.at) - left - 0.5);
      svg.append(svgElement("rect", { class: colour, x: left, width, y: y(totals[index]), height: y(0) - y(value) }));
    }
  }
  const legend = series.map(({ name, colour }) => element("span", { className: colour }, name));
  return figure(title, legend, svg);
}

/** Returns the four plots of a function. */
export function plots(functionName) {
  // The first point comes from the first reading, so it has no rates.
  const points = pointsByFunction.get(functionName)?.slice(1) ?? [];

  const requests = [
    { name: "errors", colour: "red", valueAt: (point) => point.errors },
    { name: "answered", colour: "blue", valueAt: (point) => point.rate },
  ];
  const latencies = [
    { name: "p99", colour: "violet", valueAt: (point) => percentile(point, 0.99) },
    { name: "p50", colour: "teal", valueAt: (point) => percentile(point, 0.5) },
  ];
  const starts = Object.entries(START_COLOURS).map(([name, colour]) => ({
    name,
    colour,
    valueAt: (point) => (100 * (point.starts[name] ?? 0)) / (point.rate || 1),
  }));
  const poolColours = { queued: "red", live: "faint", busy: "blue", warm: "green" };
  const pool = Object.entries(poolColours).map(([name, colour]) => ({
    name,
    colour,
    valueAt: (point) => point.pool[name],
  }));

  return element(
    "div",
    { className: "plots" },
    linePlot("Requests a second", points, requests),
    linePlot("Latency in ms", points, latencies),
    stackedPlot("Hearth-Start in %", points, starts),
    linePlot("Pool", points, pool),
  );
}
