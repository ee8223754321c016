// Hash routing. The fragment's path names the view, and its query holds the view's filters, sorting and axes.

import { redrawPage } from "./dom.js";

/** The current URL's `path` as decoded segments, and its `query` as URLSearchParams. */
export function parseRoute() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/);
  return { path: path.split("/").filter(Boolean).map(decodeSegment), query: new URLSearchParams(query) };
}

function decodeSegment(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment; // it has an unescaped %
  }
}

/** @param {string[]} segments Percent-encoded, and joined with slashes. */
export const encodePath = (segments) => segments.map(encodeURIComponent).join("/");

/**
 * @param {string[]} path The segments after `#/`.
 * @param {*} query Anything that URLSearchParams accepts.
 */
export function buildHref(path, query = []) {
  const search = new URLSearchParams(query).toString();
  return `#/${encodePath(path)}${search && `?${search}`}`;
}

/** @param {string} name A query parameter. A missing one reads as the empty string. */
export const getQueryParam = (name) => parseRoute().query.get(name) ?? "";

/**
 * Read a query parameter that has a fixed set of values.
 * @param {string} name
 * @param {Array} allowedValues Compared as strings, and returned with their original type.
 * @param {*} fallback Returned if the parameter is missing or not allowed.
 */
export function getQueryChoice(name, allowedValues, fallback = allowedValues[0]) {
  const requested = getQueryParam(name);
  return allowedValues.find((value) => String(value) === requested) ?? fallback;
}

/**
 * Change the query and redraw, without adding a history entry.
 * @param {object} changes Values by parameter. An empty string removes the parameter, and an array repeats it.
 */
export function updateQuery(changes) {
  const { path, query } = parseRoute();
  for (const [name, values] of Object.entries(changes)) {
    query.delete(name);
    for (const value of [values].flat()) {
      if (value !== "") query.append(name, value);
    }
  }
  history.replaceState(null, "", buildHref(path, query));
  redrawPage();
}
