"""Pascal VOC annotation files."""

from pathlib import Path
from xml.etree.ElementTree import Element

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import (
    Annotation,
    Label,
    bound_rotated_box,
    order_corners,
    parse_class_name,
    parse_number,
    parse_size,
)
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.xml_tree import ElementLocations, read_xml

_CORNER_TAGS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")


def read_voc_file(path: Path, context: ReadContext) -> Annotation | None:
    """Read the annotation at `path`, or return None for XML of another kind. `context` collects per-object errors."""
    root, locations = read_xml(path, context)
    if root.tag != "annotation":
        return None
    labels = []
    for element in root.iter("object"):
        with context.diagnostics.collect_errors():
            labels.append(_read_object(element, locations, context.diagnostics))
    size_element = root.find("size")
    size_location = SourceLocation(path) if size_element is None else locations[size_element]
    size = parse_size(_get_text(root, "size/width"), _get_text(root, "size/height"), size_location)
    return Annotation(SourceLocation(path), _get_text(root, "filename"), size, labels)


@allow_override
def read_class_name(text: str, location: SourceLocation) -> str:
    """Parse `text`, an object's class name, normalized to NFC. Raise DatasetError at `location` if it is blank."""
    return parse_class_name(text, location)


@allow_override
def read_rotation(element: Element) -> str:
    """Return the rotation in degrees of an <object> `element`, as CVAT writes it; or ""."""
    return _get_text(element, "attributes/attribute[name='rotation']/value")


@allow_override
def is_difficult(element: Element) -> bool:
    """Whether an <object> `element` has its <difficult> flag set."""
    return _get_text(element, "difficult").lower() in ("1", "true")


def _read_object(element: Element, locations: ElementLocations, diagnostics: Diagnostics) -> Label:
    location = locations[element]
    name = read_class_name(*_require_text(element, "name", locations))
    corners = [parse_number(*_require_text(element, tag, locations)) for tag in _CORNER_TAGS]
    box = order_corners(corners, location, diagnostics)
    box = bound_rotated_box(box, read_rotation(element), location, diagnostics)
    if is_difficult(element):
        diagnostics.count_event("Boxes marked difficult, ignored in training and scoring", location)
        return Label(location, name, box, "difficult")
    return Label(location, name, box)


def _require_text(parent: Element, tag: str, locations: ElementLocations) -> tuple[str, SourceLocation]:
    element = parent.find(tag)
    if element is not None and (text := (element.text or "").strip()):
        return text, locations[element]
    raise DatasetError(locations[parent], f"<{parent.tag}> has no {tag}.")


def _get_text(parent: Element, tag: str) -> str:
    return parent.findtext(tag, "").strip()
