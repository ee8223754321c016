"""Reading the weights of a `torch.save` archive into a model, without executing its pickle."""

import math
import re
import zipfile
from typing import Any

import torch
from torch import Tensor, nn

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.checkpoints.file_format import CHECKPOINT_HINT
from ghostgraft.search_spaces.checkpoints.pickle_stubs import PickleStub, load_stubs
from ghostgraft.search_spaces.ultralytics_imports import Conv

MAX_PICKLE_BYTES = 2**22
MAX_UNPACKED_BYTES = 2**32

_DTYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# Attributes that change a module's outputs, but not the shapes of its weights.
_COMPARED_ATTRIBUTES = """f add area num_heads kernel_size stride padding dilation negative_slope alpha approximate mode
scale_factor eps"""


class CheckpointReader:
    """An open .pt `archive`. `contents` is its pickle, with a `PickleStub` for each object and tensor."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        members = archive.infolist()
        [pickle_member] = [member for member in members if re.fullmatch(r"[^/]*/data\.pkl", member.filename)]
        if pickle_member.file_size > MAX_PICKLE_BYTES:
            raise InputError(f"even without its weights it is larger than {MAX_PICKLE_BYTES:,} bytes, the limit")
        unpacked_bytes = sum(member.file_size for member in members)
        if unpacked_bytes > MAX_UNPACKED_BYTES:
            raise InputError(f"it takes {unpacked_bytes:,} bytes unpacked, and the limit is {MAX_UNPACKED_BYTES:,}")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            # zipfile decompresses the other methods with no bound on the output.
            raise zipfile.BadZipFile("torch does not compress in this way")
        self._archive = archive
        self._storage_directory = pickle_member.filename.removesuffix(".pkl")
        self._skipped_bytes = 0
        with archive.open(pickle_member) as file:
            self.contents = load_stubs(file.read(MAX_PICKLE_BYTES))

    @torch.no_grad()
    def load_weights(self, module: nn.Module, saved: PickleStub, name: str) -> None:
        """Copy the weights of a saved module recursively, or raise `InputError` if its structure differs.

        Args:
            module: The module that receives the weights.
            saved: The saved module, from `contents`.
            name: The module's dotted path, for error messages.
        """
        children = {key: child for key, child in module._modules.items() if child is not None}
        weights = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
        saved_children = saved.children
        saved_weights = saved.parameters | saved.buffers
        if children.keys() - saved_children.keys() == {"bn"} and "conv" in saved_children:
            raise InputError(f"it is fused for inference. {CHECKPOINT_HINT}")
        if children.keys() != saved_children.keys() or weights.keys() != saved_weights.keys():
            raise _make_mismatch_error(name, "kind")
        if not children and saved.kind.replace("SyncBatchNorm", "BatchNorm2d") != type(module).__name__:
            raise _make_mismatch_error(name, "kind")
        _validate_attributes(module, saved, name)
        for key, weight in weights.items():
            weight.copy_(self.read_tensor(saved_weights[key], weight.shape, f"{name}.{key}"))
        if isinstance(module, nn.BatchNorm2d) and saved.state["eps"] != module.eps:
            _absorb_eps(module, saved.state["eps"], name)
        # The official YOLO12 weights have biases that its YAML does not build. Each is folded into the next BatchNorm.
        extra_bias = None
        if type(module) is Conv and module.get_submodule("conv").bias is None:
            extra_bias = saved_children["conv"].state["_parameters"].pop("bias", None)
        for key, child in children.items():
            self.load_weights(child, saved_children[key], f"{name}.{key}")
        if extra_bias is not None:
            mean = module.get_buffer("bn.running_mean")
            mean -= self.read_tensor(extra_bias, mean.shape, f"{name}.conv.bias")

    def read_tensor(self, saved: PickleStub, shape: torch.Size, name: str) -> Tensor:
        """Read a saved tensor or parameter. Only the bytes that `shape` needs are read, whatever the file declares.

        Args:
            saved: The tensor's stub, from `contents`.
            shape: The shape that it must have.
            name: Its dotted path, for error messages.
        """
        tensor = saved.args[0] if saved.kind.startswith("_rebuild_parameter") else saved
        (_, storage_class, storage_key, *_), offset, saved_shape, stride = tensor.args[:4]
        if saved_shape != tuple(shape):
            raise _make_mismatch_error(name, "shape")
        dtype = _DTYPES[storage_class.__name__]
        start = max(int(offset), 0) * dtype.itemsize
        self._skipped_bytes += start  # zipfile seeks by reading
        if self._skipped_bytes > MAX_UNPACKED_BYTES:
            raise InputError(f"its tensors' offsets add up to more than {MAX_UNPACKED_BYTES:,} bytes, the limit")
        with self._archive.open(f"{self._storage_directory}/{int(storage_key)}") as file:
            file.seek(start)
            content = bytearray(file.read(math.prod(shape) * dtype.itemsize))
        values = torch.frombuffer(content, dtype=dtype).as_strided(shape, stride)
        if not values.float().isfinite().all():
            raise InputError("it has weights that are not finite: its training diverged")
        return values


def _validate_attributes(module: nn.Module, saved: PickleStub, name: str) -> None:
    for attribute in _COMPARED_ATTRIBUTES.split():
        if attribute not in vars(module) or attribute not in saved.state:
            continue
        if attribute == "eps" and isinstance(module, nn.BatchNorm2d):  # see `_absorb_eps`
            continue
        value = getattr(module, attribute)
        if not isinstance(value, Tensor) and _convert_to_list(value) != _convert_to_list(saved.state[attribute]):
            raise _make_mismatch_error(name, attribute)


def _absorb_eps(norm: Any, saved_eps: Any, name: str) -> None:
    """Rescale `norm.weight`, so that `norm` with its own `eps` gives the outputs that it gave with `saved_eps`."""
    if not isinstance(saved_eps, float) or not 0 < saved_eps <= 1:
        raise _make_mismatch_error(name, "eps")
    norm.weight.mul_(((norm.running_var + norm.eps) / (norm.running_var + saved_eps)).sqrt())


def _convert_to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _make_mismatch_error(name: str, aspect: str) -> InputError:
    return InputError(
        f"it is not the model that its own YAML describes, as after pruning or swapping: {name} has another {aspect}"
    )
