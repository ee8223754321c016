// The Pareto front as a plot and a table, with the command that exports the selected model.

import { h } from "../core/dom.js";
import { formatAccuracy, formatCompact, formatLatency, formatSigned, formatSpeedup } from "../core/format.js";
import { getQueryChoice, updateQuery } from "../core/route.js";
import { createColumn, createNumericColumn, renderCard, renderEmptyState, renderTable } from "../core/widgets.js";
import { renderFrontPlot } from "../plots/front.js";
import { explainAllowedDrop, explainPlanCodes } from "./glossary.js";
import { createCostSelector, renderTrialLink } from "./shared.js";

const TITLE = "Pareto front";
const REFERENCE_ENTRY = {
  term: "Reference",
  definition: "The fastest export of the unchanged teacher that passes the same accuracy rules. A plan must beat it.",
};
const STOPPED_EARLY_ENTRY = {
  term: "Stopped early",
  definition: "It was trained less than a finalist. Delivering it first trains it to the end.",
};

const selectPoint = (number) => updateQuery({ point: number });

/**
 * @param {Run} run
 * @param {boolean} linksToTrials False in report.html, which has no trial pages.
 * @param {function} [onDeliverPoint] Called with the number of the point whose button is clicked.
 */
export function renderFrontCard(run, linksToTrials, onDeliverPoint) {
  const { front, summary, messages } = run;
  if (!front.length) return renderCard(TITLE, {}, renderEmptyState("No candidate has been trained yet."));
  const costSelector = createCostSelector("front", run.frontCostFields, run.objectiveCostField);
  const numbers = front.map((point) => point.number);
  const defaultNumber = run.findFrontPoint(run.best)?.number ?? front.length;
  const selected = front[getQueryChoice("point", numbers, defaultNumber) - 1];
  const note = [
    `The best trade-offs between accuracy and cost${summary.test ? "" : " so far"}, `,
    `on ${run.hasHoldoutResults ? "held-out " : ""}validation images. The vertical scale is stretched near 0.`,
  ];
  const glossary = [
    summary.reference && REFERENCE_ENTRY,
    front.some((point) => point.stopped_early) && STOPPED_EARLY_ENTRY,
    explainAllowedDrop(run),
    explainPlanCodes([selected.plan]),
  ];
  return renderCard(
    TITLE,
    { note, controls: costSelector.control, glossary },
    renderFrontPlot(run, costSelector.value, selectPoint),
    h("div.limited-height.front-table", renderFrontTable(run, selected, run.isSelectable && onDeliverPoint)),
    messages.latency && h("p.note.footnote", messages.latency, " ", messages.delivery?.conditions),
    h(
      "h3",
      `Export number ${selected.number}`,
      linksToTrials && h("span.note", " from trial ", renderTrialLink(run, selected.row)),
    ),
    h("p.command", h("code", selected.exportCommand)),
    h(
      "p.note",
      "Select another model in the table or the plot. On another machine, first fetch the run with ",
      h("code", "ghostgraft pull"),
      ".",
    ),
  );
}

function renderFrontTable(run, selected, onDeliverPoint) {
  const isVerified = Boolean(run.summary.deployment);
  function renderRadioButton(point) {
    const props = {
      type: "radio",
      name: "point",
      ".checked": point === selected,
      onchange: () => selectPoint(point.number),
    };
    return h("label.point-selector", h("input", props), point.number);
  }
  function renderStatus(point) {
    if (point.row !== run.best) return point.status;
    return h("strong", h("span.star", { "aria-hidden": "true" }, "★ "), point.status);
  }
  function renderDeliverButton({ number, row }) {
    const props = { type: "button", "aria-label": `Deliver point ${number}`, onclick: () => onDeliverPoint(number) };
    return row !== run.best && h("button", props, "Deliver…");
  }
  const renderTraining = (point) => [
    run.formatTotalTraining(point.row),
    point.stopped_early && h("div.note", "Stopped early"),
  ];
  const getEstimateSign = (point) => (point.spread ? "" : "≈");
  const latencyColumns = [
    createNumericColumn("Speed-up", (point) => [
      getEstimateSign(point) + formatSpeedup(point.speedup),
      point.spread && h("div.note", point.spread.map((bound) => bound.toFixed(2)).join("–")),
    ]),
    isVerified && createNumericColumn("Over reference", (point) => formatSpeedup(point.speedup_over_reference)),
    createNumericColumn("Latency", (point) => [
      getEstimateSign(point) + formatLatency(point.latency_ms),
      isVerified && h("div.note", point.precision),
    ]),
  ];
  const columns = [
    createColumn("Number", renderRadioButton),
    ...(run.front[0].speedup ? latencyColumns : []),
    createNumericColumn("Parameters", (point) => formatCompact(point.params)),
    createNumericColumn("GFLOPs", (point) => formatCompact(point.gflops)),
    createNumericColumn("mAP50-95", (point) => formatAccuracy(point.map50_95)),
    createNumericColumn("Change (points)", (point) => formatSigned(-point.drop, 2)),
    createColumn("Training", renderTraining),
    createColumn("Status", renderStatus, "text"),
    onDeliverPoint && createColumn(h("span.visually-hidden", "Action"), renderDeliverButton),
  ];
  return renderTable(TITLE, columns, run.front, (point) => point.name);
}
