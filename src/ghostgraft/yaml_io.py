"""The YAML reader for model files, space files, config files and data.yaml.

The input may be untrusted, and a few lines of aliases can expand to billions of values, so its size is limited. It is
also typed by hand, so tabs, no-break spaces and Windows paths are accepted.
"""

import codecs
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import BaseConstructor, SafeConstructor

from ghostgraft.errors import InputError

MAX_BYTES = 2**16
MAX_VALUES = 20_000
MAX_DEPTH = 12

_TOO_DEEP_REASON = "it is nested more than {max_depth} deep"
# A backslash that is not part of an escape that YAML writers produce.
_PATH_SEPARATOR = re.compile(r"\\\\|\\(?!x[0-9A-F]{2}|u[0-9A-F]{4}|U[0-9A-F]{8}|\s|$)")
_SPACE = "[ \u00a0\u2000-\u200a\u202f\u205f\u3000]"
# Spaces next to YAML's syntax, as opposed to those inside a name.
_SYNTAX_SPACES = re.compile(rf"(?:^|(?<=[-:,\[{{])){_SPACE}+|(?<!{_SPACE}){_SPACE}++(?=[#:\r]|$)", re.MULTILINE)


class YamlError(InputError):
    """A YAML file cannot be read. `reason` and `line` are for callers that format the location themselves."""

    def __init__(self, name: str, reason: str, line: int | None = None) -> None:
        super().__init__(name, reason, line)
        self.name = name
        self.reason = reason
        self.line = line

    def __str__(self) -> str:
        location = f"{self.name}, line {self.line}" if self.line else self.name
        return f"Cannot read {location}: {self.reason}."


@dataclass(frozen=True)
class YamlDocument:
    """A parsed file. Both fields are None if it is empty."""

    value: Any
    root: yaml.Node | None  # the node tree, which has each value's position and YAML's inferred type

    def get_line(self, key: str) -> int | None:
        """The 1-based line of a top-level key, which is matched case-insensitively."""
        if isinstance(self.root, yaml.MappingNode):
            for key_node in _get_scalar_keys(self.root):
                if key_node.value.lower() == key.lower():
                    return key_node.start_mark.line + 1
        return None


def read_yaml(
    source: Path | bytes,
    *,
    name: str | None = None,
    typed: bool = False,
    path_keys: Collection[str] = (),
    normalize_key: Callable[[str], str] | None = None,
    can_repeat: Callable[[str], bool] | None = None,
    normalize_spaces: bool = True,
    max_bytes: int = MAX_BYTES,
    max_values: int = MAX_VALUES,
    max_depth: int = MAX_DEPTH,
) -> YamlDocument:
    r"""Parse one YAML document.

    Args:
        source: A file or its content, in UTF-8, or in UTF-16 with a byte order mark.
        name: What error messages call the source. The default is its path.
        typed: Convert scalars to numbers, booleans and None. Otherwise they stay text, because YAML reads `010` as 8
            and a class named `no` as false.
        path_keys: Keys whose values are paths. Their backslashes become slashes, because YAML reads a tab in
            "images\train".
        normalize_key: Applied to every mapping key before duplicates are detected.
        can_repeat: Whether a key may occur twice in one mapping, where its last value wins. By default none may.
        normalize_spaces: Replace Unicode spaces next to YAML's syntax, as pasted from a web page, with plain ones.
        max_bytes: The largest accepted size of the source.
        max_values: The largest accepted number of keys and values, with aliases expanded.
        max_depth: The deepest accepted nesting.

    Raises:
        YamlError: The source is unreadable, is invalid, or exceeds a limit.
    """
    name = name or (str(source) if isinstance(source, Path) else "the YAML document")
    try:
        text = _normalize_text(_read_text(source, max_bytes), path_keys, normalize_spaces)
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            return YamlDocument(None, None)
        for node in flatten_values(root, max_values, max_depth):
            if isinstance(node, yaml.MappingNode):
                _normalize_keys(node, normalize_key)
                _validate_unique_keys(node, can_repeat, name)
        constructor = SafeConstructor() if typed else BaseConstructor()
        return YamlDocument(constructor.construct_document(root), root)
    except YamlError:
        raise
    except RecursionError:
        raise YamlError(name, _TOO_DEEP_REASON.format(max_depth=max_depth)) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise YamlError(name, f"not valid YAML: {error.problem}", line) from None
    except yaml.YAMLError as error:
        raise YamlError(name, f"not valid YAML: {str(error).splitlines()[0]}") from None
    except (OSError, OverflowError, ValueError) as error:
        raise YamlError(name, " ".join(str(error).split())) from None


def flatten_values(root: Any, max_values: int = MAX_VALUES, max_depth: int = MAX_DEPTH) -> list[Any]:
    """List `root` and everything nested in it, breadth first. A shared value is listed once for each reference.

    Args:
        root: A YAML node, or plain data.
        max_values: The largest accepted length of the result.
        max_depth: The deepest accepted nesting.

    Raises:
        InputError: `root` exceeds a limit.
    """
    values = [root]
    level = [root]
    for _ in range(max_depth):
        level_start = len(values)
        for value in level:
            values += _get_children(value)
            if len(values) > max_values:
                raise InputError(f"it holds more than {max_values:,} values with its aliases expanded")
        level = values[level_start:]
        if not level:
            return values
    raise InputError(_TOO_DEEP_REASON.format(max_depth=max_depth))


def _get_children(value: Any) -> Iterable[Any]:
    match value:
        case yaml.MappingNode():
            return [node for pair in value.value for node in pair]
        case yaml.SequenceNode():
            return value.value
        case dict():
            return [*value, *value.values()]
        case list() | tuple():
            return value
    return ()


def _read_text(source: Path | bytes, max_bytes: int) -> str:
    if isinstance(source, Path):
        with source.open("rb") as file:
            content = file.read(max_bytes + 1)
    else:
        content = source
    if len(content) > max_bytes:
        raise InputError(f"it is larger than {max_bytes:,} bytes, which is the limit")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig")


def _normalize_text(text: str, path_keys: Collection[str], normalize_spaces: bool) -> str:
    text = text.expandtabs()  # YAML forbids tabs in indentation
    if normalize_spaces:
        text = _SYNTAX_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    if path_keys:
        path_entry = re.compile(rf"^[ -]*({'|'.join(path_keys)}) *:.*(\n *- .*)*", re.MULTILINE | re.IGNORECASE)
        text = path_entry.sub(lambda entry: _PATH_SEPARATOR.sub("/", entry[0]), text)
    return text


def _get_scalar_keys(mapping: yaml.MappingNode) -> list[yaml.ScalarNode]:
    return [key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)]


def _normalize_keys(mapping: yaml.MappingNode, normalize_key: Callable[[str], str] | None) -> None:
    if normalize_key:
        for key in _get_scalar_keys(mapping):
            key.value = normalize_key(key.value)


def _validate_unique_keys(mapping: yaml.MappingNode, can_repeat: Callable[[str], bool] | None, name: str) -> None:
    seen_keys = set()
    for key in _get_scalar_keys(mapping):
        if key.value in seen_keys and not (can_repeat and can_repeat(key.value)):
            raise YamlError(name, f"the key {key.value[:100]} is set twice", key.start_mark.line + 1)
        seen_keys.add(key.value)
