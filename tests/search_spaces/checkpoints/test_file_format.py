"""A .pt file that cannot be loaded is rejected with its reason."""

import io
import pickle
import zipfile

import pytest
import torch
from ultralytics.nn.tasks import DetectionModel

from ghostgraft import InputError
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.inference.onnx_graph import build_onnx_graph


def serialize(contents, **options):
    file = io.BytesIO()
    torch.save(contents, file, **options)
    return file.getvalue()


def build_zip(*member_names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in member_names:
            archive.writestr(name, b"")
    return file.getvalue()


CONTENTS_BY_REASON = {
    "is empty": lambda model: b"",
    "git lfs pull": lambda model: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "git annex get": lambda model: b"/annex/objects/SHA256E-s1--00.pt\n",
    "web page": lambda model: b"\n<!DOCTYPE html><title>Sign in</title>",
    "truncated": lambda model: serialize({"model": model})[:-1000],
    "legacy format": lambda model: serialize({"model": model}, _use_new_zipfile_serialization=False),
    "plain pickle": lambda model: pickle.dumps({"a": 1}),
    "ONNX": lambda model: build_onnx_graph(model, (64, 64)).SerializeToString(),
    "safetensors": lambda model: (128).to_bytes(8, "little") + b'{"a": {}}',
    "TorchScript": lambda model: build_zip("best/data.pkl", "best/constants.pkl"),
    "zip archive, but": lambda model: build_zip("weights/best.pt"),
    "not a PyTorch checkpoint": lambda model: b"hello",
    "state dict": lambda model: serialize(model.state_dict()),
    "weights without a model": lambda model: serialize({"epoch": 3, "state_dict": model.state_dict()}),
    "holds no model": lambda model: serialize(torch.zeros(1)),
    "YOLOv10": lambda model: serialize({"model": DetectionModel("yolov10n.yaml", verbose=False)}),
}


@pytest.mark.parametrize("reason", CONTENTS_BY_REASON)
def test_unloadable_file_is_rejected_with_its_reason(tiny, tmp_path, reason):
    path = tmp_path / "best.pt"
    path.write_bytes(CONTENTS_BY_REASON[reason](tiny.model))
    with pytest.raises(InputError) as caught:
        load_model(str(path))
    assert reason in str(caught.value).removeprefix(f"Cannot use {path}")


def test_model_saved_without_a_checkpoint_dict_loads(tiny, tmp_path):
    torch.save(tiny.model, tmp_path / "model.pt")
    torch.testing.assert_close(load_model(str(tmp_path / "model.pt")).model.state_dict(), tiny.model.state_dict())
