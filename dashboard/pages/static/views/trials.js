// The Trials tab: a table of every trial, with sorting, filtering, paging and CSV export.

import { renderDownloadButton, renderSearchBox, renderSelect, saveBlob } from "../core/controls.js";
import { h } from "../core/dom.js";
import {
  formatAccuracy,
  formatCount,
  formatCsv,
  formatDuration,
  formatScore,
  formatTrialCost,
  getCostLabel,
} from "../core/format.js";
import { formatPlan } from "../core/plan.js";
import { getQueryChoice, getQueryParam, updateQuery } from "../core/route.js";
import { createColumn, createNumericColumn, renderCard, renderEmptyState, renderTable } from "../core/widgets.js";
import { getOutcome, hasOutcome, OUTCOMES } from "../run/outcomes.js";
import { createTrialFilter } from "../run/trial_filter.js";
import { explainPlanCodes, explainRung, explainScore } from "./glossary.js";
import { renderOutcomeBadge, renderTrialLink } from "./shared.js";

const PAGE_SIZE = 50;
const RESET_PAGE = { page: "" };
const RUNG_DEPENDENT_FIELDS = ["score", "map50", "map50_95"];
const BYTE_ORDER_MARK = "\ufeff"; // Excel needs it to read a CSV file as UTF-8

/** Add the column's `field`, its name in the URL and the CSV header, and `getValue`, which sorts and exports it. */
const bindColumn = (field, column, getValue = (row) => row[field]) => ({ ...column, field, getValue });

function createTrialColumns(run) {
  const createFieldColumn = (field, title, formatValue) =>
    bindColumn(
      field,
      createNumericColumn(title, (row) => formatValue(row[field], row)),
    );
  const getTotalSeconds = (row) => run.rowsByTrial.get(row.trial_id).reduce((sum, { seconds }) => sum + seconds, 0);
  const getOutcomeLabel = (row) => OUTCOMES[getOutcome(run, row)].label;
  const renderPlan = (row) => h("div.line-clamp", { title: row.plan }, formatPlan(row.plan));
  const columns = [
    bindColumn(
      "trial_id",
      createColumn("Trial", (row) => renderTrialLink(run, row)),
    ),
    bindColumn(
      "outcome",
      createColumn("Outcome", (row) => renderOutcomeBadge(run, row)),
      getOutcomeLabel,
    ),
    bindColumn("plan", createColumn("Plan", renderPlan, "text")),
    createFieldColumn("round", "Round", String),
    createFieldColumn("rung", "Rung", (rung) => (rung > run.lastRung ? "Final" : rung)),
    !run.isMultiObjective && createFieldColumn("score", "Score", formatScore),
    createFieldColumn("map50", "mAP50", formatAccuracy),
    createFieldColumn("map50_95", "mAP50-95", formatAccuracy),
    ...run.setup.costs.map((field) =>
      createFieldColumn(field, getCostLabel(field), (_, row) => formatTrialCost(row, field)),
    ),
    bindColumn(
      "seconds",
      createNumericColumn("Time", (row) => formatDuration(getTotalSeconds(row))),
      getTotalSeconds,
    ),
  ];
  return columns.filter(Boolean);
}

function filterRows(run, outcome) {
  const query = getQueryParam("q");
  let rows = run.latestTrialRows;
  if (outcome) rows = rows.filter((row) => hasOutcome(run, row, outcome));
  if (query) rows = rows.filter(createTrialFilter(run, query));
  return rows;
}

/** Missing values go last in both directions. Metrics that depend on training are sorted by rung first. */
function sortRows(rows, column, isAscending) {
  const direction = isAscending ? 1 : -1;
  const sortsByRung = RUNG_DEPENDENT_FIELDS.includes(column.field);
  function compareEntries(left, right) {
    const missingOrder = Number(left.value == null) - Number(right.value == null);
    const rungOrder = sortsByRung ? left.row.rung - right.row.rung : 0;
    const valueOrder = left.value < right.value ? -1 : Number(left.value > right.value);
    return missingOrder || direction * (rungOrder || valueOrder);
  }
  const entries = rows.map((row) => ({ row, value: column.getValue(row) }));
  return entries.sort(compareEntries).map(({ row }) => row);
}

function addSortButton(column, sortField, isAscending) {
  const isSorted = column.field === sortField;
  const onclick = () => updateQuery({ sort: column.field, order: isSorted && !isAscending ? "up" : "", ...RESET_PAGE });
  return {
    ...column,
    title: h("button.sort", { type: "button", onclick }, column.title),
    sortDirection: isSorted && (isAscending ? "ascending" : "descending"),
  };
}

function downloadCsv(run, tableColumns, rows) {
  function getMeasuredSpeedup(row) {
    const point = run.findFrontPoint(row);
    return point?.spread ? point.speedup : null;
  }
  const splitSpeedupColumn = (column) =>
    column.field === "speedup"
      ? [{ ...column, field: "estimated_speedup" }, bindColumn("measured_speedup", {}, getMeasuredSpeedup)]
      : column;
  const extraColumns = ["parent", "worker", "error"].map((field) => bindColumn(field, {}));
  const columns = [...tableColumns.flatMap(splitSpeedupColumn), ...extraColumns];
  const header = columns.map((column) => column.field);
  const records = rows.map((row) => columns.map((column) => column.getValue(row)));
  const blob = new Blob([BYTE_ORDER_MARK, formatCsv([header, ...records])], { type: "text/csv" });
  saveBlob(`${run.name}-trials.csv`, blob);
}

function renderOutcomeSelect(run, selectedOutcome) {
  const impossibleOutcome = run.isMultiObjective ? "won" : "front";
  const options = Object.entries(OUTCOMES)
    .filter(([outcome]) => outcome !== impossibleOutcome)
    .map(([outcome, { label }]) => [outcome, label]);
  return renderSelect("Outcome", "outcome", [["", "Any outcome"], ...options], selectedOutcome, RESET_PAGE);
}

function renderPager(rowCount, page, pageCount) {
  function renderPageButton(label, targetPage) {
    const disabled = targetPage < 1 || targetPage > pageCount;
    return h("button", { type: "button", disabled, onclick: () => updateQuery({ page: targetPage }) }, label);
  }
  return h(
    "div.controls.pager",
    h("span.note", { role: "status" }, formatCount(rowCount, "row"), pageCount > 1 && `, page ${page} of ${pageCount}`),
    pageCount > 1 && [renderPageButton("Previous", page - 1), renderPageButton("Next", page + 1)],
  );
}

/** @param {Run} run */
export function renderTrialsView(run) {
  const columns = createTrialColumns(run);
  const fields = columns.map((column) => column.field);
  const outcome = getQueryChoice("outcome", ["", ...Object.keys(OUTCOMES)]);
  const sortField = getQueryChoice("sort", fields, run.rankingMetric.field);
  const isAscending = getQueryParam("order") === "up";
  const rows = sortRows(filterRows(run, outcome), columns[fields.indexOf(sortField)], isAscending);

  const pageCount = Math.ceil(rows.length / PAGE_SIZE);
  const requestedPage = Number.parseInt(getQueryParam("page"), 10) || 1;
  const page = Math.max(Math.min(requestedPage, pageCount), 1);
  const pageRows = rows.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);

  const note = [
    `Each at the highest rung that it reached. Sorting by ${run.isMultiObjective ? "" : "score or "}accuracy sorts by rung first, because results of different rungs are not compared.`,
    run.measuresLatency && " Speed-ups here are estimates: the overview has the measured ones of the Pareto front.",
  ];
  const controls = [
    renderSearchBox("Filter by id, plan or error", RESET_PAGE),
    renderOutcomeSelect(run, outcome),
    renderDownloadButton("CSV", () => downloadCsv(run, columns, rows)),
  ];
  const glossary = [explainRung(run), explainScore(run), explainPlanCodes(pageRows.map((row) => row.plan))];
  const sortableColumns = columns.map((column) => addSortButton(column, sortField, isAscending));
  const table = rows.length
    ? renderTable("Trials", sortableColumns, pageRows, (row) => row.trial_id)
    : renderEmptyState("No trial matches the filter.");
  return renderCard("Trials", { note, controls, glossary }, table, renderPager(rows.length, page, pageCount));
}
