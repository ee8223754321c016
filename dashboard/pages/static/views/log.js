// The Log tab: the tail of the run's log, and its settings.

import { fetchJson } from "../core/api.js";
import { h } from "../core/dom.js";
import { subscribeToFeed } from "../core/feed.js";
import { renderCard, renderEmptyState, renderPreformatted } from "../core/widgets.js";
import { renderFeed } from "./feeds.js";
import { renderSettingsCard } from "./settings.js";

const MAX_LOG_LENGTH = 500_000;

function subscribeToLog(run) {
  return subscribeToFeed(["log", run.name, run.startTime], async (previous) => {
    const update = await fetchJson(["runs", run.name, "log"], { offset: previous?.offset ?? 0 });
    if (previous && !update.text) return null;
    const text = (previous?.text ?? "") + update.text;
    return { offset: update.offset, text: text.slice(-MAX_LOG_LENGTH) };
  });
}

function renderLog({ text }) {
  if (!text) return renderEmptyState("This run has no log.", "Runs from ghostgraft 0.1 stored none.");
  return h("div.log-tail", renderPreformatted("Log", h("span", text)));
}

/** @param {Run} run */
export function renderLogView(run) {
  return [
    renderCard("Log", {}, renderFeed(subscribeToLog(run), "the log", renderLog)),
    run.setup && renderSettingsCard(run),
  ];
}
