// The text filter of the table of trials.

import { convertPhrasesToChoices, formatPlan, parseChoice, splitPlan } from "../core/plan.js";

/** A word with a site matches that site only. Its option may be one part of `w50_d1`, or an incomplete name. */
function createChoiceFilter(run, word) {
  const { site, option } = parseChoice(word);
  const isComplete = run.choices.includes(word);
  function matchesOption(candidate) {
    if (!isComplete) return candidate.startsWith(option);
    return candidate === option || (site !== "levels" && candidate.split("_").includes(option));
  }
  return (choices) => choices.some((choice) => choice.site === site && matchesOption(choice.option));
}

/**
 * Return a predicate: whether a trial's row matches every word of `query`, or its error contains the whole query.
 * @param {Run} run
 * @param {string} query Choices may be written as in a plan (`23=ghost`) or as in the table (`ghost at 23`).
 */
export function createTrialFilter(run, query) {
  const normalizedQuery = query.trim().toLowerCase();
  const words = convertPhrasesToChoices(normalizedQuery).split(/[\s,;]+/);
  const choiceFilters = words.filter((word) => word.includes("=")).map((word) => createChoiceFilter(run, word));
  const plainWords = words.filter((word) => !word.includes("="));
  return (row) => {
    const error = row.error?.toLowerCase() ?? "";
    const text = `${row.trial_id} ${formatPlan(row.plan)} ${error}`;
    const choices = splitPlan(row.plan).map(parseChoice);
    const matchesChoices = choiceFilters.every((matchesChoice) => matchesChoice(choices));
    return error.includes(normalizedQuery) || (matchesChoices && plainWords.every((word) => text.includes(word)));
  };
}
