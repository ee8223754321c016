from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_YAML, save_checkpoint
from simulation import RecordingWatcher

from ghostgraft import InputError
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.launch.inputs import match_class_names, resolve_teacher
from ghostgraft.orchestrator.launch.preparation import NewRunInputs
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.data import Dataset, Sample
from ghostgraft.workers.recipe import DEFAULT_RECIPE, TrainingRecipe, read_recipe

ARROW_CLASSES = ("left", "right", "dot")


def make_dataset(classes, without_boxes=()):
    indices = np.array([index for index, name in enumerate(classes) if name not in without_boxes])
    boxes = np.tile(np.float32([0.1, 0.1, 0.5, 0.5]), (len(indices), 1))
    split = (Sample(Path("image.jpg"), 64, 64, boxes, indices),)
    return Dataset(tuple(classes), split, split, split, (), "")


@pytest.fixture
def resolve_checkpoint(tmp_path):
    def save_and_resolve(model_classes, dataset, train_args=(), watcher=None, always_trains=False, **settings):
        model = load_model(str(TINY_YAML)).with_classes(tuple(model_classes)).model
        path = save_checkpoint(model, tmp_path / "best.pt", imgsz=64, epochs=7, **dict(train_args))
        config = load_config({"data": "data", "model": path, "out": "run", **settings})
        dataset = dataset if isinstance(dataset, Dataset) else make_dataset(dataset)
        return resolve_teacher(
            dataset, load_model(str(path)), config, watcher or RecordingWatcher(), always_trains=always_trains
        )

    return save_and_resolve


@pytest.mark.parametrize(
    ("model_classes", "train_args", "data_classes", "expected"),
    [
        (ARROW_CLASSES, {}, ("Dot", "LEFT", "right"), [2, 0, 1]),
        (ARROW_CLASSES, {}, ("dot", "right"), [2, 1]),
        (ARROW_CLASSES, {"classes": [0, 1]}, ("dot", "left", "right"), [None, 0, 1]),
        (ARROW_CLASSES, {"classes": 2}, ARROW_CLASSES, [None, None, 2]),
        (ARROW_CLASSES, {"classes": np.arange(2)}, ARROW_CLASSES, [0, 1, None]),
        (ARROW_CLASSES, {"classes": list(np.arange(1, 3))}, ARROW_CLASSES, [None, 1, 2]),
        (ARROW_CLASSES, {"classes": range(2)}, ARROW_CLASSES, [0, 1, None]),
        (("item",), {}, ARROW_CLASSES, [0, 0, 0]),
        (ARROW_CLASSES, {"classes": []}, ARROW_CLASSES, [0, 1, 2]),
        (("item",), {"single_cls": True}, ARROW_CLASSES, [0, 0, 0]),
        (ARROW_CLASSES, {"single_cls": True}, ARROW_CLASSES, [0, 0, 0]),
        (ARROW_CLASSES, {"single_cls": True}, ("defect",), [0]),
        (("item",), {"single_cls": True, "classes": [1, 2]}, ARROW_CLASSES, [None, 0, 0]),
        (ARROW_CLASSES, {"single_cls": True, "classes": [1, 2]}, ("dot", "left", "right"), [0, None, 0]),
    ],
)
def test_model_is_used_untouched(resolve_checkpoint, model_classes, train_args, data_classes, expected):
    teacher = resolve_checkpoint(model_classes, data_classes, train_args)
    assert (teacher.origin, teacher.loaded_model.spec.classes) == ("given", model_classes)
    assert teacher.class_mapping == dict(zip(data_classes, expected, strict=True))


def test_data_class_without_boxes_is_not_a_difference(resolve_checkpoint):
    teacher = resolve_checkpoint(
        ARROW_CLASSES, make_dataset(("background", *ARROW_CLASSES), without_boxes=["background"])
    )
    assert (teacher.origin, teacher.class_mapping) == ("given", {"background": None, "left": 0, "right": 1, "dot": 2})


def test_classes_that_the_data_lacks_are_named_and_left_out_of_the_label_loss(resolve_checkpoint):
    watcher = RecordingWatcher()
    teacher = resolve_checkpoint(ARROW_CLASSES, ("right",), {"classes": [0, 1]}, watcher)
    assert teacher.recipe.unlabelled_classes == (0,)
    assert "not checked: 'left'." in watcher.messages[-1]


@pytest.mark.parametrize(
    ("data_classes", "settings"),
    [(("crack", "chip"), {}), (("left", "chip"), {"fine_tune": True}), (("left", "chip"), {"always_trains": True})],
)
def test_fine_tuning_keeps_the_image_size_and_augmentation(resolve_checkpoint, data_classes, settings):
    teacher = resolve_checkpoint(ARROW_CLASSES, data_classes, {"fliplr": 0.0, "classes": [0]}, **settings)
    assert (teacher.origin, teacher.loaded_model.spec.classes, teacher.loaded_model.imgsz) == (
        "fine-tuned",
        data_classes,
        64,
    )
    assert (teacher.recipe.fliplr, teacher.recipe.classes) == (0, None)


@pytest.mark.parametrize(
    ("data_classes", "train_args", "message"),
    [
        (("left", "rigth", "dot"), {}, r"Only in the data: 'rigth'\. Only in the model: 'right'\..*--fine-tune"),
        ((*ARROW_CLASSES, "star"), {}, r"Only in the data: 'star'\. To use.*--fine-tune"),
        (("0", "1", "2"), {}, "numbers and no names.*--fine-tune"),
        (("dot",), {"classes": [0, 1]}, r"classes=\[0, 1\], and the train split has no box"),
        (ARROW_CLASSES, {"fliplr": 5}, "fliplr=5 is not valid.*--fliplr"),
    ],
)
def test_ambiguous_input_is_refused_with_its_cause(resolve_checkpoint, data_classes, train_args, message):
    with pytest.raises(InputError, match=message):
        resolve_checkpoint(ARROW_CLASSES, data_classes, train_args)


def test_untouched_model_needs_held_out_images(resolve_checkpoint):
    dataset = replace(make_dataset(ARROW_CLASSES), has_held_out_split=False)
    with pytest.raises(InputError, match=r"may have been trained on.*images/val"):
        resolve_checkpoint(ARROW_CLASSES, dataset)
    assert resolve_checkpoint(("person", "car"), dataset).origin == "fine-tuned"


def test_settings_override_the_checkpoints_recipe(resolve_checkpoint):
    train_args = {"fliplr": 0.0, "degrees": 10.0, "scale": [0.8, 1.5], "box": 3.0, "mosaic": 9, "lr0": 0.1}
    recipe = resolve_checkpoint(ARROW_CLASSES, ARROW_CLASSES, train_args, degrees=0, mosaic=0.5).recipe
    assert recipe == TrainingRecipe(fliplr=0, degrees=0, scale=(0.8, 1.5), box=3, mosaic=0.5)
    assert read_recipe(recipe.to_train_args(), {}) == recipe != DEFAULT_RECIPE


def test_exact_name_takes_precedence_and_no_class_is_matched_twice():
    assert match_class_names(["Crack", "crack", "OIL_spot"], ["oil spot", "crack"]) == {
        "Crack": None,
        "crack": 1,
        "OIL_spot": 0,
    }


def test_single_class_model_that_keeps_its_names_follows_the_rules_for_names(resolve_checkpoint):
    assert resolve_checkpoint(ARROW_CLASSES, ("cat", "dog"), {"single_cls": True}).origin == "fine-tuned"
    with pytest.raises(InputError, match="Only in the data: 'bird'"):
        resolve_checkpoint(ARROW_CLASSES, ("left", "bird"), {"single_cls": True})


def test_unreadable_class_selection_is_refused(resolve_checkpoint):
    with pytest.raises(InputError, match="`classes` is not a list of class indices"):
        resolve_checkpoint(ARROW_CLASSES, ARROW_CLASSES, {"classes": "0,1"})


def test_numpy_values_and_rectangular_training_reach_the_recipe(resolve_checkpoint):
    recipe = resolve_checkpoint(
        ARROW_CLASSES, ARROW_CLASSES, {"fliplr": np.float64(0), "rect": True, "mosaic": 1}
    ).recipe
    assert (recipe.fliplr, recipe.mosaic) == (0, 0)


def test_image_size_of_an_untouched_model_is_never_guessed(tiny, rings, tmp_path):
    def read_imgsz(model, **settings):
        torch.save({"model": model}, tmp_path / "bare.pt")
        config = load_config({"data": rings, "model": tmp_path / "bare.pt", "out": tmp_path / "run", **settings})
        return NewRunInputs(config, (), RecordingWatcher()).imgsz

    model = tiny.spec.build_model()
    vars(model).pop("args", None)
    with pytest.raises(InputError, match=r"does not record the image size.*--imgsz"):
        read_imgsz(model)
    assert read_imgsz(model, imgsz=96) == 96
    model.args = {"imgsz": 128}
    assert read_imgsz(model) == 128
