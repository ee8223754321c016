"""Synthetic photos of rubber O-rings with defects: a data set that a small detector learns in minutes."""

from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image

from ghostgraft.workers.data.core.dataset import SPLITS

CLASSES = ("crack", "chip", "impurity", "wear")
SUBPIXEL_BITS = 4


def write_rings(directory: Path, *, train: int, val: int, test: int, size: int, seed: int) -> Path:
    """Write a YOLO data set of square images, and return the path of its data.yaml.

    Args:
        directory: Created if necessary. The images and labels of an earlier call are deleted.
        train: The number of training images.
        val: The number of validation images.
        test: The number of test images.
        size: Each image's width and height in pixels.
        seed: Determines the images.
    """
    for split_index, (split, image_count) in enumerate(zip(SPLITS, (train, val, test), strict=True)):
        image_directory = directory / "images" / split
        label_directory = directory / "labels" / split
        for subdirectory in (image_directory, label_directory):
            subdirectory.mkdir(parents=True, exist_ok=True)
            for stale_file in list(subdirectory.glob("ring_*")):
                stale_file.unlink()
        for index in range(image_count):
            pixels, rows = _render_photo(np.random.default_rng([seed, split_index, index]), size)
            Image.fromarray(pixels).save(image_directory / f"ring_{index:05}.jpg", quality=92, subsampling=0)
            (label_directory / f"ring_{index:05}.txt").write_text("".join(rows), encoding="utf-8")
    config = {split: f"images/{split}" for split in SPLITS} | {"names": list(CLASSES)}
    path = directory / "data.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    return path


def _render_photo(rng: np.random.Generator, size: int) -> tuple[np.ndarray, list[str]]:
    """One image and its label rows. Lengths are fractions of the image's side."""
    ring_radius = rng.uniform(0.31, 0.345)
    tube_radius = rng.uniform(0.105, 0.12)
    centre = 0.5 + rng.uniform(-1, 1, 2) * (0.49 - ring_radius - tube_radius)
    axis = (np.arange(size, dtype=np.float32) + 0.5) / size
    x = axis[None, :] - float(centre[0])
    y = axis[:, None] - float(centre[1])
    light = _compute_unit_vector(rng.uniform(0, 2 * np.pi)).tolist()
    light_projection = x * light[0] + y * light[1]

    distance = np.hypot(x, y) + 1e-6
    tube_position = (distance - ring_radius) / tube_radius  # -1 at the inner edge, 1 at the outer
    alpha = np.clip((1 - np.abs(tube_position)) * tube_radius * size + 0.5, 0, 1)
    surface_height = np.sqrt(np.clip(1 - tube_position**2, 0, 1))
    shading = np.clip(0.87 * surface_height + 0.5 * np.clip(tube_position, -1, 1) * light_projection / distance, 0, 1)
    grey = rng.uniform(10, 22) + rng.uniform(26, 40) * shading + rng.uniform(18, 36) * shading**24
    rubber = grey[..., None] * rng.uniform(0.95, 1.05, 3).astype(np.float32)

    rows = []
    start_angle = rng.uniform(0, 2 * np.pi)
    for index in range(rng.integers(1, 4)):  # 120 degrees apart, with a jitter that never lets boxes overlap
        class_id = int(rng.integers(len(CLASSES)))
        outward = _compute_unit_vector(start_angle + index * 2 * np.pi / 3 + rng.uniform(-0.35, 0.35))
        position = centre + ring_radius * outward
        mask, colour = _render_defect(CLASSES[class_id], rng, size, position, outward, tube_radius)
        mask *= alpha
        left, top, width, height = cv2.boundingRect((mask > 0.25).astype(np.uint8))
        box = np.array([left + width / 2, top + height / 2, width, height]) / size
        rows.append(f"{class_id} {' '.join(f'{value:.6f}' for value in box)}\n")
        if colour is None:
            alpha = alpha - mask
        else:
            rubber += mask[..., None] * (colour.astype(np.float32) - rubber)

    translation = np.array([[1, 0, -0.025 * size * light[0]], [0, 1, -0.025 * size * light[1]]])
    shadow = cv2.GaussianBlur(cv2.warpAffine(alpha, translation, (size, size)), (0, 0), 0.018 * size)
    paper = (rng.uniform(200, 232) + rng.uniform(10, 36) * light_projection) * (1 - 0.3 * shadow)
    background = paper[..., None] * rng.uniform(0.98, 1.02, 3).astype(np.float32)
    noise = rng.uniform(1.5, 3.5) * rng.standard_normal((size, size, 1), np.float32)
    return np.clip(background + alpha[..., None] * (rubber - background) + noise, 0, 255).astype(np.uint8), rows


def _render_defect(
    class_name: str, rng: np.random.Generator, size: int, position: np.ndarray, outward: np.ndarray, tube_radius: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """A defect's opacity, and its colour or None for missing rubber. `position` is on the tube's centre line."""
    canvas = np.zeros((size, size), np.uint8)
    basis = np.array([outward, [-outward[1], outward[0]]])

    def convert_to_pixels(points: np.ndarray) -> list[np.ndarray]:
        """From (radial, tangential) offsets to OpenCV's fixed-point pixels."""
        return [np.round(((position + points @ basis) * size - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)]

    def fill_polygon(offset: float, radii: tuple[float, float], vertex_count: int, roughness: float) -> np.ndarray:
        vertices = _compute_unit_vector(np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)).T * radii
        vertices *= rng.uniform(1 - roughness, 1 + roughness, (vertex_count, 1))
        cv2.fillPoly(canvas, convert_to_pixels(vertices + np.array([offset, 0])), 255, cv2.LINE_AA, SUBPIXEL_BITS)
        return canvas.astype(np.float32) / 255

    if class_name == "crack":  # a pale zigzag across the tube
        zigzag = np.array([0, 1, -1, 1, -1]) * rng.uniform(0.035, 0.06, 5) * rng.choice([-1, 1])
        line = np.column_stack([np.linspace(-0.8, 0.8, 5) * tube_radius, zigzag])
        cv2.polylines(canvas, convert_to_pixels(line), False, 255, max(1, round(size / 80)), cv2.LINE_AA, SUBPIXEL_BITS)
        return canvas.astype(np.float32) / 255, np.full(3, rng.uniform(195, 235))
    if class_name == "chip":  # a notch in either edge
        radii = (rng.uniform(0.13, 0.16), rng.uniform(0.08, 0.1))
        return fill_polygon(0.95 * tube_radius * rng.choice([-1, 1]), radii, 10, 0.1), None
    if class_name == "impurity":  # a grain of rust
        radii = (rng.uniform(0.062, 0.08), rng.uniform(0.062, 0.09))
        colour = np.array([205, 125, 45]) * rng.uniform(0.85, 1.12, 3) * rng.uniform(0.85, 1.1, (size, size, 1))
        return fill_polygon(rng.uniform(-0.02, 0.02), radii, 9, 0.15), colour
    radii = (rng.uniform(0.068, 0.085), rng.uniform(0.09, 0.115))  # wear: a dull, grainy patch
    colour = np.array([122, 132, 144]) * rng.uniform(0.9, 1.1) * rng.uniform(0.72, 1.28, (size, size, 1))
    return cv2.GaussianBlur(fill_polygon(0, radii, 16, 0.06), (0, 0), size / 160), colour


def _compute_unit_vector(angle: float | np.ndarray) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)])
