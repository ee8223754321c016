// The page of one trial: its plan, rungs, per-class metrics, log and errors.

import { h } from "../core/dom.js";
import {
  formatAccuracy,
  formatDuration,
  formatPoints,
  formatRelativeChange,
  formatScore,
  formatSpeedup,
  formatTrialCost,
  getCostLabel,
} from "../core/format.js";
import {
  createColumn,
  createNumericColumn,
  renderCard,
  renderEmptyState,
  renderPreformatted,
  renderTable,
  renderTile,
} from "../core/widgets.js";
import { compareClassMetrics } from "../run/class_metrics.js";
import { explainOutcome } from "../run/outcomes.js";
import { renderClassMetricsCard } from "./detections.js";
import { renderFeed, subscribeToDocument } from "./feeds.js";
import { explainRung, explainScore } from "./glossary.js";
import { renderPlanCard } from "./plan_diagram.js";
import { renderOutcomeBadge, renderTrialLink } from "./shared.js";

const isRowComparable = (run, row) => !row.round || run.isComparableToBaseline(row.rung);

/**
 * @param {Run} run
 * @param {string} trialId
 */
export function renderTrialView(run, trialId) {
  const lastRow = run.rowsByTrial.get(trialId)?.at(-1);
  if (!lastRow) return h("div.card", renderEmptyState(`This run has no trial ${trialId}.`));
  const parent = run.rowsByTrial.get(lastRow.parent)?.[0];
  const feed = subscribeToDocument(["runs", run.name, "trials", trialId], [run.startTime, lastRow.rung]);
  const origin = lastRow.round > 0 && [
    `Round ${lastRow.round}`,
    parent && [", starting from ", renderTrialLink(run, parent)],
    ". ",
  ];
  return [
    h("div.title-row", h("h2", "Trial ", h("code", trialId)), renderOutcomeBadge(run, lastRow)),
    h("p.subtitle.wrap-anywhere", origin, explainOutcome(run, lastRow)),
    renderTrialTiles(run, lastRow),
    renderFeed(feed, "the trial", ({ rungs: rows, lost: lostAttempts, network }) => [
      renderErrorsCard(run, [...rows, ...lostAttempts]),
      renderPlanCard(run, "Plan", lastRow.plan, network),
      renderRungsCard(run, rows),
      renderTrialClassesCard(run, rows),
      renderCard("Log", {}, renderTrialLog(run, rows)),
    ]),
  ];
}

function renderTrialTiles(run, row) {
  const { baseline } = run;
  function getComparisonNote(note) {
    if (row.score == null) return null;
    return isRowComparable(run, row) ? note : "Partly trained";
  }
  function renderCostTile(field) {
    if (field === "speedup") return renderSpeedupTile(run, row);
    return renderTile(
      getCostLabel(field),
      formatTrialCost(row, field),
      formatRelativeChange(row[field], baseline[field]),
    );
  }
  const scoreLabel = `Score (${run.getRungLabel(row.rung).toLowerCase()})`;
  const scoreNote = getComparisonNote(`Baseline ${formatScore(baseline.score)}`);
  const accuracyNote = getComparisonNote(formatPoints(row.map50_95 - baseline.map50_95));
  return h(
    "dl.tiles",
    !run.isMultiObjective && renderTile(scoreLabel, formatScore(row.score), scoreNote),
    renderTile("Validation mAP50-95", formatAccuracy(row.map50_95), accuracyNote),
    run.setup.costs.map(renderCostTile),
  );
}

function renderSpeedupTile(run, row) {
  const { speedup, spread } = run.findFrontPoint(row) ?? {};
  if (spread)
    return renderTile("Speed-up", formatSpeedup(speedup), `Measured, ${spread.map(formatSpeedup).join(" to ")}`);
  return renderTile("Speed-up", formatTrialCost(row, "speedup"), row.round > 0 && "Estimated");
}

function renderErrorsCard(run, attempts) {
  const sections = attempts
    .filter((attempt) => attempt.error)
    .map((attempt) => [
      h("h3", attempt.kind === "lost" ? `A lost attempt on ${attempt.worker}` : run.getRungLabel(attempt.rung)),
      renderPreformatted("Error", attempt.error),
    ]);
  return sections.length > 0 && renderCard("Errors", {}, sections);
}

function renderRungsCard(run, rows) {
  const columns = [
    createColumn("Rung", (row) => run.getRungLabel(row.rung)),
    createColumn("Total training", (row) => (row.round ? run.formatTotalTraining(row) : "the teacher's")),
    !run.isMultiObjective && createNumericColumn("Score", (row) => formatScore(row.score)),
    createNumericColumn("mAP50", (row) => formatAccuracy(row.map50)),
    createNumericColumn("mAP50-95", (row) => formatAccuracy(row.map50_95)),
    createNumericColumn("Time", (row) => formatDuration(row.seconds)),
    createColumn("Worker", (row) => row.worker),
    createColumn("Device", (row) => row.device),
  ];
  return renderCard("Rungs", { glossary: [explainRung(run), explainScore(run)] }, renderTable("Rungs", columns, rows));
}

function renderTrialClassesCard(run, rows) {
  const row = rows.findLast(({ score }) => score != null);
  if (!row) return null;
  const baselineMetrics = isRowComparable(run, row) ? run.classMetricsBySplit.validation.baseline : null;
  const splitDescription = `the validation split (${run.getRungLabel(row.rung).toLowerCase()})`;
  return renderClassMetricsCard(compareClassMetrics(run, baselineMetrics, row), "This trial", splitDescription);
}

function renderTrialLog(run, rows) {
  const loggedRows = rows.filter((row) => row.log);
  if (!loggedRows.length) {
    return renderEmptyState(
      "This trial has no log.",
      "It logged nothing, or the run is from ghostgraft 0.1, which stored no logs.",
    );
  }
  return loggedRows.map((row) => [h("h3", run.getRungLabel(row.rung)), renderPreformatted("Log", row.log)]);
}
