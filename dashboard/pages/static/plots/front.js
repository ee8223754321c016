// The Pareto front: each model's change in accuracy against its speed-up or size.

import { formatSigned, formatSpeedup, getCostLabel } from "../core/format.js";
import { formatPlan } from "../core/plan.js";
import { buildAccuracyChangeAxis, buildAllowedDropBand, buildHorizontalLine, scaleAccuracyChange } from "./axes.js";
import { formatModelSize, formatTooltip } from "./labels.js";
import { renderPlot } from "./plot.js";
import { deduplicateLegend, getMarkerStyle, getSeriesStyle } from "./traces.js";

const getPointY = (point) => scaleAccuracyChange(-point.drop);

function buildAxes(costField, points, limitY) {
  return {
    xaxis: { title: { text: getCostLabel(costField) }, ticksuffix: costField === "speedup" ? "×" : "" },
    yaxis: buildAccuracyChangeAxis([limitY, ...points.map(getPointY)]),
  };
}

function formatPointTooltip(title, point) {
  const range = point.spread ? ` in ${point.precision}, ${point.spread.map(formatSpeedup).join(" to ")}` : "";
  const estimateSign = point.spread || !point.plan ? "" : "≈";
  const speed = point.speedup && `${estimateSign}${formatSpeedup(point.speedup)} as fast${range}`;
  const accuracy = `${formatSigned(-point.drop, 2)} points of mAP50-95`;
  return formatTooltip(title, formatPlan(point.plan), accuracy, speed, formatModelSize(point));
}

function buildPointTrace(points, costField, getTitle) {
  return {
    x: points.map((point) => point[costField]),
    y: points.map(getPointY),
    hovertext: points.map((point) => formatPointTooltip(getTitle(point), point)),
    hoverinfo: "text",
    cliponaxis: false,
  };
}

/** A point's `spread` is the interval of its measured speed-up. An estimate has none. */
function buildErrorBars(points, color) {
  const getLength = (point, boundIndex) => (point.spread ? Math.abs(point.spread[boundIndex] - point.speedup) : 0);
  return {
    array: points.map((point) => getLength(point, 1)),
    arrayminus: points.map((point) => getLength(point, 0)),
    thickness: 1.5,
    width: 4,
    color,
  };
}

function createReferencePoint({ baseline, reference }) {
  return { ...baseline, ...reference, drop: 100 * (baseline.map50_95 - reference.map50_95) };
}

/**
 * @param {Run} run
 * @param {string} costField On the x axis: `speedup`, `params` or `gflops`.
 * @param {function} onSelectPoint Called with the number of a clicked point.
 */
export function renderFrontPlot(run, costField, onSelectPoint) {
  const { front, baseline, summary } = run;
  const referencePoints = summary.reference ? [createReferencePoint(summary)] : [];
  const recommended = front.filter((point) => point.row === run.best);
  const feasible = front.filter((point) => point.row !== run.best && !point.objection);
  const rejected = front.filter((point) => point.row !== run.best && point.objection);

  function buildFigure({ colors }) {
    const buildNumberedTrace = (name, points, marker) => ({
      name,
      ...buildPointTrace(points, costField, (point) => `${point.number}. ${point.status}`),
      customdata: points.map((point) => point.number),
      mode: "markers+text",
      marker,
      text: points.map((point) => String(point.number)),
      textposition: "top right",
      textfont: { color: colors.text },
      ...(costField === "speedup" && { error_x: buildErrorBars(points, colors.muted) }),
    });
    const rejectedMarker = { ...getMarkerStyle(colors, "stopped"), size: 10, opacity: 1, line: { width: 2 } };
    const traces = [
      {
        name: "Baseline",
        x: [costField === "speedup" ? 1 : baseline[costField]],
        y: [0],
        mode: "markers",
        marker: getMarkerStyle(colors, "baseline"),
        hoverinfo: "skip",
      },
      {
        name: "Reference",
        ...buildPointTrace(referencePoints, costField, (point) => `Reference: the teacher in ${point.precision}`),
        mode: "markers",
        marker: { symbol: "square-open", size: 14, color: colors.text, line: { width: 2 } },
      },
      buildNumberedTrace(summary.is_chosen ? "Chosen" : "Recommended", recommended, getMarkerStyle(colors, "best")),
      buildNumberedTrace("Meets the budgets", feasible, getMarkerStyle(colors, "front")),
      buildNumberedTrace("Rejected", rejected, rejectedMarker),
    ];
    // The points are ordered only by the objective's cost, so a line through them would zigzag on another axis.
    if (costField === run.objectiveCostField) {
      traces.unshift({
        ...buildPointTrace(front, costField, () => ""),
        hoverinfo: "skip",
        showlegend: false,
        mode: "lines",
        line: { color: colors.secondary, width: 2 },
      });
    }
    const limitY = run.hasEffectiveDropLimit ? scaleAccuracyChange(-run.summary.max_drop) : 0;
    const band = limitY ? buildAllowedDropBand(colors, limitY, 0) : [];
    const shapes = [...band, buildHorizontalLine(colors, 0)];
    return {
      data: deduplicateLegend(traces),
      layout: { ...buildAxes(costField, [...front, ...referencePoints], limitY), shapes },
    };
  }
  return renderPlot(`The Pareto front, by ${getCostLabel(costField)}`, 380, buildFigure, onSelectPoint);
}

/** A run without a Pareto front contributes its round winners and its best model. */
function getOverlayPoints(run) {
  if (run.front.length) return run.front;
  const rows = new Set([...run.winnerPath, run.best]);
  return [...rows].map((row) => ({ ...row, drop: 100 * (run.baseline.map50_95 - row.map50_95) }));
}

/**
 * @param {Run[]} runs Searches that have `costField`.
 * @param {Run[]} allRuns Every run of the overlay.
 * @param {string} costField On the x axis: `speedup`, `params` or `gflops`.
 */
export function renderTradeoffOverlay(runs, allRuns, costField) {
  function buildFigure({ colors }) {
    const data = runs.map((run) => {
      const points = getOverlayPoints(run).toSorted((left, right) => left[costField] - right[costField]);
      const style = getSeriesStyle(colors, run, allRuns.indexOf(run));
      return { ...buildPointTrace(points, costField, () => run.name), ...style };
    });
    const axes = buildAxes(costField, runs.flatMap(getOverlayPoints), 0);
    return { data, layout: { ...axes, shapes: [buildHorizontalLine(colors, 0)] } };
  }
  return renderPlot(`Each run's accuracy, by ${getCostLabel(costField)}`, 440, buildFigure);
}
