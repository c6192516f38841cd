// A terminal in a sandbox. It joins the `shell`, xterm.js's emulator, the `screen` and the `keys`.

import { ApiError } from "../api.js";
import { html } from "../html.js";
import { useSession } from "../session.js";
import { useLayoutEffect, useMemo, useRef, useState } from "../vendor/libraries.js";
import { Terminal } from "../vendor/terminal.js";
import { sequenceFor } from "./keys.js";
import { linesOf } from "./screen.js";
import { Shell } from "./shell.js";

const ROWS = 24;
const SCROLLBACK_LINES = 500;
const MIN_COLUMNS = 20;

/** Opening a shell wakes the sandbox, so the user has to ask for it. @param {{id: string}} props */
export function SandboxTerminal({ id }) {
  const [opened, setOpened] = useState(0);
  const [ending, setEnding] = useState("");
  function open() {
    setEnding("");
    setOpened(opened + 1);
  }
  const isOpen = opened > 0 && !ending;
  return html`
    <div class="controls">
      ${!isOpen && html`<button onClick=${open}>Open a shell</button>`}
      <span class="text" role="status">${isOpen ? "Shift+Tab leaves the terminal. Going to another tab of this page, or to another page, ends the shell." : ending}</span>
    </div>
    <div>${opened > 0 && html`<${ShellWindow} key=${opened} id=${id} onEnd=${setEnding} />`}</div>
  `;
}

/** @param {{id: string, onEnd: (reason: string) => void}} props */
function ShellWindow({ id, onEnd }) {
  const { client } = useSession();
  const shell = useMemo(() => new Shell(client, id), []);
  const terminal = useMemo(
    () => new Terminal({ rows: ROWS, scrollback: SCROLLBACK_LINES, allowProposedApi: true }),
    [],
  );
  const [lines, setLines] = useState(/** @type {import("../html.js").Content} */ (null));
  const screen = useRef(/** @type {HTMLElement | null} */ (null));
  const input = useRef(/** @type {HTMLTextAreaElement | null} */ (null));

  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (screen.current);
    const field = /** @type {HTMLElement} */ (input.current);
    let frame = 0;
    function drawSoon() {
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        setLines(linesOf(terminal));
      });
    }
    function fit() {
      // The style sheet makes the hidden field one character wide, unless the window has no room at all.
      const characterWidth = field.getBoundingClientRect().width;
      if (characterWidth === 0) return;
      const cols = Math.max(MIN_COLUMNS, Math.floor(element.clientWidth / characterWidth) - 2);
      terminal.resize(cols, ROWS);
      shell.resize({ rows: ROWS, cols });
      drawSoon();
    }
    const observer = new ResizeObserver(fit);
    observer.observe(element);
    fit();
    field.focus();

    // The emulator answers a program's questions, such as where the cursor is.
    terminal.onData((answer) => shell.write(answer));
    /** @type {(output: string) => Promise<void>} */
    const show = (output) => new Promise((resolve) => terminal.write(output, () => resolve(drawSoon())));
    shell
      .run({ rows: ROWS, cols: terminal.cols }, show)
      .then(onEnd, (error) => onEnd(`The shell has ended. ${ApiError.from(error).message}`));
    return () => {
      observer.disconnect();
      cancelAnimationFrame(frame);
      shell.close();
    };
  }, []);
  useLayoutEffect(() => {
    screen.current?.scrollTo(0, screen.current.scrollHeight);
  }, [lines]);

  /** @param {KeyboardEvent} event */
  function onKeyDown(event) {
    const sequence = sequenceFor(event, terminal.modes.applicationCursorKeysMode);
    if (sequence === null) return;
    event.preventDefault();
    shell.write(sequence);
  }
  /** @param {{target: HTMLTextAreaElement, isComposing?: boolean}} event */
  function onText({ target, isComposing }) {
    if (isComposing) return;
    shell.write(target.value);
    target.value = "";
  }
  /** @param {ClipboardEvent} event */
  function onPaste(event) {
    event.preventDefault();
    const pasted = (event.clipboardData?.getData("text") ?? "").replace(/\r?\n/g, "\r").replaceAll("\x1b", "");
    shell.write(terminal.modes.bracketedPasteMode ? `\x1b[200~${pasted}\x1b[201~` : pasted);
  }
  function focusUnlessSelecting() {
    if (getSelection()?.isCollapsed) input.current?.focus();
  }

  return html`
    <div class="terminal" onClick=${focusUnlessSelecting}>
      <div class="screen" ref=${screen} role="region" aria-label="The terminal's screen" tabindex="0">${lines}</div>
      <textarea ref=${input} aria-label="Type into the terminal" autocapitalize="off" autocomplete="off" spellcheck=${false}
        onKeyDown=${onKeyDown} onInput=${onText} oncompositionend=${onText} onPaste=${onPaste} />
    </div>
  `;
}
