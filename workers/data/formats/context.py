"""The state of one read of a data set, and the resolution of the paths that its files contain."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics
from ghostgraft.workers.data.core.filesystem import DatasetFileSystem
from ghostgraft.workers.data.core.image_io import ImageHeader
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.path_names import IMAGE_SUFFIXES, filter_by_suffix, normalize_name

_UNSUPPORTED_IMAGE_SUFFIXES = (".dng", ".gif", ".heic", ".heif", ".pfm", ".pgm", ".ppm")


@dataclass
class ReadContext:
    """What every format's reader needs. Directory lookups are cached for the duration of the read."""

    root: Path
    filesystem: DatasetFileSystem
    diagnostics: Diagnostics
    embedded_images: dict[Path, Path] = field(default_factory=dict)  # the cached copy, by the annotation file
    headers: dict[Path, ImageHeader] = field(default_factory=dict)  # of the images that could be read
    _children_cache: dict[Path, dict[str, Path]] = field(default_factory=dict)
    _files_cache: dict[tuple[Path, tuple[str, ...]], list[Path]] = field(default_factory=dict)
    _directories_cache: dict[tuple[str, tuple[Path, ...]], list[Path]] = field(default_factory=dict)

    def select_images(self, files: Sequence[Path]) -> list[Path]:
        """Return the supported images among `files`, and warn about the unsupported ones."""
        for file in filter_by_suffix(files, *_UNSUPPORTED_IMAGE_SUFFIXES):
            self.diagnostics.add_warning("Images in an unsupported format, left out", file)
        return filter_by_suffix(files, *IMAGE_SUFFIXES)

    def select_single_config(self, configs: Sequence[Path]) -> Path | None:
        """Return the only one of `configs`, or None. Raise DatasetError if several files describe a data set."""
        if len(configs) > 1:
            names = " and ".join(map(self.diagnostics.format_path, configs[:2]))
            raise DatasetError(self.root, f"{names} both describe a data set. Give the path of one.")
        return configs[0] if configs else None

    def list_files(self, directory: Path, *suffixes: str) -> list[Path]:
        """Return the files directly in `directory` that have one of `suffixes`."""
        key = (directory, suffixes)
        if key not in self._files_cache:
            self._files_cache[key] = filter_by_suffix(self.filesystem.list_directory(directory).files, *suffixes)
        return self._files_cache[key]

    def resolve_path(self, path_text: str, bases: Sequence[Path]) -> Path | None:
        """Resolve `path_text`, possibly from another machine, by its longest tail that exists under one of `bases`."""
        return next(self._iterate_matches(path_text, bases), None)

    def resolve_image_path(self, path_text: str, bases: Sequence[Path]) -> Path | None:
        """Resolve `path_text` under `bases` like `resolve_path`, but cache the directory lookup for long lists."""
        directory_text, slash, name = path_text.replace("\\", "/").rpartition("/")
        directory_text += slash
        key = (directory_text, tuple(bases))
        if key not in self._directories_cache:
            candidates = [*self._iterate_matches(directory_text, bases), *bases]
            self._directories_cache[key] = list(filter(self.filesystem.is_directory, candidates))
        for directory in self._directories_cache[key]:
            if image := self.find_child(directory, name):
                return image
        return None

    def find_child(self, directory: Path, name: str) -> Path | None:
        """Return the entry of `directory` that has exactly `name`, or else the same normalized name."""
        if directory not in self._children_cache:
            listing = self.filesystem.list_directory(directory)
            entries = listing.files + listing.directories
            by_normalized_name = {normalize_name(path.name): path for path in entries}
            self._children_cache[directory] = by_normalized_name | {path.name: path for path in entries}
        children = self._children_cache[directory]
        return children.get(name) or children.get(normalize_name(name))

    def find_descendant(self, base: Path, parts: Iterable[str]) -> Path | None:
        """Return `base / parts` if that exists, in any letter case, and with `valid` for `val`."""
        # Links stay unresolved: labels are next to the link, not next to its target.
        path = Path(os.path.normpath(base.joinpath(*parts)))
        return path if self.filesystem.has_path(path) else self.find_other_spelling(base, path)

    @allow_override
    def find_other_spelling(self, base: Path, path: Path) -> Path | None:
        """Return an existing path whose components under `base` have the same normalized names as those of `path`."""
        if not path.is_relative_to(base):
            return None
        current = base
        for part in path.relative_to(base).parts:
            child = self.find_child(current, part) if self.filesystem.is_directory(current) else None
            if not child:
                return None
            current = child
        return current if self.filesystem.has_path(current) else None

    def find_split_counterpart(self, train_directory: Path, split: str) -> Path | None:
        """Return the directory of `split` that corresponds to `train_directory`: `labels/val` for `labels/train`."""
        for ancestor in (train_directory, *train_directory.parents):
            if ancestor == self.root:
                break
            if normalize_name(ancestor.name) == "train":
                parts = train_directory.relative_to(ancestor).parts
                content_parts = [part for part in parts if normalize_name(part) in ("images", "labels")]
                path = self.find_descendant(ancestor.parent, [split, *content_parts])
                return path if path and self.filesystem.is_directory(path) else None
        return None

    def _iterate_matches(self, path_text: str, bases: Sequence[Path]) -> Iterator[Path]:
        path_text = path_text.replace("\\", "/")
        parts = PureWindowsPath(path_text).parts
        whole_path = [os.path.expanduser(path_text)]  # noqa: PTH111
        tails = [whole_path, *(parts[start:] for start in range(1, len(parts)))]
        return filter(None, (self.find_descendant(base, tail) for tail in tails for base in bases))
