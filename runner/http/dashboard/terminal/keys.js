// Turns the keys that type no text into what an xterm sends for them.

const ESCAPE = "\x1b";

/** @type {Record<string, string>} */
const FIXED_KEYS = {
  Enter: "\r",
  Backspace: "\x7f",
  Tab: "\t",
  Escape: ESCAPE,
  Insert: `${ESCAPE}[2~`,
  Delete: `${ESCAPE}[3~`,
  PageUp: `${ESCAPE}[5~`,
  PageDown: `${ESCAPE}[6~`,
};

/** @type {Record<string, string>} */
const CURSOR_KEYS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };

/**
 * Returns null for a key that is left to the browser: text, pasting, and Shift+Tab, which leaves the terminal.
 * @param {KeyboardEvent} event @param {boolean} hasApplicationCursor Whether the program has asked for that mode.
 */
export function sequenceFor({ key, ctrlKey, altKey, shiftKey, metaKey, isComposing }, hasApplicationCursor) {
  if (isComposing || metaKey || (shiftKey && ["Tab", "Insert"].includes(key))) return null;
  if (Object.hasOwn(FIXED_KEYS, key)) return FIXED_KEYS[key];
  if (Object.hasOwn(CURSOR_KEYS, key)) {
    const prefix = ctrlKey ? "[1;5" : hasApplicationCursor ? "O" : "[";
    return `${ESCAPE}${prefix}${CURSOR_KEYS[key]}`;
  }
  // AltGr, which types text, is reported as Ctrl and Alt together.
  if (ctrlKey && !altKey && /^[a-uw-z[\\\]_]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 0x1f);
  if (altKey && !ctrlKey && /^[a-z.]$/.test(key)) return `${ESCAPE}${key}`;
  return null;
}
