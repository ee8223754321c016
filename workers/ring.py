"""Ring preprocessing: convert to greyscale, find the ring by edge detection, crop to it, and invert."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

PREPROCESSING_NOTICE = (
    "This model needs ring preprocessing: grey, cropped to the ring, inverted. "
    "`ghostgraft predict` applies it, and so does `ghostgraft.workers.ring.prepare`."
)

_MAX_DETECTION_SIDE = 512  # px; larger photos are downscaled to this for detection
_MIN_DIAMETER = 20  # px, after downscaling
_DILATION_SIZES = (1, 9, 33)  # px, after downscaling
_MAX_CONTOURS = 20  # for each dilation size
_MIN_CONTRAST = 10  # grey levels
_MIN_ARC_FRACTION = 0.6  # of the circumference; the rest may be broken off, or outside the photo
_MAX_RADIAL_DEVIATION = 0.12  # of a deformed ring from an ellipse, as a fraction of the radius
_MIN_EDGE_FRACTION = 0.15  # of the photo's edge pixels; a crop with fewer shows a round detail of another object
_MARGIN = 0.04  # of the ring's size on each side, for burrs and for loosely drawn boxes

# Rays start at a contour's centre, and are sampled in units of its radius.
_ANGLES = np.linspace(0, 2 * np.pi, 90, endpoint=False)
_RADII = np.linspace(0, 2, 201)
_HOLE_MASK = _RADII <= 0.35
_BAND_MASK = abs(_RADII - 1) <= 0.2


class Crop(NamedTuple):
    """A rectangle in pixels of the upright photo."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_size(cls, width: int, height: int) -> "Crop":
        """Return the crop that covers a whole photo of `width` by `height` pixels."""
        return cls(0, 0, width, height)

    @classmethod
    def from_points(cls, points: np.ndarray, width: int, height: int) -> "Crop":
        """Return the bounding rectangle of `points` (rows of x and y), clipped to a photo of `width` by `height`."""
        left, top = points.min(axis=0).clip(0)
        right, bottom = np.minimum(points.max(axis=0), [width, height])
        return cls(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))


class _OuterEdge(NamedTuple):
    points: np.ndarray
    contrast: float  # between the ring and its hole, in grey levels


def prepare(pixels: np.ndarray) -> tuple[np.ndarray, Crop | None]:
    """Preprocess a photo's RGB `pixels`. Return the model's input and the crop, which is None if no ring was found.

    A photo with no ring is converted and inverted whole.
    """
    height, width = pixels.shape[:2]
    crop = find_ring(pixels)
    return crop_and_invert(pixels, crop or Crop.from_size(width, height)), crop


def crop_and_invert(pixels: np.ndarray, crop: Crop) -> np.ndarray:
    """Return the `crop` of the RGB `pixels` in inverted greyscale, as RGB with three equal channels."""
    grey = cv2.cvtColor(pixels[crop.top : crop.bottom, crop.left : crop.right], cv2.COLOR_RGB2GRAY)
    return cv2.cvtColor(255 - grey, cv2.COLOR_GRAY2RGB)


def find_ring(pixels: np.ndarray) -> Crop | None:
    """Return the crop that contains all rings, dark or light, in a photo's RGB `pixels`; or None if it has no ring."""
    height, width = pixels.shape[:2]
    scale = min(_MAX_DETECTION_SIDE / max(width, height), 1)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
    grey = cv2.GaussianBlur(grey, (0, 0), 1)
    edges = _detect_edges(grey)
    candidates = (_fit_outer_edge(grey, contour) for contour in _find_contours(edges))
    rings = [ring for ring in candidates if ring]
    if not rings:
        return None
    max_contrast = max(ring.contrast for ring in rings)
    # A ring's shadow is detected as a ring of low contrast.
    outlines = [ring.points for ring in rings if ring.contrast >= max_contrast / 2]
    margin = _MARGIN * max(np.ptp(outline, axis=0).max() for outline in outlines)
    points = np.concatenate([outline + 0.5 + shift for outline in outlines for shift in (-margin, margin)])
    left, top, right, bottom = Crop.from_points(points, *size)
    if edges[top:bottom, left:right].sum() < _MIN_EDGE_FRACTION * edges.sum():
        return None
    return Crop.from_points(points * [width / size[0], height / size[1]], width, height)


def _detect_edges(grey: np.ndarray) -> np.ndarray:
    """Canny edges, with thresholds proportional to the noise in the smoothest quarter of the photo."""
    gradient_x, gradient_y = cv2.spatialGradient(grey)
    noise = float(np.percentile(np.hypot(gradient_x, gradient_y), 25))
    threshold = max(7 * noise, 2.5 * _MIN_CONTRAST)
    return cv2.Canny(gradient_x, gradient_y, threshold / 2, threshold, L2gradient=True)


def _find_contours(edges: np.ndarray) -> list[np.ndarray]:
    """The convex hulls of the largest connected edges. Increasing dilation joins the pieces of a broken ring."""
    hulls = {}
    edge_points = np.argwhere(edges)[:, ::-1].astype(np.int32)
    for kernel_size in _DILATION_SIZES:
        _, components = cv2.connectedComponents(cv2.dilate(edges, np.ones((kernel_size, kernel_size), np.uint8)))
        point_components = components[edges > 0].astype(np.int32, copy=False)
        for component in np.argsort(-np.bincount(point_components))[:_MAX_CONTOURS]:
            points = edge_points[point_components == component]
            if len(points) >= _MIN_DIAMETER:
                hulls[cv2.boundingRect(points)] = cv2.convexHull(points)
    return [hull for hull in hulls.values() if len(hull) >= 8]


def _fit_outer_edge(grey: np.ndarray, contour: np.ndarray) -> _OuterEdge | None:
    """The ring's outer edge, if `contour` is the inner or outer edge of a ring, or a long arc of either.

    That is the case if most rays from its centre cross a band that contrasts with a uniform hole, and then return to
    the background level.
    """
    centre, axes, degrees = cv2.fitEllipseDirect(contour)
    if not _MIN_DIAMETER <= max(axes) < min(2 * min(axes), 1.5 * max(grey.shape)):
        return None
    radius_vectors = _compute_radius_vectors(axes, degrees)
    positions = (centre + radius_vectors[:, None] * _RADII[:, None]).astype(np.float32)
    rays = cv2.remap(grey, positions[..., 0], positions[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    differences = rays - np.median(rays[:, _HOLE_MASK], axis=1, keepdims=True)
    min_contrast = max(_MIN_CONTRAST, 10 * np.median(abs(differences[:, _HOLE_MASK])))
    for profiles in (-differences, differences):  # a dark ring, then a light one
        peak_indices = np.where(_BAND_MASK, profiles, -np.inf).argmax(axis=1)
        contrasts = profiles[:, _BAND_MASK].max(axis=1)
        is_background = (profiles < contrasts[:, None] / 2) & (_RADII[peak_indices, None] < _RADII)
        is_inlier = (contrasts >= max(min_contrast, np.median(contrasts) / 2)) & is_background.any(axis=1)
        outer_radii = _RADII[is_background.argmax(axis=1)]
        median_radius = np.median(outer_radii[is_inlier]) if is_inlier.any() else 1
        # The other rays have crossed a shadow, or an object next to the ring.
        is_inlier &= abs(outer_radii / median_radius - 1) < _MAX_RADIAL_DEVIATION
        if is_inlier.mean() >= _MIN_ARC_FRACTION:
            edge_points = (centre + radius_vectors * outer_radii[:, None])[is_inlier].astype(np.float32)
            centre, axes, degrees = cv2.fitEllipseDirect(edge_points)  # interpolates the missing arcs
            ellipse_points = centre + _compute_radius_vectors(axes, degrees)
            return _OuterEdge(np.concatenate([edge_points, ellipse_points]), np.median(contrasts[is_inlier]))
    return None


def _compute_radius_vectors(axes: Sequence[float], degrees: float) -> np.ndarray:
    """The vectors from an ellipse's centre to its outline, one for each of _ANGLES."""
    unrotated = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) * axes / 2
    return unrotated @ cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]
