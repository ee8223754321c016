// Heat maps of each choice's accuracy cost or sensitivity: by round and choice, or by option and site.

import { h } from "../core/dom.js";
import { formatInteger, formatSigned } from "../core/format.js";
import { compareOptions, isLayerSite, parseChoice } from "../core/plan.js";
import { renderScrollRegion } from "../core/widgets.js";
import { escapeLabel, formatTooltip } from "./labels.js";
import { renderPlot } from "./plot.js";

const CELL_WIDTH = 38;
const CELL_HEIGHT = 25;
const COST_LABEL = "Change in mAP50-95 from each option";
const SENSITIVITY_TICKS = [0, 10, 100, 1000];

const getLayerKind = (run, site) => (isLayerSite(site) ? run.setup.layers[site].kind : "");

const formatColumnLabel = (site, subtitle) => `<b>${site}</b><br>${escapeLabel(subtitle) || " "}`;

function describeChoice(run, choice) {
  const { site, option } = parseChoice(choice);
  return isLayerSite(site) ? `${option} at layer ${site} (${getLayerKind(run, site)})` : `${option} at ${site}`;
}

function buildCostCell(run, { round, costByChoice }, choice) {
  const { drop, row } = costByChoice.get(choice) ?? {};
  const result = drop == null ? row?.error : `${formatSigned(-drop, 2)} points of mAP50-95`;
  return {
    value: drop && -drop,
    text: drop == null ? "" : formatSigned(-drop),
    tooltip: formatTooltip(describeChoice(run, choice), `Round ${round}`, result),
    trialId: row?.trial_id,
    hasFailed: row && row.score == null,
    isWinner: row && row.trial_id === run.winnerByRound.get(round)?.trial_id,
  };
}

/** The scale ends at the 95th percentile, so that one outlier does not wash out the other cells. */
function buildCostScale(colors, values) {
  const magnitudes = values.map(Math.abs).sort((left, right) => left - right);
  const limit = Math.max(magnitudes[Math.floor(0.95 * magnitudes.length)] ?? 0, 1);
  return {
    zmin: -limit,
    zmax: limit,
    colorStops: [colors.warm, colors.subtle, colors.cool],
    colorbar: { title: { text: "Points" } },
  };
}

/** Sensitivities span several orders of magnitude, so `values` are their log1p. */
function buildSensitivityScale(colors, values) {
  return {
    zmin: 0,
    zmax: Math.max(...values, 1),
    colorStops: [colors.subtle, colors.warm],
    colorbar: { tickvals: SENSITIVITY_TICKS.map(Math.log1p), ticktext: SENSITIVITY_TICKS },
  };
}

/**
 * A row for each round, and a column for each choice.
 * @param {Run} run
 * @param {object[]} roundCosts The result of `computeOptionCosts`.
 * @param {function} [onSelectTrial] Called with the trial id of a clicked cell.
 */
export function renderCostsByRound(run, roundCosts, onSelectTrial) {
  const choices = run.choices.map(parseChoice);
  const hasSeveralOptions = new Set(choices.map((choice) => choice.option)).size > 1;
  const grid = {
    columnLabels: choices.map(({ site, option }) =>
      formatColumnLabel(site, hasSeveralOptions ? option : getLayerKind(run, site)),
    ),
    rowLabels: roundCosts.map(({ round }) => String(round)),
    rowTitle: "Round",
    cells: roundCosts.map((costs) => run.choices.map((choice) => buildCostCell(run, costs, choice))),
    cellWidth: (hasSeveralOptions ? 1.3 : 1) * CELL_WIDTH,
  };
  return renderHeatmap(`${COST_LABEL}, by round and layer`, grid, buildCostScale, onSelectTrial);
}

/**
 * One round by option and site, for a search space with too many choices for one row.
 * @param {Run} run
 * @param {object} costs One element of the result of `computeOptionCosts`.
 * @param {function} [onSelectTrial] Called with the trial id of a clicked cell.
 */
export function renderCostsBySite(run, costs, onSelectTrial) {
  const grid = buildSiteGrid(run, costs.costByChoice, (choice) => buildCostCell(run, costs, choice));
  return renderHeatmap(`${COST_LABEL}, by option and site`, grid, buildCostScale, onSelectTrial);
}

/**
 * @param {Run} run
 * @param {Map} resultByChoice From `getSensitivities`.
 */
export function renderSensitivityHeatmap(run, resultByChoice) {
  function buildCell(choice) {
    const { sensitivity, error } = resultByChoice.get(choice) ?? {};
    const thousandths = sensitivity == null ? null : 1000 * Math.max(sensitivity, 0);
    return {
      value: thousandths && Math.log1p(thousandths),
      text: thousandths == null ? "" : formatInteger(thousandths),
      tooltip: formatTooltip(
        describeChoice(run, choice),
        error ?? `Sensitivity ${thousandths?.toFixed(2)} thousandths`,
      ),
      hasFailed: Boolean(error),
    };
  }
  const grid = buildSiteGrid(run, resultByChoice, buildCell);
  return renderHeatmap("Sensitivity, by option and site", grid, buildSensitivityScale);
}

function buildSiteGrid(run, resultByChoice, buildCell) {
  const choices = run.choices.filter((choice) => resultByChoice.has(choice)).map(parseChoice);
  const sites = [...new Set(choices.map((choice) => choice.site))];
  const options = [...new Set(choices.map((choice) => choice.option))].sort(compareOptions);
  return {
    columnLabels: sites.map((site) => formatColumnLabel(site, getLayerKind(run, site))),
    rowLabels: options.map(escapeLabel),
    cells: options.map((option) => sites.map((site) => buildCell(`${site}=${option}`))),
    cellWidth: CELL_WIDTH,
  };
}

function buildCategoryAxis(labels) {
  return {
    tickvals: labels.map((_, index) => index),
    ticktext: labels,
    showgrid: false,
    showline: false,
    fixedrange: true,
  };
}

function renderHeatmap(label, { columnLabels, rowLabels, rowTitle, cells, cellWidth }, buildScale, onSelectTrial) {
  const mapCells = (getValue) => cells.map((row) => row.map(getValue));
  const findPositions = (flag) => cells.flatMap((row, y) => row.flatMap((cell, x) => (cell[flag] ? { x, y } : [])));
  const z = mapCells((cell) => cell.value ?? null);
  const values = z.flat().filter((value) => value != null);

  function buildFigure({ colors }) {
    const { zmin, zmax, colorStops, colorbar } = buildScale(colors, values);
    const trace = {
      type: "heatmap",
      z,
      zmin,
      zmax,
      text: mapCells((cell) => cell.text),
      texttemplate: "%{text}",
      textfont: { size: 11, color: colors.text },
      hovertext: mapCells((cell) => cell.tooltip),
      hoverinfo: "text",
      hoverongaps: false,
      customdata: mapCells((cell) => cell.trialId ?? ""),
      colorscale: colorStops.map((color, index) => [index / (colorStops.length - 1), color]),
      colorbar: { thickness: 10, outlinewidth: 0, len: 140, lenmode: "pixels", y: 1, yanchor: "top", ...colorbar },
      xgap: 2,
      ygap: 2,
    };
    const line = { color: colors.text, width: 2 };
    const buildOutline = ({ x, y }) => ({ type: "rect", x0: x - 0.46, x1: x + 0.46, y0: y - 0.45, y1: y + 0.45, line });
    return {
      data: [trace],
      layout: {
        showlegend: false,
        margin: { l: 48, b: 8 },
        xaxis: { ...buildCategoryAxis(columnLabels), side: "top", tickangle: 0, tickfont: { size: 11 } },
        yaxis: { ...buildCategoryAxis(rowLabels), autorange: "reversed", title: { text: rowTitle ?? "" } },
        shapes: findPositions("isWinner").map(buildOutline),
        annotations: findPositions("hasFailed").map((position) => ({
          ...position,
          text: "✕",
          font: { color: colors.error },
        })),
      },
    };
  }

  const height = Math.max(rowLabels.length * CELL_HEIGHT, 130) + 50;
  const minWidth = cellWidth * columnLabels.length + 120;
  const plot = renderPlot(label, height, buildFigure, onSelectTrial);
  return renderScrollRegion("Heat map", h("div", { style: `min-width:${minWidth}px` }, plot));
}
