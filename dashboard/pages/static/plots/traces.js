// Scatter traces and marker styles that several plots share.

import { OUTCOMES } from "../run/outcomes.js";
import { getExtent } from "./axes.js";
import { formatTrialTooltip, formatWrappedLabel } from "./labels.js";

const LEGEND_ORDER = [
  "baseline",
  "won",
  "best",
  "finalist",
  "front",
  "beaten",
  "promoted",
  "stopped",
  "open",
  "failed",
];
const DOWNSAMPLING_THRESHOLD = 500;
const LEGEND_LINE_LENGTH = 32;
const X_BIN_COUNT = 100;
const Y_BIN_COUNT = 12;
const SERIES_COLORS = ["accent", "gold", "success", "error", "muted"];
const SERIES_DASHES = ["solid", "dash", "dot", "dashdot"];
const SERIES_SYMBOLS = ["diamond", "circle", "square", "triangle-up", "x", "star", "cross"];

/**
 * Markers differ in shape as well as in colour, and match the symbols in OUTCOMES.
 * @param {object} colors The theme's colours.
 * @param {string} outcome A key of OUTCOMES, or `promoted`.
 */
export function getMarkerStyle(colors, outcome) {
  const outline = { color: colors.surface, width: 1 };
  const styles = {
    baseline: { symbol: "square", size: 9, color: colors.text, line: outline },
    best: { symbol: "star", size: 15, color: colors.gold, line: { color: colors.text, width: 1 } },
    finalist: { symbol: "triangle-up", size: 12, color: colors.gold, line: outline },
    won: { symbol: "diamond", size: 10, color: colors.accent, line: outline },
    front: { symbol: "diamond", size: 11, color: colors.accent, line: outline },
    promoted: { symbol: "circle", size: 7, color: colors.accent },
    beaten: { symbol: "circle", size: 7, color: colors.secondary },
    stopped: { symbol: "circle-open", size: 6, color: colors.muted, opacity: 0.75 },
    open: { symbol: "square-open", size: 7, color: colors.accent },
    failed: { symbol: "x", size: 9, color: colors.error },
  };
  return styles[outcome];
}

/**
 * The trace attributes that distinguish one run from the others in an overlay.
 * @param {object} colors The theme's colours.
 * @param {Run} run
 * @param {number} index The run's index among all runs of the overlay, so that its style is the same in every plot.
 * @param {string} shape Plotly's line shape.
 */
export function getSeriesStyle(colors, run, index, shape = "linear") {
  const getCyclicItem = (items) => items[index % items.length];
  return {
    name: formatWrappedLabel(run.name, LEGEND_LINE_LENGTH),
    mode: "lines+markers",
    line: { color: colors[getCyclicItem(SERIES_COLORS)], dash: getCyclicItem(SERIES_DASHES), width: 2, shape },
    marker: { symbol: getCyclicItem(SERIES_SYMBOLS), size: 8 },
  };
}

/**
 * A scatter trace of trials, whose `customdata` are their ids.
 * @param {Run} run
 * @param {object} context What `renderPlot` passes to `buildFigure`.
 * @param {string} outcome Selects the marker and the legend entry: a key of OUTCOMES, or `promoted`.
 * @param {object[]} rows Rows of the trials table.
 * @param {object} options `getX` and `getY` map a row to its coordinates, and the rest override the trace's
 *   attributes. With a `line`, the rows are joined and never downsampled.
 */
export function buildTrialTrace(run, context, outcome, rows, { getX, getY, ...overrides }) {
  const visibleRows = overrides.line ? rows : downsampleRows(rows, getX, getY, context.zoomRange);
  return {
    name: outcome === "promoted" ? "Promoted" : OUTCOMES[outcome].label,
    legendgroup: outcome,
    legendrank: LEGEND_ORDER.indexOf(outcome),
    mode: overrides.line ? "lines+markers" : "markers",
    marker: getMarkerStyle(context.colors, outcome),
    x: visibleRows.map(getX),
    y: visibleRows.map(getY),
    customdata: visibleRows.map((row) => row.trial_id),
    hovertext: visibleRows.map((row) => formatTrialTooltip(run, row)),
    hoverinfo: "text",
    cliponaxis: Boolean(context.zoomRange),
    ...overrides,
  };
}

/** @param {object[]} rows The rows of one trace. */
export const needsDownsampling = (rows) => rows.length > DOWNSAMPLING_THRESHOLD;

/** Keep one row in each cell of a grid over the visible range, so that zooming in reveals the others. */
function downsampleRows(rows, getX, getY, zoomRange) {
  if (!needsDownsampling(rows)) return rows;
  const rowsInRange = zoomRange ? rows.filter((row) => getX(row) >= zoomRange[0] && getX(row) <= zoomRange[1]) : rows;
  if (!needsDownsampling(rowsInRange)) return rowsInRange;
  const xBins = assignBins(rowsInRange.map(getX), X_BIN_COUNT);
  const yBins = assignBins(rowsInRange.map(getY), Y_BIN_COUNT);
  const rowByCell = new Map(rowsInRange.map((row, index) => [xBins[index] * (Y_BIN_COUNT + 1) + yBins[index], row]));
  return [...rowByCell.values()];
}

function assignBins(values, binCount) {
  const { min, max } = getExtent(values);
  return values.map((value) => Math.round((binCount * (value - min)) / (max - min || 1)));
}

/** @param {object[]} traces Empty ones are dropped, and only the first of each name gets a legend entry. */
export function deduplicateLegend(traces) {
  const nonEmptyTraces = traces.filter((trace) => trace.x.length);
  const isFirstOfName = (trace) => nonEmptyTraces.find((other) => other.name === trace.name) === trace;
  return nonEmptyTraces.map((trace) => ({ showlegend: isFirstOfName(trace), ...trace }));
}
