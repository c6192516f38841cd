// Shows a log, newest line first, with a search, following, and older lines on request.

import { formatTime } from "../format.js";
import { html } from "../html.js";
import { useLiveData, useSession } from "../session.js";
import { useMemo, useRef, useState } from "../vendor/libraries.js";
import { stateLabel, text, whenLoaded } from "./basics.js";
import { SearchField } from "./filters.js";
import { LogReader } from "./log_reader.js";
import { Table } from "./table.js";

/** @typedef {import("./log_reader.js").KeyedEntry} Entry */

// eslint-disable-next-line no-control-regex -- A terminal's colour codes begin with the escape character.
const COLOUR_CODES = /\x1b\[[\d;]*m/g;

/** @type {import("./table.js").Columns<Entry>} */
export const OUTPUT_COLUMNS = {
  Time: (entry) => formatTime(entry.time),
  Sandbox: (entry) => html`<span class="mono">${entry.sandbox}</span>`,
  Version: (entry) => entry.version || null,
  Stream: (entry) => stateLabel(entry.stream),
  Line: (entry) => html`<span class="text mono">${entry.text.replace(COLOUR_CODES, "").replace(/\r?\n$/, "")}</span>`,
};

/** @type {import("./table.js").Columns<Entry>} */
export const EGRESS_COLUMNS = {
  Time: OUTPUT_COLUMNS.Time,
  Sandbox: OUTPUT_COLUMNS.Sandbox,
  Outcome: (entry) => entry.egress && stateLabel(entry.egress.outcome),
  Destination: (entry) => text(entry.egress?.destination),
  Request: (entry) => text(entry.egress?.request),
  Rule: (entry) => text(entry.egress?.rule ?? entry.text),
};

/**
 * @param {object} props
 * @param {string} props.path The API's route for the log.
 * @param {import("./table.js").Columns<Entry>} props.columns
 * @param {string} [props.search]
 * @param {string} [props.sandbox] Only this sandbox's entries are shown.
 * @param {boolean} [props.isOnEveryHost] Without this, only the host that answers the route is read.
 * @param {import("../html.js").Content} [props.children] More controls.
 */
export function Log({ path, columns, search, sandbox, isOnEveryHost = true, children }) {
  const { client } = useSession();
  const reader = useMemo(
    () => new LogReader((query) => client.get(path, { ...query, search, sandbox }), isOnEveryHost),
    [path, search, sandbox],
  );
  const [isFollowing, setFollowing] = useState(true);
  const [olderRequests, setOlderRequests] = useState(0);
  const wantsOlder = useRef(false);

  const loaded = useLiveData(async () => {
    if (wantsOlder.current) {
      wantsOlder.current = false;
      await reader.readOlder();
    } else if (isFollowing || !reader.hasBegun) {
      await reader.readNewer();
    }
    return reader.view();
  }, [reader, isFollowing, olderRequests]);

  function showOlder() {
    wantsOlder.current = true;
    // Following would soon drop the older lines again.
    setFollowing(false);
    setOlderRequests(olderRequests + 1);
  }

  /** @param {ReturnType<LogReader["view"]>} view */
  const show = ({ entries, hasOlder, silentHosts }) => html`
    <div>${silentHosts.map((host) => html`<p class="ember">The host ${host} does not answer, so its lines may be missing.</p>`)}</div>
    <${Table} items=${entries} keyOf=${(/** @type {Entry} */ entry) => entry.key} columns=${columns}
      empty=${search ? "No line has that text." : "The log is empty."} />
    <p>${hasOlder && html`<button onClick=${showOlder}>Show older lines</button>`}</p>
  `;
  return html`
    <div class="controls">
      ${children}
      <${SearchField} label="Search" name="search" value=${search} />
      <label><input type="checkbox" checked=${isFollowing} onChange=${() => setFollowing(!isFollowing)} />Follow</label>
    </div>
    <div class="log">${whenLoaded(loaded, show)}</div>
  `;
}
