// Feeds: server data that is polled for as long as a view subscribes to it in every render.

import { ApiError } from "./api.js";
import { redrawPage } from "./dom.js";

const POLL_INTERVAL_MS = 1000;
const OVERDUE_THRESHOLD_MS = 4000; // the request stays open, since a large run may take longer to load

const isConnectionError = (error) => Boolean(error) && !(error instanceof ApiError);

class Feed {
  value = undefined;
  error = null;
  lastResponseTime = null;
  isSubscribed = true;
  isClosed = false;
  isOverdue = false;
  skipDelay = null; // ends the wait before the next poll

  async startPolling(fetchUpdate, once) {
    while (!this.isClosed) {
      if (!document.hidden || !this.lastResponseTime) await this.#pollServer(fetchUpdate);
      if (once && this.lastResponseTime && !this.error) return;
      await new Promise((resolve) => {
        this.skipDelay = resolve;
        setTimeout(resolve, POLL_INTERVAL_MS);
      });
    }
  }

  async #pollServer(fetchUpdate) {
    const previousValue = this.value;
    const previousError = this.error;
    const overdueTimer = setTimeout(() => {
      this.isOverdue = true;
      redrawPage();
    }, OVERDUE_THRESHOLD_MS);
    try {
      this.value = (await fetchUpdate(previousValue)) ?? previousValue;
      this.error = null;
    } catch (error) {
      this.error = error;
    }
    clearTimeout(overdueTimer);
    const hasChanged = this.isOverdue || this.value !== previousValue || this.error?.message !== previousError?.message;
    this.isOverdue = false;
    if (!this.isDisconnected) {
      this.lastResponseTime = new Date();
      if (isConnectionError(previousError)) dispatchEvent(new Event("reconnect"));
    }
    if (hasChanged) redrawPage();
  }

  get isDisconnected() {
    return this.isOverdue || isConnectionError(this.error);
  }
}

const feedsByKey = new Map();

/**
 * Return a feed with its latest `value` and `error`, starting it if it is new. Call it during a render.
 * @param {*} key Identifies the feed, by its JSON.
 * @param {function} fetchUpdate Takes the previous value, and resolves to the next one, or to null if it is unchanged.
 * @param {{once: boolean}} options With `once`, polling stops after the first successful response.
 */
export function subscribeToFeed(key, fetchUpdate, { once = false } = {}) {
  const serializedKey = JSON.stringify(key);
  let feed = feedsByKey.get(serializedKey);
  if (!feed) {
    feed = new Feed();
    feedsByKey.set(serializedKey, feed);
    feed.startPolling(fetchUpdate, once);
  }
  feed.isSubscribed = true;
  return feed;
}

/**
 * Render a view, and close the feeds that it did not subscribe to.
 * @param {function} renderView
 * @returns The view's `result`, and a `disconnectedFeed` if the server does not answer one of them.
 */
export function renderWithFeeds(renderView) {
  for (const feed of feedsByKey.values()) feed.isSubscribed = false;
  const result = renderView();
  for (const [key, feed] of feedsByKey) {
    if (feed.isSubscribed) continue;
    feed.isClosed = true;
    feedsByKey.delete(key);
  }
  return { result, disconnectedFeed: [...feedsByKey.values()].find((feed) => feed.isDisconnected) };
}

/** Poll every feed without waiting for its interval. */
export function pollFeedsNow() {
  for (const feed of feedsByKey.values()) feed.skipDelay?.();
}

document.addEventListener("visibilitychange", pollFeedsNow);
