// The HTTP client of the server's API, and its bearer token.

import { redrawPage } from "./dom.js";
import { encodePath } from "./route.js";

const TOKEN_STORAGE_KEY = "ghostgraft-token";
const READ_TIMEOUT_MS = 30_000;

/** The token is never cached, because another tab may sign in or out at any time. */
export const session = {
  get token() {
    return localStorage.getItem(TOKEN_STORAGE_KEY);
  },
  wasRejected: false,
};

addEventListener("storage", redrawPage);

/**
 * Sign in or out.
 * @param {?string} token Null signs out.
 * @param {boolean} wasRejected Whether the server answered the previous token with 401.
 */
export function setToken(token, wasRejected = false) {
  if (token) localStorage.setItem(TOKEN_STORAGE_KEY, token);
  else localStorage.removeItem(TOKEN_STORAGE_KEY);
  session.wasRejected = wasRejected;
  redrawPage();
}

/** The server rejected a request. Any other error of a request means that the server is unreachable. */
export class ApiError extends Error {}

/** @param {Error} error Thrown by `sendRequest` or `fetchJson`. */
export const describeRequestError = (error) =>
  error instanceof ApiError ? error.message : "The server cannot be reached.";

/**
 * Send an authenticated request, and return its response if the status is 2xx.
 * @param {string[]} path The segments after `api/`.
 * @param {object} options Those of `fetch`, and `query` for the query parameters.
 */
export async function sendRequest(path, { query, ...options } = {}) {
  const { token } = session;
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const response = await fetch(`api/${encodePath(path)}?${new URLSearchParams(query)}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && token === session.token) setToken(null, true);
  if (response.status >= 502 && response.status <= 504) throw new Error(`A proxy returned HTTP ${response.status}.`);
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.detail ?? `The server returned HTTP ${response.status}.`);
}

/**
 * GET a JSON document. Returns null for 204, which means that nothing has changed since the query's cursor.
 * @param {string[]} path The segments after `api/`.
 * @param {object} [query] The query parameters.
 */
export async function fetchJson(path, query) {
  const response = await sendRequest(path, { query, signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
  return response.status === 204 ? null : response.json();
}
