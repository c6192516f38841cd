// The dashboard's entry point. It signs the user in, and then shows the `Dashboard`.

import { ApiError, Client } from "./api.js";
import { Dashboard } from "./dashboard.js";
import { html } from "./html.js";
import { currentRoute, pageUrl } from "./route.js";
import { render } from "./vendor/libraries.js";

/** @param {string} key */
function signIn(key) {
  sessionStorage.setItem("key", key);
  // The `key` makes Preact discard all that another API key has loaded, errors included.
  render(html`<${Dashboard} key=${key} client=${new Client(key)} onSignOut=${signOut} />`, document.body);
}

/** Forgets the key, and shows the form with this error. */
function signOut(error = "") {
  sessionStorage.removeItem("key");
  document.title = "Hearth";
  render(html`<${SignInForm} error=${error} />`, document.body);
}

/** @param {{error: string}} props */
function SignInForm({ error }) {
  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  function submit(event) {
    event.preventDefault();
    const key = String(new FormData(event.target).get("key")).trim();
    // The key is sent in a header, so it must be printable ASCII.
    if (/^[!-~]+$/.test(key)) signIn(key);
    else signOut("A key is hth_ and hex digits.");
  }
  return html`
    <form class="sign-in" onSubmit=${submit}>
      <h1>Hearth</h1>
      <label for="key">An API key</label>
      <input id="key" name="key" type="password" placeholder="hth_…" autocomplete="off" autofocus required />
      <button>Sign in</button>
      ${error && html`<p class="red" role="alert">${error}</p>`}
      <p class="faint">
        The operator's is in the file <code>api-key</code> of the server's data dir. This tab keeps it until you close it.
      </p>
    </form>
  `;
}

/** If the URL is a link from `hearth up`, signs in with it. Returns whether it was one. */
async function followSignInLink() {
  const { section, id: token } = currentRoute();
  if (section !== "sign-in") return false;
  location.replace(pageUrl("functions"));
  try {
    const { key } = await new Client("").send("POST", "sign-in", { token });
    signIn(key);
  } catch (error) {
    signOut(ApiError.from(error).message);
  }
  return true;
}

addEventListener("hashchange", followSignInLink);
if (!(await followSignInLink())) {
  const key = sessionStorage.getItem("key");
  if (key) signIn(key);
  else signOut();
}
