// A run's state, its headline, and its progress or the reason why it ended.

import { h } from "../core/dom.js";
import { formatDuration, formatSentence } from "../core/format.js";
import { renderBadge, renderNotice, renderPreformatted } from "../core/widgets.js";
import { formatHeadline } from "../run/headline.js";
import { renderVerdict } from "./delivery.js";

/** The keys are also CSS classes. */
const RUN_STATES = {
  running: { symbol: "▶", label: "Running" },
  waiting: { symbol: "…", label: "Waiting" },
  finished: { symbol: "✓", label: "Finished" },
  stopped: { symbol: "■", label: "Stopped" },
  interrupted: { symbol: "!", label: "Interrupted" },
  resuming: { symbol: "…", label: "Resuming" },
  failed: { symbol: "✕", label: "Failed" },
  damaged: { symbol: "✕", label: "Damaged" },
};

/**
 * Return a key of RUN_STATES.
 * @param {?object} summary Null for a run that the server cannot read.
 */
function getRunState(summary) {
  if (!summary) return "damaged";
  if (summary.progress?.waiting) return "waiting";
  if (summary.resumes_automatically) return "resuming";
  return summary.stopped ? "stopped" : summary.state;
}

/** @param {?object} summary Null for a run that the server cannot read. */
export const getStateLabel = (summary) => RUN_STATES[getRunState(summary)].label;

/** @param {?object} summary Null for a run that the server cannot read. */
export function renderStateBadge(summary) {
  const state = getRunState(summary);
  return renderBadge(state, RUN_STATES[state]);
}

/** @param {Run} run */
export const renderRunHeading = (run) => [h("h1", run.name), renderStateBadge(run.summary)];

/** @param {object} summary Of a running run. */
export function renderProgress(summary) {
  const { activity, done, total, seconds_left, waiting } = summary.progress ?? { activity: "Starting" };
  const isDeterminate = total > 1;
  const timeLeft = seconds_left == null ? "" : `up to about ${formatDuration(seconds_left)} left`;
  return h(
    "div.progress",
    h("p", h("span", activity, isDeterminate && `: ${done} of ${total} done`), h("span.note", waiting ?? timeLeft)),
    !waiting && h("progress", { "aria-label": activity, max: isDeterminate && total, value: isDeterminate && done }),
  );
}

function renderFailure(reason) {
  const [firstLine, details] = reason.split(/\n(.*)/s);
  return [
    renderNotice(
      "error",
      h("strong", "The run failed. "),
      h("span.wrap-anywhere", firstLine && formatSentence(firstLine)),
    ),
    details && h("details", h("summary", "Details"), renderPreformatted("Details", details)),
  ];
}

function renderEndReason({ state, stopped, reason, resumes_automatically }) {
  if (state === "finished") return reason && h("p.note", `Stop reason: ${reason}${reason.endsWith(".") ? "" : "."}`);
  if (state === "failed") return renderFailure(reason ?? "");
  const cause = stopped ? "The run was stopped on request." : "The run's process exited before the search finished.";
  const nextStep = resumes_automatically ? "the server will resume it" : "resuming continues";
  return renderNotice("info", `${cause} All finished jobs are kept, and ${nextStep} from them.`);
}

/**
 * @param {Run} run
 * @param {*} [downloadButton] For the deployment file.
 */
export function renderRunStatus(run, downloadButton) {
  const { summary } = run;
  return h(
    "section.status",
    renderVerdict(run, downloadButton),
    h("p.headline", formatHeadline(run)),
    summary.selection_failure &&
      renderNotice(
        "error",
        h("strong", "The last selection failed, so the earlier model stays. "),
        h("span.wrap-anywhere", summary.selection_failure),
      ),
    summary.warning && renderNotice("warning", summary.warning),
    summary.state === "running" ? renderProgress(summary) : renderEndReason(summary),
  );
}
