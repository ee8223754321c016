// The Network tab: the best model's layers, and each option's sensitivity or cost in accuracy.

import { h } from "../core/dom.js";
import { formatAccuracy, formatCount, formatSigned } from "../core/format.js";
import { formatPlan, isLayerSite, parseChoice } from "../core/plan.js";
import { getQueryChoice } from "../core/route.js";
import {
  createColumn,
  createNumericColumn,
  renderBar,
  renderCard,
  renderEmptyState,
  renderTable,
} from "../core/widgets.js";
import { renderCostsByRound, renderCostsBySite, renderSensitivityHeatmap } from "../plots/heatmap.js";
import { formatAllowedDrop } from "../run/headline.js";
import { computeOptionCosts } from "../run/option_costs.js";
import { getBasePlanRows, getSensitivities } from "../run/sensitivity.js";
import { explainPlanCodes, explainRung } from "./glossary.js";
import { renderPlanCard } from "./plan_diagram.js";
import { createRungSelector, renderNoTrials, renderRoundSelect } from "./shared.js";

const MAX_HEATMAP_COLUMNS = 64;

/**
 * @param {Run} run
 * @param {function} [onSelectTrial] Opens a trial's page by its id. report.html has no such pages.
 */
export function renderNetworkView(run, onSelectTrial) {
  const title = run.summary.test ? "The delivered network" : "The best network so far";
  return [
    renderPlanCard(run, title, run.best.plan, run.bestNetwork),
    run.isMultiObjective
      ? [renderSensitivityCard(run), renderBasePlanCard(run)]
      : renderOptionCostCard(run, onSelectTrial),
  ];
}

function renderSensitivityCard(run) {
  const title = "Sensitivity of each option";
  const { basePlan, resultByChoice } = getSensitivities(run);
  if (!resultByChoice.size) return renderCard(title, {}, renderEmptyState("No option has been measured yet."));
  const note = [
    "The divergence from the teacher's class and box distributions that one option adds",
    basePlan && ` to the base plan (${formatPlan(basePlan)})`,
    ", before any distillation, in thousandths. The search prunes most where the sensitivity is low.",
  ];
  const glossary = explainPlanCodes([...resultByChoice.keys(), basePlan]);
  return renderCard(title, { note, glossary }, renderSensitivityHeatmap(run, resultByChoice));
}

function renderBasePlanCard(run) {
  const rows = getBasePlanRows(run);
  if (!rows.length) return null;
  const title = "Changes to the whole model";
  const note = "Each is evaluated with no other pruning and no distillation.";
  const columns = [
    createColumn("Base plan", (row) => formatPlan(row.plan), "name"),
    createColumn("Validation mAP50-95", (row) => [renderBar(row.map50_95), formatAccuracy(row.map50_95)]),
    createNumericColumn("Change (points)", (row) => formatSigned(100 * (row.map50_95 - run.baseline.map50_95))),
  ];
  const glossary = explainPlanCodes(rows.map((row) => row.plan));
  return renderCard(title, { note, glossary }, renderTable(title, columns, rows));
}

function renderOptionCostCard(run, onSelectTrial) {
  const title = "Accuracy cost of each option";
  const defaultRung = run.inheritsWeights || !run.extendsWinners ? 0 : run.lastRung;
  const { value: rung, control: rungControl } = createRungSelector(run, "costs", defaultRung);
  const roundCosts = computeOptionCosts(run, rung);
  if (!roundCosts.length) return renderCard(title, {}, renderNoTrials());
  const method = run.extendsWinners
    ? "from adding one option to the previous round's winner. An outline marks the round's winner, ✕ a failure, and a blank an option that was not measured at this rung."
    : "from each option. This strategy changes many layers at once, so these are ridge regression estimates over all plans up to the round.";
  const note = `Change in points of mAP50-95, with ${run.formatTraining(rung)}, ${method}`;
  const glossary = [explainRung(run), explainPlanCodes(run.choices)];
  // Measured costs isolate an option only in the first round. Estimates are most accurate in the last.
  const mostInformative = roundCosts.at(run.extendsWinners ? 0 : -1);
  const redundancy = run.isComparableToBaseline(rung) && renderRedundancy(run, mostInformative.costByChoice);
  if (run.choices.length <= MAX_HEATMAP_COLUMNS) {
    const heatmap = renderCostsByRound(run, roundCosts, onSelectTrial);
    return renderCard(title, { note, controls: rungControl, glossary }, redundancy, heatmap);
  }
  const rounds = roundCosts.map(({ round }) => round);
  const selectedRound = getQueryChoice("added", rounds, mostInformative.round);
  const costs = roundCosts[rounds.indexOf(selectedRound)];
  const controls = [renderRoundSelect("added", rounds, selectedRound), rungControl];
  const heatmap = costs.costByChoice.size ? renderCostsBySite(run, costs, onSelectTrial) : renderNoTrials();
  return renderCard(title, { note, controls, glossary }, redundancy, heatmap);
}

function countLayers(choices) {
  const sites = choices.map((choice) => parseChoice(choice).site);
  return new Set(sites.filter(isLayerSite)).size;
}

function renderRedundancy(run, costByChoice) {
  const getDrop = (choice) => costByChoice.get(choice).drop;
  const evaluatedChoices = [...costByChoice.keys()].filter((choice) => getDrop(choice) != null);
  if (!evaluatedChoices.length || run.summary.warning) return null;
  const maxDrop = run.hasEffectiveDropLimit ? run.summary.max_drop : 1;
  const limit = run.hasEffectiveDropLimit
    ? `within the allowed drop of ${formatAllowedDrop(run.summary)}`
    : "at a cost of at most 1 point";
  const layerCount = countLayers(run.choices);
  const redundantCount = countLayers(evaluatedChoices.filter((choice) => getDrop(choice) <= maxDrop));
  const unevaluatedCount = layerCount - countLayers(evaluatedChoices);
  return h(
    "p.redundancy",
    h("strong", run.extendsWinners ? "Redundancy: " : "Estimated redundancy: "),
    `${redundantCount} of ${formatCount(layerCount, "layer")} can be pruned or replaced, one at a time, ${limit}.`,
    unevaluatedCount > 0 && ` This rung has no result for ${unevaluatedCount} of the rest.`,
  );
}
