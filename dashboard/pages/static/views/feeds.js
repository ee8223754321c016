// The feeds that several views subscribe to, and their loading and error states.

import { ApiError, fetchJson } from "../core/api.js";
import { h } from "../core/dom.js";
import { subscribeToFeed } from "../core/feed.js";
import { renderNotice } from "../core/widgets.js";
import { Run } from "../run/run.js";

/** @param {string} name The feed's value is the `Run` of this name. */
export function subscribeToRun(name) {
  return subscribeToFeed(["run", name], async (previousRun) => {
    const detail = await fetchJson(["runs", name, "detail"], { cursor: previousRun?.cursor ?? "" });
    return detail && new Run(name, detail, previousRun);
  });
}

/**
 * A feed that is fetched once.
 * @param {string[]} path The segments after `api/`.
 * @param {*} version The document is fetched again when this changes.
 */
export const subscribeToDocument = (path, version) =>
  subscribeToFeed([path, version], () => fetchJson(path), { once: true });

/**
 * @param {Feed} feed
 * @param {string} subject Names the data in the loading and error messages.
 * @param {function} renderValue Takes the feed's value, once it has one.
 */
export function renderFeed({ value, error }, subject, renderValue) {
  if (error instanceof ApiError) {
    return renderNotice("error", h("strong", `Cannot show ${subject}. `), h("span.wrap-anywhere", error.message));
  }
  return value === undefined ? h("p.loading", { role: "status" }, `Loading ${subject}…`) : renderValue(value);
}
