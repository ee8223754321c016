// A diagram of a model's layers under one plan.

import { h } from "../core/dom.js";
import { formatCompact, formatCount } from "../core/format.js";
import { isGlobalSite, isLayerSite, parseChoice, splitPlan } from "../core/plan.js";
import { renderCard, renderScrollRegion } from "../core/widgets.js";
import { explainPlanCodes } from "./glossary.js";

/**
 * @param {Run} run
 * @param {string} title
 * @param {string} plan
 * @param {{params: number[], removed: Array}} network The server's description of the model under the plan: each
 *   layer's parameter count, which also depends on its inputs' widths, and the removed sites.
 */
export function renderPlanCard(run, title, plan, network) {
  const { layers, options } = run.setup;
  const optionBySite = new Map(
    splitPlan(plan)
      .map(parseChoice)
      .map(({ site, option }) => [site, option]),
  );
  const searchableSites = options.map(([site]) => String(site));
  const removedSites = network.removed.map(String);
  const maxParams = Math.max(...layers.map((layer) => layer.params), ...network.params);
  const getBarStyle = (params) => `height:${(100 * params) / maxParams}%`;

  function getSiteStatus(site) {
    if (optionBySite.has(site)) return { className: "changed", label: optionBySite.get(site) };
    if (removedSites.includes(site)) return { className: "removed", label: "removed" };
    if (searchableSites.includes(site)) return { className: "kept", label: "kept" };
    return { className: "fixed", label: "" };
  }

  function renderLayer(layer, index) {
    const { className, label } = getSiteStatus(String(index));
    const planParams = network.params[index];
    const differs = className === "changed" || planParams !== layer.params;
    const planSize = differs ? `, and ${formatCompact(planParams)} under this plan` : "";
    const tooltip = `Layer ${index}, ${layer.kind}: ${formatCompact(layer.params)} parameters${planSize}`;
    return h(
      "li",
      { class: className, title: tooltip },
      h(
        "div.layer-bars",
        differs && h("span.baseline-bar", { style: getBarStyle(layer.params) }),
        h("span.plan-bar", { style: getBarStyle(planParams) }),
      ),
      h("strong", index),
      h("span.layer-kind", layer.kind),
      h("span.option", label),
    );
  }

  function renderNamedSite(site) {
    const { className, label } = getSiteStatus(site);
    const name = isGlobalSite(site) ? site : `Head at ${site}`;
    return h("li", { class: className }, h("strong", name), h("span.option", label));
  }

  const countLayers = (sites) => sites.filter(isLayerSite).length;
  const changedCount = countLayers([...optionBySite.keys()]);
  const removedCount = countLayers(removedSites);
  const note = [
    removedCount
      ? `${removedCount} of ${formatCount(layers.length, "layer")} removed with their detection levels, and ${changedCount} of the rest pruned or replaced.`
      : `${changedCount} of ${formatCount(countLayers(searchableSites), "searchable layer")} pruned or replaced.`,
    " A bar is a layer's parameter count, and a dashed outline is the baseline's.",
  ];
  const namedSites = searchableSites.filter((site) => !isLayerSite(site));
  return renderCard(
    title,
    { note, glossary: explainPlanCodes([plan]) },
    renderScrollRegion("Layers", h("ol.layers", layers.map(renderLayer))),
    namedSites.length > 0 && h("ul.sites", { "aria-label": "Other sites" }, namedSites.map(renderNamedSite)),
    plan && h("p.plan", h("span.note", "Plan "), h("code", plan)),
  );
}
