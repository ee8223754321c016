// A trial's outcome in successive halving, and the reason for it.

import { formatInteger, formatScore, formatSentence } from "../core/format.js";

/** The keys are also CSS classes, and the values of the query parameter `outcome`. */
export const OUTCOMES = {
  best: { symbol: "★", label: "Best" },
  finalist: { symbol: "▲", label: "Finalist" },
  front: { symbol: "◆", label: "On the Pareto front" },
  won: { symbol: "◆", label: "Round winner" },
  beaten: { symbol: "●", label: "Outperformed" },
  stopped: { symbol: "○", label: "Stopped early" },
  open: { symbol: "□", label: "Pending" },
  failed: { symbol: "✕", label: "Failed" },
  baseline: { symbol: "■", label: "Baseline" },
};

const DOMINATED = "Not on the Pareto front: another model is at least as accurate and costs no more.";

/**
 * Return the key in OUTCOMES of a trial that ended at this row.
 * @param {Run} run
 * @param {object} row A row of the trials table.
 */
export function getOutcome(run, row) {
  if (!row.round) return "baseline";
  if (row.score == null) return "failed";
  if (row === run.best) return "best";
  if (row.rung > run.lastRung) return "finalist";
  const winner = run.winnerByRound.get(row.round);
  if (run.isMultiObjective && winner && run.findFrontPoint(row)) return "front";
  if (row.rung < run.lastRung) {
    // Until the round has moved past the next rung, this trial's job there may still be running.
    const isNextRungComplete = winner || run.rowsByRound.get(row.round).some((other) => other.rung > row.rung + 1);
    return isNextRungComplete ? "stopped" : "open";
  }
  if (!winner) return "open";
  return winner.trial_id === row.trial_id && !run.isMultiObjective ? "won" : "beaten";
}

/**
 * Unlike `getOutcome`, this also counts the outcomes that a trial passed through: a finalist may have won its round.
 * @param {Run} run
 * @param {object} row The trial's row at its highest rung.
 * @param {string} outcome A key of OUTCOMES.
 */
export function hasOutcome(run, row, outcome) {
  if (outcome === "won") return run.winnerByRound.get(row.round)?.trial_id === row.trial_id;
  if (outcome === "front") return Boolean(run.findFrontPoint(row));
  if (outcome === "finalist") return row.rung > run.lastRung;
  return getOutcome(run, row) === outcome;
}

/**
 * Say why a trial ended at this row.
 * @param {Run} run
 * @param {object} row The trial's row at its highest rung.
 */
export function explainOutcome(run, row) {
  const outcome = getOutcome(run, row);
  if (outcome === "failed") return row.error?.split("\n")[0] ?? "The trial returned no score.";
  if (outcome === "baseline") return "The unchanged model, which trials are compared with.";
  const point = outcome !== "open" && run.findFrontPoint(row);
  if (point) return `Number ${point.number} on the Pareto front. ${formatSentence(point.status)}`;
  if (run.isFineTuning) return "The fine-tuned model.";
  if (run.isMultiObjective) return explainMultiObjectiveOutcome(run, row, outcome);
  if (outcome === "finalist") return explainFinalist(run, row);
  if (outcome === "best") {
    if (run.setup.config.deliver === "last") return "The latest plan within the allowed drop.";
    return "The best score of its rung within the allowed drop. Scores of different rungs are not compared.";
  }
  return explainRank(run, row, outcome);
}

/** The successful rows of the same round and rung, including `row`. */
function getPeerRows(run, row) {
  return run.rowsByRound.get(row.round).filter((other) => other.rung === row.rung && other.score != null);
}

const countPromoted = (run, rows) => rows.filter((row) => run.wasPromoted(row)).length;

function explainMultiObjectiveOutcome(run, row, outcome) {
  if (outcome === "open") return "Its round has not finished yet.";
  const successor = run.isProgressive && run.candidateRows.find((other) => other.parent === row.trial_id);
  if (successor) return `Trial ${successor.trial_id} continued from its weights.`;
  if (outcome !== "stopped") return DOMINATED;
  const peers = getPeerRows(run, row);
  return `${formatInteger(countPromoted(run, peers))} of ${peers.length} trials were promoted from rung ${row.rung}, by their position relative to the Pareto front.`;
}

function explainFinalist(run, row) {
  if (run.deliversFront) return DOMINATED;
  if (run.baseline.map50_95 - row.map50_95 > run.allowedDrop) return "It loses more than the allowed drop.";
  return row.score < run.baseline.score ? "It scores below the baseline." : "Another finalist ranks higher.";
}

function explainRank(run, row, outcome) {
  const peers = getPeerRows(run, row);
  const ranksHigher = (other) => other.score > row.score || (other.score === row.score && other.plan < row.plan);
  const rank = `Ranked ${peers.filter(ranksHigher).length + 1} of ${peers.length} at rung ${row.rung}`;
  if (outcome === "open") return `${rank} so far.`;
  if (outcome === "won") return `${rank}.`;
  if (outcome === "beaten") {
    const scoreGap = run.winnerByRound.get(row.round).score - row.score;
    return `${rank}, with a score ${formatScore(scoreGap)} below the winner's.`;
  }
  return `${rank}, and only the best ${formatInteger(countPromoted(run, peers))} were promoted.`;
}
