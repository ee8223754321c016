// Checks of how reliable a run's result is. Each returns `{ severity, message }`, or null if it does not apply.

import { formatCount, formatPoints } from "../core/format.js";
import { getBestClassMetrics } from "./class_metrics.js";
import { formatAllowedDrop, formatTestInterval } from "./headline.js";

const CONVERGENCE_TOLERANCE = 0.02; // change in mAP50-95 over the last quarter of the teacher's training

const createCheck = (severity, message) => ({ severity, message });
const createInfo = (message) => createCheck("info", message);

/** @param {Run} run */
export function getReliabilityChecks(run) {
  const { warning } = run.summary;
  const resultChecks = run.baseline
    ? [
        checkTestResult(run),
        checkTestReads(run),
        ...listVetoes(run),
        checkDeliveryRule(run),
        checkHoldout(run),
        checkWorstClass(run),
        checkRankCorrelation(run),
        checkTeacherConvergence(run),
      ]
    : [];
  const checks = [...resultChecks, checkFailedTrials(run), checkPreprocessing(run)].filter(Boolean);
  if (!warning) return checks;
  // The warning invalidates the whole result, so a passed check would mislead.
  return [createCheck("error", warning), ...checks.filter((check) => check.severity !== "success")];
}

/** @param {Run} run Its notes on the data set are returned in the form of checks. */
export const getDatasetNotes = (run) => run.summary.notes.map(createInfo);

function checkTestResult({ summary, allowedDrop, hasEffectiveDropLimit }) {
  const { test, best } = summary;
  if (!test)
    return createInfo(
      "The test split is evaluated at the end. Until then, accuracy is optimistic, because the validation split also selects the best model.",
    );
  if (summary.verdict) return null; // the verdict has its own section
  if (!best.plan) return createInfo("The baseline is delivered unchanged, so no accuracy is lost.");
  const result = `On test images, which selection never uses, mAP50-95 changes by ${formatPoints(test.difference)} (95% interval ${formatTestInterval(test)}).`;
  const limit = `the allowed drop of ${formatAllowedDrop(summary)}`;
  if (!hasEffectiveDropLimit) return createInfo(`${result} No model could exceed ${limit}.`);
  if (test.interval[0] >= -allowedDrop)
    return createCheck("success", `${result} The whole interval is within ${limit}.`);
  if (test.difference >= -allowedDrop) return createCheck("warning", `${result} The true drop could exceed ${limit}.`);
  return createCheck("error", `${result} That exceeds ${limit}.`);
}

function checkTestReads({ summary, messages }) {
  return messages.test_reads && createCheck(summary.test.reads > 1 ? "warning" : "info", messages.test_reads);
}

const listVetoes = ({ messages }) => (messages.delivery?.vetoes ?? []).map((veto) => createCheck("warning", veto));

function checkDeliveryRule({ setup, best, deliversFront }) {
  if (setup.config.deliver !== "last" || deliversFront || !best.plan) return null;
  return createInfo(
    "With --deliver last, the best model is the latest plan that scores as well as the baseline, so an earlier one may score higher.",
  );
}

function checkHoldout({ summary, messages, hasHoldoutResults }) {
  if (!messages.holdout) return null;
  if (hasHoldoutResults) return createCheck("success", messages.holdout);
  return createCheck(summary.held_out ? "info" : "warning", messages.holdout);
}

function checkWorstClass(run) {
  const classes = (getBestClassMetrics(run) ?? []).filter(({ ap }) => ap.difference != null);
  if (classes.length < 2 || (run.best === run.baseline && run.summary.best.precision === "fp32")) return null;
  const [worst] = classes.sort((left, right) => left.ap.difference - right.ap.difference);
  const message = `The class with the worst change in AP is “${worst.name}”, at ${formatPoints(worst.ap.difference)}.`;
  if (worst.ap.difference < -run.allowedDrop) return createCheck("warning", message);
  if (!run.hasEffectiveDropLimit) return createInfo(message);
  return createCheck("success", "No single class loses more AP than the allowed drop.");
}

function checkRankCorrelation({ summary, messages }) {
  if (!messages.rank_correlation) return null;
  const hasUnpredictiveRung = summary.agreement.some((correlation) => correlation.tau <= 0);
  return createCheck(hasUnpredictiveRung ? "warning" : "info", messages.rank_correlation);
}

function checkTeacherConvergence({ teacherRows }) {
  if (teacherRows.length < 4) return null;
  const quarterLength = Math.round(teacherRows.length / 4);
  const gain = teacherRows.at(-1).map50_95 - teacherRows.at(-1 - quarterLength).map50_95;
  const evidence = `Its mAP50-95 changed by ${formatPoints(gain)} in about the last quarter of its training.`;
  if (Math.abs(gain) <= CONVERGENCE_TOLERANCE)
    return createCheck("success", `The teacher had nearly converged. ${evidence}`);
  const trend = gain > 0 ? "still improving" : "getting worse";
  return createCheck("warning", `The teacher was ${trend}, and a weak baseline is easy to match. ${evidence}`);
}

function checkFailedTrials({ summary, isFineTuning }) {
  if (isFineTuning) return null;
  const trials = formatCount(summary.trials, "trial");
  if (summary.failed_trials)
    return createCheck(
      "warning",
      `${summary.failed_trials} of ${trials} failed, so a better plan may have been missed.`,
    );
  return summary.trials > 0 ? createCheck("success", `None of the ${trials} failed.`) : null;
}

function checkPreprocessing({ summary }) {
  if (summary.preprocess === "none") return null;
  return createInfo(
    `The model expects images with the ${summary.preprocess} preprocessing, which ghostgraft predict applies.`,
  );
}
