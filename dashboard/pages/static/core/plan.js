// Parsing and formatting of plans. A plan such as `7=ghost,9=w50,levels=p3` is a list of `site=option` choices.

const PRUNING_KINDS = ["w", "d", "k", "box", "cls"];
const GLOBAL_SITES = ["levels", "imgsz", "activation", "reg_max"];
const LOCAL_SITE = String.raw`p?\d+\b`;
const LOCAL_PHRASE = new RegExp(String.raw`(\w+) at (${LOCAL_SITE}(?:, *${LOCAL_SITE})*)`, "g");
const GLOBAL_PHRASE = new RegExp(String.raw`\b(${GLOBAL_SITES.join("|")}) (\w+)`, "g");

/** @param {?string} plan Split into its `site=option` choices. The baseline's plan is empty. */
export const splitPlan = (plan) => (plan ? plan.split(",") : []);

/** @param {string} choice `site=option`. */
export function parseChoice(choice) {
  const [site, option] = choice.split("=");
  return { site, option };
}

/** @param {string} site A layer index, a detection level such as `p3`, or a global site such as `levels`. */
export const isLayerSite = (site) => /^\d/.test(site);

/** @param {string} site Global sites apply to the whole model, and their choices make up a base plan. */
export const isGlobalSite = (site) => GLOBAL_SITES.includes(site);

/** @param {?string} plan Formatted by option: `ghost at 7, 23; levels p3`. */
export function formatPlan(plan) {
  const choicesByOption = Map.groupBy(splitPlan(plan).map(parseChoice), (choice) => choice.option);
  const phrases = [...choicesByOption].map(([option, choices]) => {
    const sites = choices.map((choice) => choice.site).join(", ");
    return isGlobalSite(sites) ? `${sites} ${option}` : `${option} at ${sites}`;
  });
  return phrases.join("; ") || "baseline";
}

/** @param {string} text Its phrases from `formatPlan` are rewritten as choices: `ghost at 7, 23` gives `7=ghost 23=ghost`. */
export function convertPhrasesToChoices(text) {
  const expandSites = (_, option, sites) => sites.replace(/(\w+),? */g, `$1=${option} `);
  return text.replace(LOCAL_PHRASE, expandSites).replace(GLOBAL_PHRASE, "$1=$2");
}

function getOptionSortKey(option) {
  const [, kind, amount] = /^(w|d|k|box|cls)(\d+)/.exec(option) ?? [];
  return { kindIndex: PRUNING_KINDS.indexOf(kind), amountKept: Number(amount ?? 0) };
}

/**
 * Order options: replacement blocks by name, then each kind of pruning from the mildest to the strongest.
 * @param {string} left
 * @param {string} right
 */
export function compareOptions(left, right) {
  const leftKey = getOptionSortKey(left);
  const rightKey = getOptionSortKey(right);
  return (
    leftKey.kindIndex - rightKey.kindIndex || rightKey.amountKept - leftKey.amountKept || left.localeCompare(right)
  );
}
