// What every component of a signed-in page shares, and the hook that keeps a component's data up to date.

import { ApiError } from "./api.js";
import { createContext, useContext, useEffect, useState } from "./vendor/libraries.js";

const REFRESH_MILLIS = 2000;

/**
 * @typedef {{text: string, isError?: boolean, isPending?: boolean}} Notice
 *
 * @typedef {object} Session
 * @property {import("./api.js").Client} client
 * @property {(notice: Notice) => void} notify Shows what an action is doing, or has done.
 * @property {Set<() => Promise<void>>} reloaders Each of these reloads some of the page's data.
 */

/**
 * @template Data
 * @typedef {object} Loaded
 * @property {Data} [data]
 * @property {ApiError} [error] Why the last load failed.
 * @property {boolean} [isStale] Whether `data` is from earlier inputs. It stays until a load ends, to avoid a flicker.
 */

export const SessionContext = createContext(/** @type {Session} */ ({}));

export function useSession() {
  return useContext(SessionContext);
}

/**
 * Loads data at once, again whenever `inputs` change, after every action, and at an interval while the tab is visible.
 * The last data stays while the server is in trouble, but not once the server has refused the request.
 *
 * @template Data
 * @param {(client: import("./api.js").Client) => Promise<Data>} load
 * @param {unknown[]} inputs
 * @returns {Loaded<Data>}
 */
export function useLiveData(load, inputs, everyMillis = REFRESH_MILLIS) {
  const { client, reloaders } = useSession();
  const [state, setState] = useState(/** @type {Loaded<Data>} */ ({}));

  useEffect(() => {
    // Only the newest load may show its result, as an older one may be from before an action.
    let newest = 0;
    let timer = 0;
    async function reload() {
      const number = ++newest;
      clearTimeout(timer);
      try {
        const data = await load(client);
        if (number === newest) setState({ data });
      } catch (cause) {
        const error = ApiError.from(cause);
        const isRefused = [400, 401, 404].includes(error.status);
        if (number === newest) setState((old) => ({ data: isRefused || old.isStale ? undefined : old.data, error }));
      }
      if (number === newest) reloadLater();
    }
    function reloadLater() {
      timer = setTimeout(() => (document.hidden ? reloadLater() : reload()), everyMillis);
    }

    setState((old) => ({ data: old.data, isStale: old.data !== undefined }));
    reload();
    reloaders.add(reload);
    return () => {
      newest += 1;
      clearTimeout(timer);
      reloaders.delete(reload);
    };
  }, [...inputs, everyMillis]);
  return state;
}

/**
 * Does the same as `useLiveData`, for the JSON of one GET request.
 * @param {string} path @param {QueryChanges} query
 * @returns {Loaded<any>}
 */
export function useLiveJson(path, query = {}, everyMillis = REFRESH_MILLIS) {
  return useLiveData((client) => client.get(path, query), [path, JSON.stringify(query)], everyMillis);
}
