// The overlay page: several runs' accuracy against cost in one plot, and the scalarized ones' trajectories in another.

import { createRadioGroup } from "../core/controls.js";
import { h } from "../core/dom.js";
import { buildHref, parseRoute } from "../core/route.js";
import { renderCard, renderEmptyState, renderNotice } from "../core/widgets.js";
import { renderTradeoffOverlay } from "../plots/front.js";
import { OVERLAY_METRICS, renderTrajectoryOverlay } from "../plots/overlay.js";
import { renderFeed, subscribeToRun } from "./feeds.js";
import { explainScore } from "./glossary.js";
import { createCostSelector, createXAxisSelector } from "./shared.js";

/** Two runs' scores are comparable only if their keys are equal. */
function getComparabilityKey(run) {
  const { data, config, schedule } = run.setup;
  return JSON.stringify([
    data.fingerprint,
    config.imgsz,
    config.preprocess,
    config.protocol,
    schedule.rungs,
    config.objective,
    config.runtime,
    config.accuracy_weight,
    config.size_weight,
  ]);
}

function renderTradeoffCard(runs) {
  const costFields = [...new Set(runs.flatMap((run) => run.frontCostFields))];
  const sharedCostField = costFields.find((field) => runs.every((run) => run.frontCostFields.includes(field)));
  const { value: costField, control } = createCostSelector("front", costFields, sharedCostField);
  const plottedRuns = runs.filter((run) => run.frontCostFields.includes(costField));
  const omittedNames = runs.filter((run) => !plottedRuns.includes(run)).map((run) => run.name);
  const note = [
    "Each run's Pareto front or round winners on the validation split, relative to its own baseline. The vertical scale is stretched near 0.",
    omittedNames.length > 0 && ` Latency was not measured in ${omittedNames.join(", ")}.`,
  ];
  const plot = renderTradeoffOverlay(plottedRuns, runs, costField);
  return renderCard("Accuracy against cost", { note, controls: control }, plot);
}

/** One entry for each distinct formula, with the runs that use it unless all do. */
function explainScores(runs) {
  const runsByDefinition = Map.groupBy(runs, (run) => explainScore(run).definition);
  return [...runsByDefinition].map(([definition, matchingRuns]) => {
    const names = matchingRuns.map((run) => run.name).join(", ");
    return { term: "Score", definition: runsByDefinition.size > 1 ? `In ${names}: ${definition}` : definition };
  });
}

function renderTrajectoriesCard(runs, allRuns) {
  const metricSelector = createRadioGroup(
    "Metric",
    "y",
    Object.keys(OVERLAY_METRICS),
    (key) => OVERLAY_METRICS[key].label,
  );
  const axisSelector = createXAxisSelector();
  const options = {
    note: "Each run's round winners on the validation split, relative to its own baseline. Finalists are omitted.",
    controls: [metricSelector.control, axisSelector.control],
    glossary: explainScores(runs),
  };
  const plot = renderTrajectoryOverlay(
    runs,
    allRuns,
    OVERLAY_METRICS[metricSelector.value],
    axisSelector.value === "time",
  );
  return renderCard("Trajectories", options, plot);
}

/** The page at `#/overlay?run=A&run=B`. */
export function renderOverlayPage() {
  const names = [...new Set(parseRoute().query.getAll("run"))];
  const feeds = names.map(subscribeToRun);
  const runs = feeds.map((feed) => feed.value).filter((run) => run?.baseline);
  const scalarizedRuns = runs.filter((run) => !run.isMultiObjective && !run.isFineTuning);
  const areComparable = new Set(runs.map(getComparabilityKey)).size <= 1;
  const listQuery = names.map((name) => ["run", name]);

  function renderNoticeIfNotPlotted(run) {
    return !runs.includes(run) && renderNotice("info", `${run.name} has nothing to plot yet.`);
  }

  return [
    h("p.breadcrumbs", h("a", { href: buildHref([], listQuery) }, "Runs")),
    h("div.title-row", h("h1", "Overlay")),
    !names.length && renderEmptyState("No runs are selected.", "Select some in the list of runs."),
    !areComparable &&
      renderNotice(
        "warning",
        "These runs differ in data set, image size, runtime, protocol, training steps or score formula, so compare the shapes of their lines and not the values.",
      ),
    runs.length > 0 && renderTradeoffCard(runs),
    scalarizedRuns.length > 0 && renderTrajectoriesCard(scalarizedRuns, runs),
    feeds.map((feed, index) => renderFeed(feed, names[index], renderNoticeIfNotPlotted)),
  ];
}
