// The Detections tab: the baseline's and the best model's boxes on test images, and AP and recall by class.

import { h } from "../core/dom.js";
import { formatAccuracy, formatFixed, formatSigned } from "../core/format.js";
import {
  createColumn,
  createNumericColumn,
  renderBar,
  renderCard,
  renderEmptyState,
  renderTable,
} from "../core/widgets.js";
import { getBestClassMetrics } from "../run/class_metrics.js";

const CLASS_CARD_TITLE = "AP and recall by class";
const MAX_CAPTIONS = 12; // in each image, for the most confident boxes

/**
 * @param {Run} run
 * @param {function} loadSamples Calls its argument with the sample images once they load, and returns what to render.
 */
export function renderDetectionsView(run, loadSamples) {
  const { test } = run.summary;
  const note =
    "Evenly spaced among the test images with objects. Solid boxes are detections, with their confidence; dashed boxes are the ground truth.";
  const images = test
    ? loadSamples((samples) => renderSamples(run, samples))
    : renderEmptyState("The images appear when the run finishes.", "The test split is read only after the search.");
  return [
    renderCard("Test images", { note }, images),
    renderClassMetricsCard(getBestClassMetrics(run), "Best", test ? "the test split" : "the validation split"),
  ];
}

function renderSamples(run, samples) {
  if (!samples.length)
    return renderEmptyState("This run has no sample images.", "Runs from ghostgraft 0.1 stored none.");
  const pairs = samples.map((sample, index) => {
    if (!sample.image) return renderEmptyState(`The run's samples/${index}.jpg is missing.`);
    return h(
      "div.image-pair",
      renderAnnotatedImage(run, sample, "Baseline", sample.baseline),
      renderAnnotatedImage(run, sample, "Best", sample.best),
    );
  });
  return h("div.samples", pairs);
}

/** A box is `[left, top, right, bottom, confidence, classIndex]`, in pixels. */
function renderAnnotatedImage(run, { image, width, height, labels }, modelName, detections) {
  const getClassName = (box) => run.setup.classes[box[5]] ?? `class ${box[5]}`;

  function getBoxStyle([left, top, right, bottom]) {
    const horizontal = `left:${(100 * left) / width}%;width:${(100 * (right - left)) / width}%`;
    const vertical = `top:${(100 * top) / height}%;height:${(100 * (bottom - top)) / height}%`;
    return `${horizontal};${vertical}`;
  }

  function renderDetection(box, rank) {
    const [left, top, , , confidence] = box;
    const edgeClasses = [left > 0.6 * width && "near-right", top < 0.1 * height && "near-top"].filter(Boolean);
    const caption = rank < MAX_CAPTIONS && h("span", `${getClassName(box)} ${formatFixed(confidence, 2)}`);
    return h("span.box", { style: getBoxStyle(box), class: edgeClasses.join(" ") }, caption);
  }

  const alt = `A test image, labelled ${[...new Set(labels.map(getClassName))].join(", ")}`;
  return h(
    "figure",
    h(
      "div.annotated-image",
      h("img", { src: image, width, height, alt }),
      labels.map((box) =>
        h("span.box.ground-truth", { style: getBoxStyle(box), title: `Label: ${getClassName(box)}` }),
      ),
      detections.map(renderDetection).reverse(), // so that the most confident is painted last
    ),
    h("figcaption", h("strong", modelName), h("span.note", `${detections.length} detected, ${labels.length} labelled`)),
  );
}

function renderMetricBar(value, className) {
  return value == null ? h("span.note", "no objects") : [renderBar(value, className), formatAccuracy(value)];
}

/**
 * @param {object[]} [classes] The result of `compareClassMetrics`.
 * @param {string} modelName For the column titles.
 * @param {string} splitDescription Such as `the test split`.
 */
export function renderClassMetricsCard(classes, modelName, splitDescription) {
  if (!classes) {
    const emptyState = renderEmptyState(
      "This run has no per-class metrics.",
      "Runs from ghostgraft 0.1 stored only the mean over classes.",
    );
    return renderCard(CLASS_CARD_TITLE, {}, emptyState);
  }
  const hasBaseline = classes.some((row) => row.ap.baseline != null);
  const hasRecall = classes.some((row) => row.recall.value != null);
  const createMetricColumns = (field, label) => [
    hasBaseline && createColumn(`Baseline ${label}`, (row) => renderMetricBar(row[field].baseline, "muted")),
    createColumn(`${modelName} ${label}`, (row) => renderMetricBar(row[field].value)),
    hasBaseline &&
      createNumericColumn("Change (points)", (row) =>
        formatSigned(row[field].difference && 100 * row[field].difference),
      ),
  ];
  const columns = [createColumn("Class", (row) => row.name, "name"), ...createMetricColumns("ap", "AP")];
  if (hasRecall) columns.push(...createMetricColumns("recall", "recall"));
  const rows = classes.toSorted((left, right) => (left.ap.difference ?? 1) - (right.ap.difference ?? 1));
  const note = [
    `AP50-95${hasRecall ? " and recall" : ""} on ${splitDescription}`,
    hasBaseline ? ", the largest drop in AP first." : ".",
    !hasRecall && " Runs from ghostgraft 0.2 stored no recall by class.",
  ];
  return renderCard(
    CLASS_CARD_TITLE,
    { note },
    h("div.limited-height.class-table", renderTable(CLASS_CARD_TITLE, columns, rows)),
  );
}
