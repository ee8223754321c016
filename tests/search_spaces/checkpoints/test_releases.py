"""Checkpoints of other releases and of the classic YOLOv5 repository give the outputs that they gave there."""

import pickle
import sys
import types
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY_YAML, calibrate_batch_norm, save_checkpoint
from torch import nn
from ultralytics import YOLO
from ultralytics.nn.modules import Bottleneck, BottleneckCSP, Conv, Detect
from ultralytics.nn.tasks import DetectionModel

from ghostgraft import InputError
from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.model.graph import get_input_channels, set_layer, trace_layers
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.inference.export import serialize_pt
from ghostgraft.workers.inference.file_builder import FileSpec, build_file
from ghostgraft.workers.training.memory import MemoryFootprint

SHARED_DIRECTORY = Path(__file__).parents[4] / "shared"
TINY_LAYERS = yaml.safe_load(TINY_YAML.read_text())
# The layers of early classic releases, with two levels.
FOCUS_YAML = {
    "backbone": [
        [-1, 1, "Focus", [16, 3]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "C3", [32]],
        [-1, 1, "Conv", [64, 3, 2]],
        [-1, 1, "SPP", [64, [3, 5]]],
        [-1, 1, "Bottleneck", [64]],
        [-1, 1, "BottleneckCSP", [64]],
    ],
    "head": [[[2, 6], 1, "Detect", ["nc"]]],
}


def build_stock_model(model_yaml=TINY_LAYERS, channels=3, class_count=4):
    return DetectionModel(deepcopy(model_yaml) | {"nc": class_count}, ch=channels, verbose=False)


@torch.no_grad()
def calibrate_norms(model, channels):
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
    model.train()
    list(trace_layers(model, torch.rand(8, channels, 64, 64), stop=None if isinstance(model.model[-1], Detect) else -1))
    return model.eval()


@pytest.fixture
def define_class(monkeypatch):
    """Defines a module class that pickle saves under the path of another repository."""

    def define_module_class(path):
        module_name, _, name = path.rpartition(".")
        parts = module_name.split(".")
        for prefix in (".".join(parts[: count + 1]) for count in range(len(parts))):
            if prefix not in sys.modules:
                monkeypatch.setitem(sys.modules, prefix, types.ModuleType(prefix))
        cls = type(name, (nn.Module,), {"__module__": module_name})
        monkeypatch.setattr(sys.modules[module_name], name, cls, raising=False)
        return cls

    return define_module_class


def build_classic_model(define_class, model_yaml, class_count, *, channels=3, grid_buffer=False, package="models"):
    """With anchors that training has refitted: the YAML has only their count."""
    stock = build_stock_model(model_yaml, channels, class_count)
    head = define_class(f"{package}.yolo.Detect")()
    model = define_class(f"{package}.yolo.Model")()
    for unit in [module for module in stock.modules() if isinstance(module, Bottleneck)]:
        unit.cv1 = Conv(unit.cv1.conv.in_channels, unit.cv1.conv.out_channels, 1)
    head.nc = class_count
    head.nl = len(stock.stride)
    head.na = 2
    head.stride = stock.stride
    widths = [branch[0].conv.in_channels for branch in stock.model[-1].cv2]
    head.m = nn.ModuleList(nn.Conv2d(width, head.na * (class_count + 5), 1) for width in widths)
    head.register_buffer("anchors", 1 + torch.rand(head.nl, head.na, 2))
    if grid_buffer:  # it differs from `anchors`, so that the test shows which one is read
        head.register_buffer("anchor_grid", 8 + 8 * torch.rand(head.nl, 1, head.na, 1, 1, 2))
    set_layer(stock, len(stock.model) - 1, head)
    model.model = stock.model
    model.names = [f"class {index}" for index in range(class_count)]
    model.yaml = deepcopy(model_yaml) | {"nc": class_count, "anchors": 2, "ch": channels}
    model.yaml["head"][-1][3] = ["nc", "anchors"]
    return model


@torch.no_grad()
def predict_classic(model, images):
    """The published decoding, one level and one anchor at a time."""
    head = model.model[-1]
    columns = []
    features = [output for _, output in trace_layers(model, images, stop=-1)]
    for level, source in enumerate(head.f):
        outputs = head.m[level](features[source]).sigmoid()
        stride = head.stride[level]
        sizes = head.anchor_grid[level].view(-1, 2) if hasattr(head, "anchor_grid") else head.anchors[level] * stride
        rows, cells = torch.meshgrid(*map(torch.arange, outputs.shape[2:]), indexing="ij")
        for output, (width, height) in zip(outputs.chunk(head.na, dim=1), sizes, strict=True):
            x, y, w, h, objectness, *scores = output.unbind(1)
            centre = (2 * x - 0.5 + cells) * stride, (2 * y - 0.5 + rows) * stride
            size = (2 * w) ** 2 * width, (2 * h) ** 2 * height
            columns.append(torch.stack([*centre, *size, *(objectness * score for score in scores)], 1).flatten(2))
    return torch.cat(columns, dim=2)


@torch.no_grad()
def assert_loads_and_exports(path, images, expected, plan):
    loaded = load_model(str(path))
    assert get_input_channels(loaded.model) == images.shape[1]
    rebuilt = ModelSpec.model_validate_json(loaded.spec.model_dump_json()).build_model().eval()
    rebuilt.load_state_dict(loaded.model.state_dict())
    torch.testing.assert_close(rebuilt(images)[0], expected, rtol=1e-3, atol=1e-4)
    assert loaded.with_classes(("a", "b", "c")).model.eval()(images)[0].shape[1] == 7
    assert MemoryFootprint.from_model(rebuilt, 64 * 64).bytes_per_image > 0

    candidate = calibrate_norms(ModelEditor(rebuilt).apply_plan(Plan.parse(plan)), images.shape[1])
    predicted_size = build_space(rebuilt, 64, "full").size(Plan.parse(plan))
    assert predicted_size.params == sum(parameter.numel() for parameter in candidate.parameters())
    export_path = path.with_name("export.pt")
    export_path.write_bytes(serialize_pt(candidate, 64, {}))
    outputs = load_model(str(export_path)).model(images)[0]
    errors = (outputs - candidate(images)[0]).abs()  # from rounding the weights to fp16
    assert errors[:, :4].max() < 1
    assert errors[:, 4:].max() < 0.01
    torch.testing.assert_close(YOLO(export_path).model(images)[0], outputs, rtol=1e-3, atol=1e-4)
    return candidate


@pytest.mark.parametrize(("class_count", "channels", "package"), [(4, 3, "models"), (1, 1, "yolov5.models")])
def test_classic_checkpoint_keeps_its_outputs(define_class, tmp_path, class_count, channels, package):
    model = build_classic_model(define_class, TINY_LAYERS, class_count, channels=channels, package=package)
    del model.model[5].recompute_scale_factor  # as torch before 1.11 saved it
    torch.save({"model": model}, tmp_path / "old-upsample.pt")
    assert load_model(str(tmp_path / "old-upsample.pt")).spec.classes == tuple(model.names)
    model.model[5].recompute_scale_factor = None
    path = tmp_path / "best.pt"
    torch.save({"model": calibrate_norms(model, channels)}, path)
    images = torch.rand(2, channels, 64, 96)
    assert_loads_and_exports(path, images, predict_classic(model, images), "2=ghostv2,3=w50")


def test_early_classic_checkpoint_keeps_anchor_grid_activations_and_eps(define_class, tmp_path):
    model = build_classic_model(define_class, FOCUS_YAML, 2, grid_buffer=True)
    for module in list(model.modules()):
        if isinstance(module, Conv | BottleneckCSP):
            module.act = nn.Hardswish() if isinstance(module, Conv) else nn.LeakyReLU(0.1)
        elif isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-5
    path = tmp_path / "best.pt"
    torch.save({"model": calibrate_norms(model, 3)}, path)
    images = torch.rand(2, 3, 64, 96)
    assert_loads_and_exports(path, images, predict_classic(model, images), "1=w50,2=ghost")


def test_classic_checkpoint_gives_unscaled_gains(define_class, tmp_path):
    model = build_classic_model(define_class, FOCUS_YAML, 4)
    hyp = {"box": 0.05, "cls": 0.5, "obj": 1.0, "fliplr": 0.0}
    model.hyp = hyp | {"box": 0.075, "cls": 0.0375, "obj": 0.375}  # for 2 levels, 4 classes and 320 px
    opt = {"imgsz": 320, "epochs": 7, "single_cls": False}
    for stored_opt, expected in (
        (opt | {"hyp": hyp}, (320, 7, hyp | {"single_cls": False})),
        (opt | {"hyp": "hyp.yaml"}, (320, 7, hyp | {"single_cls": False})),
        (None, (None, None, {"box": 0.05, "cls": 0.5, "fliplr": 0.0})),
    ):
        torch.save({"model": model, "opt": stored_opt}, tmp_path / "best.pt")
        loaded = load_model(str(tmp_path / "best.pt"))
        assert (loaded.imgsz, loaded.epochs, loaded.train_args) == expected


@pytest.mark.parametrize(
    ("layer_name", "reason"),
    [
        ("IDetect", "YOLOv7"),
        ("DualDDetect", "YOLOv9"),
        ("Segment", "Segmentation"),
        ("MyHead", "last layer is 'MyHead'"),
    ],
)
def test_checkpoint_of_a_fork_is_rejected_with_its_reason(define_class, tmp_path, layer_name, reason):
    model = build_classic_model(define_class, TINY_LAYERS, 4)
    model.model[-1] = define_class(f"models.yolo.{layer_name}")()
    model.yaml["head"][-1][2] = layer_name
    torch.save({"model": model}, tmp_path / "best.pt")
    with pytest.raises(InputError, match=reason):
        load_model(str(tmp_path / "best.pt"))


def test_checkpoint_saved_through_dill_loads(define_class, tiny, tmp_path):
    load_type = define_class("dill._dill._load_type")

    class DillPickler(pickle._Pickler):
        def reducer_override(self, value):
            return (load_type, ("set",)) if value is set else NotImplemented

    pickle_module = types.SimpleNamespace(__name__="pickle", Pickler=DillPickler)
    path = tmp_path / "best.pt"
    torch.save({"model": tiny.model}, path, pickle_module=pickle_module)
    assert b"_load_type" in path.read_bytes()
    torch.testing.assert_close(load_model(str(path)).model.state_dict(), tiny.model.state_dict())


@pytest.mark.parametrize("plan", ["2=ghost", "3=w50,reg_max=1"])
def test_depthwise_head_of_8_3_0_keeps_its_outputs(tmp_path, plan):
    model = build_stock_model()
    head = Detect(4, ch=[32])  # outside `parse_model` it is depthwise
    head.stride = model.stride
    set_layer(model, 9, head)
    images = torch.rand(2, 3, 64, 96)
    path = save_checkpoint(calibrate_batch_norm(model), tmp_path / "best.pt")
    candidate = assert_loads_and_exports(path, images, model(images)[0], plan)
    assert candidate.model[-1].cv3[0][0][0].conv.groups == 32


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.2), nn.GELU("tanh")], ids=str)
def test_activation_set_through_default_act_is_kept(tmp_path, monkeypatch, activation):
    with monkeypatch.context() as context:
        context.setattr(Conv, "default_act", activation)
        model = calibrate_batch_norm(build_stock_model())
    images = torch.rand(2, 3, 64, 96)
    path = save_checkpoint(model, tmp_path / "best.pt")
    candidate = assert_loads_and_exports(path, images, model(images)[0], "2=ghost,3=w50,reg_max=8")
    assert not any(isinstance(module, nn.SiLU) for module in candidate.modules())


def test_unsupported_activation_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as context:
        context.setattr(Conv, "default_act", nn.PReLU())
        path = save_checkpoint(build_stock_model(), tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"its activation is .*PReLU"):
        load_model(str(path))


@pytest.mark.parametrize("key", ["channels", "ch"])
def test_one_channel_model_loads_and_its_exports_run_in_ultralytics(tmp_path, key):
    model = calibrate_norms(build_stock_model(TINY_LAYERS | {"width_multiple": 2}, channels=1), 1)
    model.yaml[key] = model.yaml.pop("channels")
    images = torch.rand(2, 1, 64, 96)
    path = save_checkpoint(model, tmp_path / "best.pt")
    candidate = assert_loads_and_exports(path, images, model(images)[0], "0=w50,2=ghost")
    build_file(candidate, FileSpec("onnx", "fp32", (64, 64))).write_to(tmp_path / "export.onnx")
    gray = torch.randint(256, (64, 64, 1), dtype=torch.uint8).numpy()
    from_pt, from_onnx = (
        YOLO(tmp_path / name)(gray, conf=1e-6, verbose=False)[0].boxes.conf for name in ("export.pt", "export.onnx")
    )
    torch.testing.assert_close(from_onnx[0], from_pt[0], rtol=0.05, atol=0)


@pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="the real checkpoints are not in ../shared")
@pytest.mark.parametrize(
    ("name", "class_count"),
    [
        ("models/yolov5n-coco-classic", 80),
        ("models/pv-defects-classic", 5),
        ("cases/checkpoints/dill-8.1.47", 3),
        ("cases/checkpoints/depthwise-head-8.3.5", 3),
    ],
)
def test_real_checkpoint_loads(name, class_count):
    assert len(load_model(str(SHARED_DIRECTORY / f"{name}.pt")).spec.classes) == class_count
