// Inputs whose state is a parameter of the URL's query, and file downloads.

import { h } from "./dom.js";
import { getQueryChoice, getQueryParam, updateQuery } from "./route.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

/**
 * Radio buttons for a query parameter.
 * @param {string} label The accessible name.
 * @param {string} param
 * @param {Array} values
 * @param {function} getLabel Takes a value.
 * @param {*} [fallback] The value if the query has none; by default the first.
 * @returns The selected `value`, and the `control` to render.
 */
export function createRadioGroup(label, param, values, getLabel, fallback) {
  const selected = getQueryChoice(param, values, fallback);
  const buttons = values.map((value) => {
    const onchange = () => updateQuery({ [param]: value });
    const input = h("input", { type: "radio", name: param, ".checked": value === selected, onchange });
    return h("label", input, h("span", getLabel(value)));
  });
  return { value: selected, control: h("div.radio-group", { role: "radiogroup", "aria-label": label }, buttons) };
}

/**
 * A drop-down list for a query parameter.
 * @param {string} label The accessible name.
 * @param {string} param
 * @param {Array<Array>} options Pairs of a value and its label.
 * @param {*} selected The current value.
 * @param {object} otherChanges Further changes to the query when the value changes.
 */
export function renderSelect(label, param, options, selected, otherChanges = {}) {
  const onchange = (event) => updateQuery({ [param]: event.target.value, ...otherChanges });
  const items = options.map(([value, text]) => h("option", { value, ".selected": value === selected }, text));
  return h("select", { "aria-label": label, onchange }, items);
}

/**
 * A text input for the query parameter `q`.
 * @param {string} label The placeholder and accessible name.
 * @param {object} otherChanges Further changes to the query when the text changes.
 */
export function renderSearchBox(label, otherChanges = {}) {
  const oninput = (event) => updateQuery({ q: event.target.value, ...otherChanges });
  return h("input", { type: "search", placeholder: label, "aria-label": label, ".value": getQueryParam("q"), oninput });
}

/** Return a predicate: whether a text contains every word of the search box, ignoring case. */
export function createSearchFilter() {
  const words = getQueryParam("q").toLowerCase().split(/\s+/);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}

/**
 * @param {string} label
 * @param {function} onclick
 * @param {boolean} isBusy Whether the download is in progress.
 */
export function renderDownloadButton(label, onclick, isBusy = false) {
  const props = { type: "button", "aria-label": `Download ${label}`, "aria-busy": String(isBusy), onclick };
  return h("button.download", props, label);
}

/**
 * Make the browser download a blob.
 * @param {string} fileName
 * @param {Blob} blob
 */
export function saveBlob(fileName, blob) {
  const link = document.createElement("a");
  link.download = fileName;
  link.href = URL.createObjectURL(blob);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), OBJECT_URL_LIFETIME_MS);
}
