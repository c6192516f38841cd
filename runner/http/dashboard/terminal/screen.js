// Draws an emulated terminal's lines as text. xterm.js's own renderer would need inline styles, which the content
// security policy forbids.

import { html } from "../html.js";

const FOREGROUND = "#e6e3df";
const BACKGROUND = "#171514";
const BASIC_COLOURS = (
  "#000000 #f87171 #4ade80 #facc15 #60a5fa #c4a2ff #2dd4bf #e6e3df " +
  "#8a8580 #fca5a5 #86efac #fde047 #93c5fd #ddd6fe #5eead4 #ffffff"
).split(" ");

/** Returns one of xterm's 256 colours: 16 basic ones, a cube of 216, and 24 greys. @param {number} index */
function paletteColour(index) {
  if (index < 16) return BASIC_COLOURS[index];
  if (index >= 232) return `rgb(${Array(3).fill(8 + 10 * (index - 232))})`;
  const levels = [36, 6, 1].map((place) => Math.floor((index - 16) / place) % 6);
  return `rgb(${levels.map((level) => level && 55 + 40 * level)})`;
}

/** @param {boolean} isRgb @param {number} value */
function colour(isRgb, value) {
  return isRgb ? `#${value.toString(16).padStart(6, "0")}` : paletteColour(value);
}

/** @param {import("@xterm/headless").IBufferCell} cell @param {boolean} hasCursor */
function styleOf(cell, hasCursor) {
  const foreground = cell.isFgDefault() ? FOREGROUND : colour(cell.isFgRGB(), cell.getFgColor());
  const background = cell.isBgDefault() ? BACKGROUND : colour(cell.isBgRGB(), cell.getBgColor());
  const isInverse = Boolean(cell.isInverse()) !== hasCursor;
  return {
    color: isInverse ? background : foreground,
    backgroundColor: isInverse ? foreground : background,
    fontWeight: cell.isBold() ? "bold" : "",
    textDecoration: cell.isUnderline() ? "underline" : "",
  };
}

/** Returns a span for each run of cells that look alike. @param {import("@xterm/headless").IBufferLine} line @param {number} cursorColumn */
function spansOf(line, cursorColumn) {
  /** @type {{style: object, text: string}[]} */
  const runs = [];
  let lastLook = "";
  for (let column = 0; column < line.length; column += 1) {
    const cell = line.getCell(column);
    // The second cell of a wide character has no width.
    if (!cell?.getWidth()) continue;
    const hasCursor = column === cursorColumn;
    const look = `${hasCursor} ${cell.getFgColor()} ${cell.getBgColor()} ${cell.isInverse()} ${cell.isBold()} ${cell.isUnderline()}`;
    if (look !== lastLook) runs.push({ style: styleOf(cell, hasCursor), text: "" });
    runs[runs.length - 1].text += cell.getChars() || " ";
    lastLook = look;
  }
  return runs.map(({ style, text }) => html`<span style=${style}>${text}</span>`);
}

/** Returns all lines, those that have scrolled away included. @param {import("@xterm/headless").Terminal} terminal */
export function linesOf(terminal) {
  const buffer = terminal.buffer.active;
  return Array.from({ length: buffer.length }, (_, row) => {
    const line = buffer.getLine(row);
    const cursorColumn = row === buffer.baseY + buffer.cursorY ? buffer.cursorX : -1;
    return html`<div>${line && spansOf(line, cursorColumn)}</div>`;
  });
}
