// Formats numbers, sizes and times.

const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

/** @param {number} bytes */
export function formatSize(bytes) {
  const power = Math.min(SIZE_UNITS.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${SIZE_UNITS[power]}`;
}

/** The Swedish locale gives the ISO order, as in 2025-01-31 14:05:00. */
const LOCAL_TIME = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });

/** Formats a time in the browser's time zone. @param {string | number | null} time */
export function formatTime(time) {
  return time ? LOCAL_TIME.format(new Date(time)) : "";
}

/** Formats a number to three significant digits. @param {number | null} number */
export function formatNumber(number) {
  return number === null ? "–" : number.toLocaleString("en", { maximumSignificantDigits: 3 });
}

/** @param {number} count */
export function formatCount(count) {
  return count.toLocaleString("en");
}

/** @param {number | null} millis */
export function formatLatency(millis) {
  return millis === null ? "–" : `${formatNumber(millis)} ms`;
}
