"""A contact sheet: a grid of images with their boxes, in which misplaced labels are easy to see."""

import io
import math
from collections.abc import Collection, Sequence
from itertools import chain, islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ghostgraft.text import escape_unprintable
from ghostgraft.workers.data.core.dataset import Sample
from ghostgraft.workers.data.core.image_io import (
    convert_to_upright_rgb,
    estimate_max_pixels,
    map_in_threads,
    open_image,
    read_sample_bytes,
    scale_size,
)

_COLUMN_COUNT = 4
_MAX_TILES = 16
_MAX_BOXES = 300  # per tile
_MAX_CAPTIONS = 12  # per tile
_TILE_SIDE = 256  # px, as are the next two
_CAPTION_HEIGHT = 18
_GAP = 6
_BACKGROUND_COLOUR = (32, 32, 32)
_GOLDEN_ANGLE = 137  # degrees of hue between consecutive classes


def draw_boxes(image: Image.Image, boxes: np.ndarray, classes: Sequence[int], captions: Sequence[str]) -> None:
    """Draw boxes onto `image`.

    Args:
        image: Modified in place.
        boxes: (n, 4), xyxy in pixels.
        classes: Each box's class index, which determines its colour.
        captions: Each box's text, or "" for none.
    """
    scale = max(max(image.size) / 640, 1)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(round(12 * scale))
    box_rows = np.asarray(boxes).tolist()
    colours = [f"hsl({(50 + _GOLDEN_ANGLE * int(class_id)) % 360}, 95%, 60%)" for class_id in classes]
    for box, colour in zip(box_rows, colours, strict=True):
        draw.rectangle(box, outline=colour, width=round(2 * scale))
    for (x1, y1, _, _), colour, caption in zip(box_rows, colours, captions, strict=True):
        if caption:
            width = font.getlength(caption) + 4
            height = 15 * scale
            left = max(min(x1, image.width - width), 0)
            top = max(y1 - height, 0)
            draw.rectangle((left, top, left + width, top + height), fill=colour)
            draw.text((left + 2, top), caption, "black", font)


def render_contact_sheet(samples: Sequence[Sample], classes: Sequence[str], problem_stems: Collection[str]) -> bytes:
    """Return the contact sheet as a JPEG.

    Args:
        samples: The images to choose from; at least one.
        classes: The class names.
        problem_stems: The stems of the files that have a problem. Their images come first.
    """
    selected = _select_samples(samples, problem_stems)
    tiles = list(map_in_threads(_read_thumbnail, selected, estimate_max_pixels(selected)))
    max_tile_height = max(tile.height for tile in tiles)
    cell_width = _TILE_SIDE + _GAP
    cell_height = max_tile_height + _CAPTION_HEIGHT + _GAP
    column_count = min(len(selected), _COLUMN_COUNT)
    row_count = math.ceil(len(selected) / _COLUMN_COUNT)
    sheet = Image.new("RGB", (column_count * cell_width + _GAP, row_count * cell_height + _GAP), _BACKGROUND_COLOUR)
    font = ImageFont.load_default(12)
    for index, (sample, tile) in enumerate(zip(selected, tiles, strict=True)):
        _draw_labels(tile, sample, classes)
        row, column = divmod(index, _COLUMN_COUNT)
        left = _GAP + column * cell_width
        bottom = _GAP + row * cell_height + max_tile_height
        sheet.paste(tile, (left + (_TILE_SIDE - tile.width) // 2, bottom - tile.height))
        name = sample.name if len(sample.name) <= 38 else f"{sample.name[:22]}...{sample.name[-13:]}"
        ImageDraw.Draw(sheet).text((left, bottom + 2), name, "white", font)
    buffer = io.BytesIO()
    sheet.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def _select_samples(samples: Sequence[Sample], problem_stems: Collection[str]) -> list[Sample]:
    """Up to one row of images with problems, then one image of each class, then evenly spaced others."""
    with_problems = (sample for sample in samples if sample.path.stem in problem_stems) if problem_stems else ()
    class_examples = {class_id: sample for sample in samples for class_id in sample.classes.tolist()}
    labelled = [sample for sample in samples if len(sample.boxes)] or samples
    evenly_spaced = labelled[:: max(len(labelled) // _MAX_TILES, 1)]
    candidates = chain(islice(with_problems, _COLUMN_COUNT), class_examples.values(), evenly_spaced)
    return list(dict.fromkeys(candidates))[:_MAX_TILES]


def _read_thumbnail(sample: Sample) -> Image.Image:
    size = scale_size(sample.width, sample.height, _TILE_SIDE)
    with open_image(sample.path, read_sample_bytes(sample)) as image:
        image.draft(None, (min(size), min(size)))
        return convert_to_upright_rgb(image).resize(size, Image.Resampling.BILINEAR, reducing_gap=2)


def _draw_labels(tile: Image.Image, sample: Sample, classes: Sequence[str]) -> None:
    """Only the first box of each class gets a caption."""
    class_ids = sample.classes[:_MAX_BOXES].tolist()
    captions = []
    for index, class_id in enumerate(class_ids):
        has_caption = index < _MAX_CAPTIONS and class_id not in class_ids[:index]
        captions.append(escape_unprintable(classes[class_id])[:24] if has_caption else "")
    draw_boxes(tile, sample.boxes[:_MAX_BOXES] * (*tile.size, *tile.size), class_ids, captions)
