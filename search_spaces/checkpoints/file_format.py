"""Diagnosing a .pt file that is not a `torch.save` archive. A client runs this without torch."""

import re
import zipfile
from pathlib import Path

from ghostgraft.errors import InputError

CHECKPOINT_HINT = "Give the checkpoint that training wrote, such as best.pt"
_HEADER_BYTES = 256
_REASONS_BY_HEADER = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository",
    rb"/annex/objects/": "it is a git-annex pointer, not the weights. Run `git annex get` in its repository",
    rb"PK\x03\x04": "it is truncated or damaged: its zip directory is unreadable. Copy or download it again",
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": (  # torch's magic number
        "it has the legacy format of PyTorch before 1.6. Load it with the code that trained it, "
        "and save it again with `torch.save` of PyTorch 1.6 or later"
    ),
    rb"\x80[\x02-\x05][^\x00]": f"it is a plain pickle, which `torch.save` did not write. {CHECKPOINT_HINT}",
    rb"\x08[\x01-\x20][\x12\x3a]": f"it is an ONNX model, whatever its suffix. {CHECKPOINT_HINT}",
    rb'.{4}\x00{4}\{"': f"it is a safetensors file, which holds weights without a model. {CHECKPOINT_HINT}",
    rb"(?i)\s*<(!doctype|html|\?xml)": "it is a web page, as a failed download leaves. Download it again",
}


def check_checkpoint_format(path: Path) -> None:
    """Raises `InputError` with the reason, unless `path` has the layout that `torch.save` writes."""
    try:
        reason = _diagnose_format(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if reason:
        raise InputError(f"Cannot use {path}: {reason}.")


def _diagnose_format(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            return _diagnose_archive(archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    reasons = (reason for pattern, reason in _REASONS_BY_HEADER.items() if re.match(pattern, header, re.DOTALL))
    return next(reasons, "it is damaged, or is not a PyTorch checkpoint")


def _diagnose_archive(member_names: list[str]) -> str | None:
    entry_names = {name.partition("/")[2] for name in member_names}
    if "constants.pkl" in entry_names:
        return f"it is a TorchScript export, which has no layers to change. {CHECKPOINT_HINT}"
    if "data.pkl" not in entry_names:
        return f"it is a zip archive, but not one that `torch.save` wrote. {CHECKPOINT_HINT}"
    return None
