// The list of runs, each with its state, progress, best model so far and cost.

import { fetchJson } from "../core/api.js";
import { createSearchFilter, renderSearchBox } from "../core/controls.js";
import { h } from "../core/dom.js";
import { subscribeToFeed } from "../core/feed.js";
import {
  formatAccuracy,
  formatCompact,
  formatCount,
  formatDuration,
  formatLatency,
  formatPoints,
  formatRelativeChange,
  formatSpeedup,
  formatTimestamp,
  MISSING,
} from "../core/format.js";
import { buildHref, parseRoute, updateQuery } from "../core/route.js";
import { createColumn, createNumericColumn, renderEmptyState, renderTable } from "../core/widgets.js";
import { renderVerdictBadge } from "./delivery.js";
import { renderFeed } from "./feeds.js";
import { getStateLabel, renderProgress, renderStateBadge } from "./status.js";

const renderWithNote = (content, note) => [content, h("div.note", note)];

const getSelectedRunNames = () => parseRoute().query.getAll("run");

/** The page at `#/`. */
export function renderListPage() {
  const feed = subscribeToFeed("overview", (previous) => fetchJson(["overview"], { cursor: previous?.cursor ?? "" }));
  return renderFeed(feed, "the runs", ({ runs: entries }) => [
    h("div.title-row", h("h1", "Runs"), entries.length > 0 && renderToolbar()),
    entries.length ? renderRunTable(entries) : renderNoRuns(),
  ]);
}

function renderToolbar() {
  const names = getSelectedRunNames();
  const query = names.map((name) => ["run", name]);
  const openOverlay = () => location.assign(buildHref(["overlay"], query));
  const label = names.length ? `Overlay ${formatCount(names.length, "run")}` : "Select runs to overlay";
  const props = { type: "button", class: names.length ? "primary" : "", disabled: !names.length, onclick: openOverlay };
  return h("div.controls", renderSearchBox("Filter runs"), h("button", props, label));
}

function renderNoRuns() {
  return h(
    "div.card",
    renderEmptyState(
      "There are no runs in this directory yet.",
      "Start one with ",
      h("code", "ghostgraft submit"),
      ", or with ",
      h("code", "ghostgraft search"),
      " and an ",
      h("code", "--out"),
      " inside it. It will appear here.",
    ),
  );
}

function getSearchableText({ name, about, summary }) {
  const { activity, waiting } = summary?.progress ?? {};
  return [name, about, getStateLabel(summary), summary?.verdict, activity, waiting].join(" ");
}

/** An entry of a damaged run has `damage` instead of a `summary`. */
function renderRunTable(entries) {
  const matchesSearch = createSearchFilter();
  const rows = entries.filter((entry) => matchesSearch(getSearchableText(entry)));
  const hasSpeedups = entries.some(({ summary }) => summary?.best?.speedup);
  const columns = [
    createColumn(h("span.visually-hidden", "Overlay"), renderCheckboxCell, "checkbox-cell"),
    createColumn("Run", renderNameCell, "name-cell"),
    createColumn("State", renderStateCell, "state-cell"),
    createColumn("Progress", renderProgressCell, "progress-cell"),
    hasSpeedups && createNumericColumn("Speed-up", renderSpeedupCell),
    createNumericColumn("Best size", renderSizeCell),
    createNumericColumn("Best mAP50-95", renderAccuracyCell),
    createNumericColumn("Cost", renderCostCell),
  ];
  const content = rows.length
    ? renderTable("Runs", columns, rows, ({ name }) => name)
    : renderEmptyState("No run matches the filter.");
  return h("div.card.run-list", content);
}

function renderCheckboxCell({ name, summary }) {
  const names = getSelectedRunNames();
  const isSelected = names.includes(name);
  const onchange = (event) =>
    updateQuery({ run: event.target.checked ? [...names, name] : names.filter((other) => other !== name) });
  return h("input", {
    type: "checkbox",
    "aria-label": `Overlay ${name}`,
    ".checked": isSelected,
    disabled: !summary?.best && !isSelected,
    onchange,
  });
}

const renderStateCell = ({ summary }) => [renderStateBadge(summary), renderVerdictBadge(summary?.verdict)];

function renderNameCell({ name, about }) {
  return renderWithNote(h("a", { href: buildHref(["runs", name]) }, name), about);
}

function describeEndedRun(summary) {
  if (summary.state === "failed") return summary.reason;
  if (summary.comparison) return `Comparison of ${formatCount(summary.comparison.rows.length, "model")}`;
  return `Ended after ${formatCount(summary.trials, "trial")}`;
}

function renderProgressCell({ summary, damage, changed }) {
  if (summary?.state === "running") return renderProgress(summary);
  const text = damage ?? describeEndedRun(summary);
  return renderWithNote(h("div.line-clamp", { title: text }, text), changed > 0 && formatTimestamp(changed));
}

function renderSpeedupCell({ summary }) {
  if (!summary?.best?.speedup) return MISSING;
  const estimateSign = summary.test ? "" : "≈";
  return renderWithNote(estimateSign + formatSpeedup(summary.best.speedup), [
    estimateSign + formatLatency(summary.best.latency_ms),
    summary.deployment && h("div", `${summary.deployment.runtime} ${summary.deployment.precision}`),
  ]);
}

function renderSizeCell({ summary }) {
  if (!summary?.best) return MISSING;
  const { best, baseline } = summary;
  return renderWithNote(formatRelativeChange(best.params, baseline.params), `${formatCompact(best.params)} params`);
}

function renderAccuracyCell({ summary }) {
  if (!summary?.best) return MISSING;
  if (summary.warning) return renderWithNote("Unreliable", h("span", { title: summary.warning }, "see warning"));
  const { best, baseline } = summary.test ?? summary;
  const split = summary.test ? "test" : "validation";
  return renderWithNote(formatPoints(best.map50_95 - baseline.map50_95), `${formatAccuracy(best.map50_95)} ${split}`);
}

function renderCostCell({ summary }) {
  const seconds = summary && summary.cost.baseline_seconds + summary.cost.search_seconds;
  return seconds ? renderWithNote(formatDuration(seconds), "worker time") : MISSING;
}
