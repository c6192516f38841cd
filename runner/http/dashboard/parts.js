// The API client and the elements that every view is built from. A string only ever becomes a text node, never markup.

const READ_TIMEOUT_MILLIS = 15_000;
const ACTION_TIMEOUT_MILLIS = 600_000;

/** The key that this tab is signed in with. `onChange` is called after each action, with its error or null. */
export const session = { key: sessionStorage.getItem("key"), onChange() {} };

/** Calls `/v1` and returns its JSON. Any other options form the query. An error has `status` if the server answered. */
export async function api(path, { method = "GET", body, ...query } = {}) {
  const parameters = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  const response = await fetch(`v1/${path}?${new URLSearchParams(parameters)}`, {
    method,
    headers: { "X-API-Key": session.key },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MILLIS : ACTION_TIMEOUT_MILLIS),
  });
  const json = await response.json().catch(() => ({}));
  if (response.ok) return json;

  const error = new Error(json.detail ?? `The server answered ${response.status}`);
  error.status = response.status;
  throw error;
}

/** Fetches data that each host of a cluster keeps for itself. Returns [host id, JSON] for each host that answers. */
export async function fromEveryHost(path, query = {}) {
  const first = await api(path, query);
  const hosts = first.nodes ?? [];
  if (hosts.length <= 1) return [["", first]];
  const results = await Promise.allSettled(hosts.map(async (node) => [node, await api(path, { ...query, node })]));
  return results.filter((result) => result.status === "fulfilled").map((result) => result.value);
}

/** Returns a new element. A child that is null, undefined or false is left out. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

const span = (className, content) => element("span", { className }, String(content ?? ""));
export const text = (content) => span("text", content);
export const mono = (content) => span("mono", content);
export const monoText = (content) => span("text mono", content);
export const note = (content) => element("p", { className: "note" }, content);
export const heading = (content) => element("h2", {}, content);

/** The states that are shown in each colour. Any other state is red. */
const STATE_COLOURS = {
  green: ["running", "succeeded", "up", "allowed"],
  blue: ["paused", "delayed", "queued", "starting", "injected"],
  faint: ["suspended", "stopped", "drained", "stdout"],
  ember: ["draining", "stopping", "hearth", "stderr"],
};

export function stateLabel(state) {
  const colour = Object.keys(STATE_COLOURS).find((name) => STATE_COLOURS[name].includes(state));
  return span(colour ?? "red", state);
}

/** Returns the URL fragment of a view with these parameters. Empty parameters are left out. */
export function viewUrl(view, query = {}) {
  const parameters = Object.entries(query).filter(([, value]) => value);
  return `#${view}?${new URLSearchParams(parameters)}`;
}

export const link = (label, view, query) => element("a", { href: viewUrl(view, query) }, label);

const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export function formatSize(bytes) {
  const power = Math.min(SIZE_UNITS.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${SIZE_UNITS[power]}`;
}

/** Formats a timestamp in local time. The Swedish locale gives the ISO order, as in 2025-01-31 14:05:00. */
export const formatTime = (timestamp) => (timestamp ? new Date(timestamp).toLocaleString("sv") : "");

/** Returns a table with a row for each item. `columns` maps each heading to a function from an item to its cell. */
export function table(items, columns, emptyMessage, isChosen = () => false) {
  if (!items.length) return element("p", { className: "empty" }, emptyMessage);
  const headings = Object.keys(columns).map((name) => element("th", { scope: "col" }, name));
  const rows = items.map((item) => {
    const cells = Object.values(columns).map((cell) => element("td", {}, cell(item)));
    return element("tr", { className: isChosen(item) ? "chosen" : "" }, cells);
  });
  const head = element("thead", {}, element("tr", {}, headings));
  return element("div", { className: "table" }, element("table", {}, head, element("tbody", {}, rows)));
}

/** The actions that are running. Their buttons stay disabled when the page is redrawn. */
const runningActions = new Set();

/** Returns a button that calls the API. If `question` is given, the user must confirm it first. */
export function actionButton(label, method, path, { body, question } = {}) {
  const name = `${method} ${path}`;
  async function onclick({ target }) {
    if (question && !confirm(question)) return;
    target.disabled = true;
    runningActions.add(name);
    let failure = null;
    try {
      await api(path, { method, body });
    } catch (error) {
      failure = error;
    }
    runningActions.delete(name);
    target.disabled = false;
    session.onChange(failure);
  }

  const button = element("button", { onclick, disabled: runningActions.has(name) }, label);
  // A redraw compares attributes and not handlers, so this tells two buttons with the same label apart.
  button.dataset.action = name;
  return button;
}

/**
 * Returns a menu for each of a view's parameters. `choices` maps the parameter's name to `{ values, anyLabel }`.
 * With `anyLabel`, the menu also has an option that leaves the parameter out.
 */
export function filters(view, query, choices) {
  const menus = Object.entries(choices).map(([name, { values, anyLabel }]) => {
    const current = query[name] ?? "";
    const options = (anyLabel ? ["", ...values] : values).map((value) =>
      element("option", { value, defaultSelected: value === current }, value || anyLabel),
    );
    const onchange = ({ target }) => {
      location.hash = viewUrl(view, { ...query, id: "", after: "", [name]: target.value });
    };
    return element("label", {}, name, element("select", { onchange }, options));
  });
  return element("div", { className: "filters" }, menus);
}

/** Returns the links to a list's first page and next page, where there are such pages. */
export function pageLinks(view, query, page) {
  const first = query.after && link("First page", view, { ...query, after: "" });
  const next = page.next && link("Next page", view, { ...query, after: page.next });
  return element("p", { className: "filters" }, first, next);
}
