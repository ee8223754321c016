// Components for display that every view shares.

import { h } from "./dom.js";

const SEVERITY_SYMBOLS = { success: "✓", warning: "!", error: "✕", info: "i" };

/**
 * @param {string} title
 * @param {object} options A `note` under the title, `controls` beside it, and `glossary` entries under the content.
 * @param {...*} content
 */
export function renderCard(title, { note, controls, glossary }, ...content) {
  const header = h(
    "header",
    h("div", h("h2", title), note && h("p.note", note)),
    controls && h("div.controls", controls),
  );
  return h("section.card", { key: title }, header, content, glossary && renderGlossary(glossary));
}

function renderGlossary(nestedEntries) {
  const entries = nestedEntries.flat().filter(Boolean);
  const items = entries.map(({ term, definition }) => h("div", h("dt", term), h("dd", definition)));
  return items.length > 0 && h("dl.glossary", items);
}

/**
 * @param {string} title What is missing.
 * @param {...*} details Why, or what to do about it.
 */
export const renderEmptyState = (title, ...details) =>
  h("div.empty", h("strong", title), details.length > 0 && h("p", details));

/** @param {"success"|"info"|"warning"|"error"} severity */
export const renderSeverityIcon = (severity) =>
  h("span.severity-icon", { class: severity, role: "img", "aria-label": severity }, SEVERITY_SYMBOLS[severity]);

/**
 * @param {"info"|"warning"|"error"} severity
 * @param {...*} content
 */
export function renderNotice(severity, ...content) {
  const role = severity === "info" ? "status" : "alert";
  return h("div.notice", { class: severity, role }, renderSeverityIcon(severity), h("div", content));
}

/**
 * @param {string} className Selects the colour.
 * @param {{symbol: string, label: string}} content
 */
export const renderBadge = (className, { symbol, label }) =>
  h("span.badge", { class: className }, h("span", { "aria-hidden": "true" }, symbol), label);

/**
 * A scrollable region that the keyboard can focus.
 * @param {string} label Its accessible name.
 * @param {*} content
 */
export const renderScrollRegion = (label, content) =>
  h("div.scroll-region", { role: "region", "aria-label": label, tabindex: 0 }, content);

/**
 * @param {string} label The accessible name.
 * @param {Array} columns From `createColumn`, with an optional `sortDirection`. Falsy entries are skipped.
 * @param {Array} rows
 * @param {function} [getRowKey] Gives a row's identity across redraws.
 */
export function renderTable(label, columns, rows, getRowKey) {
  const visibleColumns = columns.filter(Boolean);
  const headerCells = visibleColumns.map((column) =>
    h("th", { scope: "col", class: column.className, "aria-sort": column.sortDirection }, column.title),
  );
  const bodyRows = rows.map((row) => {
    const cells = visibleColumns.map((column) => h("td", { class: column.className }, column.renderCell(row)));
    return h("tr", { key: getRowKey?.(row) }, cells);
  });
  return renderScrollRegion(label, h("table", h("thead", h("tr", headerCells)), h("tbody", bodyRows)));
}

/**
 * @param {*} title The header's content.
 * @param {function} renderCell Takes a row.
 * @param {string} [className] Of the header and of every cell.
 */
export const createColumn = (title, renderCell, className) => ({ title, renderCell, className });

/**
 * A right-aligned column.
 * @param {*} title The header's content.
 * @param {function} renderCell Takes a row.
 */
export const createNumericColumn = (title, renderCell) => createColumn(title, renderCell, "numeric");

/** @param {Array<Array>} entries Pairs of a name and a value. */
export function renderPropertyList(entries) {
  const items = entries.map(([name, value]) => h("div", h("dt", name), h("dd", value)));
  return h("dl.properties", items);
}

/**
 * One statistic in a `dl.tiles`.
 * @param {string} label
 * @param {string} value
 * @param {*} note Shown under the value.
 */
export const renderTile = (label, value, note) =>
  h("div.tile", h("dt", label), h("dd.value", value), h("dd.note", note));

/**
 * @param {number} fraction The filled part, from 0 to 1.
 * @param {string} [className]
 */
export const renderBar = (fraction, className) =>
  h("span.bar", { class: className }, h("span", { style: `width:${100 * fraction}%` }));

/**
 * @param {string} label The accessible name.
 * @param {*} text
 */
export const renderPreformatted = (label, text) => h("pre", { role: "region", "aria-label": label, tabindex: 0 }, text);
