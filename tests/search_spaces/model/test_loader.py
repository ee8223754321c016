import os
from copy import deepcopy

import pytest
import torch
from helpers import TINY_YAML, calibrate_batch_norm, save_checkpoint
from ultralytics.nn.tasks import SegmentationModel

from ghostgraft import InputError
from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.model.graph import set_layer
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.model_names import validate_model_name
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.search_spaces.ultralytics_imports import GhostConv
from ghostgraft.workers.inference.export import serialize_pt


@pytest.mark.parametrize("name", ["best.pt", "yolov5n.pt", "anna's model.PT"])
def test_checkpoint_gives_its_weights_and_settings_under_any_name(tiny, tmp_path, name):
    model = calibrate_batch_norm(deepcopy(tiny.model))
    loaded = load_model(str(save_checkpoint(model, tmp_path / name, imgsz=100, epochs=7)))
    assert (loaded.has_weights, loaded.imgsz, loaded.epochs) == (True, 112, 7)  # its maximum stride is 16
    assert loaded.spec.classes == ("crack", "chip", "impurity", "wear")
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict())


def test_train_args_are_plain_values_that_survive_new_classes_and_export(tiny, tmp_path):
    expected = {"single_cls": True, "classes": [2], "fliplr": 0.0, "scale": [0.5, 1.5], "mosaic": None}
    stored = expected | {"classes": 2, "scale": (0.5, 1.5), "box": "7.5", "hsv_h": [1], "data": "data.yaml"}
    loaded = load_model(str(save_checkpoint(tiny.model, tmp_path / "best.pt", imgsz=[64, 96], epochs=7, **stored)))
    tuned = loaded.with_classes(("a",))
    assert (tuned.train_args, tuned.imgsz, tuned.epochs) == (expected, 96, None)
    (tmp_path / "export.pt").write_bytes(serialize_pt(tuned.model, 64, {}, expected))
    assert load_model(str(tmp_path / "export.pt")).train_args == expected


def test_model_fine_tuned_from_80_classes_keeps_its_wider_head(tmp_path):
    pretrained = load_model(str(save_checkpoint(load_model("yolov5n").model, tmp_path / "coco.pt")))
    tuned = pretrained.with_classes(("a", "b"))
    assert torch.equal(tuned.model.model[7].conv.weight, pretrained.model.model[7].conv.weight)
    loaded = load_model(str(save_checkpoint(tuned.model, tmp_path / "best.pt")))
    assert loaded.spec.class_width == 80
    ModelSpec.model_validate_json(loaded.spec.model_dump_json()).build_model().load_state_dict(tuned.model.state_dict())


def test_export_records_its_preprocessing(tiny, tmp_path):
    for preprocess in ("none", "ring", "future"):
        (tmp_path / f"{preprocess}.pt").write_bytes(serialize_pt(tiny.model, 64, {"preprocess": preprocess}))
    assert [load_model(str(tmp_path / f"{name}.pt")).preprocess for name in ("none", "ring")] == ["none", "ring"]
    with pytest.raises(InputError, match="preprocessing"):
        load_model(str(tmp_path / "future.pt"))


def test_code_in_a_checkpoint_is_not_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="restricted mode"):
        load_model(str(save_checkpoint(Payload(), tmp_path / "best.pt")))
    assert not (tmp_path / "ran").exists()


def test_code_in_a_yaml_is_not_executed(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    activation = "__import__('os').mkdir('ran')"
    (tmp_path / "model.yaml").write_text(f'{TINY_YAML.read_text()}activation: "{activation}"\n')
    model = deepcopy(tiny.model)
    model.yaml["activation"] = activation
    for path in (tmp_path / "model.yaml", save_checkpoint(model, tmp_path / "best.pt")):
        with pytest.raises(InputError, match="activation"):
            load_model(str(path))
    assert not (tmp_path / "ran").exists()


def swap_layer(model):
    set_layer(model, 3, GhostConv(32, 64, 3, 2))
    return model


def change_activation(model):
    model.model[3].act = torch.nn.Tanh()
    return calibrate_batch_norm(model)


def insert_nan(model):
    model.model[3].conv.weight.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda model: model.fuse(verbose=False), "fused"),
        (lambda model: model.state_dict(), "weights without a model"),
        (lambda model: SegmentationModel("yolo11n-seg.yaml", verbose=False), "not a plain YOLO detector"),
        (swap_layer, "its own YAML"),
        (change_activation, "its own YAML"),
        (insert_nan, "not finite"),
    ],
)
def test_unsearchable_checkpoint_is_rejected(tiny, tmp_path, modify, message):
    with pytest.raises(InputError, match=message):
        load_model(str(save_checkpoint(modify(deepcopy(tiny.model)), tmp_path / "best.pt")))


@pytest.mark.parametrize(
    ("name", "message"),
    [("yolo5n", "Did you mean yolov5n"), ("resnet50", "Unknown model"), ("best.pt", "does not exist")],
)
def test_unknown_model_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        load_model(name)


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolo11n-pose.yaml", "yolo11n-cls.pt", "YOLO26n-obb.pt"])
def test_model_name_of_another_task_is_rejected_without_download(monkeypatch, name):
    monkeypatch.setattr(
        "ghostgraft.search_spaces.model.loader.attempt_download_asset", lambda *_, **__: pytest.fail(name)
    )
    for function in (load_model, validate_model_name):
        with pytest.raises(InputError, match="Segmentation, pose"):
            function(name)


def test_oversized_imgsz_is_rejected(tiny):
    with pytest.raises(InputError, match="the limit"):
        build_space(tiny.model, 2**40)


def add_attention_biases(model):
    """As in the official YOLO12 weights."""
    convs = [module.conv for name, module in model.named_modules() if name.endswith("attn.pe")]
    assert convs
    for conv in convs:
        conv.bias = torch.nn.Parameter(torch.randn(conv.out_channels))


def remove_sppf_activation(model):
    """As earlier 8.4 releases of ultralytics trained YOLOv5u, v8 and 11."""
    model.model[9].cv1.act = torch.nn.Identity()


@pytest.mark.parametrize(("name", "change"), [("yolo12n", add_attention_biases), ("yolov8n", remove_sppf_activation)])
@torch.no_grad()
def test_checkpoint_of_another_ultralytics_release_gives_the_same_outputs_from_its_spec(tmp_path, name, change):
    model = load_model(name).model
    change(model)
    loaded = load_model(str(save_checkpoint(calibrate_batch_norm(model, 128), tmp_path / "best.pt")))
    rebuilt = loaded.spec.build_model().eval()
    images = torch.rand(1, 3, 64, 64, dtype=torch.float64)
    rebuilt.load_state_dict(loaded.model.state_dict())
    torch.testing.assert_close(rebuilt.double()(images)[0], model.double()(images)[0], rtol=1e-3, atol=1e-3)
