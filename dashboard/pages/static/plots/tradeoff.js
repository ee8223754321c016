// Accuracy against one cost, for the trials at one rung.

import { getCostLabel } from "../core/format.js";
import { buildAccuracyChangeAxis, buildAllowedDropBand, buildHorizontalLine, scaleAccuracyChange } from "./axes.js";
import { renderPlot } from "./plot.js";
import { buildTrialTrace, deduplicateLegend } from "./traces.js";

/**
 * @param {Run} run
 * @param {string} costField On the x axis: `speedup`, `params` or `gflops`.
 * @param {number} rung
 * @param {function} [onSelectTrial] Called with the id of a clicked trial.
 */
export function renderTradeoffPlot(run, costField, rung, onSelectTrial) {
  const { baseline, best } = run;
  const showsBaseline = run.isComparableToBaseline(rung);
  const showsChange = run.isMultiObjective && showsBaseline;
  const scaleAccuracy = (accuracy) =>
    showsChange ? scaleAccuracyChange(100 * (accuracy - baseline.map50_95)) : accuracy;
  const getX = (row) => row[costField];
  const getY = (row) => scaleAccuracy(row.map50_95);
  const baselineY = getY(baseline);
  const limitY = run.hasEffectiveDropLimit ? scaleAccuracy(baseline.map50_95 - run.allowedDrop) : baselineY;

  function buildFigure(context) {
    const { colors } = context;
    const buildTrace = (outcome, rows, overrides) =>
      buildTrialTrace(run, context, outcome, rows, { getX, getY, ...overrides });
    const scoredRows = run.candidateRows.filter((row) => row.score != null);
    const rungRows = scoredRows.filter((row) => row.rung === rung);
    const traces = [
      buildTrace("beaten", rungRows, { name: `Rung ${rung}` }),
      buildTrace("promoted", run.getRungFront(costField, rung), {
        name: run.deliversFront ? "Pareto front of this rung" : "Pareto front",
        line: { color: colors.accent, width: 2, shape: "hv" },
      }),
    ];
    const shapes = [];
    if (showsBaseline) {
      const finalists = scoredRows.filter((row) => row.rung > run.lastRung && row !== best);
      traces.push(
        buildTrace("finalist", finalists),
        buildTrace("baseline", [baseline]),
        buildTrace("best", best.round ? [best] : [], { name: `Best (${run.getRungLabel(best.rung).toLowerCase()})` }),
      );
      if (run.hasEffectiveDropLimit) shapes.push(...buildAllowedDropBand(colors, limitY, baselineY));
      shapes.push(buildHorizontalLine(colors, baselineY));
    }
    const xaxis = { title: { text: costField === "speedup" ? "Estimated speed-up" : getCostLabel(costField) } };
    const yaxis = showsChange
      ? buildAccuracyChangeAxis([limitY, ...traces.flatMap((trace) => trace.y)])
      : { title: { text: "Validation mAP50-95" } };
    return { data: deduplicateLegend(traces), layout: { xaxis, yaxis, shapes } };
  }
  return renderPlot(`Accuracy against ${getCostLabel(costField)} at rung ${rung}`, 360, buildFigure, onSelectTrial);
}
