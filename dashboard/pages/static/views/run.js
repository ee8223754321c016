// The page of one run: its heading and status, and a tab for each view.

import { h } from "../core/dom.js";
import { buildHref } from "../core/route.js";
import { renderEmptyState } from "../core/widgets.js";
import {
  openPointDialog,
  renderDeploymentButton,
  renderDownloadFailure,
  renderRunActions,
  renderRunFileButton,
} from "./actions.js";
import { renderComparisonView } from "./comparison.js";
import { renderCurvesView } from "./curves.js";
import { renderDetectionsView } from "./detections.js";
import { renderFeed, subscribeToDocument, subscribeToRun } from "./feeds.js";
import { renderLogView } from "./log.js";
import { renderNetworkView } from "./network.js";
import { renderOverviewView } from "./overview.js";
import { buildTrialHref, renderDatasetNotesCard, renderReliabilityCard } from "./shared.js";
import { renderRunHeading, renderRunStatus } from "./status.js";
import { renderTrialView } from "./trial.js";
import { renderTrialsView } from "./trials.js";
import { renderWorkersView } from "./workers.js";

const SEARCH_TABS = ["network", "curves", "trials"]; // a fine-tuning has nothing to show in these

/** Each tab has its URL `segment`, its `label`, and a `render` function. */
function getTabs(run, trialId) {
  const openTrial = (selectedId) => location.assign(buildTrialHref(run, selectedId));
  const commonTabs = [
    { segment: "workers", label: "Workers", render: () => renderWorkersView(run, openTrial) },
    { segment: "log", label: "Log", render: () => renderLogView(run) },
  ];
  if (run.summary.comparison) {
    const renderFileButton = (path, label) => renderRunFileButton(run, path, label);
    return [
      { segment: "", label: "Results", render: () => renderComparisonView(run, renderFileButton) },
      ...commonTabs,
    ];
  }
  function loadSamples(renderSamples) {
    const feed = subscribeToDocument(["runs", run.name, "samples"], run.cursor);
    return renderFeed(feed, "the images", renderSamples);
  }
  const resultTabs = [
    { segment: "", label: "Overview", render: () => renderOverviewView(run, openTrial, openPointDialog) },
    { segment: "network", label: "Network", render: () => renderNetworkView(run, openTrial) },
    { segment: "curves", label: "Curves", render: () => renderCurvesView(run, openTrial) },
    {
      segment: "trials",
      label: "Trials",
      render: () => (trialId ? renderTrialView(run, trialId) : renderTrialsView(run)),
    },
    { segment: "detections", label: "Detections", render: () => renderDetectionsView(run, loadSamples) },
  ];
  if (!run.baseline) {
    for (const tab of resultTabs) tab.render = () => renderBeforeBaseline(run);
  }
  const applicableTabs = resultTabs.filter(({ segment }) => !run.isFineTuning || !SEARCH_TABS.includes(segment));
  return [...applicableTabs, ...commonTabs];
}

function renderBeforeBaseline(run) {
  if (run.teacherRows.length) return [renderCurvesView(run), renderReliabilityCard(run), renderDatasetNotesCard(run)];
  const hint = run.summary.state === "running" ? "This page updates as results arrive." : "The log may say why.";
  return h("div.card", renderEmptyState("No job has finished yet.", hint));
}

function renderRun(run, tabSegment, trialId) {
  const tabs = getTabs(run, trialId);
  const links = tabs.map(({ segment, label }) => {
    const href = buildHref(["runs", run.name, segment].filter(Boolean));
    return h("a", { href, "aria-current": segment === tabSegment && "page" }, label);
  });
  const activeTab = tabs.find((tab) => tab.segment === tabSegment);
  const content = activeTab ? activeTab.render() : renderEmptyState("This run has no such view.");
  return [
    h("div.title-row", renderRunHeading(run), renderRunActions(run)),
    renderDownloadFailure(run),
    renderRunStatus(run, renderDeploymentButton(run)),
    h("nav.tabs", { "aria-label": "Views of this run" }, links),
    h("div", { key: `${tabSegment}/${trialId}` }, content),
  ];
}

/**
 * The page at `#/runs/NAME/TAB/ID`.
 * @param {string} name
 * @param {string} tabSegment Empty for the first tab.
 * @param {string} [trialId] Under the `trials` tab.
 */
export function renderRunPage(name, tabSegment = "", trialId = undefined) {
  return [
    h("p.breadcrumbs", h("a", { href: buildHref([]) }, "Runs")),
    renderFeed(subscribeToRun(name), name, (run) => renderRun(run, tabSegment, trialId)),
  ];
}
