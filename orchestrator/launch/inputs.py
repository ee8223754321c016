"""Decides how the user's model becomes the teacher, and maps the data set's classes to the model's."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schema import RECIPE_SETTINGS, RunConfig
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.manifest import TeacherOrigin
from ghostgraft.search_spaces.model.loader import LoadedModel
from ghostgraft.workers.data import Dataset
from ghostgraft.workers.recipe import TrainingRecipe, read_recipe

ClassMapping = dict[str, int | None]  # each data class's index in the model; None drops its boxes

_MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class ResolvedTeacher:
    origin: TeacherOrigin
    loaded_model: LoadedModel
    recipe: TrainingRecipe
    class_mapping: ClassMapping


def resolve_teacher(
    dataset: Dataset, loaded_model: LoadedModel, config: RunConfig, watcher: Watcher, *, always_trains: bool = False
) -> ResolvedTeacher:
    """Decide whether `loaded_model` is used untouched, fine-tuned or trained from random weights.

    Args:
        dataset: The user's data, with its own classes.
        loaded_model: The model that `config.model` names.
        config: Supplies `fine_tune`, the seed, and the settings that override the checkpoint's recipe.
        watcher: Is told of each decision that the user might not expect.
        always_trains: Whether the model is trained in any case, so that any difference in classes gets a new head.

    Raises:
        InputError: The classes overlap only in part, or an untouched model would be scored on its training images.
    """
    torch.manual_seed(config.seed)  # for new heads, and the new blocks of a comparison
    recipe = read_recipe(loaded_model.train_args, config.model_dump(include=set(RECIPE_SETTINGS)))
    if loaded_model.has_weights and not config.fine_tune:
        mapping = _map_classes(dataset, loaded_model.spec.classes, recipe, always_trains=always_trains)
        if mapping:
            return _use_untouched(dataset, loaded_model, recipe, mapping, watcher)
        watcher.say("The model's classes are not those of the data, so it is fine-tuned first.")
    return ResolvedTeacher(
        origin="fine-tuned" if loaded_model.has_weights else "trained",
        loaded_model=loaded_model.with_classes(dataset.classes),
        recipe=recipe.model_copy(update={"single_cls": False, "classes": None}),
        class_mapping={name: index for index, name in enumerate(dataset.classes)},
    )


def match_class_names(data_classes: Sequence[str], model_classes: Sequence[str]) -> ClassMapping:
    """Match names exactly or else without regard to case and separators. Each model class is matched at most once."""
    exact = {name: index for index, name in enumerate(model_classes)}
    similar = {_normalize_name(name): index for name, index in exact.items() if name not in data_classes}
    return {name: exact[name] if name in exact else similar.pop(_normalize_name(name), None) for name in data_classes}


def _map_classes(
    dataset: Dataset, model_classes: Sequence[str], recipe: TrainingRecipe, *, always_trains: bool
) -> ClassMapping | None:
    """Return the mapping under which the model is used untouched, or None if it must be fine-tuned."""
    name_mapping = match_class_names(dataset.classes, model_classes)
    used_indices = {index for sample in dataset.samples for index in sample.classes.tolist()}
    labelled_names = [name for index, name in enumerate(dataset.classes) if index in used_indices]
    data_only_names = [name for name in labelled_names if name_mapping[name] is None]

    def is_selected(index: int | None) -> bool:
        return index is not None and (not recipe.classes or index in recipe.classes)

    # Recent releases rename the one class `item`, and a user may have merged the data's classes. Names then differ.
    has_one_name = len(model_classes) == 1 or len(labelled_names) == 1
    if recipe.single_cls and (has_one_name or not data_only_names):
        # Without matching names, `classes` can only refer to the data's own numbering.
        indices = {name: index for index, name in enumerate(dataset.classes)} if data_only_names else name_mapping
        return {name: 0 if is_selected(index) else None for name, index in indices.items()}
    model_only_names = [name for index, name in enumerate(model_classes) if index not in name_mapping.values()]
    if always_trains and (data_only_names or model_only_names):
        return None
    if not data_only_names:
        return {name: index if is_selected(index) else None for name, index in name_mapping.items()}
    if len(data_only_names) < len(labelled_names):
        only_in_model = f" Only in the model: {_format_names(model_only_names)}." if model_only_names else ""
        raise InputError(
            "The data and the model share only some classes. "
            f"Only in the data: {_format_names(data_only_names)}.{only_in_model} "
            "To use the model untouched, give the data's classes the model's names. "
            "To train it on the data's classes first, add --fine-tune."
        )
    has_unnamed_classes = _has_only_numbers(dataset.classes) or _has_only_numbers(model_classes)
    if has_unnamed_classes and len(dataset.classes) == len(model_classes):
        raise InputError(
            f"The data's classes ({_format_names(dataset.classes)}) and the model's ({_format_names(model_classes)}) "
            "may be the same, since one side has numbers and no names. To use the model untouched, give the data's "
            "classes the model's names. To train it on the data's classes first, add --fine-tune."
        )
    return None


def _use_untouched(
    dataset: Dataset, loaded_model: LoadedModel, recipe: TrainingRecipe, mapping: ClassMapping, watcher: Watcher
) -> ResolvedTeacher:
    if not dataset.has_held_out_split:
        raise InputError(
            "The data has no validation or test images apart from its training images, so the model would be scored "
            "on images that it may have been trained on. Give labelled images that it has not seen as a validation "
            "split: in images/val and labels/val, in a `val` directory, or under `val:` in data.yaml."
        )
    names = loaded_model.spec.classes
    for split, samples in dataset.splits.items():
        present_indices = {index for sample in samples for index in sample.classes.tolist()}
        if all(mapping[dataset.classes[index]] is None for index in present_indices):
            raise InputError(
                f"The model was trained with classes={list(recipe.classes or ())}, and the {split} split has no box "
                "of those classes. To train it on the data's classes first, add --fine-tune."
            )
    if recipe.classes:
        selected = _format_names([name for name, index in mapping.items() if index is not None])
        watcher.say(f"The model was trained with classes={list(recipe.classes)}, so only these count: {selected}.")
    if recipe.single_cls:
        watcher.say(f"The model was trained with single_cls=True, so every box counts as one class, {names[0]!r}.")
        return ResolvedTeacher("given", loaded_model, recipe, mapping)
    trained_indices = [index for index in range(len(names)) if not recipe.classes or index in recipe.classes]
    unlabelled = tuple(index for index in trained_indices if index not in mapping.values())
    if unlabelled:
        unlabelled_names = _format_names([names[index] for index in unlabelled])
        watcher.say(f"The data lacks these classes of the model, so their accuracy is not checked: {unlabelled_names}.")
    return ResolvedTeacher("given", loaded_model, recipe.model_copy(update={"unlabelled_classes": unlabelled}), mapping)


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").replace("-", " ").split())


def _has_only_numbers(names: Sequence[str]) -> bool:
    """Whether all are placeholders, such as `0` or `class0`."""
    return all(_normalize_name(name).removeprefix("class").strip().isdecimal() for name in names)


def _format_names(names: Sequence[str]) -> str:
    text = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
