"""Reads settings from a YAML config file."""

import os
from pathlib import Path
from typing import Any

import yaml

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.space_spec import NAMED_SPACES
from ghostgraft.yaml_io import read_yaml

# The settings that name an input, each with the test for whether that input is beside the config file.
_INPUT_CHECKS = {"data": os.path.exists} | dict.fromkeys(("model", "against", "space", "block"), os.path.isfile)
_LIST_SETTINGS = ("model", "against", "plan", "imgsz")
_NEGATED_BOOLEANS = {word: not value for word, value in yaml.SafeLoader.bool_values.items()}


def read_settings(file: Path) -> dict[str, Any]:
    """Return the settings in `file`, by their Python names.

    Values stay text for the config model to parse, because YAML reads 010 as 8, and a directory named 2024 as a number.

    Raises:
        InputError: The file is unreadable, or is not a flat mapping.
    """
    path_keys = (*_INPUT_CHECKS, "out")
    root = read_yaml(file, name=f"the config file {file}", path_keys=path_keys, normalize_key=_normalize_key).root
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} should hold settings, one on a line, such as `imgsz: 640`.")
    settings: dict[str, Any] = {}
    for key_node, value_node in root.value:
        name = key_node.value
        location = f"{file}, line {key_node.start_mark.line + 1}"
        value = _read_value(file, name, value_node, location)
        if name == "no_early_stopping" and value_node.tag.endswith(":bool"):  # spelled as its flag is
            name = "early_stopping"
            value = _NEGATED_BOOLEANS.get(value.lower(), value)
        if name in settings:
            raise InputError(f"{location}: {name} is set twice.")
        settings[name] = value
    return settings


def _normalize_key(key: str) -> str:
    """Convert `--Max-Drop` to `max_drop`."""
    return key.lower().lstrip("-").replace("-", "_")


def _read_value(file: Path, name: str, node: yaml.Node, location: str) -> Any:
    is_list = name in _LIST_SETTINGS and isinstance(node, yaml.SequenceNode)
    item_nodes = node.value if is_list else [node]
    if name == "imgsz" and isinstance(node, yaml.MappingNode):
        raise InputError(f"{location}: imgsz takes the long side, or the height and the width as in [480, 640].")
    if not all(isinstance(item_node, yaml.ScalarNode) for item_node in item_nodes):
        raise InputError(
            f"{location}: {name} takes one value. Is {file.name} a search config? A data set goes after --data."
        )
    if is_list:
        return [_resolve_input_path(file, name, item_node.value) for item_node in item_nodes]
    return None if node.tag.endswith(":null") else _resolve_input_path(file, name, node.value)


def _resolve_input_path(file: Path, name: str, value: str) -> str:
    """Return `value` relative to the directory of `file` if it names an input there, and otherwise unchanged."""
    if name not in _INPUT_CHECKS or not value or (name == "space" and value in NAMED_SPACES):
        return value
    path = file.parent / value
    return str(path) if _INPUT_CHECKS[name](path) else value
