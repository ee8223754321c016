// The accuracy that each choice costs in a scalarized search, by round, in points of mAP50-95.

import { splitPlan } from "../core/plan.js";

const MAX_FITS = 24;
const RIDGE_PENALTY = 0.5;
const DESCENT_SWEEPS = 40;
const INTERCEPT_INDEX = 0;

/**
 * If each trial adds one choice to its parent, that choice's cost is measured. Otherwise costs are estimated.
 * @param {Run} run
 * @param {number} rung Only rows at this rung are used.
 * @returns A list of `{ round, costByChoice }`. A cost has its `drop` and, if it was measured, its trial's `row`.
 */
export function computeOptionCosts(run, rung) {
  const rounds = [...run.rowsByRound].map(([round, rows]) => ({
    round,
    rows: rows.filter((row) => row.rung === rung),
  }));
  if (run.extendsWinners) return rounds.map(({ round, rows }) => ({ round, costByChoice: measureCosts(run, rows) }));
  // Only incomplete training justifies an intercept. Otherwise a drop that all plans share is due to their choices.
  return estimateCosts(run, rounds, !run.isComparableToBaseline(rung));
}

/** With inherited weights, a trial starts from its parent's last rung. From scratch, both need equal training. */
function findReferenceRow(run, row) {
  const rung = run.inheritsWeights ? run.lastRung : row.rung;
  if (row.parent) return run.rowsByTrial.get(row.parent)[rung];
  return rung === run.lastRung ? run.baseline : undefined;
}

function measureCosts(run, rows) {
  const costByChoice = new Map();
  for (const row of rows) {
    const parent = row.parent ? run.rowsByTrial.get(row.parent)[0] : run.baseline;
    const parentChoices = new Set(splitPlan(parent.plan));
    const addedChoice = splitPlan(row.plan).find((choice) => !parentChoices.has(choice));
    const reference = findReferenceRow(run, row);
    const drop = reference && row.score != null ? 100 * (reference.map50_95 - row.map50_95) : null;
    costByChoice.set(addedChoice, { drop, row });
  }
  return costByChoice;
}

/** Ridge regression of the drop on one-hot choices, over all plans up to a round, for at most MAX_FITS rounds. */
function estimateCosts(run, rounds, fitIntercept) {
  const featureCount = run.choices.length + 1;
  const featureByChoice = new Map(run.choices.map((choice, index) => [choice, index + 1]));
  const gram = Array.from({ length: featureCount }, () => new Float64Array(featureCount)); // XᵀX
  const moments = new Float64Array(featureCount); // Xᵀy
  const weights = new Float64Array(featureCount);
  const fitInterval = Math.ceil(rounds.length / MAX_FITS);
  const fits = [];
  for (const [index, { round, rows }] of rounds.entries()) {
    for (const row of rows) {
      if (row.score == null) continue;
      const features = splitPlan(row.plan).map((choice) => featureByChoice.get(choice));
      if (fitIntercept) features.push(INTERCEPT_INDEX);
      for (const feature of features) {
        moments[feature] += 100 * (run.baseline.map50_95 - row.map50_95);
        for (const otherFeature of features) gram[feature][otherFeature] += 1;
      }
    }
    const remainingRounds = rounds.length - 1 - index;
    if (remainingRounds % fitInterval !== 0) continue;
    runCoordinateDescent(gram, moments, weights);
    const costByChoice = new Map();
    for (const [choice, feature] of featureByChoice) {
      if (gram[feature][feature] > 0) costByChoice.set(choice, { drop: weights[feature] });
    }
    fits.push({ round, costByChoice });
  }
  return fits;
}

/** Update `weights` in place, so that each fit starts from the previous one. */
function runCoordinateDescent(gram, moments, weights) {
  for (let sweep = 0; sweep < DESCENT_SWEEPS; sweep++) {
    gram.forEach((gramRow, feature) => {
      const penalty = RIDGE_PENALTY * weights[feature];
      const predicted = gramRow.reduce((sum, count, otherFeature) => sum + count * weights[otherFeature], penalty);
      weights[feature] += (moments[feature] - predicted) / (gramRow[feature] + RIDGE_PENALTY);
    });
  }
}
