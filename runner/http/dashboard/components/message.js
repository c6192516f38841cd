// Shows an HTTP request or response, and says when its body is not shown as it was sent.

import { formatSize } from "../format.js";
import { html } from "../html.js";

const MAX_SHOWN_CHARACTERS = 65_536;

/** @param {{title: string, message: Message}} props */
export function HttpMessage({ title, message }) {
  const { status, method, path, headers, body, encoding, bytes, truncated } = message;
  const headerLines = Object.entries(headers).flatMap(([name, values]) =>
    [values].flat().map((value) => `${name}: ${value}`),
  );
  const isCut = truncated || body.length > MAX_SHOWN_CHARACTERS;
  const wholeSize = bytes === undefined ? "" : ` It has ${formatSize(bytes)} in all.`;
  return html`
    <section aria-label=${title}>
      <h2>${title}</h2>
      <pre tabindex="0">${[status ?? `${method} ${path}`, ...headerLines].join("\n")}</pre>
      ${encoding === "base64" && html`<p class="ember">The body is not UTF-8, so it is shown in base64.</p>`}
      ${isCut && html`<p class="ember">The body is cut: this is only its start.${wholeSize}</p>`}
      ${body ? html`<pre tabindex="0">${body.slice(0, MAX_SHOWN_CHARACTERS)}</pre>` : html`<p class="faint">It has no body.</p>`}
    </section>
  `;
}
