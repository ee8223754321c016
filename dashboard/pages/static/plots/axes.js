// Axes and reference lines that several plots share.

import { formatSigned } from "../core/format.js";

const CHANGE_TICKS = [-50, -20, -10, -5, -2, -1, -0.5, 0, 0.5, 1, 2, 5, 10, 20, 50];

/** @param {number[]} values There may be too many to spread into `Math.min`. */
export function getExtent(values) {
  return {
    min: values.reduce((min, value) => Math.min(min, value)),
    max: values.reduce((max, value) => Math.max(max, value)),
  };
}

/**
 * Map a change in accuracy to its y coordinate. A Pareto front spans tens of points, but the decision lies within one
 * or two, so the scale is linear near 0 and logarithmic beyond.
 * @param {number} points
 */
export const scaleAccuracyChange = (points) => Math.asinh(points);

/** @param {number[]} coordinates The results of `scaleAccuracyChange` that must be in range. */
export function buildAccuracyChangeAxis(coordinates) {
  const { min, max } = getExtent([0, ...coordinates]);
  return {
    title: { text: "Change in mAP50-95 (points)" },
    tickvals: CHANGE_TICKS.map(scaleAccuracyChange),
    ticktext: CHANGE_TICKS.map((points) => formatSigned(points, Number.isInteger(points) ? 0 : 1)),
    range: [min - 0.3, max + 0.5],
  };
}

/** @param {number} roundCount With few rounds, Plotly's default ticks would be fractional. */
export function buildRoundAxis(roundCount) {
  const axis = { title: { text: "Round" } };
  if (roundCount < 8) axis.dtick = 1;
  return axis;
}

/** @param {object} colors The theme's colours. */
export const getDashedLineStyle = (colors) => ({ color: colors.text, width: 1, dash: "6px,4px" });

/**
 * A dashed shape across the plot.
 * @param {object} colors The theme's colours.
 * @param {number} y
 * @param {object} overrides Attributes of the Plotly shape.
 */
export function buildHorizontalLine(colors, y, overrides = {}) {
  return { type: "line", xref: "x domain", x0: 0, x1: 1, y0: y, y1: y, line: getDashedLineStyle(colors), ...overrides };
}

/**
 * @param {string} text
 * @param {string} color
 */
export const buildLineLabel = (text, color) => ({
  text,
  textposition: "end",
  yanchor: "bottom",
  font: { size: 11, color },
});

/**
 * The shapes that shade the allowed drop.
 * @param {object} colors The theme's colours.
 * @param {number} limitY The coordinate of the lowest allowed accuracy.
 * @param {number} baselineY The coordinate of the baseline's accuracy.
 */
export function buildAllowedDropBand(colors, limitY, baselineY) {
  const area = {
    type: "rect",
    layer: "below",
    y1: baselineY,
    fillcolor: colors.success,
    opacity: 0.1,
    line: { width: 0 },
  };
  const limit = {
    line: { color: colors.success, width: 1, dash: "dot" },
    label: buildLineLabel("Allowed drop", colors.success),
  };
  return [buildHorizontalLine(colors, limitY, area), buildHorizontalLine(colors, limitY, limit)];
}
