// The round winners of several runs, each relative to its own baseline.

import { formatSigned, selectTimeUnit } from "../core/format.js";
import { formatPlan } from "../core/plan.js";
import { buildHorizontalLine, buildLineLabel, buildRoundAxis } from "./axes.js";
import { formatTooltip } from "./labels.js";
import { renderPlot } from "./plot.js";
import { getSeriesStyle } from "./traces.js";

/** The keys are the values of the query parameter `y`. */
export const OVERLAY_METRICS = {
  score: {
    label: "Score",
    title: "Change in score",
    digits: 4,
    getChange: (row, baseline) => row.score - baseline.score,
  },
  accuracy: {
    label: "mAP50-95",
    title: "Change in mAP50-95 (points)",
    digits: 2,
    getChange: (row, baseline) => 100 * (row.map50_95 - baseline.map50_95),
  },
  params: {
    label: "Parameters",
    title: "Change in parameters (%)",
    digits: 1,
    getChange: (row, baseline) => 100 * (row.params / baseline.params - 1),
  },
};

/** Map each round to the worker seconds spent on trials up to its end, without the finalists' rung. */
function accumulateWorkerSeconds(run) {
  let seconds = 0;
  const secondsByRound = new Map([[0, 0]]);
  for (const [round, rows] of run.rowsByRound) {
    for (const row of rows) {
      if (row.rung <= run.lastRung) seconds += row.seconds;
    }
    secondsByRound.set(round, seconds);
  }
  return secondsByRound;
}

/**
 * @param {Run[]} runs Scalarized searches.
 * @param {Run[]} allRuns Every run of the overlay.
 * @param {object} metric A value of OVERLAY_METRICS.
 * @param {boolean} byTime Whether the x axis is worker time instead of rounds.
 */
export function renderTrajectoryOverlay(runs, allRuns, metric, byTime) {
  function buildFigure({ colors }) {
    const workerSeconds = runs.map(accumulateWorkerSeconds);
    const totalSeconds = workerSeconds.map((secondsByRound) => [...secondsByRound.values()].at(-1));
    const unit = selectTimeUnit(Math.max(...totalSeconds));
    const data = runs.map((run, runIndex) => {
      const rows = run.winnerPath;
      const changes = rows.map((row) => metric.getChange(row, run.baseline));
      return {
        x: rows.map((row) => (byTime ? workerSeconds[runIndex].get(row.round) / unit.seconds : row.round)),
        y: changes,
        hovertext: rows.map((row, index) =>
          formatTooltip(
            run.name,
            `Round ${row.round}: ${formatSigned(changes[index], metric.digits)}`,
            formatPlan(row.plan),
          ),
        ),
        hoverinfo: "text",
        ...getSeriesStyle(colors, run, allRuns.indexOf(run), run.extendsWinners ? "linear" : "hv"),
      };
    });
    const roundCount = Math.max(...runs.map((run) => run.rowsByRound.size));
    return {
      data,
      layout: {
        xaxis: byTime ? { title: { text: `Worker time on trials (${unit.symbol})` } } : buildRoundAxis(roundCount),
        yaxis: { title: { text: metric.title } },
        shapes: [buildHorizontalLine(colors, 0, { label: buildLineLabel("Baseline", colors.text) })],
      },
    };
  }
  return renderPlot(`${metric.title}, by ${byTime ? "worker time" : "round"}`, 440, buildFigure);
}
