// The measurements that a multi-objective search makes before its first round.

import { isGlobalSite, parseChoice, splitPlan } from "../core/plan.js";

const isGlobalChoice = (choice) => isGlobalSite(parseChoice(choice).site);
const getLocalChoices = (row) => splitPlan(row.plan).filter((choice) => !isGlobalChoice(choice));
const getMeasurementRows = (run) => run.tables.stages.filter((row) => row.kind === "measure");

/**
 * Return the rows of the evaluated base plans (choices at global sites), the most accurate first.
 * @param {Run} run
 */
export function getBasePlanRows(run) {
  return getMeasurementRows(run)
    .filter((row) => row.map50_95 != null)
    .sort((left, right) => right.map50_95 - left.map50_95);
}

/**
 * A choice's sensitivity is the divergence from the teacher (a row's `distance`) that it adds to the base plan.
 * @param {Run} run
 * @returns The `basePlan`, and `resultByChoice`: a Map to each measured choice's `sensitivity` and `error`.
 */
export function getSensitivities(run) {
  const rows = getMeasurementRows(run).filter((row) => row.map50_95 == null);
  const baseDivergence = rows.find((row) => row.distance != null && !getLocalChoices(row).length)?.distance ?? 0;
  const singleChoiceRows = rows.filter((row) => getLocalChoices(row).length === 1);
  const resultByChoice = new Map();
  for (const row of singleChoiceRows) {
    const sensitivity = row.distance == null ? null : row.distance - baseDivergence;
    resultByChoice.set(getLocalChoices(row)[0], { sensitivity, error: row.error });
  }
  const basePlan = splitPlan(singleChoiceRows[0]?.plan).filter(isGlobalChoice).join(",");
  return { basePlan, resultByChoice };
}
