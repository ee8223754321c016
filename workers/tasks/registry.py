"""The choice of a `Task` for a model."""

from collections.abc import Mapping
from typing import Any

from ghostgraft.search_spaces.anchor_head import AnchorDetect
from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.validation import has_anchor_head
from ghostgraft.workers.recipe import TrainingRecipe
from ghostgraft.workers.tasks.anchor_based import AnchorTask
from ghostgraft.workers.tasks.anchor_free import AnchorFreeTask
from ghostgraft.workers.tasks.base import Task


def get_task(model: DetectionModel) -> Task:
    """Return the task that trains and decodes the head of `model`."""
    head = model.model[-1]
    if isinstance(head, AnchorDetect):
        return AnchorTask(uses_class_scores=head.nc > 1 or head.single_class_score)
    return AnchorFreeTask()


def adapt_recipe(recipe: TrainingRecipe, source_yaml: Mapping[str, Any], yaml: Mapping[str, Any]) -> TrainingRecipe:
    """Return the `recipe` of the model `source_yaml` for the model `yaml`.

    The losses of different kinds of head differ in scale by a factor of 150, so another kind keeps its default gains.
    """
    if has_anchor_head(yaml) == has_anchor_head(source_yaml):
        return recipe
    return recipe.model_copy(update=dict.fromkeys(("box", "cls", "dfl", "obj")))
