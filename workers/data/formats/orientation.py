"""From pixel coordinates to fractions of the upright image.

Some labelling tools apply the EXIF orientation, and show the upright image. Others show the raw image, as it is stored.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics
from ghostgraft.workers.data.core.image_io import TRANSPOSING_ORIENTATIONS, ImageHeader
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import EDGE_TOLERANCE, Annotation, Box, Label, bound_points
from ghostgraft.workers.data.formats.context import ReadContext

_ASPECT_RATIO_TOLERANCE = 0.01  # resizing rounds the sides


def create_label_getter(
    annotations: Mapping[Path, Annotation], context: ReadContext
) -> Callable[[Path], list[Label] | None]:
    """Return a `DatasetSource.get_labels` for `annotations`. It may be called once `context.headers` is set."""

    @cache
    def get_raw_images() -> set[Path]:
        return find_images_labelled_raw(annotations, context.headers)

    def get_labels(image: Path) -> list[Label] | None:
        if image not in annotations:
            return None
        is_raw = image in get_raw_images()
        return _convert_to_fractions(annotations[image], context.headers[image], is_raw, context.diagnostics)

    return get_labels


@allow_override
def find_images_labelled_raw(annotations: Mapping[Path, Annotation], headers: Mapping[Path, ImageHeader]) -> set[Path]:
    """Return the images with an EXIF orientation in `headers` whose boxes in `annotations` are in raw coordinates.

    An image for which that is ambiguous, as with a rotation by 180 degrees, follows the majority.
    """
    oriented_images = [
        image
        for image, header in headers.items()
        if header.orientation > 1 and image in annotations and annotations[image].labels
    ]
    is_raw = {image: _has_raw_coordinates(annotations[image], headers[image]) for image in oriented_images}

    def resolve_by_majority(images: Iterable[Path], *, default: bool) -> None:
        group = {image: is_raw[image] for image in images}
        votes = Counter(group.values())
        majority = default if votes[True] == votes[False] else votes[True] > votes[False]
        is_raw.update({image: majority for image, vote in group.items() if vote is None})

    transposed_images = [image for image in oriented_images if has_transposed_size(annotations[image], headers[image])]
    resolve_by_majority(transposed_images, default=True)
    resolve_by_majority(oriented_images, default=False)
    return {image for image in oriented_images if is_raw[image]}


@allow_override
def has_transposed_size(annotation: Annotation, header: ImageHeader) -> bool:
    """Whether the size in `annotation` has the aspect ratio of the upright size in `header`, transposed."""
    if not annotation.size:
        return False
    stated_ratio = annotation.size[0] / annotation.size[1]
    upright_ratio = header.width / header.height
    if annotation.size == (header.height, header.width):
        return stated_ratio != upright_ratio
    matches_transposed = math.isclose(stated_ratio, 1 / upright_ratio, rel_tol=_ASPECT_RATIO_TOLERANCE)
    return matches_transposed and not math.isclose(stated_ratio, upright_ratio, rel_tol=_ASPECT_RATIO_TOLERANCE)


@allow_override
def check_pixel_units(annotation: Annotation) -> None:
    """Raise DatasetError if the annotation's coordinates look like fractions of the image."""
    first_label = annotation.labels[0]
    if 0 < max(_compute_extent(annotation)) <= 1 and any(value % 1 for value in first_label.box):
        raise DatasetError(
            first_label.location, "the boxes are within one pixel. This format takes pixels, not fractions."
        )


def _has_raw_coordinates(annotation: Annotation, header: ImageHeader) -> bool | None:
    """None where this annotation alone does not show it."""
    if header.orientation not in TRANSPOSING_ORIENTATIONS or header.width == header.height:
        return None
    if annotation.size and not has_transposed_size(annotation, header):
        return False
    raw_width, raw_height = annotation.size or (header.height, header.width)
    right, bottom = _compute_extent(annotation)
    raw_extent = max(right / raw_width, bottom / raw_height)
    upright_extent = max(right / raw_height, bottom / raw_width)
    return raw_extent <= upright_extent if max(raw_extent, upright_extent) > 1 + EDGE_TOLERANCE else None


def _compute_extent(annotation: Annotation) -> tuple[float, float]:
    """The largest x and y of any box."""
    return max(label.box[2] for label in annotation.labels), max(label.box[3] for label in annotation.labels)


def _convert_to_fractions(
    annotation: Annotation, header: ImageHeader, is_raw: bool, diagnostics: Diagnostics
) -> list[Label]:
    if not annotation.labels:
        return []
    check_pixel_units(annotation)
    orientation = header.orientation if is_raw else 1
    upright_size = (header.width, header.height)
    image_size = upright_size[::-1] if orientation in TRANSPOSING_ORIENTATIONS else upright_size
    stated_size = annotation.size or image_size
    is_transposed = has_transposed_size(annotation, header)
    if is_transposed and header.orientation not in TRANSPOSING_ORIENTATIONS:
        raise DatasetError(
            annotation.location,
            f"the size is {stated_size[0]:g}x{stated_size[1]:g}, but the upright image is "
            f"{header.width}x{header.height}, so its boxes may be rotated. Correct the size, or the image's EXIF "
            "rotation.",
        )
    if is_raw:
        event = "Annotations made before the image's EXIF rotation, rotated with it"
        diagnostics.add_warning(event, annotation.location)
    elif is_transposed:
        event = "Annotations with a size from before the EXIF rotation, but upright boxes"
        diagnostics.add_warning(event, annotation.location)
        stated_size = stated_size[::-1]
    if stated_size != image_size:
        diagnostics.add_warning("Annotations made at another size than their image, scaled to it", annotation.location)
    width, height = stated_size
    return [
        Label(location, name, _orient_box((x1 / width, y1 / height, x2 / width, y2 / height), orientation), reason)
        for location, name, (x1, y1, x2, y2), reason in annotation.labels
    ]


def _orient_box(box: Box, orientation: int) -> Box:
    """Apply an EXIF orientation to a box in fractions of the image."""
    if orientation == 1:
        return box
    is_transposed = orientation in TRANSPOSING_ORIENTATIONS
    xs = box[1::2] if is_transposed else box[::2]
    ys = box[::2] if is_transposed else box[1::2]
    return bound_points(
        [1 - x for x in xs] if orientation in (2, 3, 6, 7) else xs,
        [1 - y for y in ys] if orientation in (3, 4, 7, 8) else ys,
    )
