"""The options of `export`, and their validation. This needs no torch, so that invalid options fail at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from ghostgraft.errors import InputError
from ghostgraft.workers.inference.model_file import FORMAT_SUFFIXES, FileFormat
from ghostgraft.workers.jobs import Precision

MAX_BATCH_SIZE = 1024

_FORMAT_PRECISIONS: dict[FileFormat, tuple[Precision, ...]] = {
    "pt": ("fp32", "fp16"),
    "onnx": ("fp32", "fp16", "int8"),
    "openvino": ("fp32", "fp16", "int8"),
}


@dataclass(frozen=True)
class ExportOptions:
    """What kind of file is written.

    Attributes:
        format: The file's format.
        precision: "auto" is that of the verified file. None is fp32, or for a .pt the smallest that keeps its outputs.
        batch_size: The number of images in the input, or None for any number.
        data: A data set whose training images calibrate INT8, in place of those that the run holds.
    """

    format: FileFormat = "pt"
    precision: Precision | Literal["auto"] | None = None
    batch_size: int | None = 1
    data: Path | None = None

    @classmethod
    def parse(cls, format: Any, precision: Any, batch: int | None, dynamic: bool, data: Path | None) -> Self:
        """Validate the arguments of `ghostgraft.export`, and raise InputError if one is invalid."""
        format = str(format).lower()
        precision = None if precision is None else str(precision).lower()
        if format not in _FORMAT_PRECISIONS:
            raise InputError(
                f"Unknown format {format!r}. Export as pt, onnx or openvino; ultralytics converts a pt to the others."
            )
        supported = _FORMAT_PRECISIONS[format]
        if precision not in (None, "auto", *supported):
            raise InputError(f"precision is {precision!r}, and --format {format} takes: auto, {', '.join(supported)}.")
        if format == "pt" and (batch is not None or dynamic):
            raise InputError("--batch and --dynamic are for onnx and openvino. A .pt takes a batch of any size.")
        if batch is not None and dynamic:
            raise InputError("--batch fixes the batch size and --dynamic leaves it variable. Give only one of them.")
        if batch is not None and not 1 <= batch <= MAX_BATCH_SIZE:
            raise InputError(f"batch is {batch}, and must be from 1 to {MAX_BATCH_SIZE:,}.")
        if data and precision not in ("int8", "auto"):
            raise InputError("--data supplies the calibration images of --precision int8, and has no other use.")
        return cls(format, precision, None if dynamic else batch or 1, data)

    def resolve_precision(self, verified_precision: Precision | None) -> Precision | None:
        """Replace "auto" with `verified_precision`, or with None if there is none or the format lacks it."""
        if self.precision != "auto":
            return self.precision
        return verified_precision if verified_precision in _FORMAT_PRECISIONS[self.format] else None

    def check_output_path(self, path: Path) -> None:
        """Raise InputError if `path` exists, since it may be the user's own model, or if it has the wrong suffix."""
        suffix = FORMAT_SUFFIXES[self.format]
        if not path.name.endswith(suffix):
            raise InputError(
                f"{path} must end in {suffix} for --format {self.format}, or ultralytics will not load it."
            )
        if path.exists():
            raise InputError(f"{path} already exists. Choose another --out, or delete it first.")
