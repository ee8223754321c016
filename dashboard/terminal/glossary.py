"""Definitions printed under the output that uses a term. The pages have theirs in static/views/glossary.js."""

import re
from collections.abc import Iterable, Iterator

from ghostgraft.search_spaces.plan import (
    ACTIVATION,
    IMGSZ,
    LEVELS,
    MODEL_SITES,
    REG_MAX,
    Choice,
    Plan,
    is_pruning,
    split_choice,
)

RUNG_DEFINITION = (
    "A rung is one stage of successive halving: the surviving plans are trained further, and the best are promoted."
)
SITE_DEFINITION = "A site is a layer's index, or the name of a part of the head or of a change to the whole model."

_PRUNING_CODE = re.compile(r"([a-z]+)([0-9]+)")
# By kind of code, in print order.
_DEFINITIONS = {
    "w": "width pruning, keeps about {amount}% of the layer's channels",
    "d": "depth pruning, keeps {amount} of the layer's bottlenecks or attention blocks",
    "k": "replaces the stem's kernel with one of {amount}x{amount}",
    "box": "keeps about {amount}% of the channels in that level's box branch",
    "cls": "keeps about {amount}% of the channels in that level's class branch",
    "combined": "an underscore applies both kinds of pruning",
    LEVELS: "detects only at {levels} (Pn is the feature map of stride 2^n)",
    "levels via": "detects only at {levels}, from features that still pass through {deepest_level} "
    "(Pn is the feature map of stride 2^n)",
    IMGSZ: "reduces the long side of the input image to {amount} px",
    ACTIVATION: "replaces the model's default activation function with {amount}",
    REG_MAX: "predicts each side of a box from this many bins, which makes decoding cheaper",
    "ghost": "replaces the layer with its Ghost version, GhostConv or C3Ghost",
    "ghostv2": "replaces its bottlenecks, or a stride-2 convolution, with GhostNetV2 bottlenecks",
    "dcn": "replaces the last 3x3 convolution of each bottleneck with a deformable one",
}


def explain_score(score_formula: str) -> str:
    return f"Score = {score_formula}. Higher is better."


def explain_plans(plans: Iterable[str]) -> list[str]:
    """Return the lines that define a plan and the codes in `plans`. There are none if every plan is the baseline."""
    choices = [choice for plan in plans for choice in Plan.parse(plan)]
    if not choices:
        return []
    return [f"A plan gives one option for each site that it changes. {SITE_DEFINITION}", *explain_codes(choices)]


def explain_codes(choices: Iterable[Choice]) -> list[str]:
    """Return one line for each kind of code in `choices`, with its first occurrence as the example."""
    line_by_kind: dict[str, str] = {}
    for choice in choices:
        for kind, code, values in _parse_codes(choice):
            line_by_kind.setdefault(kind, f"  {code}: {_DEFINITIONS[kind].format_map(values)}")
    return [line_by_kind[kind] for kind in _DEFINITIONS if kind in line_by_kind]


def _parse_codes(choice: Choice) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield each code's kind, its text, and the values for its definition. A custom block has no definition."""
    site, option = choice
    if site == LEVELS:
        levels, _, deepest_level = option.upper().partition("_VIA_")
        values = {"levels": levels.replace("_", ", "), "deepest_level": deepest_level}
        yield "levels via" if deepest_level else LEVELS, f"{site}={option}", values
    elif site in MODEL_SITES:
        yield str(site), f"{site}={option}", {"amount": option}
    elif is_pruning(choice):
        parts = split_choice(choice)
        for _, code in parts:
            match = _PRUNING_CODE.fullmatch(code)
            if match and match[1] in _DEFINITIONS:
                yield match[1], code, {"amount": match[2]}
        if len(parts) > 1:
            yield "combined", option, {}
    elif option in ("ghost", "ghostv2", "dcn"):
        yield option, option, {}
