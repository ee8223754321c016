// A Gantt chart of each worker's jobs.

import { formatCount, formatDuration, formatPercent } from "../core/format.js";
import { formatPlan } from "../core/plan.js";
import { formatTooltip, formatWrappedLabel } from "./labels.js";
import { renderPlot } from "./plot.js";

const CATEGORIES = {
  trial: { label: "Trials", color: "accent" },
  training: { label: "Training", color: "muted", hatch: "-" },
  blockFitting: { label: "Block fitting", color: "secondary", hatch: "." },
  evaluation: { label: "Evaluation", color: "success", hatch: "|" },
  building: { label: "File build", color: "cool", hatch: "\\" },
  latency: { label: "Latency measurement", color: "warm", hatch: "+" },
  failed: { label: "Failed", color: "error", hatch: "x" },
  lost: { label: "Lost", color: "gold", hatch: "/" },
};
const CATEGORY_BY_JOB_KIND = {
  teacher: CATEGORIES.training,
  train: CATEGORIES.training,
  prepare: CATEGORIES.blockFitting,
  build: CATEGORIES.building,
  speed: CATEGORIES.latency,
  lost: CATEGORIES.lost,
};
const MAX_UNMERGED_BARS = 1000;
const MAX_OUTLINED_BARS = 80;
const MERGE_GAP_PIXELS = 2;

/** @param {object} job A row of the trials or stages table. */
export const hasDeadNode = (job) => job.loss_cause === "node_died";

function getCategory(job) {
  if (job.error && job.kind !== "lost") return CATEGORIES.failed;
  if (!job.kind) return CATEGORIES.trial;
  return CATEGORY_BY_JOB_KIND[job.kind] ?? CATEGORIES.evaluation;
}

/** Consecutive successful jobs of one category become one bar if the gap between them is under `mergeGap`. */
function buildBars(timeAxis, jobs, lane, mergeGap) {
  const bars = [];
  for (const job of jobs) {
    const category = getCategory(job);
    const start = timeAxis.getPosition(job.started);
    const end = timeAxis.getEndPosition(job);
    const previous = bars.at(-1);
    if (previous?.category === category && !job.error && start - previous.end < mergeGap) {
      previous.end = end;
      previous.jobCount += 1;
      previous.busyTime += end - start;
    } else {
      bars.push({ category, lane, start, end, job, jobCount: 1, busyTime: end - start });
    }
  }
  return bars;
}

const getUtilization = ({ busyTime, start, end }) => Math.min(busyTime / (end - start) || 1, 1);

function formatBarTooltip(bar) {
  const { category, job, jobCount } = bar;
  if (jobCount === 1)
    return formatTooltip(job.name, job.plan && formatPlan(job.plan), formatDuration(job.seconds), job.error);
  const summary = `${formatCount(jobCount, "job")}, ${formatPercent(getUtilization(bar))} busy`;
  return formatTooltip(category.label, summary, "Zoom in to see each job.");
}

function buildBarTrace(colors, category, bars, outlineWidth) {
  const marker = {
    color: colors[category.color],
    opacity: bars.map(getUtilization),
    line: { width: outlineWidth, color: colors.surface },
  };
  if (category.hatch) {
    marker.pattern = {
      shape: category.hatch,
      size: 6,
      solidity: 0.15,
      fgcolor: colors.surface,
      fgopacity: 0.7,
      fillmode: "overlay",
    };
  }
  return {
    name: category.label,
    type: "bar",
    orientation: "h",
    base: bars.map((bar) => bar.start),
    x: bars.map((bar) => bar.end - bar.start),
    y: bars.map((bar) => bar.lane),
    width: 0.62,
    marker,
    customdata: bars.map((bar) => (bar.jobCount === 1 && bar.job.trial_id) || ""),
    hovertext: bars.map(formatBarTooltip),
    hoverinfo: "text",
  };
}

function buildDeadNodeAnnotation(colors, bar) {
  return { x: bar.end, y: bar.lane, xanchor: "left", text: "<b>✕ node died</b>", font: { color: colors.error } };
}

function buildGapLine(colors, timeAxis, gap) {
  const x = timeAxis.getPosition(gap.start);
  return {
    type: "line",
    yref: "paper",
    x0: x,
    x1: x,
    y0: 0,
    y1: 1,
    line: { color: colors.text, width: 1, dash: "dot" },
    label: {
      text: `${formatDuration(gap.seconds)} idle`,
      textposition: "end",
      textangle: 0,
      xanchor: "left",
      yanchor: "top",
      font: { size: 11 },
    },
  };
}

/**
 * @param {Run} run
 * @param {Map<string, object[]>} jobsByWorker Each worker's jobs, ordered by start time.
 * @param {function} onSelectTrial Called with the trial id of a clicked bar.
 */
export function renderTimeline(run, jobsByWorker, onSelectTrial) {
  const { timeAxis } = run;
  const lanes = [...jobsByWorker.values()];
  const endPosition = Math.max(...lanes.map((jobs) => timeAxis.getEndPosition(jobs.at(-1))));

  function buildFigure({ colors, zoomRange, width }) {
    const [minX, maxX] = zoomRange ?? [0, endPosition];
    const isVisible = (job) => timeAxis.getEndPosition(job) >= minX && timeAxis.getPosition(job.started) <= maxX;
    const visibleLanes = lanes.map((jobs) => jobs.filter(isVisible));
    const shouldMerge = visibleLanes.flat().length > MAX_UNMERGED_BARS;
    const mergeGap = shouldMerge ? (MERGE_GAP_PIXELS * (maxX - minX)) / width : Number.NEGATIVE_INFINITY;
    const bars = visibleLanes.flatMap((jobs, lane) => buildBars(timeAxis, jobs, lane, mergeGap));
    const barsByCategory = Map.groupBy(bars, (bar) => bar.category);
    const outlineWidth = bars.length > MAX_OUTLINED_BARS ? 0 : 1;
    const labelLineLength = width < 500 ? 16 : 48;
    return {
      data: [...barsByCategory].map(([category, categoryBars]) =>
        buildBarTrace(colors, category, categoryBars, outlineWidth),
      ),
      layout: {
        barmode: "overlay",
        xaxis: { title: { text: timeAxis.title } },
        yaxis: {
          tickvals: lanes.map((_, lane) => lane),
          ticktext: [...jobsByWorker.keys()].map((worker) => formatWrappedLabel(worker, labelLineLength)),
          range: [lanes.length - 0.5, timeAxis.gaps.length ? -1 : -0.5],
          showgrid: false,
          fixedrange: true,
        },
        shapes: timeAxis.gaps.map((gap) => buildGapLine(colors, timeAxis, gap)),
        annotations: bars.filter((bar) => hasDeadNode(bar.job)).map((bar) => buildDeadNodeAnnotation(colors, bar)),
      },
    };
  }
  const laneHeight = lanes.length > 24 ? 16 : 32;
  return renderPlot("Each worker's jobs over time", lanes.length * laneHeight + 140, buildFigure, onSelectTrial);
}
