// A search's verdict and deployment file, its errors at the operating point, and its accuracy under zoom.

import { h } from "../core/dom.js";
import { formatAccuracy, formatCount, formatInteger, formatSigned, MISSING } from "../core/format.js";
import {
  createColumn,
  createNumericColumn,
  renderBadge,
  renderCard,
  renderNotice,
  renderSeverityIcon,
  renderTable,
} from "../core/widgets.js";

const VERDICTS = {
  pass: { severity: "success", symbol: "✓", label: "Pass" },
  inconclusive: { severity: "warning", symbol: "?", label: "Inconclusive" },
  fail: { severity: "error", symbol: "✕", label: "Fail" },
};
const ERROR_KINDS = [
  { field: "misses", term: "Misses", definition: "Labelled objects that no detection matches." },
  { field: "false_alarms", term: "False alarms", definition: "Detections that match no labelled object." },
  { field: "escapes", term: "Escapes", definition: "Images that have an object and no detection." },
  { field: "false_rejects", term: "False rejects", definition: "Images that have a detection and no object." },
];

/** @param {?string} verdict Null renders nothing. */
export const renderVerdictBadge = (verdict) => verdict && renderBadge(VERDICTS[verdict].severity, VERDICTS[verdict]);

/**
 * Return null if the run has no verdict.
 * @param {Run} run
 * @param {*} [downloadButton] For the deployment file. report.html has none.
 */
export function renderVerdict({ summary, messages }, downloadButton) {
  if (!summary.verdict) return null;
  const { severity, label } = VERDICTS[summary.verdict];
  const { delivery } = messages;
  const title = summary.state === "finished" ? "Verdict" : "Verdict when the run last finished";
  return h(
    "section.verdict",
    { class: severity, "aria-label": "Verdict" },
    h(
      "div",
      h("h2", renderSeverityIcon(severity), `${title}: ${label.toLowerCase()}`),
      h("p", delivery.verdict),
      h("p.note", summary.verdict_reason),
    ),
    h(
      "div.deployment",
      h("div.controls", h("code", delivery.file), downloadButton ?? h("span.note", "in the run's directory")),
      h("p", delivery.model),
      h("p.note", delivery.conditions),
    ),
  );
}

const formatInterval = (interval) => interval?.map((bound) => formatSigned(bound, 0)).join(" to ") ?? MISSING;
const formatCounts = (before, after) => `${formatInteger(before)} → ${formatInteger(after)}`;

/** An interval that excludes 0 is emphasized. */
function renderInterval(interval) {
  const isSignificant = interval && (interval[0] > 0 || interval[1] < 0);
  return isSignificant ? h("strong", formatInterval(interval)) : formatInterval(interval);
}

function renderClassErrorTable(classes) {
  const getAddedErrorCount = ({ misses, false_alarms }) => misses[1] - misses[0] + false_alarms[1] - false_alarms[0];
  const columns = [
    createColumn("Class", (row) => row.name, "name"),
    createNumericColumn("Objects", (row) => formatInteger(row.objects)),
    ...ERROR_KINDS.slice(0, 2).flatMap(({ field, term }) => [
      createNumericColumn(term, (row) => formatCounts(...row[field])),
      createNumericColumn("95% interval", (row) => renderInterval(row.intervals[field])),
    ]),
  ];
  const rows = classes.toSorted((left, right) => getAddedErrorCount(right) - getAddedErrorCount(left));
  return h("div.limited-height", renderTable("Errors by class", columns, rows));
}

/** @param {Run} run Without an operating point, nothing is rendered. */
export function renderOperatingPointCard({ summary, messages }) {
  const point = summary.test?.operating_point;
  if (!point) return null;
  const note = `Baseline → delivered model, at confidence ${point.confidence} on ${formatCount(summary.test.images, "test image")}. An interval is of the change, paired over images.`;
  const columns = [
    createColumn("Error", ({ term }) => term),
    createNumericColumn("Count", ({ field }) => formatCounts(point.baseline[field], point.best[field])),
    createNumericColumn("95% interval", ({ field }) => renderInterval(point.intervals[field])),
  ];
  return renderCard(
    "Operating point",
    { note, glossary: ERROR_KINDS },
    h("div.error-tables", renderTable("Errors", columns, ERROR_KINDS), renderClassErrorTable(point.classes)),
    messages.delivery.weak_classes && renderNotice("info", h("span.wrap-anywhere", messages.delivery.weak_classes)),
  );
}

/** @param {Run} run Without zoom results, nothing is rendered. */
export function renderZoomCard({ summary }) {
  if (!summary.zoom.length) return null;
  const title = "Object sizes";
  const note = `Baseline → delivered model, on validation images scaled about their centre, at confidence ${summary.confidence}. This is not part of the verdict.`;
  const columns = [
    createColumn("Zoom", ({ zoom }) => `${zoom}×`),
    createNumericColumn("Misses", ({ baseline, best }) => formatCounts(baseline.misses, best.misses)),
    createNumericColumn("False alarms", ({ baseline, best }) => formatCounts(baseline.false_alarms, best.false_alarms)),
    createNumericColumn(
      "mAP50-95",
      ({ baseline, best }) => `${formatAccuracy(baseline.map50_95)} → ${formatAccuracy(best.map50_95)}`,
    ),
    createNumericColumn("Objects", ({ objects }) => formatInteger(objects)),
  ];
  return renderCard(title, { note }, renderTable(title, columns, summary.zoom));
}
