// Learning curves: the teacher's by epoch, and those of one round's trials by rung.

import { formatAccuracy } from "../core/format.js";
import { getOutcome } from "../run/outcomes.js";
import { getDashedLineStyle } from "./axes.js";
import { formatTooltip } from "./labels.js";
import { renderPlot } from "./plot.js";
import { buildTrialTrace, deduplicateLegend } from "./traces.js";

const MAX_MARKERS = 40;
const MIN_WIDTH_PER_LONG_TICK = 140;
const HIGHLIGHTED_OUTCOMES = ["won", "finalist", "best"];

/** @param {Run} run */
export function renderTeacherCurve(run) {
  const { epoch: stepsPerEpoch, training: totalSteps } = run.setup.schedule;
  const rows = run.teacherRows;
  let completedSteps = 0;
  const epochs = rows.map((row) => {
    completedSteps += row.steps;
    return completedSteps / stepsPerEpoch;
  });
  const buildTrace = (name, field, { color, dash, symbol }) => ({
    name,
    x: epochs,
    y: rows.map((row) => row[field]),
    hovertext: rows.map((row, index) =>
      formatTooltip(`Epoch ${Math.round(epochs[index])}`, `${name} ${formatAccuracy(row[field])}`),
    ),
    hoverinfo: "text",
    mode: epochs.length > MAX_MARKERS ? "lines" : "lines+markers",
    line: { color, dash, width: 2 },
    marker: { symbol },
    cliponaxis: false,
  });
  return renderPlot("The teacher's accuracy by epoch", 280, ({ colors }) => ({
    data: [
      buildTrace("mAP50-95", "map50_95", { color: colors.accent, dash: "solid", symbol: "circle" }),
      buildTrace("mAP50", "map50", { color: colors.muted, dash: "dot", symbol: "square" }),
    ],
    layout: {
      xaxis: { title: { text: "Epoch" }, range: [0, (1.02 * totalSteps) / stepsPerEpoch] },
      yaxis: { title: { text: "Validation accuracy" }, rangemode: "tozero" },
    },
  }));
}

/**
 * @param {Run} run
 * @param {number} round
 * @param {object[]} lastRows The row at the highest rung of each of the round's trials.
 * @param {function} [onSelectTrial] Called with the id of a clicked trial.
 */
export function renderRoundCurves(run, round, lastRows, onSelectTrial) {
  const { field, title } = run.rankingMetric;
  const highestRung = Math.max(run.lastRung, ...lastRows.map((row) => row.rung));
  const rungs = Array.from({ length: highestRung + 1 }, (_, rung) => rung);
  const xRange = [-0.35, rungs.length - 0.55];
  const getScoredRows = (lastRow) => run.rowsByTrial.get(lastRow.trial_id).filter((row) => row.score != null);

  function buildCurve(context, lastRow) {
    const { colors } = context;
    const isHighlighted = HIGHLIGHTED_OUTCOMES.includes(getOutcome(run, lastRow));
    return buildTrialTrace(run, context, "promoted", getScoredRows(lastRow), {
      getX: (row) => row.rung,
      getY: (row) => row[field],
      line: isHighlighted ? { color: colors.accent, width: 2.5 } : { color: colors.secondary, width: 1.5 },
      marker: { size: 5 },
      showlegend: false,
    });
  }

  /** A failed row has no metrics, so its marker goes on the trial's last successful row. */
  function buildEndMarkers(context) {
    const plottableRows = lastRows.filter((row) => getScoredRows(row).length);
    const rowsByOutcome = Map.groupBy(plottableRows, (row) => getOutcome(run, row));
    const getX = (row) => getScoredRows(row).at(-1).rung;
    const getY = (row) => getScoredRows(row).at(-1)[field];
    return [...rowsByOutcome].map(([outcome, rows]) => buildTrialTrace(run, context, outcome, rows, { getX, getY }));
  }

  function buildFigure(context) {
    const baseline = {
      name: "Baseline",
      x: xRange,
      y: xRange.map(() => run.baseline[field]),
      mode: "lines",
      line: getDashedLineStyle(context.colors),
      hoverinfo: "skip",
      legendrank: 0,
    };
    const curves = lastRows.map((row) => buildCurve(context, row)).filter((curve) => curve.x.length > 1);
    const isNarrow = context.width < MIN_WIDTH_PER_LONG_TICK * rungs.length;
    const ticktext = rungs.map((rung) => {
      const label = `<b>${run.getRungLabel(rung)}</b>`;
      return isNarrow || run.isProgressive ? label : `${label}<br>${run.formatTraining(rung)}`;
    });
    return {
      data: deduplicateLegend([baseline, ...curves, ...buildEndMarkers(context)]),
      layout: {
        xaxis: { tickvals: rungs, ticktext, range: xRange, ticklabeloverflow: "allow", fixedrange: true },
        yaxis: { title: { text: title } },
      },
    };
  }
  return renderPlot(`${title} of round ${round}'s trials at each rung`, 340, buildFigure, onSelectTrial);
}
