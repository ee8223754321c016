// Per-class AP and recall of a model, paired with the baseline's.

/**
 * `compareClassMetrics` for the best model, on the test split once that has been evaluated.
 * @param {Run} run
 */
export function getBestClassMetrics(run) {
  const { baseline, best } = run.classMetricsBySplit[run.summary.test ? "test" : "validation"];
  return compareClassMetrics(run, baseline, best);
}

/**
 * @param {Run} run
 * @param {?object} baselineMetrics `class_ap` and `class_recall`, or null for no comparison.
 * @param {object} modelMetrics The same fields of the model.
 * @returns For each class its `name`, and `ap` and `recall` as `{ baseline, value, difference }`. Undefined if the run
 *   stored no per-class metrics.
 */
export function compareClassMetrics(run, baselineMetrics, modelMetrics) {
  function compareField(field, classIndex) {
    const baseline = baselineMetrics?.[field]?.[classIndex];
    const value = modelMetrics[field]?.[classIndex];
    return { baseline, value, difference: value == null || baseline == null ? null : value - baseline };
  }
  return modelMetrics.class_ap?.map((_, classIndex) => ({
    name: run.setup.classes[classIndex] ?? `class ${classIndex}`,
    ap: compareField("class_ap", classIndex),
    recall: compareField("class_recall", classIndex),
  }));
}
