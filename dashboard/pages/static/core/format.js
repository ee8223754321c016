// Number, time and text formatting. A point is 0.01 of mAP.

export const MISSING = "–";

const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT_FORMAT = new Intl.NumberFormat("en", {
  notation: "compact",
  minimumSignificantDigits: 3,
  maximumSignificantDigits: 3,
});
const COST_LABELS = { speedup: "Speed-up", params: "Parameters", gflops: "GFLOPs" };

/** @param {?number} value Formatted as `12,500`. */
export const formatInteger = (value) => (value == null ? MISSING : INTEGER_FORMAT.format(value));

/** @param {?number} value Formatted as `2.59M`. */
export const formatCompact = (value) => (value == null ? MISSING : COMPACT_FORMAT.format(value));

/**
 * @param {?number} value
 * @param {number} digits The number of decimals.
 */
export const formatFixed = (value, digits) => (value == null ? MISSING : value.toFixed(digits));

/** @param {?number} value An mAP, AP or recall, from 0 to 1. */
export const formatAccuracy = (value) => formatFixed(value, 3);

/** @param {?number} score A trial's scalarized score. */
export const formatScore = (score) => formatFixed(score, 4);

/** @param {?number} ratio The baseline's latency divided by a model's. */
export const formatSpeedup = (ratio) => (ratio == null ? MISSING : `${ratio.toFixed(2)}×`);

/** @param {?number} milliseconds A latency. */
export function formatLatency(milliseconds) {
  if (milliseconds == null) return MISSING;
  return `${milliseconds.toFixed(milliseconds < 10 ? 2 : 1)} ms`;
}

/** @param {number} fraction 1 is 100%. */
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

/**
 * @param {number} count
 * @param {string} noun In the singular. Its plural must end in a plain `s`.
 */
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {string} text Capitalized, and given a full stop unless it has end punctuation. */
export function formatSentence(text) {
  const fullStop = /[.!?]$/.test(text) ? "" : ".";
  return text[0].toUpperCase() + text.slice(1) + fullStop;
}

/**
 * @param {?number} value Formatted with its sign, unless it rounds to zero.
 * @param {number} digits The number of decimals.
 */
export function formatSigned(value, digits = 1) {
  if (value == null) return MISSING;
  const magnitude = Math.abs(value).toFixed(digits);
  if (!Number(magnitude)) return magnitude;
  return (value < 0 ? "−" : "+") + magnitude;
}

/** @param {number} difference A difference in mAP or AP: -0.004 gives `−0.4 points`. */
export const formatPoints = (difference) => `${formatSigned(100 * difference)} points`;

/**
 * @param {number} value
 * @param {number} reference The value that counts as 100%.
 */
export const formatRelativeChange = (value, reference) => `${formatSigned(100 * (value / reference - 1))}%`;

/** @param {number} seconds The duration that the unit must suit. */
export function selectTimeUnit(seconds) {
  if (seconds < 100) return { symbol: "s", seconds: 1 };
  if (seconds < 6000) return { symbol: "min", seconds: 60 };
  return { symbol: "h", seconds: 3600 };
}

/** @param {number} seconds Formatted in seconds, minutes or hours. */
export function formatDuration(seconds) {
  const unit = selectTimeUnit(seconds);
  const digits = unit.symbol === "h" || seconds < 10 ? 1 : 0;
  return `${(seconds / unit.seconds).toFixed(digits)} ${unit.symbol}`;
}

/** @param {number} unixSeconds Formatted in the browser's locale and time zone. */
export function formatTimestamp(unixSeconds) {
  const options = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  return new Date(1000 * unixSeconds).toLocaleString([], options);
}

/** @param {string} costField `speedup`, `params` or `gflops`. */
export const getCostLabel = (costField) => COST_LABELS[costField] ?? costField;

/**
 * @param {object} row A row of the trials table. Its speed-up is an estimate, unless it is the baseline (round 0).
 * @param {string} costField `speedup`, `params` or `gflops`.
 */
export function formatTrialCost(row, costField) {
  if (costField !== "speedup") return formatCompact(row[costField]);
  return (row.round ? "≈" : "") + formatSpeedup(row.speedup);
}

function formatCsvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const withoutFormula = value.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'");
  return `"${withoutFormula.replaceAll('"', '""')}"`;
}

/** @param {Array<Array>} rows Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe. */
export const formatCsv = (rows) => rows.map((row) => `${row.map(formatCsvCell).join(",")}\r\n`).join("");
