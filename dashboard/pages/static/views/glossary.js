// Definitions shown under the cards that use a term. An entry is `{ term, definition }`, for `renderCard`'s `glossary`.

import { h } from "../core/dom.js";
import { parseChoice, splitPlan } from "../core/plan.js";
import { formatAllowedDrop } from "../run/headline.js";

const BLOCK_DEFINITIONS = new Map([
  [
    "ghost",
    "Replaces the layer with its Ghost version (GhostConv or C3Ghost), which computes half of the channels with cheap depthwise convolutions.",
  ],
  [
    "ghostv2",
    "Replaces the layer's bottlenecks, or a stride-2 convolution, with GhostNetV2 bottlenecks: Ghost modules gated by DFC attention.",
  ],
  ["dcn", "Replaces the last 3×3 convolution of each bottleneck with a deformable one, which adds parameters."],
]);

/** By global site, except `levels`. Each function takes the option. */
const GLOBAL_DEFINITIONS = new Map([
  ["imgsz", (size) => `Reduces the long side of the input image to ${size} px.`],
  ["activation", (name) => `Replaces the model's default activation function with ${name}.`],
  [
    "reg_max",
    (binCount) =>
      binCount === "1"
        ? "Regresses each side of a box directly, without a distribution, which makes decoding cheaper."
        : `Predicts each side of a box as a distribution over ${binCount} bins, which makes decoding cheaper.`,
  ],
]);

/** By the prefix of a pruning code. Each function takes the code's number. */
const PRUNING_DEFINITIONS = new Map([
  ["w", (percent) => `Width pruning: keeps about ${percent}% of the layer's channels.`],
  ["d", (count) => `Depth pruning: keeps ${count} of the layer's bottlenecks or attention blocks.`],
  ["k", (size) => `Replaces the stem's kernel with one of ${size}×${size}.`],
  ["box", (percent) => `Keeps about ${percent}% of the channels in that level's box branch of the detection head.`],
  ["cls", (percent) => `Keeps about ${percent}% of the channels in that level's class branch of the detection head.`],
]);

const KIND_ORDER = [
  ...PRUNING_DEFINITIONS.keys(),
  "levels",
  "levels via",
  ...GLOBAL_DEFINITIONS.keys(),
  ...BLOCK_DEFINITIONS.keys(),
];

/** @param {Run} run */
export function explainRung(run) {
  if (run.isProgressive) {
    return {
      term: "Rung",
      definition: `One stage of a trial's distillation from the teacher, the unchanged model. Rung 0 is its round, which may start from an earlier student's weights: ${run.formatTraining(0)}, or more for a smaller student. Finalists get one more, longer rung.`,
    };
  }
  const rungs = run.setup.schedule.finish ? [...run.rungs, run.lastRung + 1] : run.rungs;
  const totals = rungs.map((rung) => `${run.getRungLabel(rung).toLowerCase()}, ${run.formatTraining(rung)}`);
  return {
    term: "Rung",
    definition: [
      "One stage of successive halving: every surviving plan is trained for that rung's steps, and the best are promoted. ",
      run.inheritsWeights && "Training is distillation from the teacher, the unchanged model. ",
      `Totals in this run: ${totals.join("; ")}.`,
    ],
  };
}

/**
 * Return null for a multi-objective search, whose views show no score.
 * @param {Run} run
 */
export function explainScore(run) {
  if (run.isMultiObjective) return null;
  const formula = run.summary.score_formula.replaceAll(" * ", " × ").replaceAll(" - ", " − ");
  return {
    term: "Score",
    definition: `${formula}. Higher is better. The weights are this run's accuracy_weight and size_weight.`,
  };
}

/**
 * Return null if `--max-drop` is too large to reject any model.
 * @param {Run} run
 */
export function explainAllowedDrop(run) {
  if (!run.hasEffectiveDropLimit) return null;
  return {
    term: "Allowed drop",
    definition: `The shaded band: a model may lose ${formatAllowedDrop(run.summary)} of mAP50-95 against the baseline (max_drop). A point is 0.01 of mAP.`,
  };
}

function defineLevels(option) {
  const [levels, deepestLevel] = option.toUpperCase().split("_VIA_");
  const route = deepestLevel ? `, from features that still pass through ${deepestLevel}` : "";
  return `Detects only at ${levels.replaceAll("_", ", ")}${route}, and removes the layers that only other levels need. Pn is the feature map of stride 2ⁿ.`;
}

/** A choice has one `{ kind, code, definition }` for each of its parts, as in `w50_d1`. A custom block has none. */
function defineChoice({ site, option }) {
  if (site === "levels") {
    const kind = option.includes("_via_") ? "levels via" : "levels";
    return [{ kind, code: `levels=${option}`, definition: defineLevels(option) }];
  }
  if (GLOBAL_DEFINITIONS.has(site)) {
    return [{ kind: site, code: `${site}=${option}`, definition: GLOBAL_DEFINITIONS.get(site)(option) }];
  }
  if (BLOCK_DEFINITIONS.has(option)) return [{ kind: option, code: option, definition: BLOCK_DEFINITIONS.get(option) }];
  return option.split("_").flatMap((code) => {
    const [, kind, amount] = /^(\D+)(\d+)$/.exec(code) ?? [];
    return PRUNING_DEFINITIONS.has(kind) ? { kind, code, definition: PRUNING_DEFINITIONS.get(kind)(amount) } : [];
  });
}

/**
 * Define a plan, and each kind of code that these plans use, with its first occurrence as the example.
 * @param {string[]} plans The plans, or single `site=option` choices, that a card shows.
 */
export function explainPlanCodes(plans) {
  const choices = plans.flatMap(splitPlan).map(parseChoice);
  if (!choices.length) return [];
  const definitionsByKind = Map.groupBy(choices.flatMap(defineChoice), ({ kind }) => kind);
  const codeEntries = KIND_ORDER.filter((kind) => definitionsByKind.has(kind)).map((kind) => {
    const [{ code, definition }] = definitionsByKind.get(kind);
    return { term: h("code", code), definition };
  });
  const planEntry = {
    term: "Plan",
    definition:
      "The changes to the baseline, as one option for each site. A site is a layer's index, a level of the detection head such as p3, or the whole model.",
  };
  return [planEntry, ...codeEntries];
}
