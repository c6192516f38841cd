// Runs what the user asks for exactly once, and says how it went.

import { ApiError } from "../api.js";
import { html } from "../html.js";
import { useSession } from "../session.js";
import { useRef, useState } from "../vendor/libraries.js";

/** A control stays locked at least this long, so that the second half of a double click or double press finds it so. */
const MIN_LOCK_MILLIS = 1000;

/**
 * An action returns the sentence that tells the user of its success.
 * @typedef {(client: import("../api.js").Client) => Promise<string>} Action
 */

/** Returns a function that runs an action. It does nothing until the last action has ended and the page shows that. */
export function useAction() {
  const { client, notify, reloaders } = useSession();
  // State changes only at the next render, which is too late for the lock.
  const isLocked = useRef(false);
  const [isBusy, setBusy] = useState(false);

  /** @param {string} label @param {Action} action */
  async function run(label, action) {
    if (isLocked.current) return;
    isLocked.current = true;
    setBusy(true);
    notify({ text: `${label}: waiting for the server…`, isPending: true });
    const minimum = new Promise((resolve) => setTimeout(resolve, MIN_LOCK_MILLIS));
    try {
      notify({ text: await action(client) });
    } catch (cause) {
      const { status, message } = ApiError.from(cause);
      // Without an answer, or after an error on the server's side, the action may still have taken effect.
      const isRefused = status >= 400 && status < 500;
      const outcome = isRefused ? `failed: ${message}` : `may have failed, so check before you try again. ${message}`;
      notify({ text: `${label} ${outcome}`, isError: true });
    }
    await Promise.all([minimum, ...[...reloaders].map((reload) => reload())]);
    isLocked.current = false;
    setBusy(false);
  }
  return { run, isBusy };
}

/** Keeps a key that is held down from pressing a button again and again. @param {KeyboardEvent} event */
export function ignoreHeldEnter(event) {
  if (event.repeat && event.key === "Enter" && !(event.target instanceof HTMLTextAreaElement)) event.preventDefault();
}

/**
 * A button for an action. With a `question`, the user must confirm first. A button that does not apply stays in its
 * place and can keep the focus, so no other button ever moves under the pointer.
 *
 * @param {{label: string, action: Action, question?: string, applies?: boolean}} props
 */
export function ActionButton({ label, action, question, applies = true }) {
  const { run, isBusy } = useAction();
  const isDisabled = isBusy || !applies;
  /** @param {MouseEvent} event */
  function click(event) {
    const isSecondClick = event.detail > 1;
    if (isDisabled || isSecondClick || (question && !confirm(question))) return;
    run(label, action);
  }
  return html`
    <button aria-disabled=${isDisabled} aria-busy=${isBusy} onClick=${click} onKeyDown=${ignoreHeldEnter}>${label}</button>
  `;
}
