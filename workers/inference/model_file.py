"""A deployable model as plain data, and its serialization as a job's artifact. This needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ghostgraft.atomic_write import write_atomically
from ghostgraft.workers.jobs import InputShape, Precision

FileFormat = Literal["onnx", "openvino", "pt"]

# What follows the stem in the name of a file or directory. `YOLO()` recognizes the format by it.
FORMAT_SUFFIXES: Mapping[FileFormat, str] = {"onnx": ".onnx", "openvino": "_openvino_model", "pt": ".pt"}
FORMAT_PARTS: Mapping[FileFormat, tuple[str, ...]] = {
    "onnx": ("model.onnx",),
    "openvino": ("model.xml", "model.bin", "metadata.yaml"),
    "pt": ("model.pt",),
}
_HEADER_KEY = "header"


@dataclass(frozen=True)
class ModelFile:
    """An exported model that stock `YOLO()` runs.

    Attributes:
        format: "openvino" is a directory, and the others are single files.
        precision: Of its convolutions.
        input_shape: The height and width of its input.
        parts: The content of each of the format's `FORMAT_PARTS`.
        batch_size: The number of images in its input, or None for any number.
    """

    format: FileFormat
    precision: Precision
    input_shape: InputShape
    parts: Mapping[str, bytes]
    batch_size: int | None = 1

    @property
    def suffix(self) -> str:
        """The ending that the name of its path must have."""
        return FORMAT_SUFFIXES[self.format]

    def write_to(self, path: Path) -> None:
        """Write the file or directory `path`, whose name should end in `suffix`."""
        names = FORMAT_PARTS[self.format]
        paths = [path / name for name in names] if len(names) > 1 else [path]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        for name, part_path in zip(names, paths, strict=True):
            write_atomically(part_path, self.parts[name])

    def to_bytes(self) -> bytes:
        """Serialize in the safetensors format, like every artifact."""
        from safetensors.numpy import save  # not installed with the client alone

        header = json.dumps({name: value for name, value in vars(self).items() if name != "parts"})
        parts = {**self.parts, _HEADER_KEY: header.encode()}
        return save({name: np.frombuffer(content, np.uint8) for name, content in parts.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> "ModelFile":
        """Deserialize the result of `to_bytes`."""
        from safetensors.numpy import load

        parts = {name: array.tobytes() for name, array in load(content).items()}
        header = json.loads(parts.pop(_HEADER_KEY))
        return cls(**header | {"input_shape": tuple(header["input_shape"]), "parts": parts})
