// The Workers tab: each worker's jobs and utilization, and failures grouped by cause.

import { h } from "../core/dom.js";
import { formatCount, formatDuration, formatInteger, formatPercent } from "../core/format.js";
import {
  createColumn,
  createNumericColumn,
  renderBadge,
  renderBar,
  renderCard,
  renderEmptyState,
  renderTable,
} from "../core/widgets.js";
import { hasDeadNode, renderTimeline } from "../plots/timeline.js";
import { renderTrialLink } from "./shared.js";

const MAX_LISTED_ITEMS = 6;

const getWorkerName = (job) => job.worker || "unknown";

/**
 * @param {Run} run
 * @param {function} onSelectTrial Opens a trial's page by its id.
 */
export function renderWorkersView(run, onSelectTrial) {
  const jobs = run.jobs.sort((left, right) => left.started - right.started);
  if (!jobs.length) {
    return h("div.card", renderEmptyState("No job has finished yet.", "A worker appears here with its first result."));
  }
  const jobsByWorker = Map.groupBy(jobs, getWorkerName);
  const failedJobs = jobs.filter((job) => job.error);
  const note = [
    "A job appears once it has finished. Gaps are idle time, and a bar that merges several jobs is paler the more idle time it covers. Over two minutes with no job at all collapse to a dotted line.",
    run.measuresLatency && " During a latency measurement, the other workers wait.",
  ];
  return [
    renderCard(
      "Timeline",
      { note },
      renderTimeline(run, jobsByWorker, onSelectTrial),
      h("div.limited-height", renderWorkerTable(run.timeAxis, jobsByWorker)),
    ),
    renderCard("Failures by cause", {}, renderFailures(run, failedJobs)),
  ];
}

function summarizeWorker(timeAxis, name, jobs) {
  const lastJob = jobs.at(-1);
  const busySeconds = jobs.reduce((sum, job) => sum + job.seconds, 0);
  const start = timeAxis.getElapsedSeconds(jobs[0].started);
  const end = timeAxis.getElapsedSeconds(lastJob.started + lastJob.seconds);
  const totalSeconds = Math.max(end - start, busySeconds);
  return {
    name,
    lastJob,
    jobCount: jobs.length,
    busySeconds,
    idleSeconds: totalSeconds - busySeconds,
    utilization: busySeconds / (totalSeconds || 1),
  };
}

function renderLostBadge(lastJob) {
  if (lastJob.kind !== "lost") return null;
  return renderBadge("failed", { symbol: "✕", label: hasDeadNode(lastJob) ? "Node died" : "Worker lost" });
}

function renderWorkerTable(timeAxis, jobsByWorker) {
  const rows = [...jobsByWorker].map(([name, jobs]) => summarizeWorker(timeAxis, name, jobs));
  const columns = [
    createColumn("Worker", (row) => [row.name, " ", renderLostBadge(row.lastJob)]),
    createNumericColumn("Jobs", (row) => formatInteger(row.jobCount)),
    createNumericColumn("Busy", (row) => formatDuration(row.busySeconds)),
    createNumericColumn("Idle", (row) => formatDuration(row.idleSeconds)),
    createColumn("Utilization, first job to last", (row) => [
      renderBar(row.utilization),
      formatPercent(row.utilization),
    ]),
  ];
  return renderTable("Workers", columns, rows);
}

/** Without a `loss_cause`, the error is an exception's text. Those that differ only in numbers share a signature. */
const getErrorSignature = (job) => job.loss_cause ?? job.error.replace(/0x[\da-f]+|\d[\d.,]*/g, "#");

function renderFailures(run, failedJobs) {
  if (!failedJobs.length) return renderEmptyState("No job has failed.");
  const groups = [...Map.groupBy(failedJobs, getErrorSignature).values()];
  groups.sort((left, right) => right.length - left.length);
  const items = groups.map((jobs) => renderFailureGroup(run, jobs));
  return h("ul.failures", items);
}

function renderTruncatedList(items) {
  const omittedCount = items.length - MAX_LISTED_ITEMS;
  return [
    items.slice(0, MAX_LISTED_ITEMS).map((item, index) => [index > 0 && ", ", item]),
    omittedCount > 0 && ` and ${omittedCount} more`,
  ];
}

function renderFailureGroup(run, jobs) {
  const lostCount = jobs.filter((job) => job.kind === "lost").length;
  const failedCount = jobs.length - lostCount;
  const counts = [
    failedCount && `${formatCount(failedCount, "job")} failed`,
    lostCount && `${formatCount(lostCount, "attempt")} lost and queued again`,
  ];
  const workerNames = [...new Set(jobs.map(getWorkerName))];
  const jobLabels = jobs.map((job) => (job.trial_id ? renderTrialLink(run, job) : job.name));
  return h(
    "li",
    h("strong.wrap-anywhere", jobs[0].error),
    h("p.note", counts.filter(Boolean).join(", "), ", on ", renderTruncatedList(workerNames)),
    h("p.note", renderTruncatedList(jobLabels)),
  );
}
