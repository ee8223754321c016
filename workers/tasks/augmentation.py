"""The part of drawing a batch that runs inside the training step: resampling and recolouring its pixels."""

import torch
from torch import Tensor
from torch.nn import functional

from ghostgraft.workers.data.pixel_store import PADDING


def augment_pixels(pixels: Tensor, transforms: Tensor, colour_matrices: Tensor) -> Tensor:
    """Return a model's input: channels-last NCHW floats from 0 to 1.

    Args:
        pixels: uint8 tiles, of the shape (images, tile rows, tile columns, height, width, channels).
        transforms: For each image, the 2x3 affine map from the view to its grid of tiles. Both span -1 to 1.
        colour_matrices: For each image, the linear map of its channels.
    """
    image_count, grid_side, _, height, width, channels = pixels.shape
    grids = pixels.transpose(2, 3).reshape(image_count, grid_side * height, grid_side * width, channels)
    grids = grids.permute(0, 3, 1, 2).float().sub_(PADDING)  # grid_sample can only pad with zeros
    views = functional.grid_sample(grids, _compute_coordinates(transforms, height, width), align_corners=False)
    mixed = torch.bmm(colour_matrices / 255, views.add_(PADDING).flatten(2)).clamp_(0, 1)
    return mixed.view(views.shape).contiguous(memory_format=torch.channels_last)


def _compute_coordinates(transforms: Tensor, height: int, width: int) -> Tensor:
    """Several times faster than `affine_grid`, which multiplies every pixel by a matrix."""
    columns, rows = (torch.linspace(1 / n - 1, 1 - 1 / n, n, device=transforms.device) for n in (width, height))
    column_offsets = torch.addcmul(transforms[..., 2:], transforms[..., :1], columns)
    row_offsets = transforms[..., 1:2] * rows
    return (column_offsets[:, :, None] + row_offsets[..., None]).movedim(1, -1)
