// Components about runs and trials that several views use.

import { createRadioGroup, renderSelect } from "../core/controls.js";
import { h } from "../core/dom.js";
import { getCostLabel } from "../core/format.js";
import { buildHref } from "../core/route.js";
import { renderBadge, renderCard, renderEmptyState, renderSeverityIcon } from "../core/widgets.js";
import { getDatasetNotes, getReliabilityChecks } from "../run/checks.js";
import { getOutcome, OUTCOMES } from "../run/outcomes.js";

/**
 * @param {Run} run
 * @param {string} trialId
 */
export const buildTrialHref = (run, trialId) => buildHref(["runs", run.name, "trials", trialId]);

/**
 * @param {Run} run
 * @param {object} row A row of the trials table.
 * @param {*} text By default the trial's id.
 */
export function renderTrialLink(run, row, text = h("code", row.trial_id)) {
  return h("a", { href: buildTrialHref(run, row.trial_id) }, text);
}

/**
 * @param {Run} run
 * @param {object} row A trial's row at its highest rung.
 */
export function renderOutcomeBadge(run, row) {
  const outcome = getOutcome(run, row);
  return renderBadge(outcome, OUTCOMES[outcome]);
}

/** The content of a card that has no trials to show. */
export const renderNoTrials = () => renderEmptyState("No trial has been evaluated yet.");

/**
 * See `createRadioGroup`.
 * @param {string} param The query parameter.
 * @param {string[]} costFields Some of `speedup`, `params` and `gflops`.
 * @param {string} [fallback]
 */
export const createCostSelector = (param, costFields, fallback) =>
  createRadioGroup("Cost", param, costFields, getCostLabel, fallback);

/**
 * See `createRadioGroup`.
 * @param {Run} run
 * @param {string} param The query parameter.
 * @param {number} fallback
 */
export function createRungSelector(run, param, fallback) {
  return createRadioGroup("Rung", param, run.rungs, (rung) => run.getRungLabel(rung), fallback);
}

/** See `createRadioGroup`. The value is `round` or `time`. */
export const createXAxisSelector = () =>
  createRadioGroup("Horizontal axis", "x", ["round", "time"], (axis) => `By ${axis}`);

/**
 * @param {string} param The query parameter.
 * @param {number[]} rounds
 * @param {number} selectedRound
 */
export function renderRoundSelect(param, rounds, selectedRound) {
  const options = rounds.map((round) => [round, `Round ${round}`]);
  return renderSelect("Round", param, options, selectedRound);
}

function renderCheckList(title, checks) {
  const items = checks.map(({ severity, message }) => h("li", renderSeverityIcon(severity), h("span", message)));
  return items.length > 0 && renderCard(title, {}, h("ul.checks", items));
}

/** @param {Run} run */
export const renderReliabilityCard = (run) => renderCheckList("Reliability checks", getReliabilityChecks(run));

/** @param {Run} run */
export const renderDatasetNotesCard = (run) => renderCheckList("Notes on the data set", getDatasetNotes(run));
