// The buttons that stop a run, resume it, deliver another of its models, and download its files.

import { ApiError, describeRequestError, sendRequest } from "../core/api.js";
import { renderDownloadButton, saveBlob } from "../core/controls.js";
import { h, redrawPage } from "../core/dom.js";
import { pollFeedsNow } from "../core/feed.js";
import { renderNotice } from "../core/widgets.js";

const STOPPING_TIMEOUT_MS = 15_000;

// An action's id is the id of its dialog, or `RUN/PATH` for a download.
const pendingActionIds = new Set();
let requestedPointNumber = null; // of the dialog that delivers one point
const stoppingRunNames = new Set();
let lastFailure = null; // { runKey, actionId, message }

/** A failure is shown only while this key stays the same. The cursor of a running run changes with every job. */
const getRunKey = ({ name, summary, cursor }) => `${name}/${summary.state === "running" ? "running" : cursor}`;

function clearFailure() {
  if (!lastFailure) return;
  lastFailure = null;
  redrawPage();
}

addEventListener("hashchange", clearFailure);
addEventListener("reconnect", clearFailure);

async function runAction(run, actionId, sendRequests) {
  if (pendingActionIds.has(actionId)) return;
  lastFailure = null;
  pendingActionIds.add(actionId);
  redrawPage();
  try {
    await sendRequests();
  } catch (error) {
    lastFailure = { runKey: getRunKey(run), actionId, message: describeRequestError(error) };
  }
  pendingActionIds.delete(actionId);
  redrawPage();
  pollFeedsNow();
}

function renderFailure(run, matchesActionId) {
  const isRelevant = lastFailure?.runKey === getRunKey(run) && matchesActionId(lastFailure.actionId);
  return isRelevant && renderNotice("error", lastFailure.message);
}

/** @param {Run} run Its last download's error is shown, if it had one. */
export const renderDownloadFailure = (run) => renderFailure(run, (actionId) => actionId.includes("/"));

/**
 * @param {Run} run
 * @param {string} path Under `api/runs/NAME/`.
 * @param {string} label
 * @param {string} fileName The saved file is named after the run, then this.
 */
export function renderRunFileButton(run, path, label, fileName = path.split("/").at(-1)) {
  const actionId = `${run.name}/${path}`;
  async function downloadFile() {
    const response = await sendRequest(["runs", run.name, ...path.split("/")]);
    saveBlob(`${run.name}-${fileName}`, await response.blob());
  }
  return renderDownloadButton(label, () => runAction(run, actionId, downloadFile), pendingActionIds.has(actionId));
}

/**
 * The deployment file's download button, or null if the run has no such file.
 * @param {Run} run
 */
export function renderDeploymentButton(run) {
  const { deployment } = run.summary;
  if (!deployment) return null;
  const name = run.messages.delivery.file.split("/").at(-1);
  const isDirectory = deployment.runtime === "openvino";
  return renderRunFileButton(run, "deployment", "Deployment file", isDirectory ? `${name}.zip` : name);
}

/** A button, and the dialog that confirms its action. */
function renderConfirmation(run, action, ...content) {
  const onclick = () => document.getElementById(action.actionId).showModal();
  return [h("button", { type: "button", onclick }, `${action.label}…`), renderDialog(run, action, content)];
}

/** Submitting POSTs the non-empty fields of `content`, as numbers, to the run's `endpoint`. */
function renderDialog(
  run,
  { actionId, endpoint = actionId, label, title = `${label} ${run.name}`, onResponse },
  content,
) {
  const getDialog = () => document.getElementById(actionId);
  function submitForm(event) {
    event.preventDefault();
    const filledFields = [...new FormData(event.target)].filter(([, value]) => value);
    const body = JSON.stringify(Object.fromEntries(filledFields.map(([name, value]) => [name, Number(value)])));
    runAction(run, actionId, async () => {
      const response = await sendRequest(["runs", run.name, endpoint], { method: "POST", body });
      onResponse?.(await response.json());
      event.target.reset();
      getDialog()?.close();
    });
  }
  const cancelButton = h("button", { type: "button", onclick: () => getDialog().close() }, "Cancel");
  const submitButton = h(
    "button.primary",
    { type: "submit", "aria-busy": String(pendingActionIds.has(actionId)) },
    label,
  );
  const form = h(
    "form",
    { onsubmit: submitForm, oninput: clearFailure },
    h("h2", `${title}?`),
    content,
    renderFailure(run, (failedId) => failedId === actionId),
    h("div.controls", cancelButton, submitButton),
  );
  return h("dialog", { id: actionId, key: actionId, "aria-label": title, onclose: clearFailure }, form);
}

function renderStopButton(run) {
  // The null stands for the dialog, so that the following buttons keep their indices and their DOM nodes.
  if (stoppingRunNames.has(run.name)) return [h("button", { type: "button", disabled: true }, "Stopping…"), null];
  function markStopping() {
    stoppingRunNames.add(run.name);
    // The run may stop and be resumed between two polls, in which case its state never changes here.
    setTimeout(() => {
      if (stoppingRunNames.delete(run.name)) redrawPage();
    }, STOPPING_TIMEOUT_MS);
  }
  const explanation = h("p", "All finished work is kept, and you can resume the run later.");
  return renderConfirmation(run, { actionId: "stop", label: "Stop", onResponse: markStopping }, explanation);
}

function renderBudgetField(run, name, usedCount) {
  const limit = run.setup?.config[name];
  const usage = usedCount == null ? "" : `, ${usedCount} used`;
  const hint = (limit ? `Currently ${limit}` : "No limit set") + usage;
  return h("label.field", `Total ${name}`, h("input", { name, type: "number", min: 1, step: 1 }), h("span.note", hint));
}

function renderResumeButton(run) {
  const { summary } = run;
  const fields = summary.comparison
    ? renderBudgetField(run, "seeds")
    : [renderBudgetField(run, "rounds", run.winnerByRound.size), renderBudgetField(run, "trials", summary.trials)];
  const explanation = [
    summary.state === "finished"
      ? "The run has finished. It continues only if it stopped at its budget and you raise that."
      : "The run continues from its finished jobs. Leave the budget empty to keep it.",
    !summary.comparison && " Setting one limit removes the other.",
  ];
  function checkRunResumed({ state }) {
    if (state === "finished") throw new ApiError("This budget is already used up. Enter a larger one.");
  }
  const action = { actionId: "resume", label: "Resume", onResponse: checkRunResumed };
  return renderConfirmation(run, action, h("p", explanation), h("div.fields", fields));
}

function renderLimitField(run, name, label, constraints) {
  const limit = run.summary[name];
  const hint = limit == null ? "No limit set" : `Currently ${limit}`;
  const input = h("input", { name, type: "number", min: 0, step: "any", ...constraints });
  return h("label.field", label, input, h("span.note", hint));
}

function renderSelectButton(run) {
  const action = { actionId: "select", label: "Select", title: "Select a model under other limits" };
  const explanation =
    "No new search runs: the trained models are timed and checked again, and the test split is read again. An empty field keeps its value.";
  const fields = [
    renderLimitField(run, "max_drop", "Allowed drop (points)"),
    renderLimitField(run, "confidence", "Confidence", { max: 1 }),
    renderLimitField(run, "max_latency", "Maximum latency (ms)"),
    renderLimitField(run, "max_params", "Maximum parameters", { min: 1, step: 1 }),
  ];
  return renderConfirmation(run, action, h("p", explanation), h("div.fields", fields));
}

function renderPointDialog(run) {
  const point = run.front.find(({ number }) => number === requestedPointNumber);
  const title = `Deliver point ${requestedPointNumber}`;
  const explanation = [
    point?.stopped_early && "It was stopped early, so it is first trained to the end. ",
    "It is timed and tested, and replaces the delivered model even if its verdict is fail.",
  ];
  return renderDialog(run, { actionId: "select-point", endpoint: "select", label: "Deliver", title }, [
    h("p", explanation),
    point?.objection && h("p.note", `${point.status}.`),
    h("input", { type: "hidden", name: "point", value: requestedPointNumber }),
  ]);
}

/** @param {number} number Of the point of the Pareto front to deliver, once the user confirms. */
export function openPointDialog(number) {
  requestedPointNumber = number;
  redrawPage();
  document.getElementById("select-point").showModal();
}

/** @param {Run} run */
export function renderRunActions(run) {
  const { summary } = run;
  const isStoppable = summary.state === "running" || summary.resumes_automatically;
  if (!isStoppable) stoppingRunNames.delete(run.name);
  return h(
    "div.controls",
    isStoppable ? renderStopButton(run) : renderResumeButton(run),
    run.isSelectable ? [renderSelectButton(run), renderPointDialog(run)] : [null, null, null],
    run.setup && renderRunFileButton(run, "report", "Report", "report.html"),
    summary.model && !summary.comparison && renderRunFileButton(run, "files/best.pt", "Model"),
  );
}
