// Calls the server. Nothing here repeats a request, so an action runs at most once.

import { withQuery } from "./route.js";

const READ_TIMEOUT_MILLIS = 15_000;
const ACTION_TIMEOUT_MILLIS = 600_000;

/** A failed request. `status` is 0 if the server did not answer. */
export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** Takes any other error, such as a broken connection, for a missing answer. @param {unknown} error */
  static from(error) {
    return error instanceof ApiError ? error : new ApiError(0, "The server does not answer.");
  }
}

/** Makes requests with one API key. */
export class Client {
  /** @param {string} key */
  constructor(key) {
    this.key = key;
  }

  /**
   * Returns a successful response, and throws for any other.
   * @param {string} url
   * @param {{method?: string, body?: string, headers?: Record<string, string>, signal?: AbortSignal}} options
   */
  async fetch(url, options = {}) {
    const response = await fetch(url, { ...options, headers: { ...options.headers, "X-API-Key": this.key } });
    if (response.ok) return response;
    const problem = await response.json().catch(() => ({}));
    throw new ApiError(response.status, problem.detail ?? `The server answered ${response.status}.`);
  }

  /** @param {string} path @param {QueryChanges} query @returns {Promise<any>} */
  async get(path, query = {}) {
    const response = await this.fetch(withQuery(path, query), { signal: AbortSignal.timeout(READ_TIMEOUT_MILLIS) });
    return response.json();
  }

  /** @param {"POST" | "DELETE"} method @param {string} path @param {object} [json] @returns {Promise<any>} */
  async send(method, path, json) {
    const signal = AbortSignal.timeout(ACTION_TIMEOUT_MILLIS);
    const response = await this.fetch(path, { method, body: JSON.stringify(json), signal });
    return response.status === 204 ? null : response.json();
  }
}

/** Joins the segments of a path beneath `/v1`. @param {...string} segments */
export function v1(...segments) {
  return ["v1", ...segments.map(encodeURIComponent)].join("/");
}

/** Yields the pieces of a response's body. @param {Response} response */
export async function* chunksOf(response) {
  const reader = response.body?.getReader();
  try {
    while (reader) {
      const { done, value } = await reader.read();
      if (done) return;
      yield value;
    }
  } finally {
    reader?.cancel().catch(() => {});
  }
}
