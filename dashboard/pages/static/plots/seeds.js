// The test accuracy of each model in a comparison, with every finished seed.

import { formatPercent } from "../core/format.js";
import { formatLabel, formatTooltip } from "./labels.js";
import { renderPlot } from "./plot.js";
import { getMarkerStyle } from "./traces.js";

/** @param {object[]} rows The comparison's rows, one for each model. */
export function renderSeedPlot(rows) {
  const testedRows = rows.filter((row) => row.map50_95);
  const meanPoints = testedRows.map((row) => ({ row, value: row.map50_95.mean }));
  const seedPoints = testedRows.flatMap((row) => row.map50_95.values.map((value) => ({ row, value })));

  function buildTrace(name, points, marker, yOffset) {
    return {
      name,
      mode: "markers",
      marker,
      x: points.map(({ value }) => 100 * value),
      y: points.map(({ row }) => rows.indexOf(row) + yOffset),
      hovertext: points.map(({ row, value }) => formatTooltip(row.name, `${name}: ${formatPercent(value)}`)),
      hoverinfo: "text",
    };
  }

  function buildFigure({ colors, width }) {
    const meanTrace = buildTrace("Mean and standard deviation", meanPoints, getMarkerStyle(colors, "won"), -0.1);
    meanTrace.error_x = {
      array: testedRows.map((row) => row.map50_95.sd && 100 * row.map50_95.sd),
      color: colors.accent,
      thickness: 1.5,
    };
    const maxLabelLength = width < 500 ? 16 : 44;
    return {
      data: [meanTrace, buildTrace("One seed", seedPoints, getMarkerStyle(colors, "stopped"), 0.15)],
      layout: {
        xaxis: { title: { text: "Test mAP50-95 (%)" } },
        yaxis: {
          tickvals: rows.map((_, index) => index),
          ticktext: rows.map((row) => formatLabel(`${row.label}: ${row.name}`, maxLabelLength)),
          range: [rows.length - 0.5, -0.5],
          showgrid: false,
          fixedrange: true,
        },
      },
    };
  }
  return renderPlot("Test mAP50-95 of each model and seed", rows.length * 56 + 110, buildFigure);
}
