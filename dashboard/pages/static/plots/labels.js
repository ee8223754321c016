// Text in plots. Plotly interprets some HTML tags in every label, including links, so a run's text must be escaped.

import { formatAccuracy, formatCompact, formatScore, formatTrialCost } from "../core/format.js";
import { formatPlan } from "../core/plan.js";

const MAX_TOOLTIP_LINE_LENGTH = 60;

/** @param {string} text */
export const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/**
 * Truncate and escape a label.
 * @param {string} text
 * @param {number} maxLength In characters, including the ellipsis.
 */
export function formatLabel(text, maxLength) {
  return escapeLabel(text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);
}

/**
 * Escape a label, and break it into lines, so that names which differ in one character stay distinct.
 * @param {string} text
 * @param {number} lineLength In characters.
 */
export function formatWrappedLabel(text, lineLength) {
  const lines = text.match(new RegExp(`.{1,${lineLength}}`, "gsu")) ?? [];
  return lines.map(escapeLabel).join("<br>");
}

/**
 * @param {string} title The first line, in bold.
 * @param {...*} lines Further lines. Falsy ones are skipped.
 */
export function formatTooltip(title, ...lines) {
  const formatLine = (line) => formatLabel(line, MAX_TOOLTIP_LINE_LENGTH);
  return [`<b>${formatLine(title)}</b>`, ...lines.filter(Boolean).map(formatLine)].join("<br>");
}

/** @param {{params: number, gflops: number}} model A trial's row or a point of the Pareto front. */
export const formatModelSize = ({ params, gflops }) =>
  `${formatCompact(params)} parameters, ${formatCompact(gflops)} GFLOPs`;

/**
 * @param {Run} run
 * @param {object} row A row of the trials table.
 */
export function formatTrialTooltip(run, row) {
  const title = row.round ? `Round ${row.round}, ${run.getRungLabel(row.rung).toLowerCase()}` : "Baseline";
  const score = run.isMultiObjective ? "" : `Score ${formatScore(row.score)}, `;
  const result = row.score == null ? row.error : `${score}mAP50-95 ${formatAccuracy(row.map50_95)}`;
  const speed = row.round && row.speedup && `${formatTrialCost(row, "speedup")} as fast`;
  return formatTooltip(title, formatPlan(row.plan), result, speed, formatModelSize(row));
}
