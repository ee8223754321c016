"""Parsing a YOLO data.yaml."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import order_by_class_id, validate_class_list
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.path_names import SPLIT_BY_NAME
from ghostgraft.yaml_io import YamlDocument, YamlError, read_yaml

MAX_YAML_BYTES = 2**22
YAML_LIMITS: dict[str, Any] = {
    "max_bytes": MAX_YAML_BYTES,
    "max_values": MAX_YAML_BYTES,  # only aliases can produce more values than bytes
    "max_depth": 100,
}

_NULL_SPELLINGS = ("", "~", "null", "Null", "NULL", "None")
_CLASS_ID = re.compile(r"(\d+)(\.0*)?")


class YoloConfig:
    """A data.yaml. Its scalars stay text, so that the class names `no` and `01` are preserved."""

    def __init__(self, path: Path, context: ReadContext) -> None:
        self.path = path
        self._diagnostics = context.diagnostics
        try:
            self._document = parse_config(context.filesystem.read_text(path, MAX_YAML_BYTES))
        except YamlError as error:
            raise DatasetError(SourceLocation(path, error.line), f"{error.reason}.") from error
        self.values: dict[str, Any] = self._document.value if isinstance(self._document.value, dict) else {}

    @property
    def split_keys(self) -> list[str]:
        """The keys that denote a split, such as `train` and `valid`, in the file's order."""
        return [key for key in self.values if key in SPLIT_BY_NAME]

    def locate_key(self, key: str) -> SourceLocation:
        return SourceLocation(self.path, self._document.get_line(key))

    def get_paths(self, key: str) -> list[str]:
        """Return the path or paths under `key`; none if it is missing or null."""
        value = self.values.get(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise DatasetError(self.locate_key(key), f"'{key}' must be a path, or a list of paths.")
        return [item.strip() for item in items if item.strip() not in _NULL_SPELLINGS]

    def read_class_names(self) -> tuple[str, ...]:
        """Return the names under `names`, or generated ones if there is only the count `nc`."""
        names = self.values.get("names")
        names_location = self.locate_key("names")
        count_text = self.values.get("nc", "")
        count_location = self.locate_key("nc")
        if not isinstance(count_text, str):
            raise DatasetError(count_location, "'nc' must be the number of classes.")
        if names is None and re.fullmatch(r"[0-9]{1,4}", count_text):
            self._diagnostics.add_warning("Classes with no 'names', called class_0 and so on", count_location)
            names = [f"class_{index}" for index in range(int(count_text))]
        if names is None:
            raise DatasetError(
                names_location, "not a YOLO data.yaml, since it has no 'names' key that lists the classes."
            )
        if isinstance(names, dict):
            names = order_by_class_id(names, "names", names_location)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DatasetError(
                names_location, "'names' must be a list such as [crack, chip], or a map such as {0: crack}."
            )
        if count_text.removesuffix(".0") not in (*_NULL_SPELLINGS, str(len(names))):
            raise DatasetError(count_location, f"'nc' is {count_text[:40]}, but 'names' lists {len(names)}.")
        return validate_class_list([name.strip() for name in names], names_location)


@allow_override
def parse_config(text: str) -> YamlDocument:
    """Parse `text`, the content of a data.yaml, with the top-level keys in lower case."""
    return parse_data_yaml(text, normalize_spaces=True)


def parse_data_yaml(text: str, *, normalize_spaces: bool) -> YamlDocument:
    """Parse `text`, with the top-level keys in lower case. `normalize_spaces` is passed to `read_yaml`."""
    document = read_yaml(
        text.encode(),
        path_keys=["path", *SPLIT_BY_NAME],
        normalize_key=_normalize_class_id,
        # ultralytics accepts any repeated key, but a class id with two names is a labelling error.
        can_repeat=lambda key: not key.isdecimal(),
        normalize_spaces=normalize_spaces,
        **YAML_LIMITS,
    )
    if not isinstance(document.value, dict):
        return document
    return replace(document, value={key.lower(): value for key, value in document.value.items()})


def _normalize_class_id(key: str) -> str:
    """The key `1.0` is the class id 1."""
    match = _CLASS_ID.fullmatch(key)
    return match[1] if match else key
