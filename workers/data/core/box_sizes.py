"""The sizes of a data set's boxes at the model's input resolution."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pydantic import BaseModel

if TYPE_CHECKING:
    from ghostgraft.workers.data.core.dataset import Sample

TINY_SIDE = 4  # px; half of the finest stride of a stock YOLO
_WARNING_SHARE = 0.25  # of tiny boxes
_RECOMMENDED_SIDE = 8  # px
_IMGSZ_STEP = 32
_MAX_RECOMMENDED_IMGSZ = 1920


class BoxSizes(BaseModel, frozen=True):
    """Statistics of the boxes' shorter sides, in pixels, after each image's long side is resized to `imgsz`."""

    imgsz: int
    median_side: float
    original_median_side: float  # before resizing
    tiny_share: float  # of boxes under TINY_SIDE
    recommended_imgsz: int | None = None  # enlarges the median tiny box to 8 px; None unless many boxes are tiny

    @property
    def has_many_tiny_boxes(self) -> bool:
        return self.tiny_share >= _WARNING_SHARE

    def format_summary(self) -> str:
        summary = (
            f"At imgsz {self.imgsz}, the median box's shorter side is {self.median_side:.1f} px "
            f"({self.original_median_side:.1f} px in the original images)"
        )
        if self.tiny_share:
            share = f"{self.tiny_share:.0%}" if self.tiny_share >= 0.01 else "under 1%"
            summary += f", and {share} of the boxes are under {TINY_SIDE} px"
        if not self.recommended_imgsz:
            return f"{summary}."
        if self.recommended_imgsz > _MAX_RECOMMENDED_IMGSZ:
            advice = f"cut the images into tiles, since they would need imgsz {self.recommended_imgsz}"
        else:
            advice = f"use imgsz {self.recommended_imgsz}, or cut the images into tiles"
        return f"{summary}. A detector misses most boxes that small: {advice}."


def compute_box_sizes(samples: Iterable["Sample"], imgsz: int, input_shape: tuple[int, int] | None = None) -> BoxSizes:
    """Measure the boxes of `samples` at the model's resolution.

    Args:
        samples: At least one must have a box. Ignored boxes do not count.
        imgsz: The input's long side.
        input_shape: Its height and width. The default is a square.
    """
    import numpy as np  # a cached `data check` imports this module, and needs no numpy

    samples = list(samples)
    counts = [len(sample.boxes) for sample in samples]
    image_sizes = np.repeat([(sample.width, sample.height) for sample in samples], counts, axis=0)
    boxes = np.concatenate([sample.boxes for sample in samples])
    original_sides = ((boxes[:, 2:] - boxes[:, :2]) * image_sizes).min(axis=1)
    height, width = input_shape or (imgsz, imgsz)
    sides = original_sides * ((width, height) / image_sizes).min(axis=1)
    tiny_sides = sides[sides.round(2) < TINY_SIDE]  # float32 fractions put an exact 4 px just under 4
    sizes = BoxSizes(
        imgsz=imgsz,
        median_side=round(float(np.median(sides)), 2),
        original_median_side=round(float(np.median(original_sides)), 2),
        tiny_share=len(tiny_sides) / len(sides),
    )
    if not sizes.has_many_tiny_boxes:
        return sizes
    required_imgsz = round(imgsz * _RECOMMENDED_SIDE / float(np.median(tiny_sides)), 1)
    return sizes.model_copy(update={"recommended_imgsz": math.ceil(required_imgsz / _IMGSZ_STEP) * _IMGSZ_STEP})
