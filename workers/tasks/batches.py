"""Training batches, augmented as a whole on the device."""

import math
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.device import Device
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.recipe import DEFAULT_RECIPE, TrainingRecipe
from ghostgraft.workers.tasks.augmentation import augment_pixels

_MIN_LABEL_ROWS = 32
# The significant bits of a padded row count. A GPU captures a graph for each count: 32, 48, 64, 96 and so on.
_GPU_ROW_COUNT_BITS = 2
_CPU_ROW_COUNT_BITS = 6
_MIN_ZOOM = 0.01
_MIN_BOX_SIDE = 2  # pixels
_MIN_VISIBLE_SHARE = 0.1  # of a box's area
_MOSAIC_SHIFT = 0.5  # the view's centre stays in the middle half of the 2x2 grid
_CORNER_INDICES = [[0, 1], [2, 1], [2, 3], [0, 3]]  # of an xyxy box
_GREY_PROJECTION = np.full((3, 3), 1 / 3)
_CROSS_WITH_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


@dataclass(frozen=True)
class Batch:
    """Augmented images, and one row of labels for each box in them. Further rows are padding, and hold zeros."""

    images: Tensor
    image_indices: Tensor  # into `images`
    boxes: Tensor  # xyxy, as fractions of the image
    classes: Tensor

    @property
    def label_mask(self) -> Tensor:
        """For each row, whether it is a label and not padding."""
        return self.boxes[:, 2] > self.boxes[:, 0]


class BatchInputs(NamedTuple):
    """The arguments of `augment_pixels`, and the labels of its result. All are on the device."""

    pixels: Tensor
    transforms: Tensor
    colour_matrices: Tensor
    image_indices: Tensor
    boxes: Tensor
    classes: Tensor

    def build_batch(self) -> Batch:
        """Augment the pixels. This has static shapes and does not synchronize, so it belongs inside the step."""
        images = augment_pixels(self.pixels, self.transforms, self.colour_matrices)
        return Batch(images, self.image_indices, self.boxes, self.classes)


class BatchSampler:
    """Draws training batches. A batch depends only on the seed and the step, so there is no state to checkpoint.

    Args:
        images: The training split.
        batch_size: The number of images in a batch.
        device: Where the batches are augmented and returned.
        recipe: The augmentation settings.
    """

    def __init__(
        self, images: Images, batch_size: int, device: Device, recipe: TrainingRecipe = DEFAULT_RECIPE
    ) -> None:
        self._images = images
        self._device = device
        self._read_pixels = device.create_image_reader(images)
        self._image_size = np.array(images.pixels.shape[2:0:-1])  # width, height
        self.batch_size = batch_size
        self.recipe = recipe

    @property
    def pixels_per_image(self) -> int:
        return math.prod(self._images.pixels.shape[1:3])

    def with_recipe(self, recipe: TrainingRecipe) -> "BatchSampler":
        """Return a sampler that follows `recipe`, and shares this one's images on the device."""
        changed = copy(self)
        changed.recipe = recipe
        return changed

    def limit_pixels(self, max_pixels: int) -> "BatchSampler":
        """Return a sampler of the same images, whose batches have at most `max_pixels`, or else one image."""
        limited = copy(self)
        limited.batch_size = min(max(max_pixels // self.pixels_per_image, 1), self.batch_size)
        return limited

    def draw_batch(self, seed: int, step: int, *, mosaic: bool) -> Batch:
        """Return the batch of `draw_inputs` for the same `seed`, `step` and `mosaic`."""
        return self.draw_inputs(seed, step, mosaic=mosaic).build_batch()

    def draw_inputs(self, seed: int, step: int, *, mosaic: bool) -> BatchInputs:
        """Draw the images of one batch and their augmentation, according to the recipe.

        The host draws the random numbers and transforms the labels, while the device runs the previous step. It thus
        knows the number of visible labels, and pads to little more than that.

        Args:
            seed: Seeds the order of the images and their augmentation.
            step: The index of the batch in the training.
            mosaic: Whether this step may use mosaics, in which the view falls on a 2x2 grid of four images. It does
                so with the probability `recipe.mosaic`.
        """
        HEARTBEAT.record_beat()
        image_count, _, _, channels = self._images.pixels.shape
        epoch, batch_index = divmod(step, math.ceil(image_count / self.batch_size))
        order = np.random.default_rng([seed, epoch, 0]).permutation(image_count)
        random = np.random.default_rng([seed, step, 1])
        grid_side = 2 if mosaic and random.random() < self.recipe.mosaic else 1
        tiles = random.integers(image_count, size=(self.batch_size, grid_side**2))
        scheduled = order.take(np.arange(self.batch_size) + batch_index * self.batch_size, mode="wrap")
        tiles[np.arange(self.batch_size), random.integers(grid_side**2, size=self.batch_size)] = scheduled

        matrices, centres = self._draw_transforms(random, grid_side)
        transforms = np.dstack([matrices, centres]).astype(np.float32)
        colour_matrices = self._draw_colour_matrices(random, channels).astype(np.float32)
        row_count_bits = _GPU_ROW_COUNT_BITS if self._device.is_cuda else _CPU_ROW_COUNT_BITS
        labels = _pad_labels(*self._transform_labels(tiles, matrices, centres, grid_side), row_count_bits)
        pixels = self._read_pixels(tiles.reshape(-1, grid_side, grid_side))
        return BatchInputs(pixels, *map(self._device.upload_array, (transforms, colour_matrices, *labels)))

    def _draw_transforms(self, random: np.random.Generator, grid_side: int) -> tuple[np.ndarray, np.ndarray]:
        """Grid and view both span -1 to 1, and a point p of the view shows `matrix @ p + centre` of the grid."""
        recipe = self.recipe
        zooms = random.uniform(*recipe.zoom_range, (self.batch_size, 1, 1)).clip(min=_MIN_ZOOM)
        flips = np.where(random.random((self.batch_size, 1, 2)) < [recipe.fliplr, recipe.flipud], -1, 1)
        angles = np.radians(recipe.degrees) * random.uniform(-1, 1, self.batch_size)
        rotations = np.stack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)], axis=1)
        aspect = self._image_size / self._image_size[:, None]  # the rotation is in pixels
        matrices = rotations.reshape(-1, 2, 2) * aspect * flips / (zooms * grid_side)
        max_shift = _MOSAIC_SHIFT if grid_side > 1 else 2 * recipe.translate
        return matrices, max_shift * random.uniform(-1, 1, (self.batch_size, 2))

    def _draw_colour_matrices(self, random: np.random.Generator, channels: int) -> np.ndarray:
        """Hue is a rotation about the grey axis, saturation scales the distance from it, and value scales all."""
        recipe = self.recipe
        hue, saturation, value = random.uniform(-1, 1, (3, self.batch_size, 1, 1))
        brightness = 1 + recipe.hsv_v * value
        if channels == 1:
            return brightness
        angle = 2 * math.pi * recipe.hsv_h * hue
        chroma = np.cos(angle) * (np.eye(3) - _GREY_PROJECTION) + np.sin(angle) * _CROSS_WITH_GREY
        return brightness * (_GREY_PROJECTION + (1 + recipe.hsv_s * saturation) * chroma)

    def _transform_labels(
        self, tiles: np.ndarray, matrices: np.ndarray, centres: np.ndarray, grid_side: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the image index, the box and the class of each label that is still visible."""
        box_counts = [len(self._images.boxes[image]) for image in tiles.flat]
        image_indices, tile_indices = np.divmod(np.repeat(np.arange(tiles.size), box_counts), grid_side**2)
        boxes = np.concatenate([self._images.boxes[image] for image in tiles.flat]).reshape(-1, 4)
        tile_origins = np.stack([tile_indices % grid_side, tile_indices // grid_side], axis=1)
        on_grid = (boxes[:, _CORNER_INDICES] / self._image_size + tile_origins[:, None]) / grid_side * 2 - 1
        inverses = np.linalg.inv(matrices)[image_indices]
        in_view = (on_grid - centres[image_indices, None]) @ inverses.transpose(0, 2, 1) / 2 + 0.5
        full = np.stack([in_view.min(axis=1), in_view.max(axis=1)], axis=1)
        visible = full.clip(0, 1)
        full_size = full[:, 1] - full[:, 0]
        visible_size = visible[:, 1] - visible[:, 0]
        kept = (visible_size * self._image_size > _MIN_BOX_SIDE).all(axis=1)
        kept &= visible_size.prod(axis=1) > _MIN_VISIBLE_SHARE * full_size.prod(axis=1)
        classes = np.concatenate([self._images.classes[image] for image in tiles.flat])
        return image_indices[kept], visible[kept].reshape(-1, 4), classes[kept]


def _pad_labels(
    image_indices: np.ndarray, boxes: np.ndarray, classes: np.ndarray, row_count_bits: int
) -> list[np.ndarray]:
    """Pad the columns with zeros, to the next row count that has at most `row_count_bits` significant bits."""
    label_count = max(len(boxes), _MIN_LABEL_ROWS)
    multiple = 2 ** (label_count.bit_length() - row_count_bits)
    row_count = math.ceil(label_count / multiple) * multiple
    columns = [np.zeros(row_count, np.int64), np.zeros((row_count, 4), np.float32), np.zeros(row_count, np.int64)]
    for column, values in zip(columns, (image_indices, boxes, classes), strict=True):
        column[: len(values)] = values
    return columns
