// Signing in, and keeping the view in the address up to date.

import { address, element, session } from "./parts.js";
import { forget, takeReading } from "./plots.js";
import { VIEWS } from "./views.js";

const REFRESH_MILLIS = 2000;
const [nav, main, trouble, form, signOut] = ["nav", "main", "#trouble", "#sign-in", "#sign-out"].map((it) => document.querySelector(it));
let newestDrawing = 0;
/** An action's failure stays until the next action or view. */
let failedAction = null;

function tell(error) {
  const shown = error ?? failedAction;
  trouble.hidden = !shown;
  trouble.textContent = !shown || shown.status ? (shown?.message ?? "") : "The server does not answer. This is what it last said.";
}

function useKey(key) {
  session.key = key;
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");
  [form.hidden, signOut.hidden, nav.hidden] = [Boolean(key), !key, !key];
  newestDrawing += 1;
  main.replaceChildren();
  forget();
}

/** Replaces only what has changed, so that an open menu, a selection and a click survive. */
function show(nodes) {
  nodes.forEach((node, index) => {
    const old = main.children[index];
    if (!old) main.append(node);
    else if (!old.isEqualNode(node) && !isBeingRead(old)) old.replaceWith(node);
  });
  while (main.children.length > nodes.length) main.lastChild.remove();
}

const isBeingRead = (node) => !getSelection().isCollapsed && node.contains(getSelection().anchorNode);

async function draw(withReading) {
  if (!session.key) return;
  const [wanted, search] = location.hash.slice(1).split("?");
  const [view, drawing] = [Object.hasOwn(VIEWS, wanted) ? wanted : "functions", ++newestDrawing];
  for (const tab of nav.children) tab.ariaCurrent = tab.hash === address(view) ? "page" : null;
  try {
    if (withReading) signOut.textContent = `Sign out of ${(await takeReading()) ?? "this org"}`;
    const nodes = await VIEWS[view](Object.fromEntries(new URLSearchParams(search)));
    if (drawing !== newestDrawing) return;
    show(nodes.flat().filter(Boolean));
    tell(null);
  } catch (error) {
    if (error.status === 401) useKey(null);
    tell(error);
  }
}

function start(key) {
  useKey(key);
  tell(null);
  draw(true);
}

session.changed = (error) => {
  failedAction = error;
  draw(false);
};
addEventListener("hashchange", () => {
  main.replaceChildren();
  session.changed(null);
});
form.onsubmit = (event) => {
  event.preventDefault();
  const key = form.elements.key.value.trim();
  form.reset();
  if (/^[!-~]+$/.test(key)) start(key);
  else tell({ status: 401, message: "A key is hth_ and hex digits." });
};
signOut.onclick = () => start(null);
nav.append(...Object.keys(VIEWS).map((name) => element("a", { href: address(name) }, name[0].toUpperCase() + name.slice(1))));
start(session.key);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLIS));
  await draw(true);
}
