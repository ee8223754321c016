// The Overview tab: the best model against the baseline, the main plots, and the reliability checks.

import { h } from "../core/dom.js";
import {
  formatAccuracy,
  formatCompact,
  formatCount,
  formatDuration,
  formatLatency,
  formatPoints,
  formatRelativeChange,
  formatSpeedup,
  getCostLabel,
} from "../core/format.js";
import { renderCard, renderTile } from "../core/widgets.js";
import { needsDownsampling } from "../plots/traces.js";
import { renderTradeoffPlot } from "../plots/tradeoff.js";
import { renderTrajectoryPlot } from "../plots/trajectory.js";
import { formatTestInterval } from "../run/headline.js";
import { renderOperatingPointCard, renderZoomCard } from "./delivery.js";
import { renderFrontCard } from "./front.js";
import { explainAllowedDrop, explainRung, explainScore } from "./glossary.js";
import {
  createCostSelector,
  createRungSelector,
  createXAxisSelector,
  renderDatasetNotesCard,
  renderNoTrials,
  renderReliabilityCard,
} from "./shared.js";

/**
 * @param {Run} run
 * @param {function} [onSelectTrial] Opens a trial's page by its id. report.html has no such pages.
 * @param {function} [onDeliverPoint] Asks whether to deliver a point of the Pareto front. report.html cannot.
 */
export function renderOverviewView(run, onSelectTrial, onDeliverPoint) {
  const searchCards = run.isFineTuning
    ? renderReliabilityCard(run)
    : [
        run.deliversFront && renderFrontCard(run, Boolean(onSelectTrial), onDeliverPoint),
        !run.isMultiObjective && renderTrajectoryCard(run, onSelectTrial),
        h("div.two-columns", renderTradeoffCard(run, onSelectTrial), renderReliabilityCard(run)),
      ];
  return [
    renderSummaryTiles(run),
    renderOperatingPointCard(run),
    renderZoomCard(run),
    searchCards,
    renderDatasetNotesCard(run),
  ];
}

const formatTransition = (formatValue, before, after) => `${formatValue(before)} → ${formatValue(after)}`;

function renderSummaryTiles(run) {
  const sizeFields = run.isFineTuning ? [] : run.setup.costs.filter((field) => field !== "speedup");
  const costTiles = [
    (run.measuresLatency || run.summary.deployment) && renderSpeedupTile(run),
    !run.isFineTuning && renderReferenceTile(run),
    sizeFields.map((field) => renderSizeTile(run, field)),
  ];
  return h("dl.tiles", costTiles, renderValidationTile(run), renderTestTile(run), renderWorkerTimeTile(run));
}

function renderSpeedupTile(run) {
  const { baseline, best, test } = run.summary;
  if (!best.speedup) return renderTile("Speed-up", "Not yet", "No latency measured");
  const note = [
    formatTransition(formatLatency, baseline.latency_ms, best.latency_ms),
    run.summary.deployment && h("div", `${baseline.precision} → ${best.precision}`),
    best.imgsz !== baseline.imgsz && h("div", `${baseline.imgsz} → ${best.imgsz} px`),
  ];
  return renderTile(test ? "Speed-up" : "Estimated speed-up", formatSpeedup(best.speedup), note);
}

function renderReferenceTile({ summary: { best, reference } }) {
  if (!reference) return null;
  const note = [
    formatTransition(formatLatency, reference.latency_ms, best.latency_ms),
    h("div", `${reference.precision} → ${best.precision}`),
  ];
  return renderTile("Over the reference", formatSpeedup(best.speedup_over_reference), note);
}

function renderSizeTile({ baseline, best }, field) {
  const note = formatTransition(formatCompact, baseline[field], best[field]);
  return renderTile(getCostLabel(field), formatRelativeChange(best[field], baseline[field]), note);
}

function renderAccuracyTile(label, baselineAccuracy, bestAccuracy, extraNote) {
  const note = [formatTransition(formatAccuracy, baselineAccuracy, bestAccuracy), extraNote];
  return renderTile(label, formatPoints(bestAccuracy - baselineAccuracy), note);
}

function renderValidationTile(run) {
  const { baseline, best, deployment, held_out } = run.summary;
  if (deployment) {
    return renderAccuracyTile(`${held_out ? "Held-out" : "Validation"} mAP50-95`, baseline.map50_95, best.map50_95);
  }
  const point = run.hasHoldoutResults && run.findFrontPoint(run.best);
  if (point) return renderAccuracyTile("Held-out mAP50-95", point.map50_95 + point.drop / 100, point.map50_95);
  return renderAccuracyTile("Validation mAP50-95", run.baseline.map50_95, run.best.map50_95);
}

function renderTestTile(run) {
  const { test } = run.summary;
  if (!test) return renderTile("Test mAP50-95", "Not yet", "Evaluated at the end");
  const interval = h("div", `95% interval ${formatTestInterval(test)}`);
  return renderAccuracyTile("Test mAP50-95", test.baseline.map50_95, test.best.map50_95, interval);
}

function renderWorkerTimeTile(run) {
  const { cost, trials } = run.summary;
  const teacherTime = cost.baseline_seconds > 0 && h("div", `${formatDuration(cost.baseline_seconds)} for the teacher`);
  return renderTile("Worker time", formatDuration(cost.search_seconds), [formatCount(trials, "trial"), teacherTime]);
}

function renderTrajectoryCard(run, onSelectTrial) {
  const axisSelector = createXAxisSelector();
  const note = [
    "Training raises a score, so compare scores only within one rung's panel.",
    needsDownsampling(run.candidateRows) && " Overlapping markers are drawn once: drag to zoom in.",
  ];
  const glossary = [explainScore(run), explainRung(run)];
  const plot = run.candidateRows.length
    ? renderTrajectoryPlot(run, axisSelector.value === "time", onSelectTrial)
    : renderNoTrials();
  return renderCard("Score trajectory", { note, controls: axisSelector.control, glossary }, plot);
}

function renderTradeoffCard(run, onSelectTrial) {
  const costSelector = createCostSelector("cost", run.setup.costs, run.objectiveCostField);
  const { value: rung, control: rungControl } = createRungSelector(
    run,
    "rung",
    run.isMultiObjective ? 0 : run.lastRung,
  );
  const isComparable = run.isComparableToBaseline(rung);
  const options = {
    note: [
      run.isProgressive ? "Each trial at the end of its round." : `Trials with ${run.formatTraining(rung)}.`,
      !isComparable && " That is only part of the baseline's training, so the baseline is not shown.",
    ],
    controls: [costSelector.control, rungControl],
    // A scalarized search explains rungs in the trajectory card, directly above.
    glossary: [run.isMultiObjective && explainRung(run), isComparable && explainAllowedDrop(run)],
  };
  return renderCard("Accuracy against cost", options, renderTradeoffPlot(run, costSelector.value, rung, onSelectTrial));
}
