// What every view is made of. Strings only ever become text nodes.

export const session = { key: sessionStorage.getItem("key"), changed() {} };

export async function api(path, { method = "GET", body, ...query } = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, {
    method,
    headers: { "X-API-Key": session.key },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(method === "GET" ? 15_000 : 600_000),
  });
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  throw Object.assign(new Error(answer.detail ?? `The server answered ${response.status}`), { status: response.status });
}

/** For what each host of a cluster has of its own. Gives [node, answer] for each that answers. */
export async function fromEveryHost(path, query = {}) {
  const first = await api(path, query);
  if (!(first.nodes?.length > 1)) return [["", first]];
  const all = await Promise.allSettled(first.nodes.map(async (node) => [node, await api(path, { ...query, node })]));
  return all.filter((one) => one.status === "fulfilled").map((one) => one.value);
}

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

const span = (className, content) => element("span", { className }, String(content ?? ""));
export const text = (content) => span("text", content);
export const mono = (content) => span("mono", content);
export const lines = (content) => span("text mono", content);
export const note = (content) => element("p", { className: "note" }, content);
export const heading = (content) => element("h2", {}, content);

const COLOURS = {
  green: ["running", "succeeded", "up", "allowed"],
  blue: ["paused", "queued", "starting", "injected"],
  faint: ["suspended", "stopped", "drained", "stdout"],
  ember: ["draining", "stopping", "hearth", "stderr"],
};
export const state = (word) => span(Object.keys(COLOURS).find((name) => COLOURS[name].includes(word)) ?? "red", word);

export const address = (view, query = {}) =>
  `#${view}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
export const link = (label, view, query) => element("a", { href: address(view, query) }, label);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const time = (stamp) => (stamp ? new Date(stamp).toLocaleString("sv") : "");

/** `columns` maps each heading to what it shows of an item. */
export function table(items, columns, empty, isChosen = () => false) {
  if (!items.length) return element("p", { className: "empty" }, empty);
  const row = (item) =>
    element("tr", { className: isChosen(item) ? "chosen" : "" }, Object.values(columns).map((cell) => element("td", {}, cell(item))));
  const head = element("tr", {}, Object.keys(columns).map((name) => element("th", { scope: "col" }, name)));
  return element("div", { className: "table" }, element("table", {}, element("thead", {}, head), element("tbody", {}, items.map(row))));
}

const underWay = new Set();

export function action(label, method, path, { body, question } = {}) {
  const name = `${method} ${path}`;
  async function onclick({ target }) {
    if (question && !confirm(question)) return;
    target.disabled = true;
    underWay.add(name);
    const outcome = await api(path, { method, body }).then(() => null, (error) => error);
    underWay.delete(name);
    target.disabled = false;
    session.changed(outcome);
  }
  const button = element("button", { onclick, disabled: underWay.has(name) }, label);
  button.dataset.action = name;
  return button;
}

/** `choices` maps each parameter of the view to [its label for "any", the values]. */
export function filters(view, query, choices) {
  const select = ([name, [any, values]]) => {
    const option = (value) => element("option", { value, defaultSelected: value === (query[name] ?? "") }, value || any);
    const onchange = ({ target }) => (location.hash = address(view, { ...query, id: "", after: "", [name]: target.value }));
    return element("label", {}, name, element("select", { onchange }, [...(any ? [""] : []), ...values].map(option)));
  };
  return element("div", { className: "filters" }, Object.entries(choices).map(select));
}

export const more = (view, query, page) =>
  element("p", { className: "filters" }, query.after && link("First page", view, { ...query, after: "" }), page.next && link("Next page", view, { ...query, after: page.next }));
