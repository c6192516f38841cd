// Draws lines over time with uPlot.

import { formatNumber, formatTime } from "../format.js";
import { html } from "../html.js";
import { uPlot, useLayoutEffect, useRef } from "../vendor/libraries.js";

const HEIGHT = 170;
/** These can be read on both the light and the dark background. */
const COLOURS = {
  blue: "#3b82f6",
  red: "#e5484d",
  ember: "#e8790c",
  green: "#22a556",
  violet: "#9d6cf2",
  teal: "#14a5a5",
  grey: "#8a8f98",
};
const AXIS = { stroke: COLOURS.grey, grid: { stroke: "#8a8f9830", width: 1 }, ticks: { show: false } };

/**
 * A line has a gap wherever its value is null.
 * @typedef {{label: string, colour: keyof typeof COLOURS, values: (number | null)[]}} Line
 */

/** Returns the indexes of the values between two gaps, which a line alone would not show. @param {(number | null | undefined)[]} values */
function loneIndexes(values) {
  const isGap = (/** @type {number} */ index) => (values[index] ?? null) === null;
  return [...values.keys()].filter((index) => !isGap(index) && isGap(index - 1) && isGap(index + 1));
}

/**
 * Returns the value under the pointer, or else the newest.
 * @param {import("uplot")} plot @param {number} line @param {number | null} index
 */
function legendValue(plot, line, index) {
  const values = plot.data?.[line] ?? [];
  return values[index ?? values.length - 1] ?? null;
}

/** @param {Line[]} lines @param {number} width @returns {import("uplot").Options} */
function optionsFor(lines, width) {
  /** @type {import("uplot").Series[]} */
  const series = lines.map(({ label, colour }) => ({
    label,
    stroke: COLOURS[colour],
    width: 1.5,
    value: (plot, _value, line, index) => formatNumber(legendValue(plot, line, index)),
    points: {
      show: false,
      size: 5,
      fill: COLOURS[colour],
      filter: (plot, index) => loneIndexes([...plot.data[index]]),
    },
  }));
  const hourAndMinute = (/** @type {number} */ seconds) => formatTime(seconds * 1000).slice(-8, -3);
  return {
    width,
    height: HEIGHT,
    cursor: { drag: { x: false }, y: false },
    scales: { y: { range: (_plot, _min, max) => [0, max ? max * 1.1 : 1] } },
    axes: [
      { ...AXIS, size: 24, space: 70, values: (_plot, times) => times.map(hourAndMinute) },
      { ...AXIS, size: 48, values: (_plot, values) => values.map(formatNumber) },
    ],
    series: [
      {
        label: "at",
        value: (plot, _time, line, index) => formatTime((legendValue(plot, line, index) ?? 0) * 1000).slice(-8),
      },
      ...series,
    ],
  };
}

/** `times` are in seconds. @param {{title: string, times: number[], lines: Line[]}} props */
export function Plot({ title, times, lines }) {
  const container = useRef(/** @type {HTMLElement | null} */ (null));
  const plot = useRef(/** @type {import("uplot") | null} */ (null));

  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (container.current);
    const created = new uPlot(optionsFor(lines, element.clientWidth), [[], ...lines.map(() => [])], element);
    const observer = new ResizeObserver(() => created.setSize({ width: element.clientWidth, height: HEIGHT }));
    observer.observe(element);
    plot.current = created;
    return () => {
      observer.disconnect();
      created.destroy();
    };
  }, []);
  useLayoutEffect(() => plot.current?.setData([times, ...lines.map((line) => line.values)]), [times, lines]);

  return html`<figure aria-label=${title}><figcaption>${title}</figcaption><div ref=${container} /></figure>`;
}
