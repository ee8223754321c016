// The score of every trial, with one panel for each rung, because training changes a score more than the plan does.

import { getOutcome } from "../run/outcomes.js";
import { buildHorizontalLine, buildRoundAxis, getDashedLineStyle } from "./axes.js";
import { renderPlot } from "./plot.js";
import { buildTrialTrace, deduplicateLegend } from "./traces.js";

const HEIGHT_PIXELS = { lastRung: 200, earlierRung: 120, failures: 24, heading: 32, margins: 90 };
const JITTER_LEVELS = 251;
const FAILED = "failed"; // the key of the failures' panel; the other panels' keys are rungs

const getScore = (row) => row.score;

/** A deterministic x offset from a hash of the trial's id, so that the markers of one round do not overlap. */
function getJitter(row) {
  let hash = 0;
  for (const character of row.trial_id) hash = (31 * hash + character.codePointAt(0)) % JITTER_LEVELS;
  return (hash / JITTER_LEVELS - 0.5) / 2;
}

function buildHeading(text, x, y) {
  return { text, x, y, xref: "paper", yref: "paper", xanchor: "left", yanchor: "bottom", yshift: 3 };
}

/** Stack the panels, from the last rung at the top to the failures at the bottom. */
function layOutPanels(run, hasFailures) {
  const sizes = run.rungs.toReversed().map((rung) => ({
    key: rung,
    height: rung === run.lastRung ? HEIGHT_PIXELS.lastRung : HEIGHT_PIXELS.earlierRung,
  }));
  if (hasFailures) sizes.push({ key: FAILED, height: HEIGHT_PIXELS.failures });
  const totalHeight = sizes.reduce((sum, { height }) => sum + HEIGHT_PIXELS.heading + height, 0);
  let bottom = totalHeight;
  const panels = sizes.map(({ key, height }, index) => {
    bottom -= HEIGHT_PIXELS.heading + height;
    const axisSuffix = index ? index + 1 : "";
    const domain = [bottom / totalHeight, (bottom + height) / totalHeight];
    return { key, axisId: `y${axisSuffix}`, axisLayoutKey: `yaxis${axisSuffix}`, domain };
  });
  return { panels, totalHeight };
}

// Each of the next four functions returns a part of the figure: `traces`, and any `shapes`, `annotations` and `axes`.

function buildFailurePanel(run, context, { axisId, axisLayoutKey, domain }, rows, getX) {
  return {
    traces: [buildTrialTrace(run, context, "failed", rows, { getX, getY: () => 0, yaxis: axisId })],
    annotations: [buildHeading("<b>Failed</b>  no score", 0, domain[1])],
    axes: { [axisLayoutKey]: { domain, visible: false, fixedrange: true } },
  };
}

function buildRungPanel(run, context, { key: rung, axisId, axisLayoutKey, domain }, rows, getX) {
  const { colors } = context;
  const isLastRung = rung === run.lastRung;
  const pathRows = new Set(isLastRung ? run.winnerPath : []);
  const otherRows = rows.filter((row) => !pathRows.has(row) && row !== run.best); // buildWinnerPath draws the rest
  const rowsByOutcome = Map.groupBy(otherRows, (row) =>
    !isLastRung && run.wasPromoted(row) ? "promoted" : getOutcome(run, row),
  );
  const traces = [...rowsByOutcome].map(([outcome, outcomeRows]) => {
    const trace = buildTrialTrace(run, context, outcome, outcomeRows, { getX, getY: getScore, yaxis: axisId });
    // A winner that is not on the path did not improve the best score, so its marker is subdued.
    if (outcome === "won") trace.marker = { symbol: "diamond", size: 8, color: colors.secondary };
    return trace;
  });
  return {
    traces,
    shapes: run.isComparableToBaseline(rung) ? [buildHorizontalLine(colors, run.baseline.score, { yref: axisId })] : [],
    annotations: [buildHeading(`<b>${run.getRungLabel(rung)}</b>  ${run.formatTraining(rung)}`, 0, domain[1])],
    axes: {
      [axisLayoutKey]: { domain, title: { text: "Score" }, nticks: isLastRung ? 6 : 4, gridcolor: colors.surface },
    },
  };
}

function buildWinnerPath(run, context, getX) {
  const { colors } = context;
  const buildTrace = (outcome, rows, overrides) =>
    buildTrialTrace(run, context, outcome, rows, { getX, getY: getScore, ...overrides });
  const name = run.extendsWinners ? "Round winners" : "Best score so far";
  const line = { color: colors.accent, width: 2, shape: run.extendsWinners ? "linear" : "hv" };
  const isBestAtLastRung = run.best.round && run.best.rung === run.lastRung;
  return {
    traces: [
      buildTrace("won", run.winnerPath, { name, legendgroup: name, line }),
      buildTrace("baseline", [run.baseline], { line: getDashedLineStyle(colors) }),
      buildTrace("best", isBestAtLastRung ? [run.best] : []),
    ],
  };
}

function buildFinalistPanel(run, context, { domain }, rows, left) {
  return {
    traces: rows.map((row, index) =>
      buildTrialTrace(run, context, getOutcome(run, row), [row], { getX: () => index, getY: getScore, xaxis: "x2" }),
    ),
    shapes: [buildHorizontalLine(context.colors, run.baseline.score, { xref: "x2 domain" })],
    annotations: [buildHeading("<b>Final</b>", left, domain[1])],
    axes: { xaxis2: { domain: [left, 1], anchor: "y", range: [-1, rows.length], fixedrange: true, visible: false } },
  };
}

/**
 * @param {Run} run A scalarized search.
 * @param {boolean} byTime Whether the x axis is time instead of rounds.
 * @param {function} [onSelectTrial] Called with the id of a clicked trial.
 */
export function renderTrajectoryPlot(run, byTime, onSelectTrial) {
  const rowsByPanel = Map.groupBy(run.candidateRows, (row) => (row.score == null ? FAILED : row.rung));
  const { panels, totalHeight } = layOutPanels(run, rowsByPanel.has(FAILED));
  const finalists = rowsByPanel.get(run.lastRung + 1);

  function getX(row) {
    if (byTime) return run.timeAxis.getEndPosition(row);
    return row.round && row.rung < run.lastRung ? row.round + getJitter(row) : row.round;
  }

  function buildFigure(context) {
    const rightEdge = finalists ? 1 - Math.max(0.09, 70 / context.width) : 1;
    const parts = panels.map((panel) => {
      const buildPanel = panel.key === FAILED ? buildFailurePanel : buildRungPanel;
      return buildPanel(run, context, panel, rowsByPanel.get(panel.key) ?? [], getX);
    });
    parts.push(buildWinnerPath(run, context, getX));
    if (finalists) parts.push(buildFinalistPanel(run, context, panels[0], finalists, rightEdge + 12 / context.width));

    const collectField = (field) => parts.flatMap((part) => part[field] ?? []);
    const xScale = byTime ? { title: { text: run.timeAxis.title } } : buildRoundAxis(run.rowsByRound.size);
    const layout = {
      xaxis: { ...xScale, domain: [0, rightEdge], anchor: panels.at(-1).axisId, showgrid: false, showline: false },
      plot_bgcolor: context.colors.subtle,
      shapes: collectField("shapes"),
      annotations: collectField("annotations"),
    };
    Object.assign(layout, ...collectField("axes"));
    return { data: deduplicateLegend(collectField("traces")), layout };
  }
  const label = `Score of each trial by ${byTime ? "time" : "round"}`;
  return renderPlot(label, totalHeight + HEIGHT_PIXELS.margins, buildFigure, onSelectTrial);
}
