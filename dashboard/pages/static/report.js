// The entry point of report.html: the dashboard's main views on one page, rendered from the JSON embedded in the file.

import { h, mountView } from "./core/dom.js";
import { Run } from "./run/run.js";
import { renderComparisonView } from "./views/comparison.js";
import { renderCurvesView } from "./views/curves.js";
import { renderDetectionsView } from "./views/detections.js";
import { renderNetworkView } from "./views/network.js";
import { renderOverviewView } from "./views/overview.js";
import { renderSettingsCard } from "./views/settings.js";
import { renderRunHeading, renderRunStatus } from "./views/status.js";

const { name, model, detail, samples } = JSON.parse(document.getElementById("run").textContent);
const run = new Run(name, detail);
run.setup.config = { model, ...run.setup.config };

function renderResults() {
  if (run.summary.comparison) return renderComparisonView(run);
  if (!run.baseline) return renderCurvesView(run);
  return [
    renderOverviewView(run),
    !run.isFineTuning && [renderNetworkView(run), renderCurvesView(run)],
    renderDetectionsView(run, (renderSamples) => renderSamples(samples)),
  ];
}

function renderReport() {
  return h(
    "main",
    h("p.breadcrumbs", "ghostgraft report"),
    h("div.title-row", renderRunHeading(run)),
    renderRunStatus(run),
    renderResults(),
    renderSettingsCard(run),
  );
}

mountView(renderReport);
