// The dashboard's entry point. It signs the user in, and redraws the view that the URL's fragment names.

import { element, session, viewUrl } from "./parts.js";
import { clearHistory, pollStats } from "./plots.js";
import { VIEWS } from "./views.js";

const REFRESH_MILLIS = 2000;

const nav = document.querySelector("nav");
const main = document.querySelector("main");
const errorBanner = document.querySelector("#trouble");
const signInForm = document.querySelector("#sign-in");
const signOutButton = document.querySelector("#sign-out");

/** Counts the redraws that have begun, so that a slow one cannot overwrite a newer one. */
let latestDraw = 0;
/** The error of the last action. It stays on the page until the next action or view. */
let actionError = null;

/** Shows the error, or else the last action's error, or else hides the banner. */
function showError(error) {
  const shown = error ?? actionError;
  errorBanner.hidden = !shown;
  if (!shown) errorBanner.textContent = "";
  else if (shown.status) errorBanner.textContent = shown.message;
  else errorBanner.textContent = "The server does not answer. This is what it last said.";
}

/** Signs in with the key, or signs out if it is null. Everything that the previous key could see is removed. */
function setKey(key) {
  session.key = key;
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");

  signInForm.hidden = Boolean(key);
  signOutButton.hidden = !key;
  nav.hidden = !key;
  latestDraw += 1;
  main.replaceChildren();
  clearHistory();
}

function holdsSelection(node) {
  return !getSelection().isCollapsed && node.contains(getSelection().anchorNode);
}

/** Shows the nodes. It replaces only those that have changed, so that an open menu, a selection and a click survive. */
function updatePage(nodes) {
  for (const [index, node] of nodes.entries()) {
    const old = main.children[index];
    if (!old) main.append(node);
    else if (!old.isEqualNode(node) && !holdsSelection(old)) old.replaceWith(node);
  }
  while (main.children.length > nodes.length) main.lastChild.remove();
}

/** Fetches and shows the current view. With `withStats`, it first adds a point to the plots. */
async function draw({ withStats }) {
  if (!session.key) return;
  const [requestedView, search] = location.hash.slice(1).split("?");
  const view = Object.hasOwn(VIEWS, requestedView) ? requestedView : "functions";
  const thisDraw = ++latestDraw;
  for (const tab of nav.children) tab.ariaCurrent = tab.hash === viewUrl(view) ? "page" : null;

  try {
    if (withStats) {
      const org = await pollStats();
      signOutButton.textContent = `Sign out of ${org ?? "this org"}`;
    }
    const nodes = await VIEWS[view](Object.fromEntries(new URLSearchParams(search)));
    if (thisDraw !== latestDraw) return;
    updatePage(nodes.flat().filter(Boolean));
    showError(null);
  } catch (error) {
    if (error.status === 401) setKey(null);
    showError(error);
  }
}

function restartWithKey(key) {
  setKey(key);
  showError(null);
  draw({ withStats: true });
}

session.onChange = (error) => {
  actionError = error;
  draw({ withStats: false });
};
addEventListener("hashchange", () => {
  main.replaceChildren();
  session.onChange(null);
});
signInForm.onsubmit = (event) => {
  event.preventDefault();
  const key = signInForm.elements.key.value.trim();
  signInForm.reset();
  // The key is sent in a header, so it must be printable ASCII.
  if (/^[!-~]+$/.test(key)) restartWithKey(key);
  else showError({ status: 401, message: "A key is hth_ and hex digits." });
};
signOutButton.onclick = () => restartWithKey(null);

for (const name of Object.keys(VIEWS)) {
  nav.append(element("a", { href: viewUrl(name) }, name[0].toUpperCase() + name.slice(1)));
}
restartWithKey(session.key);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLIS));
  await draw({ withStats: true });
}
