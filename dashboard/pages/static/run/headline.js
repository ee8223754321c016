// A run's result in one sentence.

import { formatCount, formatPercent, formatSigned, formatSpeedup } from "../core/format.js";

/** @param {{max_drop: number}} summary A run's summary. */
export const formatAllowedDrop = ({ max_drop }) => `${max_drop} point${max_drop === 1 ? "" : "s"}`;

/** @param {{interval: number[]}} test A summary's test result. Its confidence interval is formatted in points. */
export const formatTestInterval = (test) => test.interval.map((bound) => formatSigned(100 * bound)).join(" to ");

/** @param {Run} run */
export function formatHeadline(run) {
  const { best, state, comparison } = run.summary;
  if (comparison) return describeComparison(comparison);
  if (best && run.isFineTuning) return describeFineTuning(run);
  if (best) return best.plan ? describeBestModel(run) : explainBaselineIsBest(run);
  return state === "running"
    ? "The baseline has not been evaluated yet."
    : "The run ended before the baseline was evaluated.";
}

function describeFineTuning({ summary: { test }, best, baseline }) {
  if (!test) return "The model is being fine-tuned, and will be compared with the one that it started from.";
  if (best === baseline) return "The starting model is kept.";
  const images = formatCount(test.images, "test image");
  return `Against the starting model, the fine-tuned one ${describeAccuracy(test.difference)} on ${images}.`;
}

function explainBaselineIsBest({ summary, messages, deliversFront }) {
  const delivered = summary.best.precision === "fp32" ? "the baseline" : "the reference";
  if (deliversFront) {
    const prefix = summary.test ? `The delivered model is ${delivered}. ` : "";
    return prefix + (messages.no_recommendation ?? "No candidate has been trained yet.");
  }
  if (summary.verdict) return `The delivered model is ${delivered}: no plan met every budget and scored as well.`;
  const subject = summary.test ? "The delivered model is the baseline: no plan" : "So far, no plan has";
  return `${subject} scored as well as the baseline within the allowed drop of ${formatAllowedDrop(summary)}.`;
}

function describeBestModel({ summary, setup }) {
  const { baseline, best, test } = summary;
  const size =
    setup.config.objective === "flops"
      ? describeSize(best.gflops / baseline.gflops, "FLOPs")
      : describeSize(best.params / baseline.params, "parameters");
  const cost =
    best.speedup && setup.config.objective === "latency"
      ? `is ${test ? "" : "about "}${formatSpeedup(best.speedup)} as fast as the baseline, ${size}`
      : `${size} than the baseline`;
  const accuracy = describeAccuracy(test ? test.difference : best.map50_95 - baseline.map50_95);
  const images = test ? formatCount(test.images, "test image") : "the validation split";
  return `The ${summary.is_chosen ? "chosen" : "best"} model${test ? "" : " so far"} ${cost}, and ${accuracy} on ${images}.`;
}

const describeSize = (ratio, noun) =>
  `has ${formatPercent(Math.abs(ratio - 1))} ${ratio > 1 ? "more" : "fewer"} ${noun}`;

function describeAccuracy(difference) {
  const points = Math.abs(100 * difference).toFixed(1);
  if (!Number(points)) return "matches its mAP50-95";
  return `${difference < 0 ? "loses" : "gains"} ${points} points of mAP50-95`;
}

function describeComparison({ rows, seeds }) {
  const expectedCount = rows.length * seeds;
  const testedCount = rows.reduce((sum, row) => sum + (row.map50_95?.values.length ?? 0), 0);
  const missingCount = expectedCount - testedCount;
  const missing = missingCount ? `, with ${missingCount} of its ${formatCount(expectedCount, "result")} missing` : "";
  const scope = `A comparison of ${formatCount(rows.length, "model")} over ${formatCount(seeds, "seed")}${missing}.`;

  const [baseline, ...alternatives] = rows;
  const tested = alternatives.filter((row) => row.map50_95);
  const [leader] = tested.sort((left, right) => right.map50_95.mean - left.map50_95.mean);
  if (!leader || !baseline.map50_95) return scope;
  const subject = `Row ${leader.label}${alternatives.length > 1 ? ", the most accurate alternative," : ""}`;
  const size = describeSize(leader.params / baseline.params, "parameters");
  const accuracy = describeAccuracy(leader.map50_95.mean - baseline.map50_95.mean);
  return `${scope} ${subject} ${size} than the baseline, and ${accuracy} on the test split.`;
}
