// What is needed to reproduce a run: its settings, data set and library versions.

import { h } from "../core/dom.js";
import { formatInteger } from "../core/format.js";
import { renderCard, renderPropertyList } from "../core/widgets.js";

const formatSetting = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));

function getSettingEntries(run) {
  const unusedNames = [!run.measuresLatency && !run.summary.deployment && "runtime", run.deliversFront && "deliver"];
  return Object.entries(run.setup.config)
    .filter(([name, value]) => !unusedNames.includes(name) && value != null && value.length !== 0)
    .map(([name, value]) => [name, formatSetting(value)]);
}

function getDatasetEntries(run) {
  const { classes, data } = run.setup;
  const entries = Object.entries(data.images).map(([split, count]) => [`${split} images`, formatInteger(count)]);
  if (run.summary.held_out) entries.push(["val images held out", formatInteger(run.summary.held_out)]);
  entries.push(["classes", formatInteger(classes.length)], ["fingerprint", data.fingerprint.slice(0, 16)]);
  return entries;
}

/** @param {Run} run */
export function renderSettingsCard(run) {
  return renderCard(
    "Settings",
    {},
    renderPropertyList(getSettingEntries(run)),
    h("h3", "Data set"),
    renderPropertyList(getDatasetEntries(run)),
    h("h3", "Libraries"),
    renderPropertyList(Object.entries(run.setup.libraries)),
  );
}
