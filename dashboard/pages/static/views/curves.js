// The Curves tab: one round's learning curves, the rank correlation between rungs, and the teacher's training.

import { h } from "../core/dom.js";
import { formatFixed, formatInteger, formatTrialCost, getCostLabel } from "../core/format.js";
import { formatPlan, splitPlan } from "../core/plan.js";
import { getQueryChoice } from "../core/route.js";
import { createColumn, createNumericColumn, renderCard, renderEmptyState, renderTable } from "../core/widgets.js";
import { renderRoundCurves, renderTeacherCurve } from "../plots/curves.js";
import { explainOutcome } from "../run/outcomes.js";
import { explainPlanCodes, explainRung, explainScore } from "./glossary.js";
import { renderNoTrials, renderOutcomeBadge, renderRoundSelect, renderTrialLink } from "./shared.js";

/**
 * @param {Run} run
 * @param {function} [onSelectTrial] Opens a trial's page by its id. report.html has no such pages.
 */
export function renderCurvesView(run, onSelectTrial) {
  return [run.baseline && renderRoundCard(run, onSelectTrial), renderRankCorrelationCard(run), renderTeacherCard(run)];
}

function renderRoundCard(run, onSelectTrial) {
  const title = "Learning curves";
  const rounds = [...run.rowsByRound.keys()];
  if (!rounds.length) return renderCard(title, {}, renderNoTrials());
  const defaultRound = (run.summary.test && run.best.round) || rounds.at(-1);
  const round = getQueryChoice("round", rounds, defaultRound);
  const { field } = run.rankingMetric;
  const lastRows = run.rowsByRound
    .get(round)
    .filter((row) => !run.wasPromoted(row))
    .sort((left, right) => right.rung - left.rung || right[field] - left[field]);
  const options = {
    note: "Each trial of one round, from rung to rung. A marker shows where it ended.",
    controls: renderRoundSelect("round", rounds, round),
    glossary: [explainRung(run), explainScore(run), explainPlanCodes(lastRows.map((row) => row.plan))],
  };
  return renderCard(
    title,
    options,
    renderRoundCurves(run, round, lastRows, onSelectTrial),
    h("div.limited-height", renderRoundTable(run, round, lastRows, Boolean(onSelectTrial))),
  );
}

function renderRoundTable(run, round, lastRows, linksToTrials) {
  const { rankingMetric, objectiveCostField } = run;
  // Unless the search is progressive, all trials of a round have the same parent.
  const parent = run.isProgressive ? null : run.rowsByTrial.get(lastRows[0].parent)?.[0];
  const parentChoices = new Set(splitPlan(parent?.plan));
  function renderAddedChoices(row) {
    const addedChoices = splitPlan(row.plan).filter((choice) => !parentChoices.has(choice));
    const text = formatPlan(addedChoices.join(","));
    return linksToTrials ? renderTrialLink(run, row, text) : text;
  }
  const columns = [
    parentChoices.size
      ? createColumn("Adds", renderAddedChoices, "name")
      : createColumn("Plan", renderAddedChoices, "text"),
    createColumn("Outcome", (row) => renderOutcomeBadge(run, row)),
    createColumn("Ended at", (row) => run.getRungLabel(row.rung)),
    run.isMultiObjective &&
      createNumericColumn(getCostLabel(objectiveCostField), (row) => formatTrialCost(row, objectiveCostField)),
    createNumericColumn(rankingMetric.title, (row) => rankingMetric.format(row[rankingMetric.field])),
    createColumn("Reason", (row) => explainOutcome(run, row), "text"),
  ];
  return renderTable(`Trials of round ${round}`, columns, lastRows);
}

function renderRankCorrelationCard(run) {
  const correlations = run.summary.agreement;
  if (!correlations.length) return null;
  const title = "How well early rungs predict the last";
  const note = `Kendall's tau between mAP50-95 at each rung and at rung ${run.lastRung}: 1 if every pair of trials in a round kept its order, and −1 if none did. Only trials that reached rung ${run.lastRung} count.`;
  const columns = [
    createColumn("Rung", ({ rung }) => run.getRungLabel(rung)),
    createColumn("Total training", ({ rung }) => run.formatTraining(rung)),
    createNumericColumn("Rank correlation", ({ tau }) => formatFixed(tau, 2)),
    createNumericColumn("Pairs", ({ pairs }) => formatInteger(pairs)),
  ];
  return renderCard(title, { note }, renderTable(title, columns, correlations));
}

function renderTeacherCard(run) {
  const note =
    "The teacher is the unchanged model, and its accuracy is the baseline. If its curve is still rising, the baseline is easy to match and the search proves less.";
  const emptyMessage =
    run.setup.teacher === "given"
      ? "The teacher was supplied already trained, so it has no curve."
      : "The teacher has not been evaluated yet.";
  const content = run.teacherRows.length ? renderTeacherCurve(run) : renderEmptyState(emptyMessage);
  return renderCard("Teacher training", { note }, content);
}
