import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY_YAML, calibrate_batch_norm

from ghostgraft import InputError
from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.model.graph import copy_with_layers
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.inference.export import serialize_pt

EXAMPLE = Path(__file__).parents[2] / "examples" / "separable.py"
PLAN = Plan.parse("2=ghost,3=separable")

OTHER_PROCESS_SCRIPT = """
import pickle, sys, torch
from ultralytics import YOLO

torch.set_num_threads(1)
assert "ghostgraft" not in sys.modules
for name in ("user.pt", "classic.pt"):
    model = YOLO(name)
    torch.save(model.model(torch.load("images.bin"))[0], name + ".out")
    assert len(model.predict(torch.load("images.bin"), conf=1e-6, device="cpu")[0].boxes)
assert "separable" in pickle.load(open("spec.bin", "rb")).build_model().own_block
"""


def write_edited_example(tmp_path, old, new):
    assert old in EXAMPLE.read_text()
    (tmp_path / "block.py").write_text(EXAMPLE.read_text().replace(old, new))
    return tmp_path / "block.py"


def test_user_option_is_only_in_the_space_of_its_model():
    assert (3, "separable") in build_space(load_model(str(TINY_YAML), EXAMPLE).model, 64).choices
    assert (3, "separable") not in build_space(load_model(str(TINY_YAML)).model, 64, "full").choices


def test_another_process_builds_the_block_and_runs_exports_without_the_file(tmp_path, monkeypatch):
    images = torch.rand(1, 3, 64, 64)
    expected = {}
    user = load_model(str(TINY_YAML), EXAMPLE)
    classic = load_model("yolov5n-classic").with_classes(("a", "b"))
    for name, loaded, plan in (("user.pt", user, PLAN), ("classic.pt", classic, Plan.parse("2=ghostv2,17=dcn"))):
        model = calibrate_batch_norm(ModelEditor(loaded.model).apply_plan(plan)).half().float()
        (tmp_path / name).write_bytes(serialize_pt(model, 64, {}))
        expected[name] = model(images)[0]
    torch.save(images, tmp_path / "images.bin")
    (tmp_path / "spec.bin").write_bytes(pickle.dumps(user.spec))
    for name, value in {"YOLO_CONFIG_DIR": str(tmp_path), "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-c", OTHER_PROCESS_SCRIPT], cwd=tmp_path, check=True)
    for name, outputs in expected.items():
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.out"), outputs, rtol=1e-2, atol=1e-2)


def test_block_code_runs_on_build_and_never_from_a_checkpoint(tmp_path):
    marker = tmp_path / "ran"
    loaded = load_model(str(TINY_YAML), EXAMPLE)
    code = f"{EXAMPLE.read_text()}\nopen({str(marker)!r}, 'w').close()"
    stored = ModelSpec.model_validate(loaded.spec.model_dump() | {"block": code})
    assert not marker.exists()
    (tmp_path / "model.pt").write_bytes(serialize_pt(ModelEditor(stored.build_model()).apply_plan(PLAN), 64, {}))
    marker.unlink()
    with pytest.raises(InputError, match=r"'separable'.*--block"):
        load_model(str(tmp_path / "model.pt"))
    assert build_space(load_model(str(tmp_path / "model.pt"), EXAMPLE).model, 64).layers[3].kind == "Conv+separable"


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32"])
def test_block_with_integer_buffer_reloads(tmp_path, dtype):
    buffer = f"import torch; self.register_buffer('mask', torch.zeros(3, dtype=torch.{dtype}))"
    file = write_edited_example(tmp_path, "super().__init__()", f"super().__init__(); {buffer}")
    loaded = load_model(str(TINY_YAML), file)
    model = ModelEditor(loaded.model).apply_plan(PLAN)
    model.model[3].mask[1] = 1
    (tmp_path / "model.pt").write_bytes(serialize_pt(model, 64, {}))
    assert load_model(str(tmp_path / "model.pt"), file).model.model[3].mask.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("old", "new", "has_adapter"),
    [
        ("g=in_channels", "g=in_channels", False),
        ("g=in_channels", "g=1", True),
        ("g=in_channels, act=False)", "g=1)\n        self.bypass = 1", False),
    ],
    ids=["depthwise", "dense", "dense and a bypass"],
)
def test_adapter_is_added_only_if_the_next_block_can_fold_it(tmp_path, old, new, has_adapter):
    file = write_edited_example(tmp_path, old, new)
    bypass = "(features)) + (features[:, :1, ::2, ::2] if hasattr(self, 'bypass') else 0)"
    file.write_text(file.read_text().replace("(features))", bypass))
    editor = ModelEditor(load_model(str(TINY_YAML), file).model)
    replacements = editor.build_replacement_blocks(PLAN)
    assert (replacements.by_site[2].map is not None) == has_adapter
    if has_adapter:
        torch.nn.init.normal_(replacements.by_site[2].map.weight, std=0.1)
    composed_model = calibrate_batch_norm(copy_with_layers(editor.model, replacements.by_site))
    images = torch.rand(1, 3, 64, 64)
    restored = editor.restore_model(PLAN, composed_model.state_dict())
    torch.testing.assert_close(restored(images)[0], composed_model(images)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("plan", ["3=separable", "3=separable,4=w50"])
def test_block_with_a_submodule_named_block_is_restored(tmp_path, plan):
    """Its weight keys start like those of a `ReplacementBlock`."""
    editor = ModelEditor(
        load_model(str(TINY_YAML), write_edited_example(tmp_path, "self.pointwise", "self.block")).model
    )
    weights = editor.apply_plan(Plan.parse(plan)).state_dict()
    torch.testing.assert_close(editor.restore_model(Plan.parse(plan), weights).state_dict(), weights)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Separable(Option):", "class Separable(Option)", "SyntaxError.*line 22"),
        ("OPTIONS =", "MINE =", "must set OPTIONS"),
        ("Separable()}", "Separable}", "must set OPTIONS"),
        ('"separable"', '"ghost"', "cannot name an option"),
        ('"separable"', '"My Block"', "cannot name an option"),
        ('"separable"', '"width"', "cannot name an option"),
        ("def build", "def make", "abstract method"),
        ("type(layer) is Conv and ", "", "separable fails at layer 2: AttributeError"),
        ("layer.conv.stride[0]", "1", r"separable gives \[1, 32, 16, 16\] at layer 1"),
        ("self.pointwise(self", "self.typo(self", "separable fails at layer 1: AttributeError"),
    ],
)
def test_invalid_block_file_is_rejected_before_the_search(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        build_space(load_model(str(TINY_YAML), write_edited_example(tmp_path, old, new)).model, 64)


def test_block_that_no_longer_fits_after_pruning_is_rejected(tmp_path):
    model = load_model(
        str(TINY_YAML), write_edited_example(tmp_path, "kernel_size == (3, 3)", "in_channels == 32")
    ).model
    ModelEditor(model).apply_plan(Plan.parse("3=separable,4=w50"))
    with pytest.raises(InputError, match="separable does not fit layer 3"):
        ModelEditor(model).apply_plan(Plan.parse("2=w50,3=separable"))
