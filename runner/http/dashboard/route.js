// Each page has its own URL, such as `#/functions/hello?range=1h`. This module reads and writes those.

import { useEffect, useState } from "./vendor/libraries.js";

/** Adds a query to a path. Empty parameters are left out. @param {string} path @param {QueryChanges} query */
export function withQuery(path, query) {
  const present = Object.entries(query).filter(([, value]) => value || value === 0);
  const text = new URLSearchParams(present.map(([name, value]) => [name, String(value)])).toString();
  return text ? `${path}?${text}` : path;
}

/** Returns the URL of a section, or of one item in it. @param {string} section @param {QueryChanges} query */
export function pageUrl(section, id = "", query = {}) {
  return withQuery(id ? `#/${section}/${encodeURIComponent(id)}` : `#/${section}`, query);
}

export function currentRoute() {
  const [path, ...search] = location.hash.split("?");
  // No id has a character that a URL would escape, so none needs decoding.
  const [, section = "", id = ""] = path.split("/");
  return { section: section || "functions", id, query: Object.fromEntries(new URLSearchParams(search.join("?"))) };
}

/** Returns the current page's URL with some parameters changed. @param {QueryChanges} changes */
export function changedUrl(changes) {
  const { section, id, query } = currentRoute();
  return pageUrl(section, id, { ...query, ...changes });
}

/** Changes a filter of the current page, and goes back to the first page of its list. @param {QueryChanges} changes */
export function setFilter(changes) {
  location.replace(changedUrl({ ...changes, after: "" }));
}

export function useRoute() {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const update = () => setRoute(currentRoute());
    addEventListener("hashchange", update);
    update();
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}
