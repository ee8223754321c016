"""Model files that exceed a limit or contain code are rejected, because a server builds untrusted ones."""

import pickle
import zipfile
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import ultralytics
import yaml
from helpers import TINY_YAML, save_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.nn.modules import Conv, TorchVision

from ghostgraft import InputError
from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.transforms.space_builder import build_space

STOCK_MODELS = Path(ultralytics.__file__).parent / "cfg" / "models"
TINY_LAYERS = yaml.safe_load(TINY_YAML.read_text())


def make_yaml(*rows, **keys):
    return TINY_LAYERS | {"head": [*rows, [[-1], 1, "Detect", ["nc"]]]} | keys


def make_alias_bomb(levels=10):
    return [0] * 9 if levels == 0 else [make_alias_bomb(levels - 1)] * 9  # dumped and pickled as aliases


ANCHOR_HEAD = {"head": [[-1, 1, "Conv", [2048]], [[-1], 1, "Detect", ["nc", "anchors"]]]}
UPSAMPLING_ROWS = [
    [-1, 1, "Conv", [8]],
    [-1, 1, "nn.Upsample", ["None", 2]],
]  # before a layer that only an option makes large
INVALID_YAMLS = [
    (make_yaml(*[*UPSAMPLING_ROWS, [-1, 1, "Conv+ghostv2", [16_000, 1, 2]]] * 6, UPSAMPLING_ROWS[0]), "parameters"),
    (make_yaml([-1, 1, "Conv+dcn", [8]]), "dcn does not fit layer 5"),
    (make_yaml([-1, 1, "TorchVision", [512, "resnet18", "None"]]), "not one of ultralytics' own layers"),
    (make_yaml([-1, 1, "DetectionModel", []]), "not one of ultralytics' own layers"),
    (make_yaml([-1, 1, "nn.Linear", [8, 8]]), "not one of ultralytics' own layers"),
    (make_yaml([-1, 1, "torchvision.ops.MLP", [8, [8]]]), "not one of ultralytics' own layers"),
    (make_yaml([-1, 1, "Conv", ["99999999"]]), "has the argument"),
    (make_yaml([-1, 1, "nn.ConvTranspose2d", [8, 1, 1, 0, 0, 1, True, 1, "None", 0]]), "10 arguments"),
    (make_yaml(activation="nn.Linear(99999, 99999)"), "activation"),
    (make_yaml([-1, 1, "Conv", make_alias_bomb()]), "aliases"),
    (make_yaml([-1, 1, "Conv", [10**9]]), "the number"),
    (make_yaml(width_multiple=float("inf")), "the number"),
    (make_yaml(*[[-1, 1, "Conv", [8]]] * 300), "306 layers"),
    (make_yaml([-1, 9000, "nn.Identity", []]), "repeated"),
    (make_yaml(depth_multiple=1000), "repeated"),
    (make_yaml([-1, 1, "RepNCSPELAN4", [8, 8, 8, 9000]]), "too deep"),
    (make_yaml(width_multiple=200), "parameters"),
    (TINY_LAYERS | ANCHOR_HEAD | {"nc": 1000, "anchors": [[8] * 400]}, "parameters"),
    (TINY_LAYERS | ANCHOR_HEAD | {"anchors": [[8, 0]]}, "anchors"),
    (make_yaml([-1, 1, "nn.Upsample", ["None", 4000]]), "computes more than"),
    (make_yaml([0, 1, "Conv", [512]], [-1, 1, "Conv", [512, 21]]), "GFLOPs"),
    (make_yaml([-1, 1, "SPPF", [64, 9001]]), "pools over"),
    (make_yaml([-1, 1, "Conv", [8, 3, 3]]), "strides"),
    (make_yaml([-1, 1, "Conv", [8, 3, 16]]), "strides go beyond"),
    (make_yaml(nc=16_000), "nc is"),
    (make_yaml(channels=4), "4 channels"),
    (make_yaml(csp_activation="nn.Linear(99999, 99999)"), "csp_activation"),
    (make_yaml(depthwise_head=2), "true or false"),
]


@pytest.mark.parametrize(("model_yaml", "message"), INVALID_YAMLS, ids=[message for _, message in INVALID_YAMLS])
def test_invalid_model_yaml_is_rejected_from_every_source(tiny, tmp_path, model_yaml, message):
    classes = tuple(map(str, range(model_yaml["nc"])))
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(model_yaml))
    model = deepcopy(tiny.model)
    model.yaml = model_yaml
    model.names = dict(enumerate(classes))
    for path in (tmp_path / "model.yaml", save_checkpoint(model, tmp_path / "best.pt")):
        with pytest.raises(InputError, match=message):
            load_model(str(path))
    with pytest.raises(InputError, match=message):
        ModelSpec(yaml=model_yaml, classes=classes).build_model()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
            "aliases",
        ),
        ("backbone: &self [*self]", "nested"),
        ("[" * 5000, "nested"),
        ("#" * 70_000, "larger than"),
        ("backbone: !!python/object/apply:os.getcwd []", "constructor"),
        ("names: [a, b]", "backbone"),
    ],
    ids=["merges", "cycle", "brackets", "size", "tag", "data set"],
)
def test_invalid_yaml_file_is_rejected(tmp_path, text, message):
    (tmp_path / "model.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_model(str(tmp_path / "model.yaml"))


@pytest.mark.parametrize("name", ["v3/yolov3-tiny", "v6/yolov6", "v8/yolov8-p6", "v9/yolov9t", "26/yolo26-p2"])
def test_other_ultralytics_detectors_are_accepted(name):
    assert build_space(load_model(str(STOCK_MODELS / f"{name}.yaml")).model, 128).choices


@pytest.mark.parametrize("task", ["seg", "pose", "obb", "cls", "cls-resnet18"])
def test_model_for_another_task_is_rejected(task):
    with pytest.raises(InputError, match="Segmentation, pose, OBB and classification"):
        load_model(str(STOCK_MODELS / "11" / f"yolo11-{task}.yaml"))


def test_space_with_oversized_options_is_rejected():
    model = ModelSpec(
        yaml=make_yaml(*[*UPSAMPLING_ROWS, [-1, 1, "Conv", [16_000, 1, 2]]] * 6, UPSAMPLING_ROWS[0]), classes=("a",)
    ).build_model()
    with pytest.raises(InputError, match="largest plan"):
        build_space(model, 64, "full")


def test_failed_build_restores_the_default_activation():
    with pytest.raises(ValueError, match="groups"):
        ModelSpec(
            yaml=make_yaml([-1, 1, "Conv", [8, 1, 1, 0, 7]], activation="nn.Tanh()"), classes=("a",)
        ).build_model()
    assert isinstance(Conv(8, 8).act, torch.nn.SiLU)


def test_classes_named_in_a_checkpoint_are_not_called(tiny, tmp_path, monkeypatch):
    """torch's restricted loader would construct this, and so download weights."""
    calls = []
    monkeypatch.setattr(TorchVision, "__init__", lambda *args: calls.append(args))

    class Payload:
        def __reduce__(self):
            return TorchVision, ("resnet18",)

    assert load_model(str(save_checkpoint(tiny.model, tmp_path / "best.pt", extra=Payload()))).has_weights
    assert not calls


def test_saved_layers_are_never_run_or_allocated(tiny, tmp_path):
    huge_upsample = deepcopy(tiny.model)
    huge_weight = deepcopy(tiny.model)
    huge_upsample.model[5].scale_factor = 1e6
    huge_weight.model[3].conv.weight.data = torch.zeros(1).expand(10**6, 10**6)
    for model, message in ((huge_upsample, "another scale_factor"), (huge_weight, "another shape")):
        with pytest.raises(InputError, match=message):
            load_model(str(save_checkpoint(model, tmp_path / "best.pt")))


def write_pickle_archive(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", content)
    return str(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(2**23), "larger than"),
        (b"})" + b"q\x00h\x00\x86" * 200 + b"Ns.", "restricted mode"),  # a key whose hash takes 2**200 steps
        (b"}r\xff\xff\xff\xff.", "holds no model"),  # the largest memo index
        (b"\x96" + (2**50).to_bytes(8, "little") + b".", "KeyError"),  # a bytearray of one petabyte
        (pickle.dumps(bytearray(1), 2), "names __builtin__.bytearray"),
    ],
    ids=["size", "hash", "memo", "opcode", "global"],
)
def test_pickle_that_would_exhaust_resources_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_model(write_pickle_archive(tmp_path / "best.pt", content))


@given(st.binary(max_size=40))
def test_arbitrary_pickle_is_rejected(tmp_path_factory, content):
    with pytest.raises(InputError):
        load_model(write_pickle_archive(tmp_path_factory.getbasetemp() / "noise.pt", b"\x80\x02}" + content + b"."))
