// The results of `ghostgraft compare`: its table, and the variation between seeds.

import { h } from "../core/dom.js";
import { MISSING } from "../core/format.js";
import { createColumn, createNumericColumn, renderCard, renderEmptyState, renderTable } from "../core/widgets.js";
import { renderSeedPlot } from "../plots/seeds.js";
import { renderDatasetNotesCard, renderReliabilityCard } from "./shared.js";

const LEADING_COLUMN_CLASSES = ["", "name"]; // the row's letter and the model's name; the others are numeric

/**
 * @param {Run} run
 * @param {function} [renderFileButton] Takes a path under the run and a label. report.html has no downloads.
 */
export function renderComparisonView(run, renderFileButton) {
  const { rows } = run.summary.comparison;
  const note = "A difference that is smaller than the variation between seeds may be noise.";
  const seedPlot = rows.some((row) => row.map50_95)
    ? renderSeedPlot(rows)
    : renderEmptyState("No model has been tested yet.");
  return [
    renderTableCard(run, renderFileButton),
    renderCard("Variation between seeds", { note }, seedPlot),
    renderReliabilityCard(run),
    renderDatasetNotesCard(run),
  ];
}

function renderTableCard(run, renderFileButton) {
  const { comparison, state } = run.summary;
  const [titles, ...cellRows] = run.comparisonCells;
  const rows = cellRows.map((cells, index) => ({ cells, file: comparison.rows[index].file }));
  const columns = titles.map((title, index) =>
    createColumn(title, ({ cells }) => cells[index] || MISSING, LEADING_COLUMN_CLASSES[index] ?? "numeric"),
  );
  if (renderFileButton) {
    const renderModelButton = ({ file }) => file && renderFileButton(`files/${file}`, "Model");
    columns.push(createNumericColumn(h("span.visually-hidden", "File"), renderModelButton));
  }
  const hasTableFiles = renderFileButton && state === "finished";
  const controls = hasTableFiles && [
    renderFileButton("files/comparison.csv", "CSV"),
    renderFileButton("files/comparison.md", "Markdown"),
  ];
  return renderCard("Comparison", { note: comparison.caption, controls }, renderTable("Comparison", columns, rows));
}
