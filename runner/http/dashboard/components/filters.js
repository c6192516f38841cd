// The controls that change a parameter of the page's URL.

import { v1 } from "../api.js";
import { html } from "../html.js";
import { setFilter } from "../route.js";
import { useLiveJson } from "../session.js";
import { useEffect, useRef } from "../vendor/libraries.js";

const TYPING_PAUSE_MILLIS = 250;
const FUNCTIONS_REFRESH_MILLIS = 15_000;

/** @typedef {[value: string, title: string][]} Choices */

/** Returns choices whose titles are their values, after one for no filter. @param {string[]} values @returns {Choices} */
export function anyOf(values) {
  return [["", "any"], ...values.map((value) => /** @type {[string, string]} */ ([value, value]))];
}

/** A menu for the parameter `name`. @param {{label: string, name: string, value?: string, choices: Choices}} props */
export function Menu({ label, name, value, choices }) {
  /** @param {{target: HTMLSelectElement}} event */
  const change = (event) => setFilter({ [name]: event.target.value });
  const options = choices.map(([choice, title]) => html`<option key=${choice} value=${choice}>${title}</option>`);
  return html`<label>${label}<select value=${value ?? choices[0][0]} onChange=${change}>${options}</select></label>`;
}

/** @returns {string[] | undefined} */
export function useFunctionNames() {
  /** @type {{data?: List<FunctionInfo>}} */
  const { data } = useLiveJson(v1("functions"), {}, FUNCTIONS_REFRESH_MILLIS);
  return data?.items.map((item) => item.name);
}

/** @param {{query: Query}} props */
export function FunctionMenu({ query }) {
  return html`<${Menu} label="Function" name="function" value=${query.function} choices=${anyOf(useFunctionNames() ?? [])} />`;
}

/** A text field for the parameter `name`, which changes once the typing pauses. @param {{label: string, name: string, value?: string}} props */
export function SearchField({ label, name, value = "" }) {
  const input = useRef(/** @type {HTMLInputElement | null} */ (null));
  const timer = useRef(0);
  useEffect(() => {
    // While the user types, the URL lags behind the field.
    if (input.current && !timer.current) input.current.value = value;
  }, [value]);
  useEffect(() => () => clearTimeout(timer.current), []);

  function onInput() {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      timer.current = 0;
      setFilter({ [name]: input.current?.value });
    }, TYPING_PAUSE_MILLIS);
  }
  return html`<label>${label}<input ref=${input} type="search" onInput=${onInput} /></label>`;
}
