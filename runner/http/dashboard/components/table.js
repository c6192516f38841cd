// Tables, and the links between the pages of a long one.

import { html } from "../html.js";
import { changedUrl } from "../route.js";

export const PAGE_SIZE = 50;

/**
 * Maps each heading to a function from an item to its cell.
 * @template Item
 * @typedef {Record<string, (item: Item) => import("../html.js").Content>} Columns
 */

/**
 * A table with a row for each item. A refresh changes only the cells that differ, so focus and selection stay. On a
 * narrow screen, each row becomes a card.
 *
 * @template Item
 * @param {{items: Item[], keyOf: (item: Item) => string | number, columns: Columns<Item>, empty: string}} props
 */
export function Table({ items, keyOf, columns, empty }) {
  if (!items.length) return html`<p class="faint">${empty}</p>`;
  /** @param {Item} item */
  const cellsOf = (item) =>
    Object.entries(columns).map(([name, cell]) => html`<td data-label=${name}>${cell(item)}</td>`);
  return html`
    <div class="table">
      <table>
        <thead><tr>${Object.keys(columns).map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
        <tbody>${items.map((item) => html`<tr key=${keyOf(item)}>${cellsOf(item)}</tr>`)}</tbody>
      </table>
    </div>
  `;
}

/** @param {{query: Query, next: string | null}} props */
export function PageLinks({ query, next }) {
  return html`
    <p class="controls">
      ${query.after && html`<a key="first" href=${changedUrl({ after: "" })}>First page</a>`}
      ${next && html`<a key="next" href=${changedUrl({ after: next })}>Next page</a>`}
    </p>
  `;
}
