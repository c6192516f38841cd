// Browses a sandbox's files. Reading them keeps the sandbox awake, so they are never refreshed by a timer.

import { ApiError, chunksOf, v1 } from "../api.js";
import { formatSize, formatTime } from "../format.js";
import { html } from "../html.js";
import { changedUrl } from "../route.js";
import { useSession } from "../session.js";
import { useEffect, useState } from "../vendor/libraries.js";
import { ActionButton } from "./action.js";
import { whenLoaded } from "./basics.js";
import { Table } from "./table.js";

const MAX_SHOWN_BYTES = 256 * 1024;
/** A download is held in the browser's memory. */
const MAX_DOWNLOAD_BYTES = 256 * 1024 * 1024;
const MAX_SHOWN_ENTRIES = 2000;

/** @typedef {{entries: FileEntry[]} | {start: Blob, isCut: boolean, text: string | null}} Found */

/** Reads up to `limit` bytes of a body. @param {Response} response @param {number} limit */
async function readStart(response, limit) {
  const chunks = [];
  let length = 0;
  for await (const chunk of chunksOf(response)) {
    chunks.push(chunk);
    length += chunk.length;
    if (length > limit) break;
  }
  return { start: new Blob(chunks).slice(0, limit, "application/octet-stream"), isCut: length > limit };
}

/** Returns a folder's entries, or the start of a file. `text` is null unless that is UTF-8. @param {Response} response @returns {Promise<Found>} */
async function readFileOrFolder(response) {
  if (response.headers.get("content-type")?.includes("json")) return { entries: (await response.json()).items };
  const { start, isCut } = await readStart(response, MAX_SHOWN_BYTES);
  try {
    return {
      start,
      isCut,
      text: new TextDecoder("utf-8", { fatal: true }).decode(await start.arrayBuffer(), { stream: isCut }),
    };
  } catch {
    return { start, isCut, text: null };
  }
}

/** @param {string[]} segments @param {string} label */
function pathLink(segments, label) {
  return html`<a class="text" href=${changedUrl({ path: `/${segments.join("/")}` })}>${label}</a>`;
}

/** @param {{id: string, path?: string}} props */
export function Files({ id, path = "/" }) {
  const { client } = useSession();
  // A browser would resolve `..` in the request's URL, which could then lead to another route.
  const segments = path.split("/").filter((segment) => !["", ".", ".."].includes(segment));
  const url = v1("sandboxes", id, "files", ...segments);
  const [loaded, setLoaded] = useState(/** @type {{data?: Found, error?: ApiError}} */ ({}));
  const [refreshes, setRefreshes] = useState(0);
  useEffect(() => {
    const leaving = new AbortController();
    setLoaded({});
    client
      .fetch(url, { signal: leaving.signal })
      .then(readFileOrFolder)
      .then(
        (data) => ({ data }),
        (error) => ({ error: ApiError.from(error) }),
      )
      .then((outcome) => leaving.signal.aborted || setLoaded(outcome));
    return () => leaving.abort();
  }, [url, refreshes]);

  /** @type {import("./action.js").Action} */
  async function download() {
    const { start, isCut } = await readStart(await client.fetch(url), MAX_DOWNLOAD_BYTES);
    if (isCut) throw new ApiError(413, `it has over ${formatSize(MAX_DOWNLOAD_BYTES)}; use \`hearth sandbox cp\``);
    const link = Object.assign(document.createElement("a"), {
      href: URL.createObjectURL(start),
      download: segments.at(-1),
    });
    link.click();
    URL.revokeObjectURL(link.href);
    return `Downloaded ${link.download}.`;
  }

  /** @type {import("./table.js").Columns<FileEntry>} */
  const columns = {
    Name: ({ name, kind }) => pathLink([...segments, name], kind === "folder" ? `${name}/` : name),
    Size: ({ kind, bytes }) => (kind === "file" ? formatSize(bytes) : kind),
    Mode: (entry) => entry.mode,
    Modified: (entry) => formatTime(entry.modified_at),
  };
  /** @param {Found} found */
  function show(found) {
    if ("entries" in found) {
      return html`
        <${Table} items=${found.entries.slice(0, MAX_SHOWN_ENTRIES)} keyOf=${(/** @type {FileEntry} */ entry) => entry.name}
          columns=${columns} empty="The folder is empty." />
        ${found.entries.length > MAX_SHOWN_ENTRIES && html`<p class="ember">These are the first ${MAX_SHOWN_ENTRIES} entries.</p>`}
      `;
    }
    return html`
      <p><${ActionButton} label="Download" action=${download} /></p>
      ${found.text === null ? html`<p class="faint">The file is not UTF-8 text.</p>` : html`<pre tabindex="0">${found.text}</pre>`}
      ${found.text && found.isCut && html`<p class="ember">The file is cut: this is its first ${formatSize(MAX_SHOWN_BYTES)}.</p>`}
    `;
  }

  const folders = segments.map(
    (segment, index) => html`${index > 0 && "/"}${pathLink(segments.slice(0, index + 1), segment)}`,
  );
  return html`
    <div class="controls">
      <nav class="path mono" aria-label="Path">${pathLink([], "/")}${folders}</nav>
      <button onClick=${() => setRefreshes(refreshes + 1)}>Refresh</button>
    </div>
    ${whenLoaded(loaded, show)}
  `;
}
