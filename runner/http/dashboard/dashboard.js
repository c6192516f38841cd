// What surrounds every page once the user has signed in: the navigation, the outage banner, and the last notice.

import { html } from "./html.js";
import { AuditPage } from "./pages/audit.js";
import { CallbacksPage } from "./pages/callbacks.js";
import { FunctionPage } from "./pages/function.js";
import { FunctionsPage } from "./pages/functions.js";
import { HostsPage } from "./pages/hosts.js";
import { InvocationPage } from "./pages/invocation.js";
import { InvocationsPage } from "./pages/invocations.js";
import { EgressPage, LogsPage } from "./pages/logs.js";
import { SandboxPage } from "./pages/sandbox.js";
import { SandboxesPage } from "./pages/sandboxes.js";
import { pageUrl, useRoute } from "./route.js";
import { SessionContext, useLiveJson } from "./session.js";
import { useEffect, useMemo, useRef, useState } from "./vendor/libraries.js";

const NOTICE_MILLIS = 8000;

/** Each section has a page, and may have another for one of its items. */
const SECTIONS = [
  { name: "functions", title: "Functions", Page: FunctionsPage, ItemPage: FunctionPage },
  { name: "sandboxes", title: "Sandboxes", Page: SandboxesPage, ItemPage: SandboxPage },
  { name: "invocations", title: "Invocations", Page: InvocationsPage, ItemPage: InvocationPage },
  { name: "callbacks", title: "Callbacks", Page: CallbacksPage },
  { name: "logs", title: "Logs", Page: LogsPage },
  { name: "egress", title: "Egress", Page: EgressPage },
  { name: "audit", title: "Audit log", Page: AuditPage },
  { name: "hosts", title: "Hosts", Page: HostsPage, needsOperator: true },
];

/** @param {{client: import("./api.js").Client, onSignOut: (error?: string) => void}} props */
export function Dashboard({ client, onSignOut }) {
  const [notice, notify] = useState(/** @type {import("./session.js").Notice | null} */ (null));
  const session = useMemo(() => ({ client, notify, reloaders: new Set() }), []);
  useEffect(() => {
    if (notice?.isError || notice?.isPending) return undefined;
    const timer = setTimeout(() => notify(null), NOTICE_MILLIS);
    return () => clearTimeout(timer);
  }, [notice]);

  return html`
    <${SessionContext.Provider} value=${session}><${Frame} onSignOut=${onSignOut} /><//>
    <div class="notice" role="status">
      ${
        notice &&
        html`<p class=${notice.isError ? "failed" : ""}>
        <span class="text">${notice.text}</span><button onClick=${() => notify(null)}>Dismiss</button>
      </p>`
      }
    </div>
  `;
}

/** @param {{onSignOut: (error?: string) => void}} props */
function Frame({ onSignOut }) {
  const route = useRoute();
  // Asking again and again also shows whether the server is up, and whether the key still works.
  /** @type {{data?: Identity, error?: import("./api.js").ApiError}} */
  const { data: identity, error } = useLiveJson("identity");
  useEffect(() => {
    if (error?.status === 401) onSignOut(error.message);
  }, [error]);

  const sections = SECTIONS.filter((section) => !section.needsOperator || identity?.operator);
  const current = sections.find((section) => section.name === route.section);
  const links = sections.map(
    (section) =>
      html`<a href=${pageUrl(section.name)} aria-current=${section === current && "page"}>${section.title}</a>`,
  );
  return html`
    <header>
      <strong>Hearth</strong>
      <nav aria-label="Sections">${links}</nav>
      <button onClick=${() => onSignOut()}>Sign out${identity && ` of ${identity.org}`}</button>
    </header>
    <p class="outage" role="alert" hidden=${!error}>${error && `${error.message} This page may be out of date.`}</p>
    <div>${identity && html`<${Main} key=${`${route.section}/${route.id}`} section=${current} route=${route} />`}</div>
  `;
}

/** @param {{section?: (typeof SECTIONS)[number], route: ReturnType<typeof useRoute>}} props */
function Main({ section, route }) {
  const heading = useRef(/** @type {HTMLElement | null} */ (null));
  const Page = route.id ? section?.ItemPage : section?.Page;
  const title = Page ? route.id || section?.title : "There is no such page";
  useEffect(() => {
    document.title = `${title} · Hearth`;
    scrollTo(0, 0);
    // The keyboard goes on from the new page's start, as it would after loading one.
    heading.current?.focus({ preventScroll: true });
  }, []);
  return html`
    <main>
      <h1 ref=${heading} tabindex="-1">${title}</h1>
      ${Page && html`<${Page} id=${route.id} query=${route.query} />`}
    </main>
  `;
}
