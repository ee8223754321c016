"""The device on which a worker computes, and its training precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.heartbeat import HEARTBEAT

_IMAGES_PER_COPY = 64
_MAX_IMAGE_SHARE = 1 / 8  # of a GPU's free memory


def can_hold_images(image_bytes: int, free_bytes: float) -> bool:
    """Return whether a GPU with `free_bytes` can keep `image_bytes` of images and still have enough for training."""
    return image_bytes < _MAX_IMAGE_SHARE * free_bytes


@dataclass(frozen=True)
class Device:
    """A torch device with the dtype that training autocasts to. Evaluation always runs in fp32."""

    torch_device: torch.device
    training_dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.torch_device} {self.training_dtype}".replace("torch.", "")

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    def autocast(self) -> torch.autocast:
        is_mixed_precision = self.training_dtype != torch.float32
        return torch.autocast(self.torch_device.type, self.training_dtype, enabled=is_mixed_precision)

    def move_module(self, module: nn.Module) -> None:
        """Move `module` to this device in place, in the channels-last layout."""
        module.to(self.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def upload_array(self, array: np.ndarray) -> Tensor:
        """Return a small `array` as a tensor on this device, without waiting for the kernels that are queued there."""
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.is_cuda else tensor).to(self.torch_device, non_blocking=True)

    def create_image_reader(self, images: Images) -> Callable[[np.ndarray], Tensor]:
        """Return a function from indices into `images` to pixels on this device.

        It reads a GPU copy if that fits, else the file.
        """
        pixels = images.pixels
        if not self.is_cuda or not can_hold_images(math.prod(pixels.shape), torch.cuda.mem_get_info()[0]):
            return lambda indices: torch.from_numpy(pixels[indices]).to(self.torch_device, non_blocking=True)
        gpu_pixels = torch.empty(pixels.shape, dtype=torch.uint8, device=self.torch_device)
        for start in range(0, len(gpu_pixels), _IMAGES_PER_COPY):
            chunk = slice(start, start + _IMAGES_PER_COPY)
            gpu_pixels[chunk] = torch.from_numpy(pixels[chunk])
        return lambda indices: gpu_pixels[self.upload_array(indices)]

    def convert_pixels(self, pixels: Tensor) -> Tensor:
        """Convert uint8 NHWC `pixels` to a model's input on this device: channels-last NCHW floats from 0 to 1."""
        HEARTBEAT.record_beat()  # every loop over batches passes through here
        return pixels.to(self.torch_device).permute(0, 3, 1, 2).float().div_(255)


def detect_device(use_gpu: bool = True) -> Device:
    """Return this process's GPU if it has one and `use_gpu` is set, and else the CPU.

    Training uses mixed precision where the hardware supports it.
    """
    if use_gpu and torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return Device(torch.device("cuda"), torch.bfloat16 if has_bfloat16 else torch.float16)
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return Device(torch.device("cpu"), torch.bfloat16 if has_bfloat16 else torch.float32)
