"""Leaving out the options under which the head could not predict the data's largest boxes."""

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.validation import has_anchor_head
from ghostgraft.search_spaces.plan import LEVELS, REG_MAX, Plan
from ghostgraft.search_spaces.space import Space

_SIZE_MARGIN = 1.25  # parts on the line may appear larger than any in the labels
_MAX_ANCHOR_RATIO = 4  # of a box's side to its anchor's, in classic YOLOv5
# Direct regression has no limit of its own, but a level does not see larger objects whole. It gets that of 16 bins.
_DIRECT_REGRESSION_BINS = 16


def restrict_to_box_size(space: Space, model: DetectionModel, max_box_side: float) -> Space:
    """Return a space in which every plan can predict a box of `max_box_side` pixels, and a quarter more.

    If the unchanged `model` cannot, its coarsest level stays. Levels take precedence over bins, since they save more.

    Args:
        space: The space of `model`.
        model: The baseline model.
        max_box_side: The longest side of a labelled box, in input pixels.
    """
    required_side = min(_SIZE_MARGIN * max_box_side, _compute_max_side(space, model, Plan()))

    def is_large_enough(plan: Plan) -> bool:
        return _compute_max_side(space, model, plan) >= required_side

    level_plans = {name: Plan().with_choice(LEVELS, name) for name in space.levels}
    excluded = {(LEVELS, name) for name, plan in level_plans.items() if not is_large_enough(plan)}
    allowed_plans = [Plan(), *filter(is_large_enough, level_plans.values())]
    for option in map(str, space.reg_max):
        if not all(is_large_enough(plan.with_choice(REG_MAX, option)) for plan in allowed_plans):
            excluded.add((REG_MAX, option))
    return space.restrict_to(set(space.choices) - excluded)


def _compute_max_side(space: Space, model: DetectionModel, plan: Plan) -> float:
    """Return the longest side, in pixels, of a box that the head of `plan` can predict."""
    head = model.model[-1]
    removed_sites = space.get_removed_sites(plan)
    kept_levels = [index for index, name in enumerate(space.heads) if name not in removed_sites] or [-1]
    level = max(kept_levels, key=lambda index: head.stride[index])
    if has_anchor_head(model.yaml):
        return _MAX_ANCHOR_RATIO * float(head.sizes[level].max())
    bin_count = int(plan.pruning.get(REG_MAX, head.reg_max))
    return 2 * float(head.stride[level]) * ((bin_count if bin_count > 1 else _DIRECT_REGRESSION_BINS) - 1)
